"""Experiments for a terminal."""

from datetime import timedelta
from typing import Any

from banditd import Arm, Experiment, State
from banditd_service.cli.output import MOST_ROWS, print_facts, print_rest, print_table, say
from banditd_service.domain import experiment as declared
from banditd_service.domain import kinds
from banditd_service.domain.changes import retirement
from banditd_service.domain.settings import settings_of
from banditd_service.stats.wording import describe_metric, percent, traits

EDIT_WARNING = (
    "A new payload discards the arm's comparisons so far, and any win that rests on them. "
    "To keep them, add a new arm instead."
)
IDLE_WEIGHTS_WARNING = (
    "The weights have no effect, since the uniform share is 0. "
    "To split all traffic by them, set it to 1."
)

_PAYLOAD_SHOWN = 60


def state_of(experiment: Experiment) -> str:
    if experiment.state is State.CONCLUDED:
        return f"concluded on {experiment.winner}"
    if experiment.state is State.RUNNING and (share := experiment.traffic_share) < 1:
        return f"running on {percent(share)} of traffic" if share else "running, enrolment stopped"
    return "unreadable" if experiment.state is State.UNKNOWN else experiment.state


def describe_weights(experiment: Experiment) -> dict[str, str]:
    """Each active arm's weight, if they differ."""
    weights = {arm.name: arm.weight for arm in experiment.arms if not arm.retired}
    if len(set(weights.values())) == 1:
        return {}
    total = sum(weights.values())
    return {
        arm: f"weight {weight:.15g} ({100 * weight / total:.4g}% of uniform draws)"
        for arm, weight in weights.items()
    }


def print_experiment(experiment: Experiment) -> None:
    alpha = "" if experiment.alpha is None else f" (alpha {experiment.alpha:g})"
    if experiment.sigma is None:
        rewards = [f"{experiment.reward_min:g} to {experiment.reward_max:g}"]
    else:
        rewards = [f"unbounded with sigma {experiment.sigma:g}"]
    if not experiment.ignore_missing:
        rewards.append(f"by default {experiment.default_reward:g}")
    facts: dict[str, object] = {
        "experiment": experiment.name,
        "description": " ".join(experiment.description.split()),
        "state": state_of(experiment),
        "policy": f"{experiment.policy}{alpha}",
        "rewards": ", ".join([*rewards, *traits(experiment)]),
    }
    for metric in experiment.metrics:
        facts[f"metric {metric.name}"] = describe_metric(metric)
    for each in settings_of(declared.Experiment):
        if each.name not in declared.HEADLINE_SETTINGS:
            facts[each.label] = _shown(each.kind, getattr(experiment, each.name))
    if experiment.traffic_share == 1:
        del facts["traffic share"]
    facts["created"] = f"{experiment.create_time:%Y-%m-%d %H:%M:%S} UTC"
    print_facts(facts | {"etag": experiment.etag})
    say()
    arms = list(experiment.arms)
    if len(arms) > MOST_ROWS:
        named = experiment.control, experiment.winner
        arms.sort(key=lambda arm: (arm.name not in named, arm.retired))
    weights = describe_weights(experiment)
    rows = [_arm_row(experiment, arm, weights.get(arm.name, "")) for arm in arms[:MOST_ROWS]]
    print_table(("arm", "status", "payload"), rows, text_columns=3)
    print_rest(len(arms) - MOST_ROWS, "more arm")
    if weights and not experiment.uniform_share:
        say(IDLE_WEIGHTS_WARNING, "yellow")


def _arm_row(experiment: Experiment, arm: Arm, weight: str) -> tuple[str, str, str]:
    roles = {
        "control": arm.name == experiment.control,
        "winner": arm.name == experiment.winner,
        retirement(arm.retired_for): arm.retired,
    }
    cut = "…" if len(arm.payload) > _PAYLOAD_SHOWN else ""
    status = ", ".join(role for role, has in roles.items() if has)
    prior = f"prior {_shown(kinds.Group(declared.Prior), arm.prior)}" if arm.prior else ""
    return (
        arm.name,
        ", ".join(filter(None, [status or "active", prior, weight])),
        arm.payload[:_PAYLOAD_SHOWN] + cut,
    )


def _shown(kind: kinds.Kind, value: Any) -> str:
    """Empty for a setting that does not apply."""
    if isinstance(kind, kinds.Group) and value:
        parts = settings_of(kind.of)
        return ", ".join(f"{p.label} {_shown(p.kind, getattr(value, p.name))}" for p in parts)
    if isinstance(value, timedelta):
        value = value // timedelta(milliseconds=1)
    return "" if value in (None, ()) and not isinstance(kind, kinds.Group) else kind.describe(value)
