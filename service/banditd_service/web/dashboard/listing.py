"""The list of experiments: its rows, their order and filters, and the pace of reading them."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

from banditd_service.app.audits import TOPICS, by_topic
from banditd_service.domain.audit import Audit, WarningKind
from banditd_service.domain.errors import BanditError
from banditd_service.domain.experiment import State
from banditd_service.domain.history import Snapshot

# These do not put a winner or a lift in doubt.
MILD_WARNINGS = {WarningKind.DRIFT, WarningKind.POLICY_ADVICE}

UNREADABLE = "unreadable"
_ANY_WARNING = "any"

_BUSY_SHARE = 0.2  # of the time, at most
_BURST_SECONDS = 0.5  # of reading without a rest, which is enough for a short list
_PATIENCE_SECONDS = 1.0  # then a page takes the rows as they are
_WATCHED_SECONDS = 10.0  # after a request; an open page asks every 3 s
_FRESH_SECONDS = 5.0
_KEPT_PER_SECOND_SPENT = 50  # so a row that is costly to read stays fresh for longer
_REREADS_PER_SECOND = 20  # of rows that are on nobody's screen
_FORGOTTEN_SECONDS = 600.0  # without a viewer; rows so old would mislead


class Row(NamedTuple):
    """An experiment in the list. Until it has been read, it has only its name."""

    name: str
    state: str = ""  # a State, or UNREADABLE
    problem: str = ""  # why it is unreadable
    time_ms: int | None = None  # of its audit, from which the rest comes
    arms: int = 0
    rounds: int = 0
    leader: str = ""
    has_won: bool = False
    concluded_on: str = ""
    warnings: tuple[str, ...] = ()  # their topics, the serious ones first
    traffic_share: float = 1.0

    @classmethod
    def of(cls, snapshot: Snapshot, audit: Audit) -> Self:
        experiment = snapshot.experiment
        topics = dict.fromkeys(topic for topic, _ in by_topic(audit))
        return cls(
            experiment.name,
            experiment.state,
            time_ms=snapshot.now_ms,
            arms=len(experiment.active_arms),
            rounds=audit.rounds,
            leader=audit.leader,
            has_won=bool(audit.winner) and not audit.step.doubts_winner,
            concluded_on=experiment.winner if experiment.state is State.CONCLUDED else "",
            warnings=tuple(sorted(topics, key=lambda topic: topic in MILD_WARNINGS)),
            traffic_share=experiment.traffic_share,
        )

    def passes(self, state: str, warning: str) -> bool:
        """An empty filter lets every row through."""
        has_warning = self.warnings if warning == _ANY_WARNING else warning in ("", *self.warnings)
        return state in ("", self.state) and bool(has_warning)

    def place(self) -> tuple[int, str]:
        """What needs attention comes first, and then they go by name."""
        is_running = self.state == State.RUNNING
        most_urgent_first = [
            self.state == UNREADABLE,
            self.state == State.CONCLUDED and WarningKind.HARMFUL_ARM in self.warnings,
            is_running and not MILD_WARNINGS.issuperset(self.warnings),
            is_running and self.has_won,
            self.state == State.PAUSED,
            is_running and bool(self.warnings),
            is_running,
            self.state == "",
            self.state == State.CONCLUDED,
        ]
        return most_urgent_first.index(True), self.name


class Overview(NamedTuple):
    """What a page says of the whole list."""

    total: int
    unread: int
    states: dict[str, int]  # by the value of the filter, like the warnings
    warnings: dict[str, int]
    oldest_ms: int | None


class Listing:
    """Every experiment's row, in order."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = sorted(rows, key=Row.place)
        states = Counter(row.state for row in self.rows)
        warnings = Counter(topic for row in self.rows for topic in row.warnings)
        warnings[_ANY_WARNING] = sum(bool(row.warnings) for row in self.rows)
        self.overview = Overview(
            total=len(self.rows),
            unread=states[""],
            states={state: states[state] for state in (*State, UNREADABLE)},
            warnings={topic: warnings[topic] for topic in (_ANY_WARNING, *TOPICS)},
            oldest_ms=oldest_ms(self.rows),
        )


def oldest_ms(rows: Iterable[Row]) -> int | None:
    return min((row.time_ms for row in rows if row.time_ms is not None), default=None)


class _Reading(NamedTuple):
    row: Row | None  # None if the experiment is gone
    fresh_until: float


class Survey:
    """Keeps a row for every experiment, at a pace that no number of viewers can raise.

    Each row costs an audit. So one task reads them in turn, with rests between, and only while
    somebody is watching. A page shows what has been read so far.
    """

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

    def outdate(self, name: str) -> None:
        if name in self._readings:
            self._readings[name] = self._readings[name]._replace(fresh_until=-math.inf)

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
            # A leaky bucket: `_rested` is when the rest that all reading so far has earned ends.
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
