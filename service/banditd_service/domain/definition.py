"""From what a user asked for to a valid experiment: defaults, rules and differences."""

from collections.abc import Iterator, Sequence

from banditd_service.domain import checks, limits
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.experiment import Arm, AutoConclude, Experiment, Policy, Rewards

DEFAULT_LOG_RETENTION_MS = limits.DAY_MS


def define(
    name: str,
    arms: Sequence[Arm],
    *,
    control: str = "",
    policy: Policy = Policy.UCB1,
    alpha: float | None = None,
    reward_min: float | None = None,
    reward_max: float | None = None,
    sigma: float | None = None,
    default_reward: float | None = None,
    reward_window_ms: int | None = None,
    unit_ttl_ms: int | None = None,
    log_retention_ms: int | None = None,
    uniform_share: float = 0.0,
    auto_conclude: AutoConclude | None = None,
) -> Experiment:
    """A new experiment, checked, with the defaults in place of what is None."""
    if policy is Policy.UCB1:
        alpha = (2.0 if sigma is None else 6.0) if alpha is None else alpha
        checks.check_number("alpha", alpha, limits.MIN_SCALE)
    elif alpha is not None or sigma is not None:
        field = "sigma" if alpha is None else "alpha"
        raise InvalidField(f"{field} is set, but only UCB1 takes it; remove it or use UCB1")
    experiment = Experiment(
        name=name,
        arms=tuple(arms),
        control=control or (arms[0].name if arms else ""),
        policy=policy,
        alpha=alpha,
        rewards=_rewards(reward_min, reward_max, sigma, default_reward),
        reward_window_ms=limits.DAY_MS if reward_window_ms is None else reward_window_ms,
        unit_ttl_ms=limits.MAX_WINDOW_MS if unit_ttl_ms is None else unit_ttl_ms,
        log_retention_ms=DEFAULT_LOG_RETENTION_MS if log_retention_ms is None else log_retention_ms,
        uniform_share=uniform_share,
        auto_conclude=auto_conclude,
    )
    check_experiment(experiment)
    return experiment


def _rewards(
    low: float | None, high: float | None, sigma: float | None, default: float | None
) -> Rewards:
    if sigma is not None:
        if low is not None or high is not None:
            raise InvalidField("sigma is set beside reward_min or reward_max; give only one kind")
        checks.check_number("sigma", sigma, limits.MIN_SCALE)
        if default is None:
            raise InvalidField(
                "default_reward is missing; with sigma, say what an unreported decision is worth"
            )
        rewards = Rewards.unbounded(sigma, default)
    else:
        low, high = 0.0 if low is None else low, 1.0 if high is None else high
        checks.check_number("reward_min", low)
        checks.check_number("reward_max", high)
        if high - low < limits.MIN_SCALE:
            raise InvalidField(f"reward_max is {high!r}; make it greater than reward_min, {low!r}")
        rewards = Rewards(low, high, low if default is None else default)
    checks.check_number("default_reward", rewards.default, rewards.low, rewards.high)
    return rewards


def check_experiment(experiment: Experiment) -> None:
    """The rules that hold at creation and after every change."""
    checks.check_name("name", experiment.name)
    _check_arms(experiment.arms)
    if experiment.arms[experiment.find_arm("control", experiment.control)].retired:
        raise InvalidField(
            f"control is {quote(experiment.control)}, which is retired; name an active arm"
        )
    window, longest = experiment.reward_window_ms, limits.MAX_DURATION_MS
    checks.check_duration("reward_window", window, limits.MIN_WINDOW_MS, limits.MAX_WINDOW_MS)
    checks.check_duration("unit_ttl", experiment.unit_ttl_ms, window, longest)
    checks.check_duration("log_retention", experiment.log_retention_ms, 0, longest)
    checks.check_number("uniform_share", experiment.uniform_share, 0, 1)
    if rule := experiment.auto_conclude:
        checks.check_confidence("auto_conclude.confidence", rule.confidence)
        checks.check_number("auto_conclude.tolerance", rule.tolerance, 0)
        checks.check_duration("auto_conclude.min_duration", rule.min_duration_ms, 0, longest)
        if experiment.uniform_share == 0:
            raise InvalidField(
                "auto_conclude is on and uniform_share is 0; "
                "set a uniform share, such as 0.2, or switch auto_conclude off"
            )


def _check_arms(arms: Sequence[Arm]) -> None:
    if not limits.MIN_ARMS <= len(arms) <= limits.MAX_ARMS:
        raise InvalidField(
            f"arms has {len(arms):,}; give {limits.MIN_ARMS} to {limits.MAX_ARMS:,} arms"
        )
    seen = set()
    for index, arm in enumerate(arms):
        checks.check_arm_name(f"arms[{index}].name", arm.name)
        checks.check_size(f"arms[{index}].payload", arm.payload, limits.MAX_PAYLOAD_BYTES)
        if arm.name in seen:
            raise InvalidField(f"arms has {quote(arm.name)} twice; give each arm its own name")
        seen.add(arm.name)
    if (size := sum(arm.size for arm in arms)) > limits.MAX_EXPERIMENT_BYTES:
        raise InvalidField(
            f"arms has {size:,} bytes of names and payloads; "
            f"shorten them to at most {limits.MAX_EXPERIMENT_BYTES:,}"
        )


def first_difference(stored: Experiment, asked: Experiment) -> str | None:
    """The first way in which two definitions differ, in words."""
    for (field, ours), (_, theirs) in zip(_settings(stored), _settings(asked), strict=True):
        if ours != theirs:
            return f"{field} was {_show(ours)}, not {_show(theirs)}"
    return None


def _settings(experiment: Experiment) -> Iterator[tuple[str, object]]:
    """Every setting by its name in the API. One that decides which others exist comes first."""
    yield "the number of arms", len(experiment.arms)
    for index, arm in enumerate(experiment.arms):
        yield f"arms[{index}].name", arm.name
        yield f"arms[{index}].payload", arm.payload
        yield f"arms[{index}].retired", arm.retired
    yield "control", experiment.control
    yield "policy", experiment.policy.name
    yield "sigma", experiment.rewards.sigma
    yield "alpha", experiment.alpha
    yield "reward_min", experiment.rewards.low
    yield "reward_max", experiment.rewards.high
    yield "default_reward", experiment.rewards.default
    yield "reward_window", checks.describe_duration(experiment.reward_window_ms)
    yield "unit_ttl", checks.describe_duration(experiment.unit_ttl_ms)
    yield "log_retention", checks.describe_duration(experiment.log_retention_ms)
    yield "uniform_share", experiment.uniform_share
    yield "auto_conclude", "on" if experiment.auto_conclude else "off"
    if rule := experiment.auto_conclude:
        yield "auto_conclude.confidence", rule.confidence
        yield "auto_conclude.tolerance", rule.tolerance
        yield "auto_conclude.min_duration", checks.describe_duration(rule.min_duration_ms)


def _show(value: object) -> str:
    if value is None:
        return "unset"
    return quote(value) if isinstance(value, str) else repr(value)
