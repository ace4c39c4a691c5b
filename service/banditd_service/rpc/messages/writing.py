"""Domain values as messages."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

from google.protobuf.message import Message

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.events import Cancelled, Change, Checkpoint, Event, Origin, Reward
from banditd_service.domain.traffic import Decision, Outcome, Reason
from banditd_service.pacing import paced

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
        return lambda values: [_fields(nested, value) for value in paced(values)]
    return lambda value: _fields(nested, value)


def _number(enum: Any, member: Any) -> Any:
    prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    return enum.values_by_name[prefix + member.name.upper()].number


# Decisions and rewards come by the million, so they are written by hand.
REASONS = {reason: _number(pb.Reason.DESCRIPTOR, reason) for reason in Reason}
OUTCOMES = {outcome: _number(pb.Outcome.DESCRIPTOR, outcome) for outcome in Outcome}


def write_events(events: Iterable[Event]) -> pb.ExportLogResponse:
    response = pb.ExportLogResponse()
    for cursor, time_ms, body in events:
        event = response.events.add(cursor=cursor)
        event.time.seconds, event.time.nanos = time_ms // 1000, time_ms % 1000 * 1_000_000
        if isinstance(body, Decision):
            decision = event.decision
            decision.round, decision.arm, decision.decision_id = body.round, body.arm.name, body.id
            decision.reason = REASONS[body.reason]
            if body.propensity is not None:
                decision.propensity = body.propensity
            if body.exclude_arms:
                decision.exclude_arms.extend(body.exclude_arms)
            if body.context:
                decision.context.update(body.context)
        elif isinstance(body, Reward):
            _write_report(event, body)
        elif isinstance(body, Cancelled):
            event.cancel.round, event.cancel.arm = body.round, body.arm
            _write_origin(event.cancel, body.origin)
        elif isinstance(body, Change):
            event.change.CopyFrom(write(pb.LoggedChange, body))
        else:
            counts = event.checkpoint if isinstance(body, Checkpoint) else event.totals
            counts.CopyFrom(write(pb.Counts, body))
    return response


def _write_report(event: pb.LogEvent, report: Reward) -> None:
    round_, arm, value, metric, workings, origin = report
    if metric:
        event.metric.round, event.metric.arm, event.metric.value = round_, arm, value
        event.metric.metric = metric
    else:
        event.reward.round, event.reward.arm, event.reward.reward = round_, arm, value
        _write_origin(event.reward, origin)
    if workings:
        logged = event.metric if metric else event.reward
        logged.report.SetInParent()
        logged.report.MergeFrom(write(pb.LoggedReport, workings))


def _write_origin(logged: pb.LoggedReward | pb.LoggedCancel, origin: Origin | None) -> None:
    if origin:
        logged.decision_time.FromMilliseconds(origin.time_ms)
        logged.context.update(origin.context)
