"""JSON to and from messages.

protobuf converts JSON in plain Python, which would take a quarter of a selection's time and most of
a batch's. So what is usual is converted here, with the same results, and the rest is left to it.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message import Message

from banditd.v1 import banditd_pb2 as pb
from banditd_service import heavy
from banditd_service.domain import limits
from banditd_service.domain.errors import InvalidField, RequestTooLarge, quote

M = TypeVar("M", bound=Message)

JSON = "application/json"

# The most that is converted on the event loop, in about 10 ms: any body, and a usual batch.
SHORT_BYTES, _SHORT_BATCH_BYTES, _SHORT_BATCH_VALUES = 16_000, 256_000, 20_000
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


async def read_message(kind: type[M], data: bytes) -> M:
    is_short = len(data) <= SHORT_BYTES
    is_batch = kind is pb.BatchRequest and len(data) <= _SHORT_BATCH_BYTES
    if is_short or (is_batch and _marks(data) <= _SHORT_BATCH_VALUES):
        request = _read(kind, data, only_if_usual=not is_short)
        if request is not None:
            return request
    return kind.FromString(await heavy.run(_to_binary, kind, data))


async def write_message(kind: type[Message], message: Message | bytes) -> bytes:
    """Fields at their defaults are written too, so that a plain `fetch` need not know them."""
    if isinstance(message, Message):  # of BanditService; the other's responses come as bytes
        return _encode(_plain_values(message)).encode()
    return await heavy.run_if(len(message) > SHORT_BYTES, _from_binary, kind, message)


def _to_binary(kind: type[Message], data: bytes) -> bytes:
    return cast(Message, _read(kind, data)).SerializeToString()


def _from_binary(kind: type[Message], data: bytes) -> bytes:
    message = kind.FromString(data)
    return _encode(MessageToDict(message, always_print_fields_with_no_presence=True)).encode()


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return values


_decode = json.JSONDecoder(object_pairs_hook=without_repeats).decode


def load_object(data: bytes) -> dict[str, Any]:
    most = limits.MAX_JSON_VALUES
    # Counted before parsing, which cannot be stopped. A value and its key are two strings at most.
    if len(data) > most and _marks(data) > most and _marks(_STRING.sub(b"", data, 2 * most)) > most:
        raise RequestTooLarge(f"the request has over {most:,} JSON values; send less at once")
    try:
        loaded = _decode(text := data.decode("utf-8-sig") or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidField(f"the request is not valid JSON: {error}") from None
    if not isinstance(loaded, dict):
        raise InvalidField(f"the request is {quote(text)}; send a JSON object")
    return loaded


def _marks(data: bytes) -> int:
    """Outside strings, one of these precedes each value."""
    return sum(map(data.count, b",[{"))


def _read(kind: type[M], data: bytes, *, only_if_usual: bool = False) -> M | None:
    values = load_object(data)
    try:
        if (fields := _usual_fields(values, kind.DESCRIPTOR)) is not None:
            with suppress(TypeError, ValueError, OverflowError):  # ParseDict names the field
                return kind(**fields)
        return None if only_if_usual else ParseDict(values, kind())
    except Exception as error:  # protobuf has a ParseError, but lets others through
        problem = " ".join(str(error).split())
        raise InvalidField(f"the request is no {kind.__name__}: {problem}") from None


class _Field(NamedTuple):
    name: str
    oneof: str  # its own name, if it is in none
    is_list: bool
    nested: Any  # the descriptor, if it is one of the API's own messages
    usual: tuple[type, ...]  # the types of value that a message's constructor takes as they are
    allowed: tuple[type, ...] | None  # only where protobuf is too lax
    wanted: str


def _usual_fields(values: dict[str, Any], descriptor: Any) -> dict[str, Any] | None:
    """The arguments of the message's constructor, or None if protobuf must read or explain it.

    It refuses what protobuf would misread: `[]` as a message, 2.9 as an enum, true as a number.
    """
    known, fields, oneofs, is_usual = _fields_of(descriptor), {}, set(), True
    for key, given in values.items():
        if (field := known.get(key)) is None or given is None:
            is_usual = False
            continue
        name, oneof, is_list, nested, usual, allowed, wanted = field
        if name in fields:
            raise ValueError(f"{name} is given twice")
        fields[name] = given
        if oneof in oneofs or (type(given) is list) is not is_list:
            is_usual = False
        oneofs.add(oneof)
        each = given if is_list and type(given) is list else (given,)
        for value in each:
            if allowed and type(value) not in allowed:
                raise ValueError(f"{key} is {quote(json.dumps(value))}; use {wanted}")
            is_usual &= type(value) in usual
        if nested:
            messages = [_usual_fields(value, nested) for value in each]
            fields[name] = messages if is_list else messages[0]
            is_usual &= None not in messages
    return fields if is_usual else None


@cache
def _fields_of(descriptor: Any) -> dict[str, _Field]:
    """By both of a field's names."""
    found: dict[str, _Field] = {}
    for field in descriptor.fields:
        kind, nested = field.message_type, None
        is_map = bool(kind and kind.GetOptions().map_entry)
        rule: tuple[tuple[type, ...], tuple[type, ...] | None, str] = (), None, ""
        if is_map and kind.fields_by_name["value"].type == field.TYPE_STRING:
            rule = (dict,), None, ""
        elif kind and kind.file is descriptor.file and not is_map:
            rule, nested = ((dict,), (dict,), "an object"), kind
        elif field.enum_type:
            rule = (), (str, int), "the name of one of its values"
        elif field.type == field.TYPE_DOUBLE:
            rule = (float, int), (float, int, str), "a number"
        elif field.type == field.TYPE_STRING:
            rule = (str,), None, ""
        oneof, is_list = (field.containing_oneof or field).name, field.is_repeated and not is_map
        names = field.name, field.json_name
        found |= dict.fromkeys(names, _Field(field.name, oneof, is_list, nested, *rule))
    return found


def _plain_values(response: Any) -> dict[str, Any]:
    return {
        key: convert(getattr(response, name))
        for name, key, is_optional, convert in _writers(response.DESCRIPTOR)
        if not is_optional or response.HasField(name)
    }


@cache
def _writers(descriptor: Any) -> list[tuple[str, str, bool, Callable[[Any], Any]]]:
    scalars: dict[int, Callable[[Any], Any]] = {
        FieldDescriptor.TYPE_DOUBLE: float,
        FieldDescriptor.TYPE_BOOL: bool,
        FieldDescriptor.TYPE_INT32: int,
    }

    def converter(field: Any) -> Callable[[Any], Any]:
        if field.is_repeated:
            return lambda messages: list(map(_plain_values, messages))
        if field.enum_type:
            return {value.number: value.name for value in field.enum_type.values}.__getitem__
        return _plain_values if field.message_type else scalars.get(field.type, str)

    fields = descriptor.fields
    return [(each.name, each.json_name, each.has_presence, converter(each)) for each in fields]
