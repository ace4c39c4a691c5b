"""An experiment, with the one declaration of each of its settings. Times are in milliseconds.

These classes have no slots, since slots treble the time to pickle 10,000 arms.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, partial
from typing import Any

from banditd_service.domain import checks, kinds, limits
from banditd_service.domain.errors import InvalidField, WrongState, quote
from banditd_service.domain.rewards import Bounded, Measure, Rewards, SubGaussian
from banditd_service.domain.settings import setting

DEFAULT_CONFIDENCE = 0.95
DEFAULTS_VERSION = 2
# A display has words of its own for these, and lists any other setting by its label.
HEADLINE_SETTINGS = {
    *("name", "description", "arms", "control", "policy", "alpha"),
    *("sigma", "reward_min", "reward_max", "default_reward"),
    *("aggregation", "clip", "ignore_missing", "metrics"),
}


@dataclass(frozen=True)
class Policy:
    """What the service knows of a policy. Each declares itself, in stats/policies/."""

    name: str  # as stored; also that of its two files and, in capitals, of its value in the proto
    label: str  # for people
    # The settings of the kind Parameter that it takes, each with its default.
    parameters: Mapping[str, Callable[[Rewards], float]] = field(default_factory=dict, hash=False)
    needs_range: bool = True
    needs_spread: bool = False  # whether its view must say how noisy the rewards are
    is_random: bool = False
    tosses_coin: bool = False  # its only chance is a fair coin between two rankings

    @property
    def is_checkable(self) -> bool:
        """Whether a replay can tell its choices."""
        return self.tosses_coin or not self.is_random

    def __str__(self) -> str:
        """As users type it."""
        return self.name.replace("_", "-")


class State(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    CONCLUDED = "concluded"


class WinnerBasis(StrEnum):
    RANDOMIZED = "randomized"
    ADAPTIVE = "adaptive"


class Aggregation(StrEnum):
    FIRST = "first"
    SUM = "sum"


# The kind and help of three settings that the reward and each metric have alike.
_AGGREGATION = (
    kinds.Choice(Aggregation, unspecified=Aggregation.FIRST),
    "What a decision with several reports is worth.",
)
_CLIP = kinds.Flag(), "Count a report outside the range as the nearest end."
_IGNORE_MISSING = kinds.Flag(), "A decision with no report is no evidence."
_EVENT = kinds.Text(checks.check_event, "EVENT")
# Whoever tracks an event knows nothing of the experiments' ranges, and may track it many times.
AS_TRACKED: dict[str, Any] = {"aggregation": Aggregation.SUM, "clip": True}


@dataclass(frozen=True)
class Metric:
    name: str = setting(kinds.Text(checks.check_metric_name), "Unique in the experiment.")
    min: float = setting(kinds.Number(), "The least value.", default=0.0)
    max: float = setting(kinds.Number(), "The greatest value.", default=1.0)
    aggregation: Aggregation = setting(*_AGGREGATION, default=Aggregation.FIRST)
    clip: bool = setting(*_CLIP, default=False)
    ignore_missing: bool = setting(*_IGNORE_MISSING, default=False)
    lower_is_better: bool = setting(
        kinds.Flag(), "Less of it is better.", default=False, may_change=True
    )
    guardrail: bool = setting(
        kinds.Flag(), "An arm that harms it is retired.", default=False, may_change=True
    )
    margin: float = setting(
        kinds.Number(0),
        "The harm that a guardrail tolerates, as a share of the control's mean.",
        default=0.05,
        may_change=True,
    )
    per_reward: bool = setting(
        kinds.Flag(), "Average over the decisions that earned a reward.", default=False
    )
    event: str = setting(_EVENT, "The tracked event that feeds it.", default="")

    def __post_init__(self) -> None:
        if self.event:
            vars(self).update(AS_TRACKED)


@dataclass(frozen=True)
class Prior:
    pulls: float = setting(kinds.Number(1), "How many decisions the belief is worth.")
    mean: float = setting(kinds.Number(), "Their mean reward.")


@dataclass(frozen=True)
class Arm:
    name: str = setting(kinds.Text(checks.check_arm_name), "Unique in the experiment.")
    payload: str = setting(
        kinds.Text(partial(checks.check_size, most=limits.MAX_PAYLOAD_BYTES)),
        "Returned with the arm.",
        default="",
        may_change=True,
    )
    retired: bool = setting(kinds.Flag(), "A retired arm is never served.", default=False)
    prior: Prior | None = setting(
        kinds.Group(Prior), "What the policy believes before any traffic.", default=None
    )
    weight: float = setting(
        kinds.Number(limits.MIN_WEIGHT, limits.MAX_WEIGHT),
        "Its relative chance in a uniform draw.",
        default=1.0,
        may_change=True,
    )

    retired_for: str = ""  # the guardrail that it harmed, if the service retired it
    pardoned: tuple[str, ...] = ()  # the guardrails that it was retired for, and then brought back

    @property
    def size(self) -> int:
        return len(self.name.encode()) + len(self.payload.encode())


@dataclass(frozen=True)
class AutoConclude:
    confidence: float = setting(
        kinds.Confidence(), "How sure an automatic conclusion must be.", default=DEFAULT_CONFIDENCE
    )
    tolerance: float = setting(
        kinds.Number(0), "By how much its winner may trail the best arm.", default=0.0
    )
    min_duration_ms: int = setting(
        kinds.Duration(), "No automatic conclusion before this age.", default=0
    )
    # A request that names none gives None, which `complete` fills in by the uniform share.
    basis: WinnerBasis | None = setting(
        kinds.Choice(WinnerBasis),
        "Which decisions name the winner; without a uniform share, adaptive.",
        default=WinnerBasis.RANDOMIZED,
    )


@dataclass(frozen=True)
class ArmChange:
    """The arm at this index became active, or stopped being so."""

    arm: int
    active: bool


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Make one with `definition.define`, which derives the remaining defaults and checks it.

    Arms and metrics are only ever appended, so an index names one for the experiment's life.
    """

    name: str = setting(kinds.Text(checks.check_name), "The experiment.")
    description: str = setting(
        kinds.Text(partial(checks.check_size, most=limits.MAX_DESCRIPTION_BYTES)),
        "What is being tested, and why.",
        default="",
        may_change=True,
    )
    arms: tuple[Arm, ...] = setting(
        kinds.GroupList(Arm, limits.MIN_ARMS, limits.MAX_ARMS), "Two or more arms.", may_change=True
    )
    control: str = setting(
        kinds.Text(metavar="ARM"), "What everyone gets during a pause.", default="", may_change=True
    )
    policy: Policy = setting(kinds.PolicyChoice(), "How the next arm is chosen.", may_change=True)
    sigma: float | None = setting(
        kinds.Number(limits.MIN_SCALE), "The noise of unbounded rewards.", default=None
    )
    alpha: float | None = setting(
        kinds.Parameter(limits.MIN_SCALE, taken_by="UCB1"),
        "UCB1's exploration weight.",
        default=None,
        may_change=True,
    )
    reward_min: float | None = setting(
        kinds.Number(), "The least reward. Default: 0.", default=None
    )
    reward_max: float | None = setting(
        kinds.Number(), "The greatest reward. Default: 1.", default=None
    )
    default_reward: float | None = setting(kinds.Number(), "What no report is worth.", default=None)
    reward_window_ms: int = setting(
        kinds.Duration(limits.MIN_WINDOW_MS, limits.MAX_WINDOW_MS),
        "How long rewards count. Default: as long as units stick, up to 90d.",
        default=None,
    )
    unit_ttl_ms: int = setting(
        kinds.Duration("reward_window_ms"), "How long units stick.", default=limits.MAX_WINDOW_MS
    )
    log_retention_ms: int | None = setting(
        kinds.Duration(),
        "How long the log outlives the window; without it, the latest 5 million events are kept.",
        default=None,
        may_change=True,
    )
    uniform_share: float = setting(
        kinds.Number(0, 1),
        "The share of decisions that skip the policy and draw an arm by weight, 0 to 1. "
        "To launch to some visitors only, use --traffic-share.",
        default=0.0,
        may_change=True,
    )
    traffic_share: float = setting(
        kinds.Number(0, 1),
        "The share of units that enter, 0 to 1; the rest get the control. "
        "To split those who enter at random, use --uniform-share.",
        default=1.0,
        may_change=True,
    )
    auto_conclude: AutoConclude | None = setting(
        kinds.Group(AutoConclude),
        "Conclude once there is a winner.",
        default=None,
        may_change=True,
    )
    aggregation: Aggregation = setting(*_AGGREGATION, default=Aggregation.FIRST)
    clip: bool = setting(*_CLIP, default=False)
    ignore_missing: bool = setting(*_IGNORE_MISSING, default=False)
    reward_event: str = setting(
        _EVENT, "The tracked event that feeds the reward, summed and clipped.", default=""
    )
    metrics: tuple[Metric, ...] = setting(
        kinds.GroupList(Metric, 0, limits.MAX_METRICS),
        "A side outcome: its name and, after commas, any of event=EVENT, min=N, max=N, "
        "aggregation=sum, clip, ignore_missing, per_reward, lower_is_better, guardrail and "
        "margin=N.",
        default=(),
        may_change=True,
    )
    segment_by: tuple[str, ...] = setting(
        kinds.Names(limits.MAX_ATTRIBUTES),
        "An attribute of the context, for whose values the best arm is learnt.",
        default=(),
    )
    half_life_ms: int | None = setting(
        kinds.Duration(limits.MIN_HALF_LIFE_MS),
        "The age at which the policy gives a decision half its weight.",
        default=None,
        may_change=True,
    )

    state: State = State.RUNNING
    winner: str = ""
    create_time_ms: int = 0
    etag: str = ""
    # Stretch s is the time, with a fixed set of active arms, after the first s of these.
    arm_changes: tuple[ArmChange, ...] = ()
    had_half_life: bool = False  # until it was removed; what had faded by then stays faded
    defaults_version: int = DEFAULTS_VERSION  # of the defaults that it was made with
    # Of the settings whose default has changed between releases, those that `define` was not given.
    unstated: frozenset[str] = field(default=frozenset(), compare=False)

    @cached_property
    def rewards(self) -> Rewards:
        default = self.default_reward or 0.0
        if self.sigma is not None:
            return SubGaussian(self.sigma, default)
        return Bounded(self.reward_min or 0.0, self.reward_max or 0.0, default)

    @cached_property
    def measures(self) -> tuple[Measure, ...]:
        """The reward is measure 0, and the metrics follow it."""

        def rules(of: Experiment | Metric) -> tuple[bool, bool, bool]:
            return of.aggregation is Aggregation.SUM, of.clip, of.ignore_missing

        def of_metric(metric: Metric) -> Measure:
            rewards = Bounded(metric.min, metric.max, min(max(0.0, metric.min), metric.max))
            return Measure(rewards, *rules(metric), metric.name, metric.per_reward, metric.event)

        reward = Measure(self.rewards, *rules(self), event=self.reward_event)
        return reward, *map(of_metric, self.metrics)

    @cached_property
    def remembers_reports(self) -> bool:
        """Whether a decision's reports are kept in full, and not only as a bit for "rewarded"."""
        return self.aggregation is Aggregation.SUM or bool(self.metrics)

    @cached_property
    def counts_earners(self) -> bool:
        """Whether the decisions that earned a reward are counted, for a metric's mean over them."""
        return any(metric.per_reward for metric in self.metrics)

    @property
    def basis(self) -> WinnerBasis:
        """Which decisions are compared. Settling that in advance leaves one chance of error."""
        is_asked = self.auto_conclude and self.auto_conclude.basis is WinnerBasis.RANDOMIZED
        is_randomized = is_asked or self.uniform_share == 1 or self.segment_by
        return WinnerBasis.RANDOMIZED if is_randomized else WinnerBasis.ADAPTIVE

    @property
    def fades(self) -> bool:
        """Whether the model weighs decisions by their age, as it does after any half-life."""
        return self.had_half_life or self.half_life_ms is not None

    @property
    def weighs_origins(self) -> bool:
        """Whether the model depends on each decision's time or context. Its means are then not
        the ledger's, and Redis and numpy may round them differently.
        """
        return self.fades or bool(self.segment_by)

    @property
    def needs_spread(self) -> bool:
        return self.policy.needs_spread or bool(self.segment_by)

    @property
    def has_memory(self) -> bool:
        """Whether its model keeps state beside the ledger."""
        return self.fades or self.needs_spread

    @cached_property
    def has_priors(self) -> bool:
        return any(arm.prior for arm in self.arms)

    @cached_property
    def has_weights(self) -> bool:
        """Whether a uniform draw favours some of the active arms."""
        return len({self.arms[index].weight for index in self.active_arms}) > 1

    def find_measure(self, metric: str) -> int:
        """The number of the measure that a report names."""
        names = [each.metric for each in self.measures]
        if metric not in names:
            known = f"use one of {', '.join(names[1:])}, or " if self.metrics else ""
            raise InvalidField(
                f"metric is {quote(metric)}, which the experiment does not measure; "
                f"{known}add it to the experiment's metrics"
            )
        return names.index(metric)

    @cached_property
    def parameters(self) -> dict[str, float]:
        """The values of the policy's parameters."""
        return {name: getattr(self, name) for name in self.policy.parameters}

    @cached_property
    def arm_index(self) -> dict[str, int]:
        return {arm.name: index for index, arm in enumerate(self.arms)}

    @property
    def control_index(self) -> int:
        return self.arm_index[self.control]

    @cached_property
    def active_arms(self) -> tuple[int, ...]:
        return tuple(index for index, arm in enumerate(self.arms) if not arm.retired)

    def find_excluded(self, names: Sequence[str]) -> set[int]:
        """The active arms among those that a request names."""
        if len(names) > limits.MAX_EXCLUDED_ARMS:
            raise InvalidField(
                f"exclude_arms has too many; give at most {limits.MAX_EXCLUDED_ARMS:,}"
            )
        checks.check_size("exclude_arms", "".join(names), limits.MAX_EXCLUDED_BYTES)
        known = (self.arm_index[name] for name in names if name in self.arm_index)
        return {index for index in known if not self.arms[index].retired}

    def find_arm(self, field: str, name: str) -> int:
        """The index of the arm that a request's field names."""
        if name not in self.arm_index:
            raise InvalidField(f"{field} is {quote(name)}, which is no arm; {self.arm_hint()}")
        return self.arm_index[name]

    def find_active_arm(self, field: str, name: str) -> int:
        index = self.find_arm(field, name)
        if self.arms[index].retired:
            raise WrongState(
                f"{field} is {quote(name)}, which is retired; add it again or name an active arm"
            )
        return index

    def arm_hint(self) -> str:
        shown = ", ".join(quote(arm.name) for arm in self.arms[:4])
        return f"use one of {shown}{', …' if len(self.arms) > 4 else ''}"
