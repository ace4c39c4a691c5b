"""A definition as it is stored. The names here are part of the storage format."""

import json
from enum import StrEnum
from typing import Any, TypeVar

from banditd_service.domain.errors import FormatTooNew
from banditd_service.domain.events import Change, ChangeKind
from banditd_service.domain.experiment import (
    Arm,
    ArmChange,
    AutoConclude,
    Experiment,
    Policy,
    Rewards,
    State,
)

E = TypeVar("E", bound=StrEnum)


def _dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def encode_settings(experiment: Experiment) -> str:
    return _dump(_settings(experiment))


def _settings(experiment: Experiment) -> dict[str, object]:
    rewards, rule = experiment.rewards, experiment.auto_conclude
    return {
        "control": experiment.control,
        "policy": experiment.policy,
        "alpha": experiment.alpha,
        "rewards": [rewards.low, rewards.high, rewards.default, rewards.sigma],
        "reward_window_ms": experiment.reward_window_ms,
        "unit_ttl_ms": experiment.unit_ttl_ms,
        "log_retention_ms": experiment.log_retention_ms,
        "uniform_share": experiment.uniform_share,
        "auto_conclude": rule and [rule.confidence, rule.tolerance, rule.min_duration_ms],
        "state": experiment.state,
        "winner": experiment.winner,
    }


def encode_arms(experiment: Experiment) -> str:
    """Apart from the settings, so that a listing need not read megabytes."""
    return _dump(
        {
            "arms": [[arm.name, arm.payload, arm.retired] for arm in experiment.arms],
            "changes": [[change.arm + 1, change.active] for change in experiment.arm_changes],
        }
    )


def encode_origin(experiment: Experiment) -> str:
    return f"{encode_settings(experiment)}\n{encode_arms(experiment)}"


def decode_origin(name: str, text: str) -> Experiment:
    settings, arms = text.split("\n")
    return decode_experiment(name, "", "0", settings, arms)


def decode_experiment(
    name: str, etag: str, created: str, settings_text: str, arms_text: str = "{}"
) -> Experiment:
    settings: dict[str, Any] = json.loads(settings_text)
    arms: dict[str, Any] = json.loads(arms_text)
    rule = settings["auto_conclude"]
    experiment = Experiment(
        name=name,
        arms=tuple(Arm(*arm) for arm in arms.get("arms", ())),
        control=settings["control"],
        policy=_known(Policy, settings["policy"]),
        alpha=settings["alpha"],
        rewards=Rewards(*settings["rewards"]),
        reward_window_ms=settings["reward_window_ms"],
        unit_ttl_ms=settings["unit_ttl_ms"],
        log_retention_ms=settings["log_retention_ms"],
        uniform_share=settings["uniform_share"],
        auto_conclude=rule and AutoConclude(*rule),
        state=_known(State, settings["state"]),
        winner=settings["winner"],
        create_time_ms=int(created),
        etag=etag,
        arm_changes=tuple(ArmChange(arm - 1, active) for arm, active in arms.get("changes", ())),
    )
    if settings.keys() != _settings(experiment).keys():  # a change here would drop the others
        raise _too_new()
    return experiment


def _known(kind: type[E], value: str) -> E:
    try:
        return kind(value)
    except ValueError:
        raise _too_new() from None


def _too_new() -> FormatTooNew:
    return FormatTooNew("the experiment uses a feature of a later release; upgrade this replica")


def encode_change(change: Change) -> str:
    return _dump([change.kind, change.arm, change.note])


def decode_change(text: str) -> Change:
    kind, arm, note = json.loads(text)
    return Change(_known(ChangeKind, kind), arm, note)
