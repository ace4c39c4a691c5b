"""JSON to and from messages, in slices where it is long: protobuf converts it in plain Python."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message import Message

from banditd_service.domain import limits
from banditd_service.domain.errors import InvalidField, RequestTooLarge, quote
from banditd_service.pacing import Worker, paced

T = TypeVar("T")
M = TypeVar("M", bound=Message)

JSON = "application/json"

_SHORT_BYTES = 16_000  # which are converted within a few milliseconds

_worker = Worker()
_convert = partial(MessageToDict, always_print_fields_with_no_presence=True)
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


async def read_json(data: bytes, convert: Callable[[dict[str, Any]], T]) -> T:
    """What `convert` makes of the object in a body."""
    if len(data) <= _SHORT_BYTES:
        return convert(_load(data))
    return await _worker.run(lambda: convert(_load(data)))


async def read_message(request_type: type[M], data: bytes) -> M:
    def convert(values: dict[str, Any]) -> M:
        try:
            return ParseDict(values, request_type())
        except Exception as error:  # it has a ParseError, but lets others through
            problem = " ".join(str(error).split())
            raise InvalidField(f"the request is no {request_type.__name__}: {problem}") from None

    return await read_json(data, convert)


async def write_message(message: Message) -> bytes:
    """It may take the message apart."""
    if message.ByteSize() <= _SHORT_BYTES:
        return _dump(message)
    return await _worker.run(_dump, message)


class _Object(dict[str, Any]):
    """Whoever walks many of these gives way between them."""

    def __iter__(self) -> Iterator[str]:
        return iter(paced(super().__iter__()))


def _load(data: bytes) -> dict[str, Any]:
    values = 0

    def make_object(pairs: list[tuple[str, Any]]) -> _Object:
        nonlocal values
        values += 1 + sum(1 + len(each) if type(each) is list else 1 for _, each in paced(pairs))
        if values > limits.MAX_JSON_VALUES:
            raise RequestTooLarge(
                f"the request has over {limits.MAX_JSON_VALUES:,} JSON values; send less at once"
            )
        if len(made := _Object(pairs)) < len(pairs):
            raise ValueError("an object has the same key twice")
        return made

    try:
        loaded = json.loads(data or b"{}", object_pairs_hook=make_object)
    except (ValueError, RecursionError) as error:
        raise InvalidField(f"the request is not valid JSON: {error}") from None
    if not isinstance(loaded, dict):
        start = quote(data[:200].decode(errors="replace"))
        raise InvalidField(f"the request is {start}; send a JSON object")
    return loaded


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
            parts[field.json_name] = [*map(_as_json, paced(value))] if many else _as_json(value)
            message.ClearField(field.name)
    return _convert(message) | parts
