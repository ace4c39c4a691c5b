"""Turns the arguments of management calls into protobuf messages."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from google.protobuf.duration_pb2 import Duration

from banditd import _experiments
from banditd._errors import invalid
from banditd._experiments import Arm, Metric, Prior
from banditd._messages import checks
from banditd.v1 import banditd_pb2 as pb


def experiment(name: str, settings: Mapping[str, object]) -> pb.Experiment:
    """An Experiment with the settings that are not None."""
    return pb.Experiment(
        name=checks.name("name", name), **_fields(pb.Experiment.DESCRIPTOR, settings)
    )


def arm(value: object) -> pb.Arm:
    if isinstance(value, str):
        value = Arm(value)
    if not isinstance(value, Arm):
        raise checks.wrong_type("An arm", "a name or an Arm", value)
    if not isinstance(value.prior, Prior | None):
        raise checks.wrong_type("An arm's prior", "a Prior", value.prior)
    return pb.Arm(
        name=checks.text("An arm's name", value.name),
        payload=checks.text("An arm's payload", value.payload),
        retired=checks.flag("retired", value.retired),
        **_fields(pb.Arm.DESCRIPTOR, {"prior": value.prior}),
    )


def means(value: object) -> dict[str, float]:
    if not isinstance(value, Mapping):
        raise checks.wrong_type("true_means", "a mapping from arm to mean", value)
    return {
        checks.text("An arm's name", name): checks.number("A true mean", mean)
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
        return [_metric(field, one) for one in checks.listed("metrics", value)]
    if field.name in ("half_life", "log_retention") and value is False:
        return None
    if field.name == "segment_by":
        # Their order is part of the definition, and a set's differs from one process to the next.
        names = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [checks.text(field.name, one) for one in checks.listed(field.name, names)]
    if field.enum_type:
        return _member(field, value)
    if field.message_type is Duration.DESCRIPTOR:
        duration = Duration()
        duration.FromTimedelta(checks.duration(field.name, value))
        return duration
    if field.message_type:
        return _group(field, value)
    check = {field.TYPE_STRING: checks.text, field.TYPE_BOOL: checks.flag}
    return check.get(field.type, checks.number)(field.name, value)


def _arms(value: object) -> list[pb.Arm]:
    if isinstance(value, Mapping):
        return [arm(Arm(name, payload)) for name, payload in value.items()]
    # The order of arms matters, and a set's differs from one process to the next.
    if isinstance(value, str | set | frozenset) or not isinstance(value, Iterable):
        raise checks.wrong_type("arms", "a list, or a mapping from name to payload", value)
    return [arm(one) for one in value]


def _metric(field: Any, value: object) -> dict[str, Any] | None:
    if not isinstance(value, str | Metric):
        raise checks.wrong_type("A metric", "a name or a Metric", value)
    return _group(field, Metric(value) if isinstance(value, str) else value)


def _member(field: Any, value: object) -> int:
    """An enum's number, from its name in any case and with hyphens or underscores."""
    unspecified, *known = field.enum_type.values
    prefix = unspecified.name.removesuffix("UNSPECIFIED")
    numbers: dict[str, int] = {
        _spelling(each.name.removeprefix(prefix)): each.number for each in known
    }
    name = checks.name(field.name, value)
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
        raise checks.wrong_type(field.name, f"an {kind.__name__}, True or False", value)
    return _fields(
        field.message_type, {part.name: getattr(value, part.name) for part in fields(kind)}
    )
