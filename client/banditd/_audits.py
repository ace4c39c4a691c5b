"""What an audit says. The proto file describes every field."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum


class WinnerBasis(StrEnum):
    """What a winner rests on: the uniform share alone, or all decisions."""

    RANDOMIZED = "randomized"
    ADAPTIVE = "adaptive"
    UNKNOWN = "unknown"


class WarningKind(StrEnum):
    """What an audit can warn of."""

    DRIFT = "drift"
    LATE_REWARDS = "late_rewards"
    SILENT_ARM = "silent_arm"
    REGRET_ABOVE_BOUND = "regret_above_bound"
    POLICY_ADVICE = "policy_advice"
    HARMFUL_ARM = "harmful_arm"
    REVERSAL = "reversal"
    ARM_EDITED = "arm_edited"
    NO_REWARDS = "no_rewards"
    UNKNOWN_UNITS = "unknown_units"
    GUARDRAIL = "guardrail"
    TOO_MANY_VALUES = "too_many_values"
    CATCHING_UP = "catching_up"
    UNEVEN_CANCELS = "uneven_cancels"
    LOCKSTEP = "lockstep"
    MISSING_IDS = "missing_ids"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Estimate:
    """A figure with its interval. With `sigma`, an end that cannot be given is infinite."""

    estimate: float
    lower: float
    upper: float


@dataclass(frozen=True, slots=True)
class MetricAudit:
    """One arm's mean on one metric, and how it compares with the control's."""

    name: str
    mean: float
    difference: Estimate | None
    lift: Estimate | None
    observations: int
    clipped: int


@dataclass(frozen=True, slots=True)
class ArmAudit:
    """One arm's counts, the interval for its true mean, and how it compares with the control."""

    name: str
    pulls: int
    observations: int
    pending: int
    mean: float
    estimate: float
    lower: float
    upper: float
    index: float | None
    gap: float
    pull_bound: float | None
    retired: bool
    difference: Estimate | None = None
    lift: Estimate | None = None
    metrics: tuple[MetricAudit, ...] = ()
    cancelled: int = 0
    clipped: int = 0


@dataclass(frozen=True, slots=True)
class SegmentArmAudit:
    """One arm within one segment, and how it compares with the control there."""

    name: str
    pulls: int
    difference: Estimate | None
    lift: Estimate | None


@dataclass(frozen=True, slots=True)
class SegmentAudit:
    """The decisions whose context had one value of one attribute."""

    attribute: str
    value: str
    pulls: int
    favourite: str
    arms: tuple[SegmentArmAudit, ...]


@dataclass(frozen=True, slots=True)
class Bounds:
    """What theory promises about expected regret. `note` says why a bound is missing."""

    problem_dependent: float | None
    problem_independent: float | None
    lai_robbins: float | None
    note: str


@dataclass(frozen=True, slots=True)
class AuditWarning:
    """Something that the experiment's owner should look at."""

    kind: WarningKind
    arm: str
    message: str
    holds_winner_back: bool = False


@dataclass(frozen=True, slots=True)
class TimelinePoint:
    """The experiment up to one moment. All figures are cumulative."""

    time: datetime
    rounds: int
    pulls: dict[str, int]
    regret: Estimate
    even_split_regret: Estimate
    bounds: Bounds


@dataclass(frozen=True, slots=True)
class Audit:
    """What an experiment has learnt, and at what cost. `winner` is empty until one is certain."""

    rounds: int
    winner: str
    winner_basis: WinnerBasis | None
    arms: tuple[ArmAudit, ...]
    regret: Estimate
    gain: Estimate
    true_regret: float | None
    bounds: Bounds
    warnings: tuple[AuditWarning, ...]
    timeline: tuple[TimelinePoint, ...]
    verdict: str
    leader: str
    confidence: float
    decisions_needed: int | None = None
    segments: tuple[SegmentAudit, ...] = ()
    unmatched_reports: int = 0
