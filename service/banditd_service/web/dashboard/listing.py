"""The list of experiments: its rows, their order and its filters."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from banditd_service.domain.audit import Audit, WarningKind
from banditd_service.domain.experiment import State
from banditd_service.domain.history import Snapshot
from banditd_service.web.topics import TOPICS, by_topic

# These do not put a winner or a lift in doubt.
MILD_WARNINGS = {WarningKind.DRIFT, WarningKind.POLICY_ADVICE}

_UNREADABLE = "unreadable"
_ANY_WARNING = "any"


class _Attention(IntEnum):
    """Most urgent first."""

    UNREADABLE = auto()
    SERIOUS_WARNING = auto()
    WINNER = auto()
    PAUSED = auto()
    MILD_WARNING = auto()
    RUNNING = auto()
    UNREAD = auto()
    CONCLUDED = auto()


@dataclass(frozen=True, slots=True)
class Summary:
    time_ms: int
    state: State
    arms: int
    rounds: int
    leader: str
    has_won: bool
    concluded_on: str
    warnings: tuple[str, ...]  # their topics, the serious ones first


@dataclass(frozen=True, slots=True)
class Row:
    """It has a summary or a problem, or neither until the experiment has been read."""

    name: str
    summary: Summary | None = None
    problem: str = ""

    @property
    def state(self) -> str:
        """The value of the `state` filter that finds it."""
        if self.summary:
            return self.summary.state
        return _UNREADABLE if self.problem else ""

    @property
    def warnings(self) -> tuple[str, ...]:
        """The values of the `warning` filter that find it."""
        kinds = self.summary.warnings if self.summary else ()
        return (_ANY_WARNING, *kinds) if kinds else ()


class Listing:
    """Every experiment, with what needs attention first, and then by name."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = sorted(rows, key=lambda row: (_attention(row), row.name))
        states = Counter(row.state for row in self.rows)
        warnings = Counter(kind for row in self.rows for kind in row.warnings)
        self.unread = states[""]
        self.states = {state: states[state] for state in (*State, _UNREADABLE)}
        self.warnings = {kind: warnings[kind] for kind in (_ANY_WARNING, *TOPICS)}
        self.oldest_ms = oldest_ms(self.rows)

    def having(self, state: str, warning: str) -> Sequence[Row]:
        """An empty filter lets every row through."""
        rows = self.rows
        if state:
            rows = [row for row in rows if row.state == state]
        if warning:
            rows = [row for row in rows if warning in row.warnings]
        return rows


def summarize(snapshot: Snapshot, audit: Audit) -> Summary:
    experiment = snapshot.experiment
    topics = dict.fromkeys(topic for topic, _ in by_topic(audit))
    return Summary(
        time_ms=snapshot.now_ms,
        state=experiment.state,
        arms=len(experiment.active_arms),
        rounds=audit.rounds,
        leader=audit.leader,
        has_won=bool(audit.winner),
        concluded_on=experiment.winner if experiment.state is State.CONCLUDED else "",
        warnings=tuple(sorted(topics, key=lambda topic: topic in MILD_WARNINGS)),
    )


def oldest_ms(rows: Iterable[Row]) -> int | None:
    return min((row.summary.time_ms for row in rows if row.summary), default=None)


def _attention(row: Row) -> _Attention:
    summary = row.summary
    if summary is None:
        return _Attention.UNREADABLE if row.problem else _Attention.UNREAD
    if summary.state is not State.RUNNING:
        return _Attention.PAUSED if summary.state is State.PAUSED else _Attention.CONCLUDED
    if not MILD_WARNINGS.issuperset(summary.warnings):
        return _Attention.SERIOUS_WARNING
    if summary.has_won:
        return _Attention.WINNER
    return _Attention.MILD_WARNING if summary.warnings else _Attention.RUNNING
