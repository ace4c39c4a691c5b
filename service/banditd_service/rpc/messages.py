"""Protobuf messages to and from domain values, by the names of their fields."""

from collections.abc import Callable, Container, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from operator import attrgetter
from typing import Any, TypeVar

from google.protobuf.message import Message
from google.rpc import code_pb2, error_details_pb2, status_pb2

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain import kinds, limits
from banditd_service.domain.audit import AuditOptions
from banditd_service.domain.definition import define
from banditd_service.domain.errors import BanditError, InvalidField, cut
from banditd_service.domain.experiment import Arm, Experiment
from banditd_service.domain.lifecycle import Update
from banditd_service.domain.settings import settings_of
from banditd_service.domain.traffic import Outcome, Reason
from banditd_service.stats.policies import DEFAULT_POLICY, POLICIES

M = TypeVar("M", bound=Message)

_TIMES = ("google.protobuf.Duration", "google.protobuf.Timestamp")
_ITEM_MESSAGE_BYTES = limits.MAX_ITEM_ERROR_BYTES - 50  # the rest is its reason and framing
# A gRPC status travels in a header, twice and escaped, and clients refuse headers over 8 KiB.
_STATUS_MESSAGE_BYTES = 1200


def read_experiment(message: pb.Experiment) -> Experiment:
    return define(**_settings(Experiment, message))


def read_update(request: pb.UpdateExperimentRequest) -> Update:
    mask = list(dict.fromkeys(request.update_mask.paths))
    update = Update(mask, {})  # checks the mask
    return replace(update, settings=_settings(Experiment, request.experiment, update.named))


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
    pairs = ((each, descriptor.fields_by_name[each.name]) for each in settings_of(of))
    return [(s.name, s.attribute, field.has_presence, _reader(s.kind, field)) for s, field in pairs]


def _reader(kind: kinds.Kind, field: Any) -> Callable[[Any], Any] | None:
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


def write(message_type: type[M], value: object) -> M:
    """The value has an attribute for each field: with `_ms` for a time, and an enum by its name.
    Or it is a dict of some of the fields."""
    return message_type(**_fields(message_type.DESCRIPTOR, value))


def _fields(descriptor: Any, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        writers = {name: _writer(descriptor.fields_by_name[name]) for name in value}
        return {name: each(value[name]) if each else value[name] for name, each in writers.items()}
    names, read, converters = _plan(descriptor, value.__class__)
    values = dict(zip(names, read(value), strict=True))
    for name, convert in converters:
        if values[name] is not None:
            values[name] = convert(values[name])
    return values


@cache
def _plan(descriptor: Any, kind: Any) -> tuple[list[str], Any, list[tuple[str, Any]]]:
    attributes = {each.name.removesuffix("_ms"): each.name for each in fields(kind)}
    names = [field.name for field in descriptor.fields]
    converters = [(f.name, convert) for f in descriptor.fields if (convert := _writer(f))]
    return names, attrgetter(*(attributes[name] for name in names)), converters


def _writer(field: Any) -> Callable[[Any], Any] | None:
    nested = field.message_type
    if field.enum_type:
        return lambda member: _number(field.enum_type, member)
    if not nested or nested.GetOptions().map_entry:
        return None
    if nested.full_name in _TIMES:
        return lambda ms: {"seconds": ms // 1000, "nanos": ms % 1000 * 1_000_000}
    if field.is_repeated:
        return lambda values: [_fields(nested, value) for value in values]
    return lambda value: _fields(nested, value)


def _number(enum: Any, member: Any) -> Any:
    prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    return enum.values_by_name[prefix + member.name.upper()].number


# Decisions and rewards come by the million, so they are written by hand.
REASONS = {reason: _number(pb.Reason.DESCRIPTOR, reason) for reason in Reason}
OUTCOMES = {outcome: _number(pb.Outcome.DESCRIPTOR, outcome) for outcome in Outcome}


def write_status(error: BanditError) -> Any:
    """A google.rpc.Status, for a call that fails whole."""
    status = status_pb2.Status(code=code_pb2.Code.Value(error.code), message=status_message(error))
    status.details.add().Pack(error_info(error.reason))
    return status


def status_message(error: BanditError) -> str:
    return cut(str(error), _STATUS_MESSAGE_BYTES)


def error_info(reason: str) -> Any:
    return error_details_pb2.ErrorInfo(reason=reason, domain="banditd")


def write_item_error(error: BanditError) -> pb.Error:
    message = cut(str(error), _ITEM_MESSAGE_BYTES)
    return pb.Error(code=code_pb2.Code.Value(error.code), reason=error.reason, message=message)
