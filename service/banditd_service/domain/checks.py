"""Checks on single fields. Each raises InvalidField with the field, the value and the fix."""

import re
import unicodedata

from banditd_service.domain import limits
from banditd_service.domain.errors import InvalidField, quote

NAME = re.compile(rf"[A-Za-z0-9._-]{{1,{limits.MAX_NAME_LENGTH}}}")
# Controls, line breaks and the overrides that reorder the text around them. Joiners stay, since
# emoji and several scripts need them, and so do code points newer than this Python's tables.
_UNPRINTABLE_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}
_BIDI_OVERRIDES = {*range(0x202A, 0x202F), *range(0x2066, 0x206A)}

# The columns of an export. Each metric adds one under its own name, so it cannot have these names.
EXPORT_COLUMNS = (
    *("time", "round", "arm", "reason", "propensity", "reward", "delay", "status"),
    *("decision_id", "cursor", "exclude_arms"),
)


def check_name(field: str, name: str) -> None:
    if not NAME.fullmatch(name):
        raise InvalidField(
            f"{field} is {quote(name)}; use 1 to {limits.MAX_NAME_LENGTH} "
            "ASCII letters, digits, '.', '_' or '-'"
        )


def check_metric_name(field: str, name: str) -> None:
    check_name(field, name)
    if name in EXPORT_COLUMNS:
        raise InvalidField(f"{field} is {quote(name)}, a column of the export; use another name")


def check_size(field: str, text: str, most: int) -> None:
    if (size := len(text.encode())) > most:
        raise InvalidField(f"{field} has {size:,} bytes; shorten it to at most {most:,}")


def check_arm_name(field: str, name: str) -> None:
    if not name.strip():
        raise InvalidField(f"{field} is {quote(name)}; give the arm a name")
    check_line(field, name, limits.MAX_ARM_NAME_BYTES)


def check_event(field: str, name: str) -> None:
    check_line(field, name, limits.MAX_EVENT_BYTES)
    if name != name.strip():
        raise InvalidField(f"{field} is {quote(name)}; remove the space at its start or end")


def is_unprintable(char: str) -> bool:
    return unicodedata.category(char) in _UNPRINTABLE_CATEGORIES or ord(char) in _BIDI_OVERRIDES


def check_line(field: str, text: str, most_bytes: int) -> None:
    if not text.isprintable() and any(map(is_unprintable, text)):
        raise InvalidField(f"{field} is {quote(text)}; remove its unprintable characters")
    check_size(field, text, most_bytes)


def check_number(
    field: str,
    value: float,
    low: float = -limits.MAX_MAGNITUDE,
    high: float = limits.MAX_MAGNITUDE,
    set_by: str = "",
) -> None:
    if not low <= value <= high:  # NaN fails too
        advice = f"use a number from {low:.15g} to {high:.15g}"
        raise InvalidField(f"{field} is {value!r}; {advice}{f', {set_by}' if set_by else ''}")


def check_confidence(field: str, value: float) -> None:
    if not 0 < value < 1:
        raise InvalidField(f"{field} is {value!r}; use a number between 0 and 1, such as 0.95")


def check_duration(field: str, value_ms: int, low_ms: int, high_ms: int) -> None:
    if not low_ms <= value_ms <= high_ms:
        raise InvalidField(
            f"{field} is {describe_duration(value_ms)}; "
            f"use {describe_duration(low_ms)} to {describe_duration(high_ms)}"
        )


def check_age(age_ms: float) -> None:
    if not 0 <= age_ms <= limits.MAX_DURATION_MS:
        raise InvalidField("age is out of range; use 0 to 3,650 days")


def describe_duration(value_ms: int) -> str:
    for unit, size in (("d", limits.DAY_MS), ("h", limits.HOUR_MS), ("m", 60_000)):
        if value_ms and value_ms % size == 0:
            return f"{value_ms // size}{unit}"
    return f"{value_ms / 1000:.15g}s"
