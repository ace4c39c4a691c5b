"""Durations as people type them, in the client, on the command line and in experiment files."""

import re
from datetime import timedelta

ADVICE = "a duration such as 30s, 90m, 2h or 7d, with one unit"

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|s|m|h|d)")


def parse(text: str) -> timedelta | None:
    """None if the text is no duration."""
    found = _DURATION.fullmatch("0s" if text == "0" else text.strip())
    return timedelta(seconds=float(found[1]) * _SECONDS[found[2]]) if found else None
