"""What a model is told of a decision besides its arm."""

from typing import NamedTuple

from banditd_service.stats.arrays import Ints


class Occasion(NamedTuple):
    time_ms: int
    # For each bandit and attribute, the value's number; see domain/segments.py.
    values: Ints | None = None
