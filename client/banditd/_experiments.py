"""An experiment's definition and state. The proto file describes every field."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Literal, TypeAlias, TypedDict

from banditd._audits import WinnerBasis

Duration: TypeAlias = timedelta | float | str  # a number is seconds, and text is such as "1h"


class Policy(StrEnum):
    """How the next arm is chosen."""

    UCB1 = "ucb1"
    KL_UCB = "kl-ucb"
    IMED = "imed"
    THOMPSON = "thompson"
    TOP_TWO = "top-two"
    BAYES_UCB = "bayes-ucb"
    UNKNOWN = "unknown"


class State(StrEnum):
    """Where an experiment stands. A listing has UNKNOWN for one that cannot be read."""

    RUNNING = "running"
    PAUSED = "paused"
    CONCLUDED = "concluded"
    UNKNOWN = "unknown"


class Aggregation(StrEnum):
    """What a decision with several reports is worth."""

    FIRST = "first"
    SUM = "sum"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Metric:
    """A side outcome, which is compared but steers no traffic. An arm that clearly harms a
    guardrail is retired."""

    name: str
    _: KW_ONLY
    min: float = 0.0
    max: float = 1.0
    aggregation: Aggregation | str = Aggregation.FIRST
    clip: bool = False
    ignore_missing: bool = False
    lower_is_better: bool = False
    guardrail: bool = False
    margin: float = 0.05
    per_reward: bool = False
    event: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Prior:
    """What the policy believes of an arm before any traffic: so many pulls, with this mean."""

    pulls: float
    mean: float


@dataclass(frozen=True, slots=True)
class Arm:
    """One variant. Its payload is returned with every decision for it. Only the service sets
    `retired_for`, to the guardrail that it retired the arm for harming."""

    name: str
    payload: str = ""
    retired: bool = False
    prior: Prior | None = None
    retired_for: str = ""
    weight: float = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class AutoConclude:
    """Concludes an experiment once it has a winner.

    By default that takes a confidence of 0.95 and, if the experiment has a uniform share, the basis
    "randomized". Without one the basis is "adaptive".
    """

    confidence: float | None = None
    tolerance: float = 0.0
    min_duration: Duration | None = None
    basis: WinnerBasis | str | None = None

    def __eq__(self, other: object) -> bool:
        """A rule that names no basis equals itself as it comes back with a uniform share."""
        return self._key() == other._key() if isinstance(other, AutoConclude) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        basis = self.basis or WinnerBasis.RANDOMIZED
        return self.confidence, self.tolerance, self.min_duration, basis


@dataclass(frozen=True, slots=True)
class Experiment:
    """An experiment with every default filled in. In a listing it has no arms."""

    name: str
    arms: tuple[Arm, ...]
    control: str
    policy: Policy
    alpha: float | None
    reward_min: float | None
    reward_max: float | None
    sigma: float | None
    default_reward: float | None
    reward_window: timedelta
    unit_ttl: timedelta
    log_retention: timedelta | None
    uniform_share: float
    auto_conclude: AutoConclude | None
    state: State
    winner: str
    create_time: datetime
    etag: str
    aggregation: Aggregation = Aggregation.FIRST
    clip: bool = False
    ignore_missing: bool = False
    metrics: tuple[Metric, ...] = ()
    segment_by: tuple[str, ...] = ()
    half_life: timedelta | None = None
    description: str = ""
    defaults_version: int = 0
    reward_event: str = ""
    traffic_share: float = 1.0


class ChangeableSettings(TypedDict, total=False):
    """The keyword arguments of `update`."""

    description: str | None
    control: str | None
    policy: Policy | str
    alpha: float | None
    half_life: Duration | Literal[False] | None
    uniform_share: float | None
    traffic_share: float | None
    auto_conclude: AutoConclude | bool | None
    log_retention: Duration | Literal[False] | None
    metrics: Sequence[Metric | str] | None


class Settings(ChangeableSettings, total=False):
    """The keyword arguments of `create`."""

    reward_min: float | None
    reward_max: float | None
    sigma: float | None
    default_reward: float | None
    reward_window: Duration | None
    unit_ttl: Duration | None
    aggregation: Aggregation | str | None
    clip: bool | None
    ignore_missing: bool | None
    segment_by: Sequence[str] | None
    reward_event: str | None
