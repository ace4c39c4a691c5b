"""What an audit is asked and what it answers, in reward units. The proto describes each field.

These classes have no slots, since slots double the time to pickle 10,000 arms.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from banditd_service.domain import checks
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.experiment import DEFAULT_CONFIDENCE, Experiment, WinnerBasis


class Standard(NamedTuple):
    """What a winner has to meet."""

    confidence: float = DEFAULT_CONFIDENCE
    tolerance: float = 0.0


@dataclass(frozen=True)
class AuditOptions:
    confidence: float | None = None
    tolerance: float = 0.0
    true_means: Mapping[str, float] = field(default_factory=dict)  # empty when not given
    include_timeline: bool = False
    include_pending: bool = False

    def __post_init__(self) -> None:
        if self.confidence is not None:
            checks.check_confidence("confidence", self.confidence)
        checks.check_number("tolerance", self.tolerance, 0)

    def standard_for(self, experiment: Experiment) -> Standard:
        """The experiment's own rule, unless a confidence or a tolerance is given."""
        rule = experiment.auto_conclude
        if rule and self.confidence is None and not self.tolerance:
            return Standard(rule.confidence, rule.tolerance)
        return Standard(self.confidence or DEFAULT_CONFIDENCE, self.tolerance)

    def check_against(self, experiment: Experiment) -> None:
        """True means, if given, cover exactly the experiment's arms and lie in its range."""
        if not self.true_means:
            return
        rewards = experiment.rewards
        for name, mean in self.true_means.items():
            experiment.find_arm("a key of true_means", name)
            checks.check_number(f"true_means[{quote(name)}]", mean, rewards.low, rewards.high)
        for arm in experiment.arms:
            if arm.name not in self.true_means:
                raise InvalidField(
                    f"true_means lacks {quote(arm.name)}; give every arm a mean, retired ones too"
                )


class WarningKind(StrEnum):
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


@dataclass(frozen=True)
class Estimate:
    """A figure with its interval. With `sigma`, an end that cannot be given is infinite."""

    estimate: float = 0.0
    lower: float = 0.0
    upper: float = 0.0

    def __neg__(self) -> "Estimate":
        return Estimate(-self.estimate, -self.upper, -self.lower)

    def __mul__(self, scale: float) -> "Estimate":
        return Estimate(self.estimate * scale, self.lower * scale, self.upper * scale)


@dataclass(frozen=True)
class MetricAudit:
    name: str
    mean: float
    observations: int
    clipped: int
    difference: Estimate | None = None
    lift: Estimate | None = None


@dataclass(frozen=True)
class ArmAudit:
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


@dataclass(frozen=True)
class SegmentArmAudit:
    name: str
    pulls: int
    difference: Estimate | None = None
    lift: Estimate | None = None


@dataclass(frozen=True)
class SegmentAudit:
    attribute: str
    value: str
    pulls: int
    favourite: str
    arms: tuple[SegmentArmAudit, ...]


@dataclass(frozen=True)
class Bounds:
    problem_dependent: float | None = None
    problem_independent: float | None = None
    lai_robbins: float | None = None
    note: str = ""


class Action(StrEnum):
    """What the dashboard can do to an experiment."""

    PAUSE = "pause"
    RESUME = "resume"
    SHARE = "share"
    RETIRE = "retire"
    CONCLUDE = "conclude"
    REOPEN = "reopen"


class Step(NamedTuple):
    """What to do next, in a sentence and, if one of the actions does it, as that."""

    text: str = ""
    action: Action | None = None
    arm: str = ""  # to act on
    doubts_winner: bool = False  # it speaks against giving everyone the winner


@dataclass(frozen=True)
class AuditWarning:
    kind: WarningKind
    arm: str
    holds_winner_back: bool
    happened: str
    step: Step
    message: str  # what happened, then the step


class Harm(NamedTuple):
    """An arm is clearly worse than the control on a guardrail, by over its margin."""

    arm: str
    metric: str
    may_be_sales: bool  # its reward is up by as much, and selling more brings more refunds
    is_pardoned: bool  # it was retired for this metric before, and the owner brought it back

    @property
    def calls_for_retiring(self) -> bool:
        return not (self.may_be_sales or self.is_pardoned)


@dataclass(frozen=True)
class TimelinePoint:
    time_ms: int
    rounds: int
    pulls: Mapping[str, int]
    regret: Estimate
    even_split_regret: Estimate
    bounds: Bounds


@dataclass(frozen=True)
class Audit:
    rounds: int
    confidence: float
    leader: str
    arms: tuple[ArmAudit, ...]
    regret: Estimate
    gain: Estimate
    true_regret: float | None
    bounds: Bounds
    timeline: tuple[TimelinePoint, ...]
    segments: tuple[SegmentAudit, ...]
    harms: tuple[Harm, ...]  # not in the proto, which has their warnings
    past_harms: tuple[Harm, ...] = ()  # those of retired arms
    unmatched_reports: int = 0
    # The judgement, which is made from the figures above.
    warnings: tuple[AuditWarning, ...] = ()
    winner: str = ""
    winner_basis: WinnerBasis | None = None
    decisions_needed: int | None = None
    step: Step = Step()  # noqa: RUF009 (a tuple)
    grounds: str = ""  # how the leader stands
    verdict: str = ""  # the step, then the grounds
