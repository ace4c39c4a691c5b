"""The instruments that the request path feeds. Every label comes from a fixed set."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from banditd_service.domain.traffic import Outcome

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SIZES = (1, 2, 5, 10, 25, 50, 100, 250, 1000, 10_000)
_LAG_SAMPLE_SECONDS = 0.025


class Metrics:
    def __init__(self, page_from_parent: Callable[[], Awaitable[bytes]] | None = None) -> None:
        """A worker's instruments are only a part of its replica's, which its parent adds up."""
        self.page_from_parent = page_from_parent
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._calls = Counter(
            "banditd_calls", "Finished calls.", ["method", "code"], registry=registry
        )
        self._call_seconds = Histogram(
            "banditd_call_seconds",
            "Time in the handler of a unary call.",
            ["method"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.batch_items = Histogram(
            "banditd_batch_items", "Items in a batch.", buckets=_SIZES, registry=registry
        )
        self.batch_item_errors = Counter(
            "banditd_batch_item_errors", "Batch items that failed.", ["code"], registry=registry
        )
        self.redis_seconds = Histogram(
            "banditd_redis_seconds",
            "Round trip of a script call.",
            buckets=_SECONDS,
            registry=registry,
        )
        rewards = Counter("banditd_rewards", "Answered rewards.", ["outcome"], registry=registry)
        self.rewards = {outcome: rewards.labels(outcome) for outcome in Outcome}
        self.redis_up = Gauge("banditd_redis_up", "Whether Redis takes writes.", registry=registry)
        self.calls_shed = Counter(
            "banditd_calls_shed",
            "Calls that gRPC shed, or that ended while they waited to be taken up.",
            registry=registry,
        )
        self._loop_lag = Histogram(
            "banditd_loop_lag_seconds",
            "How late the event loop ran a timer.",
            buckets=_SECONDS[1:],  # timers are kept to the millisecond
            registry=registry,
        )
        self._by_method: dict[str, tuple[Counter, Histogram]] = {}

    def add_methods(self, methods: Iterable[str]) -> None:
        """Starts their series at zero, and spares each call a search for its labels."""
        for method in methods:
            series = self._calls.labels(method, "OK"), self._call_seconds.labels(method)
            self._by_method[method] = series

    async def follow_loop_lag(self) -> None:
        while True:
            due = time.monotonic() + _LAG_SAMPLE_SECONDS
            await asyncio.sleep(_LAG_SAMPLE_SECONDS)
            self._loop_lag.observe(max(time.monotonic() - due, 0))

    def count_call(self, method: str, code: str, seconds: float | None = None) -> None:
        successes, durations = self._by_method[method]
        (successes if code == "OK" else self._calls.labels(method, code)).inc()
        if seconds is not None:
            durations.observe(seconds)
