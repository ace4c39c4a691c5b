"""Key names. All of an experiment's keys share one hash tag, and so one Cluster slot."""

import re
from dataclasses import dataclass

from redis.crc import key_slot

from banditd_service.domain.errors import CannotStart, quote

# In the order of lua/shared/keys.lua.
_EXPERIMENT_PARTS = (
    "meta",
    "counts",
    "log",
    "buckets",
    "cells",
    "rewarded",
    "units",
    "requests",
    "checkpoints",
)
_REGISTRY_TAG = "@"  # no experiment can have this name


@dataclass(frozen=True, slots=True)
class Keys:
    """The keys that one script call declares."""

    names: tuple[bytes, ...]
    slot: int


class KeySpace:
    def __init__(self, prefix: str) -> None:
        if not re.fullmatch(r"[A-Za-z0-9._:-]{1,64}", prefix):
            raise CannotStart(
                f"the key prefix is {quote(prefix)}; "
                "use 1 to 64 ASCII letters, digits, '.', '_', ':' or '-'"
            )
        self._prefix = prefix
        self.registry = self._tagged(_REGISTRY_TAG, ("names", "due"))
        self.meta_pattern = f"{prefix}:{{*}}:meta"

    def experiment(self, name: str) -> Keys:
        return self._tagged(name, _EXPERIMENT_PARTS)

    def name_in(self, key: str) -> str:
        return key[key.index("{") + 1 : key.rindex("}")]

    def _tagged(self, tag: str, parts: tuple[str, ...]) -> Keys:
        names = tuple(f"{self._prefix}:{{{tag}}}:{part}".encode() for part in parts)
        return Keys(names, key_slot(tag.encode()))
