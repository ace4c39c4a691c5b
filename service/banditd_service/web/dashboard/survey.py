"""Keeping a row for every experiment, at a pace that no number of viewers can raise.

Each row costs an audit, in the process that serves decisions. So one task reads them in turn,
with rests between, and only while somebody is watching. A page shows what has been read so far.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from banditd_service.domain.errors import BanditError
from banditd_service.web.dashboard.listing import Listing, Row

_BUSY_SHARE = 0.2  # of the time, at most
_BURST_SECONDS = 0.5  # of reading without a rest, which is enough for a short list
_PATIENCE_SECONDS = 1.0  # then a page takes the rows as they are
_WATCHED_SECONDS = 10.0  # after a request; an open page asks every 3 s
_FRESH_SECONDS = 5.0
_KEPT_PER_SECOND_SPENT = 50
_REREADS_PER_SECOND = 20  # of rows that are on nobody's screen
_FORGOTTEN_SECONDS = 600.0  # without a viewer; rows so old would mislead


class _Reading(NamedTuple):
    row: Row | None  # None if the experiment is gone
    fresh_until: float


class Survey:
    def __init__(self, read: Callable[[str], Awaitable[Row | None]]) -> None:
        self._read = read
        self._names: Sequence[str] = ()
        self._readings: dict[str, _Reading] = {}
        self._listing: Listing | None = None
        self._on_screen: dict[str, None] = {}  # those due to be read, as a queue with no repeats
        self._task: asyncio.Task[None] | None = None
        self._started = self._last_request = self._rested = -math.inf

    def follow(self, names: Sequence[str]) -> None:
        """Takes note that somebody is watching, and of the experiments that there are now."""
        if _now() > self._last_request + _FORGOTTEN_SECONDS:
            self._readings, self._listing = {}, None
        self._last_request = _now()
        if names != self._names:
            self._names, self._listing = names, None
            self._readings = {n: self._readings[n] for n in names if n in self._readings}

    def listing(self) -> Listing:
        if self._listing is None:
            known = self._readings
            rows = (known[name].row if name in known else Row(name) for name in self._names)
            self._listing = Listing(filter(None, rows))
        return self._listing

    async def refresh(self, on_screen: Iterable[str]) -> None:
        """Has these rows read ahead of the rest, and waits a moment if reading has just begun."""
        now = _now()
        self._on_screen |= {name: None for name in on_screen if self._fresh_until(name) <= now}
        if self._task is None or self._task.done():
            self._task, self._started = asyncio.create_task(self._read_all_due()), now
        if (patience := self._started + _PATIENCE_SECONDS - now) > 0:
            await asyncio.wait([self._task], timeout=patience)

    async def _read_all_due(self) -> None:
        """Rows on a screen take turns with the others, so that neither kind can starve."""
        overdue = self._overdue()
        with suppress(BanditError):  # Redis is away; the next request starts again
            while (self._on_screen or overdue) and self._is_watched():
                if self._on_screen:
                    await self._read_if_due(next(iter(self._on_screen)))
                if overdue:
                    await self._read_if_due(overdue.pop())
                    overdue = overdue or self._overdue()
        self._on_screen.clear()

    def _overdue(self) -> list[str]:
        """The names whose rows are due to be read again, the most overdue last."""
        slack = max(len(self._names) / _REREADS_PER_SECOND - _FRESH_SECONDS, 0)
        limit = _now() - slack
        names = [name for name in self._names if self._fresh_until(name) <= limit]
        return sorted(names, key=self._fresh_until)[::-1]

    async def _read_if_due(self, name: str) -> None:
        if self._fresh_until(name) <= _now():
            allowance = _BURST_SECONDS / _BUSY_SHARE
            await asyncio.sleep(self._rested - allowance - _now())
            began = _now()
            row = await self._read(name)
            ended = _now()
            self._rested = max(self._rested, began) + (ended - began) / _BUSY_SHARE
            kept = max(_FRESH_SECONDS, (ended - began) * _KEPT_PER_SECOND_SPENT)
            self._readings[name], self._listing = _Reading(row, ended + kept), None
        self._on_screen.pop(name, None)

    def _fresh_until(self, name: str) -> float:
        return self._readings[name].fresh_until if name in self._readings else -math.inf

    def _is_watched(self) -> bool:
        return _now() < self._last_request + _WATCHED_SECONDS


def _now() -> float:
    return asyncio.get_running_loop().time()
