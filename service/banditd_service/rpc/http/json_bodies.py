"""JSON to and from messages, in slices where it is long: protobuf converts it in plain Python."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, TypeVar

from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message import Message

from banditd_service import heavy
from banditd_service.domain import limits
from banditd_service.domain.errors import InvalidField, RequestTooLarge, quote
from banditd_service.rpc.http import flat_json

T = TypeVar("T")
M = TypeVar("M", bound=Message)

JSON = "application/json"

_SHORT_BYTES = 16_000  # which are converted within a few milliseconds
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')

_convert = partial(MessageToDict, always_print_fields_with_no_presence=True)
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


async def read_json(data: bytes, convert: Callable[[dict[str, Any]], T]) -> T:
    """What `convert` makes of the object in a body."""
    if len(data) <= _SHORT_BYTES:
        return convert(_load(data))
    return await heavy.run(lambda: convert(_load(data)))


async def read_message(request_type: type[M], data: bytes) -> M:
    def convert(values: dict[str, Any]) -> M:
        is_flat = request_type in flat_json.REQUESTS and len(data) <= _SHORT_BYTES
        if is_flat and (request := flat_json.read(request_type, values)) is not None:
            return request
        try:
            _check_types(values, request_type.DESCRIPTOR)
            return ParseDict(values, request_type())
        except Exception as error:  # it has a ParseError, but lets others through
            problem = " ".join(str(error).split())
            raise InvalidField(f"the request is no {request_type.__name__}: {problem}") from None

    return await read_json(data, convert)


async def write_message(message: Message) -> bytes:
    """It may take the message apart."""
    if type(message) in flat_json.RESPONSES:
        return _encode(flat_json.write(message)).encode()
    if message.ByteSize() <= _SHORT_BYTES:
        return _dump(message)
    return await heavy.run(_dump, message)


class _Object(dict[str, Any]):
    """Whoever makes or walks many of these gives way between them."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        if len(self) < len(pairs):
            raise ValueError("an object has the same key twice")

    def __iter__(self) -> Iterator[str]:
        return iter(super().__iter__())


_decode = json.JSONDecoder(object_pairs_hook=_Object).decode


def _load(data: bytes) -> dict[str, Any]:
    _check_count(data)
    try:
        loaded = _decode(text := data.decode("utf-8-sig") or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidField(f"the request is not valid JSON: {error}") from None
    if not isinstance(loaded, dict):
        raise InvalidField(f"the request is {quote(text)}; send a JSON object")
    return loaded


def _check_count(data: bytes) -> None:
    """Before parsing, which cannot be stopped. Outside strings, a mark precedes each value."""
    most = limits.MAX_JSON_VALUES
    # A value and its key are two strings at most.
    if _marks(data) > most and _marks(_STRING.sub(b"", data, count=2 * most)) > most:
        raise RequestTooLarge(f"the request has over {most:,} JSON values; send less at once")


def _marks(data: bytes) -> int:
    return sum(map(data.count, b",[{"))


def _check_types(values: dict[str, Any], descriptor: Any) -> None:
    """protobuf would read `[]` as a message, 2.9 as an enum and, for now, true as a number."""
    fields, seen = _json_types(descriptor), set()
    for key in values:
        if key not in fields or (given := values[key]) is None:
            continue
        field, types, wanted = fields[key]
        if field in seen:
            raise ValueError(f"{field.name} is given twice")
        seen.add(field)
        for value in given if field.is_repeated and type(given) is list else (given,):
            if type(value) not in types:
                raise ValueError(f"{key} is {quote(json.dumps(value))}; use {wanted}")
            if type(value) is _Object:
                _check_types(value, field.message_type)


@cache
def _json_types(descriptor: Any) -> dict[str, tuple[Any, tuple[type, ...], str]]:
    """By both of a field's names. Only for the fields that protobuf is lax with."""
    found: dict[str, tuple[Any, tuple[type, ...], str]] = {}
    for field in descriptor.fields:
        kind, names = field.message_type, (field.name, field.json_name)
        if kind and kind.file is descriptor.file and not kind.GetOptions().map_entry:
            found |= dict.fromkeys(names, (field, (_Object,), "an object"))
        elif field.enum_type:
            found |= dict.fromkeys(names, (field, (str, int), "the name of one of its values"))
        elif field.type == field.TYPE_DOUBLE:
            found |= dict.fromkeys(names, (field, (float, int, str), "a number"))
    return found


def _dump(message: Message) -> bytes:
    return _encode(_as_json(message)).encode()


def _as_json(message: Message) -> Any:
    """Fields at their defaults are written too, so that a plain `fetch` need not know them."""
    if message.ByteSize() <= _SHORT_BYTES:
        return _convert(message)
    parts = {}
    for field, value in message.ListFields():
        if (kind := field.message_type) and not kind.GetOptions().map_entry:
            many = field.is_repeated
            parts[field.json_name] = [*map(_as_json, value)] if many else _as_json(value)
            message.ClearField(field.name)
    return _convert(message) | parts
