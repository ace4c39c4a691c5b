"""Turns the arguments of management calls into protobuf messages."""

from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf.duration_pb2 import Duration

from banditd import _checks
from banditd._errors import invalid
from banditd._experiments import Arm, AutoConclude, Policy
from banditd.v1 import banditd_pb2 as pb

_POLICIES = {
    policy.value: pb.Policy.Value(f"POLICY_{policy.name}")
    for policy in Policy
    if policy is not Policy.UNKNOWN
}


def experiment(name: str, **settings: object) -> pb.Experiment:
    """An Experiment with the settings that are not None."""
    return pb.Experiment(name=_checks.name("name", name), **_fields(settings))


def arm(value: object) -> pb.Arm:
    if isinstance(value, str):
        value = Arm(value)
    if not isinstance(value, Arm):
        raise _checks.wrong_type("An arm", "a name or an Arm", value)
    return pb.Arm(
        name=_checks.text("An arm's name", value.name),
        payload=_checks.text("An arm's payload", value.payload),
        retired=_checks.flag("retired", value.retired),
    )


def means(value: object) -> dict[str, float]:
    if not isinstance(value, Mapping):
        raise _checks.wrong_type("true_means", "a mapping from arm to mean", value)
    return {
        _checks.text("An arm's name", name): _checks.number("A true mean", mean)
        for name, mean in value.items()
    }


def _fields(settings: Mapping[str, object]) -> dict[str, Any]:
    return {field: _field(field, value) for field, value in settings.items() if value is not None}


def _field(field: str, value: object) -> object:
    match field:
        case "arms":
            return _arms(value)
        case "control":
            return _checks.text(field, value)
        case "policy":
            return _policy(value)
        case "auto_conclude":
            return _auto_conclude(value)
        case "reward_window" | "unit_ttl" | "log_retention" | "min_duration":
            duration = Duration()
            duration.FromTimedelta(_checks.duration(field, value))
            return duration
        case _:
            return _checks.number(field, value)


def _arms(value: object) -> list[pb.Arm]:
    if isinstance(value, Mapping):
        return [arm(Arm(name, payload)) for name, payload in value.items()]
    # The order of arms matters, and a set's differs from one process to the next.
    if isinstance(value, str | set | frozenset) or not isinstance(value, Iterable):
        raise _checks.wrong_type("arms", "a list, or a mapping from name to payload", value)
    return [arm(one) for one in value]


def _policy(value: object) -> int:
    name = _checks.name("policy", value)
    policy = _POLICIES.get(name.lower().replace("_", "-"))
    if policy is None:
        raise invalid(f"policy is {name!r}. Choose one of {', '.join(_POLICIES)}.")
    return policy


def _auto_conclude(value: object) -> pb.AutoConclude | None:
    if isinstance(value, bool):
        return pb.AutoConclude() if value else None
    if not isinstance(value, AutoConclude):
        raise _checks.wrong_type("auto_conclude", "an AutoConclude, True or False", value)
    rule = {
        "confidence": value.confidence,
        "tolerance": value.tolerance,
        "min_duration": value.min_duration,
    }
    return pb.AutoConclude(**_fields(rule))
