"""Bounds on the work that a replica holds at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from banditd_service.domain import limits
from banditd_service.domain.errors import Overloaded, quote


class Admission:
    """Counts calls and batch items in progress. One experiment gets at most half of the calls."""

    def __init__(self, max_calls: int) -> None:
        self._max_calls = max_calls
        self._max_per_experiment = (max_calls + 1) // 2
        self._calls = 0
        self._bytes = 0
        self._items = 0
        self._per_experiment: dict[str, int] = {}

    def enter(self, size: int) -> None:
        if self._calls >= self._max_calls or self._bytes + size > limits.MAX_QUEUED_BYTES:
            raise Overloaded("the replica has all the calls it can hold; retry, or add replicas")
        self._calls += 1
        self._bytes += size

    def leave(self, size: int) -> None:
        self._calls -= 1
        self._bytes -= size

    @contextmanager
    def holding(self, items: int) -> Iterator[None]:
        if self._items + items > limits.MAX_QUEUED_ITEMS:
            raise Overloaded("the replica has all the items it can hold; retry, or add replicas")
        self._items += items
        try:
            yield
        finally:
            self._items -= items

    def enter_experiment(self, name: str) -> None:
        calls = self._per_experiment.get(name, 0)
        if calls >= self._max_per_experiment:
            raise Overloaded(
                f"too many calls are waiting for experiment {quote(name)}; retry, or use batches"
            )
        self._per_experiment[name] = calls + 1

    def leave_experiment(self, name: str) -> None:
        if calls := self._per_experiment.pop(name) - 1:
            self._per_experiment[name] = calls
