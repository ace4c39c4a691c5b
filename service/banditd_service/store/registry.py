"""The list of experiments, an index of those that tracks and links reach, and whose upkeep is due.

It lies in a slot of its own, so it cannot change atomically with an experiment. It may name an
experiment that is gone, and it is rebuilt from the keys themselves if it is lost.

In the index an experiment has an *entry* for each measure that an event feeds: the event and the
metric, on two lines. While it is not concluded it also has one with both lines empty. An entry is
added before the change that calls for it, and only upkeep removes one, so none is ever lacking.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from banditd_service.domain import errors
from banditd_service.domain.errors import InvalidField, StoreUnavailable, quote
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.limits import MAX_LISTENERS
from banditd_service.store.definitions import summarize
from banditd_service.store.lua import script
from banditd_service.store.scripts import Scripts, redis_failures

_KEYS_PER_SCAN, _REBUILT_AT_ONCE, _EVENTS_AT_ONCE = 2000, 25, 50
# Upkeep forgets names and entries that no experiment has, so it must leave new ones time.
_GRACE_MS = 10_000
# A replica caches the listeners for this long, so a new listener waits as long before it is stored.
_TRUST_SECONDS = 0.025


class Listener(NamedTuple):
    experiment: str
    metric: str


class Lease(NamedTuple):
    name: str
    start_ms: int
    has_webhook: bool  # at any replica


class Wake(NamedTuple):
    """An experiment was called. Its upkeep comes after a delay, and covers any calls in a span."""

    name: str
    delay_ms: int
    span_ms: int


def entries_of(experiment: Experiment, *, windows_closed: bool = False) -> set[str]:
    """A concluded experiment stops listening once no report can count."""
    if experiment.winner and windows_closed:
        return set()
    listening = {f"{each.event}\n{each.metric}" for each in experiment.measures if each.event}
    return listening if experiment.winner else listening | {"\n"}


class Registry:
    def __init__(self, scripts: Scripts) -> None:
        self._scripts = scripts
        self._key_space = scripts.key_space
        self._rebuilding = asyncio.Lock()
        self._listeners: dict[str, list[Listener]] = {}
        self._trusted_until = 0.0

    async def add(self, name: str, entries: Iterable[str] = ()) -> None:
        """Its upkeep is then due."""
        await self._run("add", name, 0, *entries)

    async def announce(self, experiment: Experiment) -> None:
        """Before it is stored, so that neither a crash nor a race can leave it unlisted."""
        name, events = experiment.name, [each.event for each in experiment.measures if each.event]
        for event, listeners in (await self.listeners(set(events))).items():
            others = sum(each.experiment != name for each in listeners)
            if others + events.count(event) > MAX_LISTENERS:
                raise InvalidField(
                    f"event is {quote(event)}, which would feed over {MAX_LISTENERS:,} rewards and "
                    "metrics; delete some experiments that name it"
                )
        await self._run("add", name, _GRACE_MS, *entries_of(experiment), durable=True)
        if events:
            await asyncio.sleep(_TRUST_SECONDS)

    async def listeners(self, events: Collection[str]) -> dict[str, list[Listener]]:
        """The rewards and metrics that name each event, in order."""
        if (now := time.monotonic()) >= self._trusted_until:
            self._listeners, self._trusted_until = {}, now + _TRUST_SECONDS
        known = self._listeners  # if the cache is replaced meanwhile, late replies stay out of it
        unknown = [event for event in events if event not in known]
        for start in range(0, len(unknown), _EVENTS_AT_ONCE):
            some = unknown[start : start + _EVENTS_AT_ONCE]
            for event, found in zip(some, await self._read("listeners", -1, *some), strict=True):
                known[event] = sorted(Listener(*each.split("\n")[::-1]) for each in found)
        return {event: known[event] for event in events}

    async def unconcluded(self, count: int) -> list[str]:
        """At most so many. One that was just concluded or deleted may still be among them."""
        (found,) = await self._read("listeners", count, "")
        return [each.lstrip("\n") for each in found]

    async def names_after(self, name: str, count: int) -> list[str]:
        return await self._read("list", name, count)

    async def pages(self, size: int) -> AsyncIterator[list[str]]:
        """Every name, in order. One that was just deleted may still be among them."""
        page = [""]
        while page := await self.names_after(page[-1], size):
            yield page

    async def latest(self, count: int) -> list[str]:
        """Those that were last called or changed."""
        return await self._read("latest", count)

    async def wake(self, wakes: Iterable[Wake]) -> None:
        await self._run("wake", *(each for w in wakes for each in (w.name, w.delay_ms, w.span_ms)))

    async def wake_all(self) -> None:
        await self._run("wake_all")

    async def claim(self, count: int) -> list[Lease]:
        """Up to four times `count`. A lease that is not released ends after a few seconds."""
        start_ms, has_webhook, names = await self._read("claim", count)
        return [Lease(name, start_ms, bool(has_webhook)) for name in names]

    async def release(
        self, lease: Lease, upkeep_in_ms: int, pace_ms: int, entries: Iterable[str]
    ) -> None:
        """While it is being called, its next turn comes no later than `pace_ms`."""
        await self._run("release", lease.name, lease.start_ms, upkeep_in_ms, pace_ms, *entries)

    async def postpone(self, lease: Lease, upkeep_in_ms: int) -> None:
        await self._run("release", lease.name, lease.start_ms, upkeep_in_ms)

    async def forget(self, lease: Lease) -> None:
        await self._run("release", lease.name, lease.start_ms)

    async def _read(self, action: str, *args: str | int) -> list[Any]:
        reply = await self._run(action, *args)
        if reply == "incomplete":
            async with self._rebuilding:
                if (reply := await self._run(action, *args)) == "incomplete":
                    await self._rebuild()
                    reply = await self._run(action, *args)
        if not isinstance(reply, list):
            raise StoreUnavailable("Redis keeps losing the list of experiments; stop its eviction")
        return reply

    async def _rebuild(self) -> None:
        scan = ("MATCH", self._key_space.meta_pattern, "COUNT", _KEYS_PER_SCAN)
        router = self._scripts.router
        for server in map(router.connection, router.primaries):
            cursor = None
            while cursor != 0:
                with redis_failures():
                    reply, keys = await server.send(("SCAN", cursor or 0, *scan))
                cursor = int(reply)
                for start in range(0, len(keys), _REBUILT_AT_ONCE):
                    some = keys[start : start + _REBUILT_AT_ONCE]
                    await asyncio.gather(*map(self._restore, some))
        await self._run("mark_complete")

    async def _restore(self, key: str) -> None:
        name, entries = self._key_space.name_in(key), set[str]()
        with suppress(errors.ExperimentNotFound, errors.FormatTooNew, errors.StateDamaged):
            entries = entries_of((await summarize(self._scripts, name)).experiment)
        await self.add(name, entries)

    async def _run(self, action: str, *args: str | int, durable: bool = False) -> Any:
        keys = self._key_space.registry
        return await self._scripts.run(script("registry"), keys, (action, *args), durable=durable)
