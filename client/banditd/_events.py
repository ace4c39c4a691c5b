"""An experiment's log, and its history of changes. The proto file describes every field."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from banditd._decisions import Reason


class ChangeKind(StrEnum):
    """What a change did."""

    CREATED = "created"
    UPDATED = "updated"
    ARM_ADDED = "arm_added"
    ARM_RETIRED = "arm_retired"
    PAUSED = "paused"
    RESUMED = "resumed"
    CONCLUDED = "concluded"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class FieldChange:
    """What a change did to one field, in words. A value that is unset is empty."""

    name: str
    before: str
    after: str


@dataclass(frozen=True, slots=True)
class Change:
    """One entry of an experiment's history. The name in `actor` is the caller's own claim."""

    time: datetime
    kind: ChangeKind
    actor: str
    fields: tuple[FieldChange, ...]


@dataclass(frozen=True, slots=True)
class MetricCounts:
    """One arm's counts for one metric."""

    name: str
    observations: int
    sum: float
    clipped: int


@dataclass(frozen=True, slots=True)
class ArmCounts:
    """One arm's counts at one place in the log."""

    name: str
    retired: bool
    pulls: int
    observations: int
    reward_sum: float
    cancelled: int = 0
    clipped: int = 0
    metrics: tuple[MetricCounts, ...] = ()


@dataclass(frozen=True, slots=True)
class LogEvent:
    """Any event. One of a kind that this client does not know comes as a plain LogEvent."""

    cursor: str
    time: datetime


@dataclass(frozen=True, slots=True)
class Checkpoint(LogEvent):
    """The counts where the retained log starts."""

    rounds: int
    arms: tuple[ArmCounts, ...]
    model: str = ""


@dataclass(frozen=True, slots=True)
class LoggedDecision(LogEvent):
    """A decision that counted as a pull. `decision_id` equals its `Decision.id`."""

    round: int
    arm: str
    reason: Reason
    propensity: float | None
    decision_id: str
    exclude_arms: tuple[str, ...] = ()
    context: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class LoggedReport:
    """What was sent, where that was summed or clipped, and the sum that it was added to."""

    value: float
    earlier_sum: float | None
    event_hash: str


@dataclass(frozen=True, slots=True)
class LoggedReward(LogEvent):
    """What the decision of this round is now worth. Under a sum it replaces an earlier figure."""

    round: int
    arm: str
    reward: float
    report: LoggedReport | None = None
    decision_time: datetime | None = None
    context: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class LoggedMetric(LogEvent):
    """As LoggedReward, for a metric."""

    round: int
    arm: str
    metric: str
    value: float
    report: LoggedReport | None


@dataclass(frozen=True, slots=True)
class LoggedCancel(LogEvent):
    """The decision of this round stopped being a pull."""

    round: int
    arm: str
    decision_time: datetime | None = None
    context: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class LoggedChange(LogEvent):
    """A change to the experiment."""

    kind: ChangeKind
    arm: str
    note: str
    model: str = ""


@dataclass(frozen=True, slots=True)
class Totals(LogEvent):
    """The stored counts as of the last event."""

    rounds: int
    arms: tuple[ArmCounts, ...]
    model: str = ""
