"""Checks that an argument can be sent at all. Whether it makes sense is the service's to say."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from numbers import Real
from typing import SupportsFloat, SupportsIndex
from uuid import UUID

from banditd._errors import InvalidArgument, invalid
from banditd._messages import durations

# No name or id that the service accepts is longer, and a batch of such fits in one message.
_MAX_NAME_LENGTH = 1024
_MAX_EXCLUDED_ARMS, _MAX_EXCLUDED_BYTES = 1000, 16_000
MAX_CONTEXT_BYTES, BYTES_PER_ATTRIBUTE = 16_000, 8  # a message needs those to hold one
_MAX_TIMEOUT = 1e6


def wrong_type(field: str, expected: str, value: object) -> InvalidArgument:
    return invalid(f"{field} must be {expected}, not {type(value).__name__}.")


def text(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(field, "a string", value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise invalid(f"{field} holds a lone surrogate, which UTF-8 cannot carry.") from None
    return value


def name(field: str, value: object) -> str:
    """A name or id. An empty one is refused, because the service would read it as absent."""
    checked = text(field, value)
    if not 0 < len(checked) <= _MAX_NAME_LENGTH:
        problem = f"too long, at {len(checked):,} characters" if checked else "empty"
        raise invalid(f"{field} is {problem}.")
    return checked


def listed(field: str, values: object) -> Iterable[object]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise wrong_type(field, "a list", values)
    return values


def excluded_arms(values: object) -> list[str]:
    names = [text("An excluded arm", one) for one in listed("exclude_arms", values)]
    if len(names) > _MAX_EXCLUDED_ARMS or len("".join(names).encode()) > _MAX_EXCLUDED_BYTES:
        raise invalid(
            f"exclude_arms is too long. Give at most {_MAX_EXCLUDED_ARMS:,} names, "
            f"of {_MAX_EXCLUDED_BYTES:,} bytes in all."
        )
    return names


def context(given: object, beside: Sequence[str] = ()) -> dict[str, str]:
    """It shares its room in a batch with the excluded arms `beside` it."""
    if not isinstance(given, dict | Mapping):
        raise wrong_type("context", "a mapping from attribute to value", given)
    checked = {
        text("An attribute", attribute): context_value(attribute, value)
        for attribute, value in given.items()
    }
    texts = "".join((*checked, *checked.values(), *beside))
    if len(texts.encode()) + BYTES_PER_ATTRIBUTE * len(checked) > MAX_CONTEXT_BYTES:
        raise invalid(
            f"context is too long. Give at most {MAX_CONTEXT_BYTES:,} bytes, with any "
            "exclude_arms; only the attributes in segment_by are needed."
        )
    return checked


def context_value(attribute: str, value: object) -> str:
    """As text, and the same as over OFREP: 2, 2.0 and "2" are one value."""
    if type(value) is str and value.isascii():
        return value
    if value is None or isinstance(value, bool):
        return {None: "", True: "true", False: "false"}[value]
    field = f"context[{reprlib.repr(attribute)}]"
    if isinstance(value, str):
        return text(field, value)
    if isinstance(value, UUID | SupportsIndex):
        return identifier(field, value)
    if not isinstance(value, Real):
        raise wrong_type(field, "a string, a number, a bool, a UUID or None", value)
    real = number(field, value)
    return str(int(real) if real.is_integer() else real)


def unit(value: object) -> str:
    if isinstance(value, str) and not value:
        raise invalid("unit is empty. To select without a unit, pass None.")
    return identifier("unit", value)


def identifier(field: str, value: object) -> str:
    """As text: 42 and "42" are the same."""
    if isinstance(value, str):
        return name(field, value)
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, (int, SupportsIndex)) and not isinstance(value, bool):
        integer = int(value)
        if integer.bit_length() > 3 * _MAX_NAME_LENGTH:
            raise invalid(f"{field} has too many digits.")
        return str(integer)
    raise wrong_type(field, "a string, an integer or a UUID", value)


def number(field: str, value: object, expected: str = "a number") -> float:
    if not isinstance(value, (float, int, SupportsFloat)):
        raise wrong_type(field, expected, value)
    try:
        return float(value)
    except (OverflowError, TypeError, ValueError):
        raise invalid(f"{field} must be a number that fits a float.") from None


def flag(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(field, "True or False", value)
    return value


def duration(field: str, value: object) -> timedelta:
    if isinstance(value, timedelta):
        return value
    if isinstance(value, bool) or not isinstance(value, str | SupportsFloat):
        raise wrong_type(field, 'a timedelta, a number of seconds or text such as "1h"', value)
    try:
        read = durations.parse(value) if isinstance(value, str) else timedelta(seconds=float(value))
    except (OverflowError, TypeError, ValueError):
        read = None
    if read is None:
        raise invalid(f"{field} cannot be {reprlib.repr(value)}. Use {durations.ADVICE}.")
    return read


def timeout(field: str, value: object) -> float:
    """Seconds. A budget that has run out is allowed, and gives DeadlineExceeded at once."""
    seconds = number(field, value, "a number of seconds")
    if math.isnan(seconds):
        raise invalid(f"{field} must be a number of seconds, not NaN.")
    return min(seconds, _MAX_TIMEOUT)
