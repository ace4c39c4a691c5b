"""What the log holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from banditd_service.domain.traffic import Decision

AUTOMATIC = "automatic"  # the note of a conclusion that the service drew by itself


class ChangeKind(StrEnum):
    CREATED = "created"
    UPDATED = "updated"
    ARM_ADDED = "arm_added"
    ARM_RETIRED = "arm_retired"
    PAUSED = "paused"
    RESUMED = "resumed"
    CONCLUDED = "concluded"


@dataclass(frozen=True, slots=True)
class Change:
    kind: ChangeKind
    arm: str = ""
    note: str = ""
    model: str = ""  # if it changes how arms are chosen; see stats/verification/handover.py


@dataclass(frozen=True, slots=True)
class Workings:
    """How a report that was summed, clipped or a second one came to its decision's worth."""

    value: float  # as it was sent
    earlier_sum: float | None = None  # of the earlier reports, before it is cut to the range
    event_hash: str = ""  # keyed, of its id


class Origin(NamedTuple):
    """When and for whom a decision was made. Its later events have it where a model needs it."""

    time_ms: int
    context: Mapping[str, str]


class Reward(NamedTuple):
    """What a decision is worth after a report, of its reward or of a metric."""

    round: int
    arm: str
    value: float
    metric: str = ""
    workings: Workings | None = None
    origin: Origin | None = None


@dataclass(frozen=True, slots=True)
class Cancelled:
    round: int
    arm: str
    origin: Origin | None = None


@dataclass(frozen=True, slots=True)
class MetricCounts:
    name: str
    observations: int = 0
    sum: float = 0.0
    clipped: int = 0


@dataclass(frozen=True, slots=True)
class ArmCounts:
    name: str
    retired: bool = False
    pulls: int = 0
    observations: int = 0
    reward_sum: float = 0.0
    cancelled: int = 0
    clipped: int = 0
    metrics: tuple[MetricCounts, ...] = ()  # those that have had a report


@dataclass(frozen=True, slots=True)
class Counts:
    rounds: int
    arms: tuple[ArmCounts, ...]
    model: str = ""  # see stats/verification/handover.py


class Checkpoint(Counts):
    """The counts where the retained log starts."""


class Totals(Counts):
    """The counts where an export ends."""


Body = Decision | Reward | Cancelled | Change | Counts


class Event(NamedTuple):
    cursor: str
    time_ms: int
    body: Body
