"""One version of one experiment, as the store's scripts need it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from banditd_service.domain.errors import ExperimentNotFound, FormatTooNew, StateDamaged, quote
from banditd_service.domain.experiment import Experiment
from banditd_service.store.ids import Signer
from banditd_service.store.keys import Keys
from banditd_service.store.link import Link
from banditd_service.store.scripts import Script, script

_CALLS_AT_ONCE = 2  # Redis runs one while the answer to the other is read


class Stale(Exception):
    """The experiment has changed since the handle was loaded, so the script did nothing."""


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Handle:
    experiment: Experiment
    signer: Signer
    keys: Keys
    link: Link
    serve_settings: str
    size: int  # roughly what it takes in memory, in bytes
    # Script calls are short and an experiment has few at Redis at once, so none starves another.
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_CALLS_AT_ONCE))

    async def run(
        self, lua: Script, args: Sequence[str | int] = (), *, durable: bool = False
    ) -> list[Any]:
        """Runs a script that opens with lua/shared/guard.lua."""
        reply = await self.link.run(lua, self.keys, (self.experiment.etag, *args), durable=durable)
        return checked(self.experiment.name, reply)

    async def confirm(self, *, durable: bool = False) -> None:
        """Raises unless this is the current version and, if `durable`, the replicas have it."""
        await self.run(script("load"), ("etag",), durable=durable)


def checked(name: str, reply: list[Any] | str) -> list[Any]:
    """A script replies with a list, or with one word for why it did not run."""
    if isinstance(reply, list):
        return reply
    if reply == "stale":
        raise Stale
    if reply == "missing":
        raise ExperimentNotFound(
            f"there is no experiment {quote(name)}; check the name, or create it"
        )
    if reply == "newer":
        raise FormatTooNew(
            f"experiment {quote(name)} was stored by a later release; upgrade this replica"
        )
    raise StateDamaged(
        f"some of the keys of experiment {quote(name)} are gone from Redis; "
        "restore a backup, or delete the experiment"
    )
