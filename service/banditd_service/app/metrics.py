"""The service's instruments. Every label comes from a fixed set."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from banditd_service.app.call_metrics import SECONDS, CallMetrics
from banditd_service.domain.traffic import Outcome

_SIZES = (1, 2, 5, 10, 25, 50, 100, 250, 1000, 10_000)
_LAG_SAMPLE_SECONDS = 0.025


class Metrics:
    def __init__(self, page_from_parent: Callable[[], Awaitable[bytes]] | None = None) -> None:
        """A worker's instruments are only a part of its replica's, which its parent adds up."""
        self.page_from_parent = page_from_parent
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.calls = CallMetrics()
        registry.register(self.calls)
        self.batch_items = Histogram(
            "banditd_batch_items", "Items in a batch.", buckets=_SIZES, registry=registry
        )
        self.batch_item_errors = Counter(
            "banditd_batch_item_errors", "Batch items that failed.", ["code"], registry=registry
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
            buckets=SECONDS[1:],  # timers are kept to the millisecond
            registry=registry,
        )

    async def follow_loop_lag(self) -> None:
        while True:
            due = time.monotonic() + _LAG_SAMPLE_SECONDS
            await asyncio.sleep(_LAG_SAMPLE_SECONDS)
            self._loop_lag.observe(max(time.monotonic() - due, 0))
