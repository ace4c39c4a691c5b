"""Experiments to and from their messages."""

from typing import Any

from google.protobuf.duration_pb2 import Duration

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.definition import define
from banditd_service.domain.errors import InvalidField
from banditd_service.domain.experiment import (
    DEFAULT_CONFIDENCE,
    Arm,
    AutoConclude,
    Experiment,
    Policy,
)
from banditd_service.domain.lifecycle import Update
from banditd_service.rpc.enums import POLICIES, STATES

_POLICY_OF = {pb.POLICY_UNSPECIFIED: Policy.UCB1} | {wire: p for p, wire in POLICIES.items()}
_NUMBERS = ("alpha", "reward_min", "reward_max", "sigma", "default_reward")


def read_experiment(message: pb.Experiment) -> Experiment:
    if message.policy not in _POLICY_OF:
        names = ", ".join(pb.Policy.Name(wire) for wire in POLICIES.values())
        raise InvalidField(f"policy is {message.policy}; use one of {names}")
    return define(
        message.name,
        [read_arm(arm) for arm in message.arms],
        control=message.control,
        policy=_POLICY_OF[message.policy],
        reward_window_ms=_milliseconds(message, "reward_window"),
        unit_ttl_ms=_milliseconds(message, "unit_ttl"),
        log_retention_ms=_milliseconds(message, "log_retention"),
        uniform_share=message.uniform_share,
        auto_conclude=_read_auto_conclude(message),
        **{field: _optional(message, field) for field in _NUMBERS},
    )


def read_update(request: pb.UpdateExperimentRequest) -> Update:
    message = request.experiment
    return Update(
        mask=list(request.update_mask.paths),
        etag=message.etag,
        arms=[read_arm(arm) for arm in message.arms],
        control=message.control,
        uniform_share=message.uniform_share,
        auto_conclude=_read_auto_conclude(message),
        log_retention_ms=_milliseconds(message, "log_retention"),
    )


def read_arm(message: pb.Arm) -> Arm:
    return Arm(message.name, message.payload, message.retired)


def _read_auto_conclude(message: pb.Experiment) -> AutoConclude | None:
    if not message.HasField("auto_conclude"):
        return None
    rule = message.auto_conclude
    return AutoConclude(
        confidence=rule.confidence if rule.HasField("confidence") else DEFAULT_CONFIDENCE,
        tolerance=rule.tolerance,
        min_duration_ms=_milliseconds(rule, "min_duration") or 0,
    )


def _optional(message: Any, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None


def _milliseconds(message: pb.Experiment | pb.AutoConclude, field: str) -> int | None:
    duration: Duration | None = _optional(message, field)
    return None if duration is None else duration.seconds * 1000 + duration.nanos // 1_000_000


def write_experiment(experiment: Experiment) -> pb.Experiment:
    rewards = experiment.rewards
    bounded = rewards.sigma is None
    message = pb.Experiment(
        name=experiment.name,
        arms=[pb.Arm(name=a.name, payload=a.payload, retired=a.retired) for a in experiment.arms],
        control=experiment.control,
        policy=POLICIES[experiment.policy],
        alpha=experiment.alpha,
        reward_min=rewards.low if bounded else None,
        reward_max=rewards.high if bounded else None,
        sigma=rewards.sigma,
        default_reward=rewards.default,
        uniform_share=experiment.uniform_share,
        state=STATES[experiment.state],
        winner=experiment.winner,
        etag=experiment.etag,
    )
    message.reward_window.FromMilliseconds(experiment.reward_window_ms)
    message.unit_ttl.FromMilliseconds(experiment.unit_ttl_ms)
    message.log_retention.FromMilliseconds(experiment.log_retention_ms)
    message.create_time.FromMilliseconds(experiment.create_time_ms)
    if rule := experiment.auto_conclude:
        message.auto_conclude.confidence = rule.confidence
        message.auto_conclude.tolerance = rule.tolerance
        message.auto_conclude.min_duration.FromMilliseconds(rule.min_duration_ms)
    return message
