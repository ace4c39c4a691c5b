"""Turns protobuf messages into the dataclasses that have the same field names."""

from collections.abc import Callable
from dataclasses import fields
from datetime import UTC, timedelta
from enum import StrEnum
from functools import cache
from operator import attrgetter, methodcaller
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from banditd import _events
from banditd.v1 import banditd_pb2 as pb

T = TypeVar("T")
E = TypeVar("E", bound=StrEnum)

_EVENTS: dict[str | None, type[_events.LogEvent]] = {
    "checkpoint": _events.Checkpoint,
    "decision": _events.LoggedDecision,
    "reward": _events.LoggedReward,
    "metric": _events.LoggedMetric,
    "cancel": _events.LoggedCancel,
    "change": _events.LoggedChange,
    "totals": _events.Totals,
}


def decode(kind: Callable[..., T], message: Any, **given: object) -> T:
    """Builds a `kind` from the message, but for the fields that are given."""
    read = {name: reader(message) for name, reader in _readers(kind, message.DESCRIPTOR)}
    return kind(**(read | given))


def decode_event(experiment: str, event: pb.LogEvent) -> _events.LogEvent:
    which = event.WhichOneof("event")
    if which is None or which not in _EVENTS:
        return decode(_events.LogEvent, event)
    given = {"cursor": event.cursor, "time": event.time.ToDatetime(UTC)}
    if which == "decision":
        given["decision_id"] = qualify(experiment, event.decision.decision_id)
    return decode(_EVENTS[which], getattr(event, which), **given)


def qualify(experiment: str, wire_id: str) -> str:
    """The client's decision id names its experiment, so that it is enough for a reward.

    No experiment's name holds a "~".
    """
    return f"{experiment}~{wire_id}"


def enum_reader(kind: type[E], descriptor: Any) -> Callable[[int], E]:
    """Reads an enum's number. A value from a newer server is UNKNOWN."""
    prefix = descriptor.values_by_number[0].name.removesuffix("UNSPECIFIED")
    unknown = kind["UNKNOWN"]
    members = {
        value.number: kind.__members__.get(value.name.removeprefix(prefix), unknown)
        for value in descriptor.values
    }
    return lambda number: members.get(number, unknown)


@cache
def _readers(kind: Any, descriptor: Any) -> list[tuple[str, Callable[[Any], Any]]]:
    descriptors = descriptor.fields_by_name
    return [
        (field.name, _field_reader(field.type, descriptors[field.name]))
        for field in fields(kind)
        if field.name in descriptors
    ]


def _field_reader(hint: Any, field: Any) -> Callable[[Any], Any]:
    get = attrgetter(field.name)
    if get_origin(hint) is dict:
        return lambda message: dict(sorted(get(message).items()))
    if get_origin(hint) is tuple:
        item = _converter(get_args(hint)[0], field)
        return lambda message: tuple(map(item, get(message)))
    if isinstance(hint, UnionType) and NoneType not in get_args(hint):
        hint = get_args(hint)[0]  # the rest are other ways to give it
    if isinstance(hint, UnionType):
        value = _converter(get_args(hint)[0], field)
        # An enum has no presence; its zero stands for None.
        is_set = methodcaller("HasField", field.name) if field.has_presence else get
        return lambda message: value(get(message)) if is_set(message) else None
    convert = _converter(hint, field)
    return lambda message: convert(get(message))


def _converter(hint: Any, field: Any) -> Callable[[Any], Any]:
    if field.enum_type:
        return enum_reader(hint, field.enum_type)
    if not field.message_type:
        return lambda scalar: scalar
    if field.message_type.full_name == "google.protobuf.Timestamp":
        return lambda timestamp: timestamp.ToDatetime(UTC)
    if hint is timedelta:
        return lambda duration: duration.ToTimedelta()
    return lambda message: decode(hint, message)
