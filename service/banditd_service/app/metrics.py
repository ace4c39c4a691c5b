"""The instruments that the request path feeds. Every label comes from a fixed set."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SIZES = (1, 2, 5, 10, 25, 50, 100, 250, 1000, 10_000)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.calls = Counter(
            "banditd_calls", "Finished gRPC calls.", ["method", "code"], registry=registry
        )
        self.call_seconds = Histogram(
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
        self.rewards = Counter(
            "banditd_rewards", "Answered rewards.", ["outcome"], registry=registry
        )
        self.redis_up = Gauge("banditd_redis_up", "Whether Redis takes writes.", registry=registry)
