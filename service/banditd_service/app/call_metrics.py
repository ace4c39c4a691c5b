"""The instruments that every call feeds, as plain numbers that only the event loop changes.

prometheus_client's own take a lock for each number, which would add about 3% to a call's cost.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)


class Durations:
    __slots__ = ("_counts", "_sum")

    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(SECONDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(SECONDS, seconds)] += 1
        self._sum += seconds

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> None:
        ends = [*map(str, SECONDS), "+Inf"]
        family.add_metric(labels, list(zip(ends, accumulate(self._counts), strict=True)), self._sum)


class CallMetrics(Collector):
    def __init__(self) -> None:
        self.redis = Durations()
        self._finished = defaultdict[tuple[str, str], int](int)
        self._in_handler = dict[str, Durations]()

    def add_methods(self, methods: Iterable[str]) -> None:
        """Starts their series at zero."""
        for method in methods:
            self._finished[method, "OK"] += 0
            self._in_handler.setdefault(method, Durations())

    def count(self, method: str, code: str, seconds: float | None = None) -> None:
        self._finished[method, code] += 1
        if seconds is not None:
            self._in_handler[method].observe(seconds)

    def collect(self) -> Iterator[Metric]:
        calls = CounterMetricFamily("banditd_calls", "Finished calls.", labels=["method", "code"])
        for labels, count in self._finished.copy().items():
            calls.add_metric(labels, count)
        in_handler = HistogramMetricFamily(
            "banditd_call_seconds", "Time in the handler of a unary call.", labels=["method"]
        )
        for method, durations in self._in_handler.copy().items():
            durations.add_to(in_handler, method)
        redis = HistogramMetricFamily("banditd_redis_seconds", "Round trip of a script call.")
        self.redis.add_to(redis)
        yield from (calls, in_handler, redis)
