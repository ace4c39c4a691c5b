"""JSON for the messages of single selections, rewards and cancels, which have none nested.

protobuf's own conversion would take a quarter of such a call's time. This gives the same results.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import Message

from banditd.v1 import banditd_pb2 as pb

M = TypeVar("M", bound=Message)

REQUESTS = (pb.SelectArmRequest, pb.ReportRewardRequest, pb.CancelDecisionRequest)
RESPONSES = (pb.SelectArmResponse, pb.ReportRewardResponse, pb.CancelDecisionResponse)

_SCALARS: dict[int, tuple[type, ...]] = {Field.TYPE_STRING: (str,), Field.TYPE_DOUBLE: (int, float)}


def read(request_type: type[M], values: dict[str, Any]) -> M | None:
    """None if the JSON is unusual or wrong, which protobuf must then read or explain."""
    known, fields, taken = _usual_fields(request_type.DESCRIPTOR), {}, set()
    for key, value in values.items():
        name, place, types = known.get(key, ("", "", ()))
        if place in taken or not isinstance(value, types) or type(value) is bool:
            return None
        fields[name] = value
        taken.add(place)
    try:
        return request_type(**fields)
    except (TypeError, ValueError, OverflowError):
        return None


@cache
def _usual_fields(descriptor: Any) -> dict[str, tuple[str, str, tuple[type, ...]]]:
    """By both of its names, each field's name, place and types. A oneof is one place."""
    found: dict[str, tuple[str, str, tuple[type, ...]]] = {}
    for field in descriptor.fields:
        types = _SCALARS.get(field.type, ())
        if field.is_repeated:
            types = (dict,) if field.message_type else (list,)
        place = (field.containing_oneof or field).name
        found |= dict.fromkeys((field.name, field.json_name), (field.name, place, types))
    return found


def write(response: Any) -> dict[str, Any]:
    return {
        key: convert(getattr(response, name))
        for name, key, is_optional, convert in _writers(response.DESCRIPTOR)
        if not is_optional or response.HasField(name)
    }


@cache
def _writers(descriptor: Any) -> list[tuple[str, str, bool, Callable[[Any], Any]]]:
    def converter(field: Any) -> Callable[[Any], Any]:
        if field.enum_type:
            return {value.number: value.name for value in field.enum_type.values}.__getitem__
        return {Field.TYPE_DOUBLE: float, Field.TYPE_BOOL: bool}.get(field.type, str)

    fields = descriptor.fields
    return [(each.name, each.json_name, each.has_presence, converter(each)) for each in fields]
