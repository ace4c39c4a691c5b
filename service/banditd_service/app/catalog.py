"""A cache of definitions that is never wrong: each script call checks the version it is given."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from banditd_service.domain import checks
from banditd_service.domain.errors import ExperimentNotFound
from banditd_service.store.experiments import Experiments
from banditd_service.store.handle import Handle, Stale

T = TypeVar("T")

_MOST_BYTES = 48 * 1024 * 1024


class Catalog:
    def __init__(self, experiments: Experiments) -> None:
        self._experiments = experiments
        self._handles: OrderedDict[str, Handle] = OrderedDict()
        self._bytes = 0
        self._loading: dict[str, asyncio.Task[Handle]] = {}

    async def use(
        self, name: str, action: Callable[[Handle], Awaitable[T]], field: str = "name"
    ) -> T:
        """Runs an action on the experiment, again if the experiment changed under it."""
        while True:
            if handle := self._handles.get(name):
                self._handles.move_to_end(name)
            else:
                checks.check_name(field, name)
                handle = await self._load_once(name)
            try:
                return await action(handle)
            except Stale:
                self._forget(handle)
            except ExperimentNotFound:
                self._forget(handle)
                raise

    async def _load_once(self, name: str) -> Handle:
        """Callers that miss together share one read."""
        if name in self._loading:
            with suppress(ExperimentNotFound):  # that read may be older than a create we know of
                return await asyncio.shield(self._loading[name])
        if handle := self._handles.get(name):
            return handle
        if name not in self._loading:
            task = self._loading[name] = asyncio.create_task(self._load(name))
            task.add_done_callback(_ignore_failure)
        return await asyncio.shield(self._loading[name])

    async def _load(self, name: str) -> Handle:
        try:
            handle = self._handles[name] = await self._experiments.load(name)
        finally:
            del self._loading[name]
        self._bytes += handle.size
        while self._bytes > _MOST_BYTES:
            self._forget(next(iter(self._handles.values())))
        return handle

    def _forget(self, handle: Handle) -> None:
        if self._handles.get(handle.experiment.name) is handle:
            del self._handles[handle.experiment.name]
            self._bytes -= handle.size


def _ignore_failure(task: asyncio.Task[Handle]) -> None:
    """Whoever still waits is told; if all have gone, there is nothing to report."""
    if not task.cancelled():
        task.exception()
