"""Settings into protobuf messages, and messages into the dataclasses with the same field names."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from functools import cache
from operator import attrgetter, methodcaller
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from google.protobuf.duration_pb2 import Duration

from banditd import _arguments, _events, _experiments
from banditd._errors import invalid
from banditd._experiments import Arm, Metric, Prior
from banditd.v1 import banditd_pb2 as pb

T = TypeVar("T")
E = TypeVar("E", bound=StrEnum)

_MAX_LINKED = 1000
_EVENTS: dict[str, type[_events.LogEvent]] = {
    "checkpoint": _events.Checkpoint,
    "decision": _events.LoggedDecision,
    "reward": _events.LoggedReward,
    "metric": _events.LoggedMetric,
    "cancel": _events.LoggedCancel,
    "change": _events.LoggedChange,
    "totals": _events.Totals,
}


def encode_experiment(name: str, settings: Mapping[str, object]) -> pb.Experiment:
    """An Experiment with the settings that are not None."""
    return pb.Experiment(
        name=_arguments.name("name", name), **_fields(pb.Experiment.DESCRIPTOR, settings)
    )


def encode_update(name: str, changes: Mapping[str, Any], stored: pb.Experiment) -> pb.Experiment:
    """`changes` is by the paths of the mask. `stored` gives what they leave out."""
    settings = dict(changes)
    payloads, weights = settings["arms"] or {}, settings.pop("arms.weight") or {}
    payload_of = {arm.name: arm.payload for arm in stored.arms} | dict(payloads)
    weight_of = {arm.name: arm.weight for arm in stored.arms} | dict(weights)
    settings["arms"] = [
        Arm(
            arm,
            payload_of.get(arm, ""),
            weight=_arguments.number("A weight", weight_of.get(arm, 1)),
        )
        for arm in {**payloads, **weights}
    ]
    known = [metric.name for metric in stored.metrics]
    settings["metrics"] = [one for one in settings.get("metrics") or () if one not in known]
    return encode_experiment(name, settings)


def encode_link(unit: object, alias: object, experiments: object) -> pb.LinkUnitsRequest:
    request = pb.LinkUnitsRequest(
        unit=_arguments.identifier("unit", unit), alias=_arguments.identifier("alias", alias)
    )
    if experiments is not None:
        listed = _arguments.listed("experiments", experiments)
        request.experiments.extend(_arguments.name("An experiment", one) for one in listed)
        # The service would read an empty list as all of them.
        if not 0 < len(request.experiments) <= _MAX_LINKED:
            raise invalid(f"Give 1 to {_MAX_LINKED:,} experiments, or None for all.")
    return request


def encode_arm(value: object) -> pb.Arm:
    if isinstance(value, str):
        value = Arm(value)
    if not isinstance(value, Arm):
        raise _arguments.wrong_type("An arm", "a name or an Arm", value)
    if not isinstance(value.prior, Prior | None):
        raise _arguments.wrong_type("An arm's prior", "a Prior", value.prior)
    return pb.Arm(
        name=_arguments.text("An arm's name", value.name),
        payload=_arguments.text("An arm's payload", value.payload),
        retired=_arguments.flag("retired", value.retired),
        **_fields(pb.Arm.DESCRIPTOR, {"prior": value.prior, "weight": value.weight}),
    )


def encode_means(value: object) -> dict[str, float]:
    if not isinstance(value, Mapping):
        raise _arguments.wrong_type("true_means", "a mapping from arm to mean", value)
    return {
        _arguments.text("An arm's name", name): _arguments.number("A true mean", mean)
        for name, mean in value.items()
    }


def _fields(message: Any, values: Mapping[str, object]) -> dict[str, Any]:
    declared = message.fields_by_name
    return {
        name: _field(declared[name], value) for name, value in values.items() if value is not None
    }


def _field(field: Any, value: object) -> object:
    """A setting's value, by the type that the proto file gives it."""
    if field.name == "arms":
        return _arms(value)
    if field.name == "metrics":
        return [_metric(field, one) for one in _arguments.listed("metrics", value)]
    if field.name in ("half_life", "log_retention") and value is False:
        return None
    if field.name == "segment_by":
        # Their order is part of the definition, and a set's differs from one process to the next.
        names = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [_arguments.text(field.name, one) for one in _arguments.listed(field.name, names)]
    if field.enum_type:
        return _member(field, value)
    if field.message_type is Duration.DESCRIPTOR:
        return _arguments.duration(field.name, value)
    if field.message_type:
        return _group(field, value)
    check = {field.TYPE_STRING: _arguments.text, field.TYPE_BOOL: _arguments.flag}
    return check.get(field.type, _arguments.number)(field.name, value)


def _arms(value: object) -> list[pb.Arm]:
    if isinstance(value, Mapping):
        return [encode_arm(Arm(name, payload)) for name, payload in value.items()]
    # The order of arms matters, and a set's differs from one process to the next.
    expected = "a list, or a mapping from name to payload"
    if isinstance(value, set | frozenset):
        raise _arguments.wrong_type("arms", expected, value)
    return [encode_arm(one) for one in _arguments.listed("arms", value, expected)]


def _metric(field: Any, value: object) -> dict[str, Any] | None:
    if not isinstance(value, str | Metric):
        raise _arguments.wrong_type("A metric", "a name or a Metric", value)
    return _group(field, Metric(value) if isinstance(value, str) else value)


def _member(field: Any, value: object) -> int:
    """An enum's number, from its name in any case and with hyphens or underscores."""
    numbers = {_spelling(name): number for name, number in _numbers(field.enum_type).items()}
    name = _arguments.name(field.name, value)
    if _spelling(name) not in numbers:
        raise invalid(f"{field.name} is {name!r}. Choose one of {', '.join(numbers)}.")
    return numbers[_spelling(name)]


def _spelling(name: str) -> str:
    return name.lower().replace("_", "-")


def _group(field: Any, value: object) -> dict[str, Any] | None:
    """A message of settings, such as AutoConclude. True is one with the defaults."""
    if isinstance(value, bool):
        return {} if value else None
    kind = getattr(_experiments, field.message_type.name)
    if not isinstance(value, kind):
        raise _arguments.wrong_type(field.name, f"an {kind.__name__}, True or False", value)
    return _fields(
        field.message_type, {part.name: getattr(value, part.name) for part in fields(kind)}
    )


def decode(kind: Callable[..., T], message: Any) -> T:
    return kind(**_read(kind, message))


def decode_event(experiment: str, event: pb.LogEvent) -> _events.LogEvent:
    kind, values = _read_event(event)
    if "decision_id" in values:
        values["decision_id"] = _arguments.qualify(experiment, values["decision_id"])
    return kind(**values)


def decode_events(experiment: str, log: pb.LogColumns) -> Iterator[_events.LogEvent]:
    """Each event is a template, with its own fields filled in from the columns."""
    templates = [_read_event(template) for template in log.templates]
    own = log.cursors, log.times_ms, log.rounds, log.values, log.decision_ids
    for index, cursor, ms, round_, value, wire_id in zip(log.template_indexes, *own, strict=True):
        kind, values = templates[index]
        values["cursor"], values["time"] = cursor, datetime.fromtimestamp(ms / 1000, UTC)
        if "round" in values:
            values["round"] = round_
        if "context" in values:  # no two events share a dict
            values["context"] = values["context"].copy()
        if "decision_id" in values:
            values["decision_id"] = _arguments.qualify(experiment, wire_id)
        elif "reward" in values:
            values["reward"] = value
        elif "value" in values:
            values["value"] = value
        yield kind(**values)


def _read_event(event: pb.LogEvent) -> tuple[type[_events.LogEvent], dict[str, Any]]:
    values = _read(_events.LogEvent, event)
    which = event.WhichOneof("event")
    if which is None or which not in _EVENTS:
        return _events.LogEvent, values
    return _EVENTS[which], values | _read(_EVENTS[which], getattr(event, which))


def _read(kind: Any, message: Any) -> dict[str, Any]:
    """The values of those fields of the dataclass `kind` that the message has."""
    return {name: read(message) for name, read in _readers(kind, message.DESCRIPTOR)}


def enum_reader(kind: type[E], descriptor: Any) -> Callable[[int], E]:
    """Gives the member for a number on the wire; UNKNOWN for any other, as from a newer server."""
    named = ((number, kind.__members__.get(name)) for name, number in _numbers(descriptor).items())
    known = {number: member for number, member in named if member}
    return defaultdict(lambda: kind["UNKNOWN"], known).__getitem__


def _numbers(enum: Any) -> dict[str, int]:
    """By name, without the prefix that all of an enum's names have."""
    unspecified, *values = enum.values
    prefix = unspecified.name.removesuffix("UNSPECIFIED")
    return {value.name.removeprefix(prefix): value.number for value in values}


@cache
def _readers(kind: Any, descriptor: Any) -> list[tuple[str, Callable[[Any], Any]]]:
    descriptors = descriptor.fields_by_name
    return [
        (field.name, _field_reader(field.type, descriptors[field.name], field.default))
        for field in fields(kind)
        if field.name in descriptors
    ]


def _field_reader(hint: Any, field: Any, default: object) -> Callable[[Any], Any]:
    get = attrgetter(field.name)
    if get_origin(hint) is dict:
        return lambda message: dict(sorted(found.items())) if (found := get(message)) else {}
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
    if field.has_presence and isinstance(default, float):  # such as a weight, which is never 0
        return lambda message: get(message) if message.HasField(field.name) else default
    convert = _converter(hint, field)
    return (lambda message: convert(get(message))) if field.enum_type or field.message_type else get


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
