"""Experiments for a terminal."""

from datetime import timedelta

from banditd import Experiment, State
from banditd_service.cli.output import print_facts, print_json, print_table, say
from banditd_service.domain.checks import describe_duration

_PAYLOAD_SHOWN = 60


def print_change(experiment: Experiment, as_json: bool, sentence: str) -> None:
    if as_json:
        print_json(experiment)
    else:
        say(sentence)


def state_of(experiment: Experiment) -> str:
    if experiment.state is State.CONCLUDED:
        return f"concluded on {experiment.winner}"
    return "unreadable" if experiment.state is State.UNKNOWN else experiment.state


def print_experiment(experiment: Experiment) -> None:
    alpha = "" if experiment.alpha is None else f" (alpha {experiment.alpha:g})"
    if experiment.sigma is None:
        rewards = f"{experiment.reward_min:g} to {experiment.reward_max:g}"
    else:
        rewards = f"unbounded with sigma {experiment.sigma:g}"
    rule = experiment.auto_conclude
    print_facts(
        {
            "experiment": experiment.name,
            "state": state_of(experiment),
            "policy": f"{experiment.policy}{alpha}",
            "rewards": f"{rewards}, by default {experiment.default_reward:g}",
            "reward window": _span(experiment.reward_window),
            "unit ttl": _span(experiment.unit_ttl),
            "log retention": _span(experiment.log_retention),
            "uniform share": f"{experiment.uniform_share:g}",
            "auto conclude": (
                f"at confidence {rule.confidence:g}, tolerance {rule.tolerance:g}, "
                f"after {_span(rule.min_duration)}"
                if rule
                else "off"
            ),
            "created": f"{experiment.create_time:%Y-%m-%d %H:%M:%S} UTC",
            "etag": experiment.etag,
        }
    )
    say()
    rows = []
    for arm in experiment.arms:
        roles = {
            "control": arm.name == experiment.control,
            "winner": arm.name == experiment.winner,
            "retired": arm.retired,
        }
        cut = "…" if len(arm.payload) > _PAYLOAD_SHOWN else ""
        status = ", ".join(role for role, has in roles.items() if has)
        rows.append((arm.name, status or "active", arm.payload[:_PAYLOAD_SHOWN] + cut))
    print_table(("arm", "status", "payload"), rows, text_columns=3)


def _span(value: timedelta | float | None) -> str:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value or 0
    return describe_duration(round(seconds * 1000))
