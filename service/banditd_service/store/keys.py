"""Key names. All of an experiment's keys share one hash tag, and so one Cluster slot."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import count

from banditd_service.domain.errors import CannotStart, quote
from banditd_service.domain.experiment import Experiment
from banditd_service.store.redis.router import Keys, Slots

# Every experiment has these, in the order of lua/modules/experiment.lua.
_COMMON_PARTS = (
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
# The hashes that only a feature needs, each with the test for whether an experiment uses it. The
# scripts that create and change an experiment make them, and from then on they must exist.
_FEATURE_PARTS: dict[str, Callable[[Experiment], bool]] = {
    "reports": lambda experiment: experiment.remembers_reports,
    "model": lambda experiment: experiment.has_memory,
    **dict.fromkeys(
        ("values", "value_pulls", "value_cells"), lambda experiment: bool(experiment.segment_by)
    ),
}
_REGISTRY_TAG = "@"  # no experiment can have this name


class KeySpace:
    def __init__(self, prefix: str) -> None:
        if not re.fullmatch(r"[A-Za-z0-9._:-]{1,64}", prefix):
            raise CannotStart(
                f"the key prefix is {quote(prefix)}; "
                "use 1 to 64 ASCII letters, digits, '.', '_', ':' or '-'"
            )
        self._prefix = prefix
        self.registry = self._tagged(
            _REGISTRY_TAG, ("names", "due", "awake", "called", "index", "told")
        )
        self.outbox = self._tagged(_REGISTRY_TAG, ("told", "unsent", "sending"))
        self.probe = self._tagged(_REGISTRY_TAG, ("probe",))
        self.meta_pattern = f"{prefix}:{{*}}:meta"

    def common(self, name: str) -> Keys:
        return self._tagged(name, _COMMON_PARTS)

    def used_by(self, *versions: Experiment) -> Keys:
        """The keys of one version of an experiment, and then any more that a later one needs."""
        used = [part for each in versions for part, uses in _FEATURE_PARTS.items() if uses(each)]
        return self._tagged(versions[0].name, (*_COMMON_PARTS, *dict.fromkeys(used)))

    def possible(self, name: str) -> Keys:
        return self._tagged(name, (*_COMMON_PARTS, *_FEATURE_PARTS))

    def probe_in(self, slots: Slots) -> Keys:
        """A key for trial writes, in one of these slots."""
        return self._tagged(_tag_within(slots), ("probe",))

    def name_in(self, key: str) -> str:
        return key[key.index("{") + 1 : key.rindex("}")]

    def _tagged(self, tag: str, parts: Iterable[str]) -> Keys:
        return Keys.tagged(tag, [f"{self._prefix}:{{{tag}}}:{part}" for part in parts])


@lru_cache(maxsize=1024)
def _tag_within(slots: Slots) -> str:
    candidates = (Keys.tagged(f"{_REGISTRY_TAG}{number or ''}", ()) for number in count())
    return next(keys.tag for keys in candidates if keys.is_in(slots))
