"""Reads the requests that define, change and audit experiments."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain import kinds, limits
from banditd_service.domain.audit import AuditOptions
from banditd_service.domain.definition import define
from banditd_service.domain.errors import InvalidField
from banditd_service.domain.experiment import Arm, Experiment
from banditd_service.domain.lifecycle import Update
from banditd_service.domain.settings import settings_of
from banditd_service.stats.policies import DEFAULT_POLICY, POLICIES


def read_experiment(message: pb.Experiment) -> Experiment:
    return define(**_settings(Experiment, message))


def read_update(request: pb.UpdateExperimentRequest) -> Update:
    mask = list(dict.fromkeys(request.update_mask.paths))
    update = Update(mask, {})  # checks the mask
    return replace(update, settings=_settings(Experiment, request.experiment, update.mask))


def read_arm(message: pb.Arm) -> Arm:
    return Arm(**_settings(Arm, message))


def read_audit_options(request: pb.AuditRegretRequest) -> AuditOptions:
    if (count := len(request.true_means)) > limits.MAX_ARMS:
        raise InvalidField(f"true_means has {count:,}; give one for each arm")
    return AuditOptions(
        confidence=request.confidence if request.HasField("confidence") else None,
        tolerance=request.tolerance,
        true_means=dict(request.true_means.items()),
        include_timeline=request.include_timeline,
        include_pending=request.include_pending,
    )


def _settings(of: type, message: Any, only: Container[str] | None = None) -> dict[str, Any]:
    """The message's settings by attribute, without the optional fields that are not set."""
    return {
        attribute: convert(getattr(message, name)) if convert else getattr(message, name)
        for name, attribute, is_optional, convert in _readers(of, message.DESCRIPTOR)
        if (only is None or name in only) and (not is_optional or message.HasField(name))
    }


@cache
def _readers(of: type, descriptor: Any) -> list[tuple[str, str, bool, Any]]:
    fields = descriptor.fields_by_name
    return [
        (
            each.name,
            each.attribute,
            fields[each.name].has_presence,
            _converter(each.kind, fields[each.name]),
        )
        for each in settings_of(of)
    ]


def _converter(kind: kinds.Kind, field: Any) -> Callable[[Any], Any] | None:
    match kind:
        case kinds.Names():
            return partial(_names, kind, field.name)
        case kinds.Duration():
            return lambda duration: duration.seconds * 1000 + duration.nanos // 1_000_000
        case kinds.Choice(members, unspecified):
            return lambda number: members.__members__.get(_enum_name(field, number), unspecified)
        case kinds.PolicyChoice():
            return lambda number: POLICIES[_enum_name(field, number).lower() or DEFAULT_POLICY.name]
        case kinds.Group(of):
            return lambda message: of(**_settings(of, message))
        case kinds.GroupList():
            return partial(_groups, kind, field.name)
    return None


def _names(kind: kinds.Names, name: str, names: Sequence[str]) -> tuple[str, ...]:
    kind.check(name, names, None)  # before they are read: a request has room for millions
    return tuple(names)


def _groups(kind: kinds.GroupList, name: str, messages: Sequence[Any]) -> tuple[Any, ...]:
    if len(messages) > kind.most:  # before they are read: a request has room for millions
        kind.check(name, messages, None)
    return tuple(kind.of(**_settings(kind.of, each)) for each in messages)


def _enum_name(field: Any, number: int) -> str:
    """The value's name without the enum's prefix. Empty if it is unspecified."""
    unspecified, *known = field.enum_type.values
    by_number = {value.number: value.name for value in known}
    if number and number not in by_number:
        raise InvalidField(f"{field.name} is {number}; use one of {', '.join(by_number.values())}")
    return str(by_number.get(number, "").removeprefix(unspecified.name.removesuffix("UNSPECIFIED")))
