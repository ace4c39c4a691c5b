"""Domain values as messages."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

from google.protobuf.message import Message

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.traffic import Outcome, Reason

M = TypeVar("M", bound=Message)

_TIMES = ("google.protobuf.Duration", "google.protobuf.Timestamp")


def write(message_type: type[M], value: object) -> M:
    """The value has an attribute for each field: with `_ms` for a time, and an enum by its name."""
    return message_type(**_fields(message_type.DESCRIPTOR, value))


def _fields(descriptor: Any, value: Any) -> dict[str, Any]:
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
    converters = [(f.name, convert) for f in descriptor.fields if (convert := _converter(f))]
    return names, attrgetter(*(attributes[name] for name in names)), converters


def _converter(field: Any) -> Callable[[Any], Any] | None:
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
