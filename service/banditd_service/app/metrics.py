"""The service's instruments. Every label comes from a fixed set."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cache, partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from banditd_service.domain.traffic import Outcome

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
_SIZES = (1, 2, 5, 10, 25, 50, 100, 250, 1000, 10_000)
_LAG_SAMPLE_SECONDS = 0.025


class Metrics:
    def __init__(self, page_from_parent: Callable[[], Awaitable[bytes]] | None = None) -> None:
        """A worker's instruments are only a part of its replica's, which its parent adds up."""
        self.page_from_parent = page_from_parent
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, registry=registry)
        histogram = partial(Histogram, registry=registry, buckets=_SECONDS)
        calls = counter("banditd_calls", "Finished calls.", ["method", "code"])
        seconds = histogram(
            "banditd_call_seconds", "Time in the handler of a unary call.", ["method"]
        )
        # Finding a series by its labels would cost more than counting in it.
        self.calls, self.call_seconds = cache(calls.labels), cache(seconds.labels)
        self.redis_seconds = histogram("banditd_redis_seconds", "Round trip of a script call.")
        self.batch_items = histogram("banditd_batch_items", "Items in a batch.", buckets=_SIZES)
        self.batch_item_errors = counter(
            "banditd_batch_item_errors", "Batch items that failed.", ["code"]
        )
        rewards = counter("banditd_rewards", "Answered rewards.", ["outcome"])
        self.rewards = {outcome: rewards.labels(outcome) for outcome in Outcome}
        self.redis_up = Gauge("banditd_redis_up", "Whether Redis takes writes.", registry=registry)
        self.calls_shed = counter(
            "banditd_calls_shed",
            "Calls that gRPC shed, or that ended while they waited to be taken up.",
        )
        self._loop_lag = histogram(
            "banditd_loop_lag_seconds",
            "How late the event loop ran a timer.",
            buckets=_SECONDS[1:],  # timers are kept to the millisecond
        )

    async def follow_loop_lag(self) -> None:
        while True:
            due = time.monotonic() + _LAG_SAMPLE_SECONDS
            await asyncio.sleep(_LAG_SAMPLE_SECONDS)
            self._loop_lag.observe(max(time.monotonic() - due, 0))
