"""A cell's number, read both with a decimal point and with a decimal comma.

Each function gives the two readings, with NaN for one that makes no sense.
"""

import math
import re
from functools import lru_cache

from banditd_service.domain import limits

Readings = tuple[float, float]

_MAX_DIGITS = 15
_CACHED = 10_000
_NO_REPORT = {"", "null", "na", "n/a", "nan", "none", "\\n"}
# Spreadsheets write their truth values in the user's language.
_TRUTH = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "verdadeiro"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso"), 0.0),
}
_ROUNDED = re.compile(r"\d[.,]?(\d*)[eE]\+?(\d\d?)")
_CURRENCY = re.compile(r"\s*[$€£¥₹]\s*")
_PLAIN_DECIMAL = re.compile(r"\d{1,15}\.(\d\d?|\d{4,})")  # the commonest, read quickly
_NOT_DIGIT = re.compile(r"\D")


def _notation(decimal: str, thousands: str) -> re.Pattern[str]:
    gap = rf"[{thousands}\s'’_]"
    # Groups of two before the last three are the Indian way.
    grouped = rf"[1-9]\d{{0,2}}(?:{gap}\d{{3}})+|[1-9]\d?(?:{gap}\d\d)+{gap}\d{{3}}"
    return re.compile(
        rf"([-+]?)(?=[{decimal}]?\d)(\d*|{grouped})(?:[{decimal}](\d*))?([eE][-+]?\d+)?"
    )


_POINT, _COMMA = _notation(".", ","), _notation(",", ".")


@lru_cache(_CACHED)
def count(cell: str) -> Readings:
    """A whole number from 0."""
    if may_be_rounded(text := cell.strip()):
        return math.nan, math.nan
    point, comma = _read(_POINT, text), _read(_COMMA, text)
    return _whole(point), _whole(comma)


@lru_cache(_CACHED)
def amount(cell: str) -> Readings:
    if _PLAIN_DECIMAL.fullmatch(cell):
        return float(cell), math.nan
    text = _CURRENCY.sub("", cell.strip(), count=1).replace("−", "-")
    if text.startswith("(") and text.endswith(")"):  # a loss, in accounts
        text = f"-{text[1:-1].strip()}"
    return _read(_POINT, text), _read(_COMMA, text)


@lru_cache(_CACHED)
def reward(cell: str) -> Readings:
    """Of one decision: an amount, a truth value, or minus zero for no report."""
    word = cell.strip().casefold()
    if word in _NO_REPORT:
        return -0.0, -0.0
    return (_TRUTH[word],) * 2 if word in _TRUTH else amount.__wrapped__(cell)


def may_be_rounded(text: str) -> bool:
    """Whether a count is in a spreadsheet's scientific form, with fewer digits than it has."""
    found = _ROUNDED.fullmatch(text)
    return found is not None and len(found[1]) < int(found[2])


def _read(notation: re.Pattern[str], text: str) -> float:
    if not (found := notation.fullmatch(text)):
        return math.nan
    sign, whole, fraction, exponent = found.groups("")
    if exponent and len(whole) > 3:  # no one groups the digits before an exponent
        return math.nan
    digits = whole if whole.isdigit() else _NOT_DIGIT.sub("", whole)
    value = float(f"{sign}{digits}.{fraction}{exponent}") + 0.0  # no minus zero
    return value if abs(value) <= limits.MAX_MAGNITUDE else math.nan


def _whole(value: float) -> float:
    return value if value.is_integer() and 0 <= value < 10**_MAX_DIGITS else math.nan
