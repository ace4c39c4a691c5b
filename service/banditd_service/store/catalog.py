"""A cache of definitions that is never wrong: each script call checks the version it is given."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from banditd_service.domain import checks
from banditd_service.domain.errors import ExperimentNotFound
from banditd_service.domain.experiment import Experiment
from banditd_service.store.damage import log_once_a_minute, reading
from banditd_service.store.ids import Signer
from banditd_service.store.lua import script
from banditd_service.store.redis.router import Keys, Script
from banditd_service.store.scripts import Scripts, Stale

T = TypeVar("T")

_CACHE_IS_FULL = (
    "the experiments do not all fit the cache, so some are read again; raise --cache-mb"
)


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class StoredExperiment:
    """One version of one experiment, as the scripts need it."""

    experiment: Experiment
    signer: Signer
    keys: Keys
    scripts: Scripts
    serve_settings: str
    size: int  # roughly what it takes in memory, in bytes
    largest_arm: int  # its name and payload, in bytes

    def run(
        self, lua: Script, args: Sequence[str | int] = (), *, durable: bool = False
    ) -> Awaitable[Any]:
        """Runs a script whose first argument is the etag. Raises Stale if that has changed."""
        return self.scripts.run(lua, self.keys, (self.experiment.etag, *args), durable=durable)

    async def confirm(self, *, durable: bool = False) -> None:
        """Raises unless this is the current version and, if `durable`, the replicas have it."""
        await self.run(script("read"), ("meta", "etag"), durable=durable)

    def reading(self, part: str) -> AbstractContextManager[None]:
        return reading(self.experiment.name, part)


class Catalog:
    def __init__(self, read: Callable[[str], Awaitable[StoredExperiment]], most_bytes: int) -> None:
        self._read = read
        self._most_bytes = most_bytes
        self._known: OrderedDict[str, StoredExperiment] = OrderedDict()
        self._bytes = 0
        self._loading: dict[str, asyncio.Task[StoredExperiment]] = {}

    async def use(
        self, name: str, action: Callable[[StoredExperiment], Awaitable[T]], field: str = "name"
    ) -> T:
        """Runs an action on the experiment, again if the experiment changed under it."""
        while True:
            if stored := self._known.get(name):
                self._known.move_to_end(name)
            else:
                checks.check_name(field, name)
                stored = await self._load_once(name)
            try:
                return await action(stored)
            except Stale:
                self._forget(stored)
            except ExperimentNotFound:
                self._forget(stored)
                raise

    async def _load_once(self, name: str) -> StoredExperiment:
        """Callers that miss together share one read."""
        if name in self._loading:
            with suppress(ExperimentNotFound):  # that read may be older than a create we know of
                return await outcome_of(self._loading[name])
        if stored := self._known.get(name):
            return stored
        if name not in self._loading:
            self._loading[name] = start_task(self._load(name))
        return await outcome_of(self._loading[name])

    async def _load(self, name: str) -> StoredExperiment:
        try:
            stored = self._known[name] = await self._read(name)
        finally:
            del self._loading[name]
        self._bytes += stored.size
        while self._bytes > self._most_bytes:
            log_once_a_minute(_CACHE_IS_FULL, logging.WARNING)
            self._forget(next(iter(self._known.values())))
        return stored

    def _forget(self, stored: StoredExperiment) -> None:
        if self._known.get(stored.experiment.name) is stored:
            del self._known[stored.experiment.name]
            self._bytes -= stored.size


_started: set[asyncio.Task[Any]] = set()  # the event loop holds tasks only weakly


def start_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """For work whose callers may go. Whoever still waits is told of a failure, and else nobody."""

    def forget(task: asyncio.Task[T]) -> None:
        _started.remove(task)
        if not task.cancelled():
            task.exception()  # or asyncio would log it

    _started.add(task := asyncio.create_task(work))
    task.add_done_callback(forget)
    return task


async def outcome_of(task: asyncio.Task[T]) -> T:
    """The task goes on if its caller is cancelled, and its failure is then not logged."""
    await asyncio.wait([task])
    return task.result()
