"""What holds between an experiment's settings: derived defaults and rules."""

from contextlib import suppress
from dataclasses import MISSING, replace
from typing import Any

from banditd_service.domain import checks, limits
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.experiment import (
    AS_TRACKED,
    Aggregation,
    AutoConclude,
    Experiment,
    WinnerBasis,
)
from banditd_service.domain.settings import check_settings, settings_of

_SHARE_WITH_SEGMENTS = 0.05
# The defaults of `defaults_version` 1 that have changed since.
_FIRST_DEFAULTS: dict[str, Any] = dict.fromkeys(
    ("reward_window_ms", "log_retention_ms"), limits.DAY_MS
)


def define(**settings: Any) -> Experiment:
    """A new experiment, checked. The settings go by their attributes; the rest take defaults."""
    return complete(Experiment(**settings, unstated=frozenset(_FIRST_DEFAULTS.keys() - settings)))


def with_defaults_of(stored: Experiment, asked: Experiment) -> Experiment:
    """`asked` with an earlier release's defaults where `stored` has them, so that the two match."""
    if stored.defaults_version > 1:
        return asked
    kept = (each for each in asked.unstated if getattr(stored, each) == _FIRST_DEFAULTS[each])
    return replace(asked, **{each: _FIRST_DEFAULTS[each] for each in kept})


def complete(asked: Experiment) -> Experiment:
    """Fills in the defaults that depend on other settings, and checks the whole."""
    # The default reward's limits are known only below.
    check_settings(replace(asked, default_reward=None, reward_window_ms=_window_ms(asked)))
    experiment = _with_defaults(asked)
    if experiment.segment_by:
        _check_segments(experiment)
    _check_arms(experiment)
    _check_measures(experiment)
    rewards = experiment.rewards
    checks.check_number("default_reward", rewards.default, rewards.low, rewards.high)
    return replace(experiment, auto_conclude=_with_basis(experiment))


def as_stated(experiment: Experiment) -> Experiment:
    """Undoes `complete`: without the values that it would fill in."""
    derived = {}
    for each in settings_of(Experiment):
        if each.default not in (MISSING, getattr(experiment, each.attribute)):
            unstated = replace(experiment, **{each.attribute: each.default})
            with suppress(InvalidField):
                if _with_defaults(unstated) == experiment:
                    derived[each.attribute] = each.default
    return replace(experiment, **derived)


def _with_defaults(asked: Experiment) -> Experiment:
    """Unlike the checks, this does not go through the arms, so it is cheap to repeat."""
    if asked.reward_event:
        asked = replace(asked, **AS_TRACKED)
    control, window_ms = asked.control or asked.arms[0].name, _window_ms(asked)
    experiment = replace(
        asked, control=control, reward_window_ms=window_ms, **_reward_defaults(asked)
    )
    derived: dict[str, Any] = {
        name: default(experiment.rewards)
        for name, default in asked.policy.parameters.items()
        if getattr(asked, name) is None
    }
    if asked.segment_by and not asked.uniform_share:
        derived["uniform_share"] = _SHARE_WITH_SEGMENTS
    return replace(experiment, **derived)


def _window_ms(asked: Experiment) -> int:
    stated: int | None = asked.reward_window_ms
    longest = min(max(asked.unit_ttl_ms, limits.MIN_WINDOW_MS), limits.MAX_WINDOW_MS)
    return longest if stated is None else stated


def _with_basis(experiment: Experiment) -> AutoConclude | None:
    rule, has_share = experiment.auto_conclude, experiment.uniform_share > 0
    if rule and rule.basis is None:
        return replace(rule, basis=WinnerBasis.RANDOMIZED if has_share else WinnerBasis.ADAPTIVE)
    if rule and rule.basis is WinnerBasis.RANDOMIZED and not has_share:
        raise InvalidField(
            "auto_conclude.basis is randomized and uniform_share is 0; "
            "set a uniform share, such as 0.2, or make the basis adaptive"
        )
    return rule


def _reward_defaults(asked: Experiment) -> dict[str, Any]:
    low, high, default = asked.reward_min, asked.reward_max, asked.default_reward
    if asked.sigma is not None:
        if asked.policy.needs_range:
            raise InvalidField(
                "sigma is set, but only UCB1 takes it; use UCB1, or a range in a new experiment"
            )
        if low is not None or high is not None:
            raise InvalidField("sigma is set beside reward_min or reward_max; give only one kind")
        if asked.clip or asked.aggregation is Aggregation.SUM:
            wanted = "reward_event" if asked.reward_event else "clip" if asked.clip else "a sum"
            raise InvalidField(f"sigma is set, but {wanted} needs a range; give reward_max instead")
        if default is None and not asked.ignore_missing:
            raise InvalidField(
                "default_reward is missing; with sigma, say what an unreported decision is worth, "
                "or set ignore_missing"
            )
        return {}
    low, high = 0.0 if low is None else low, 1.0 if high is None else high
    if high - low < limits.MIN_SCALE:
        raise InvalidField(f"reward_max is {high!r}; make it greater than reward_min, {low!r}")
    if default is None:
        default = 0.0 if asked.aggregation is Aggregation.SUM else low
    return {"reward_min": low, "reward_max": high, "default_reward": default}


def _check_measures(experiment: Experiment) -> None:
    arms, metrics = len(experiment.arms), len(experiment.metrics)
    if arms * metrics > limits.MAX_METRICS_TIMES_ARMS:
        raise InvalidField(
            f"{metrics} metrics times {arms:,} arms is over {limits.MAX_METRICS_TIMES_ARMS:,}; "
            "use fewer of either"
        )
    for number, measure in enumerate(experiment.measures):
        low, high = measure.rewards.low, measure.rewards.high
        prefix = f"metrics[{number - 1}]." if number else ""
        if experiment.find_measure(measure.metric) != number:
            raise InvalidField(f"metrics has {quote(measure.metric)} twice; name each one once")
        if high - low < limits.MIN_SCALE:
            raise InvalidField(f"{prefix}max is {high!r}; make it greater than min, {low!r}")
        if measure.per_reward and measure.ignore_missing:
            raise InvalidField(
                f"{prefix}per_reward is set beside ignore_missing, which already leaves out the "
                "decisions with no report; remove one"
            )
        if measure.is_sum and not low <= 0 <= high:
            cause = "event" if number else "reward_event"
            cause = f"{cause} makes it a sum" if measure.event else "aggregation is sum"
            raise InvalidField(
                f"{prefix}{cause} and the range is {low:.15g} to {high:.15g}; "
                "make the range include 0"
            )


def _check_segments(experiment: Experiment) -> None:
    if experiment.sigma is not None:
        raise InvalidField("sigma is set, but segment_by needs a range; give reward_max instead")
    if (arms := len(experiment.arms)) > limits.MAX_ARMS_WITH_SEGMENTS:
        raise InvalidField(
            f"arms has {arms:,}; with segment_by give at most {limits.MAX_ARMS_WITH_SEGMENTS}"
        )
    if experiment.auto_conclude and experiment.uniform_share < 1:
        raise InvalidField(
            "auto_conclude is set beside segment_by, and one arm for everybody would end the "
            "personalising; remove it, or set uniform_share to 1 for an A/B test by segment"
        )


def _check_arms(experiment: Experiment) -> None:
    rewards = experiment.rewards
    for index, arm in enumerate(experiment.arms):
        if experiment.arm_index[arm.name] != index:
            raise InvalidField(f"arms has {quote(arm.name)} twice; give each arm its own name")
        if arm.prior:
            field = f"arms[{index}].prior.mean"
            checks.check_number(field, arm.prior.mean, rewards.low, rewards.high)
    if (size := sum(arm.size for arm in experiment.arms)) > limits.MAX_EXPERIMENT_BYTES:
        raise InvalidField(
            f"arms has {size:,} bytes of names and payloads; "
            f"shorten them to at most {limits.MAX_EXPERIMENT_BYTES:,}"
        )
    if experiment.arms[experiment.find_arm("control", experiment.control)].retired:
        raise InvalidField(
            f"control is {quote(experiment.control)}, which is retired; name an active arm"
        )
