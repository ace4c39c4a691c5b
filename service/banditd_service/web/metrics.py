"""The Prometheus page: this replica's instruments, and figures for each experiment."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from banditd_service.app.audits import Audits
from banditd_service.app.service import Service
from banditd_service.domain import limits
from banditd_service.domain.audit import AuditOptions, Estimate
from banditd_service.domain.errors import BanditError
from banditd_service.pacing import Worker

_FRESH_SECONDS = 5.0
_PATIENCE_SECONDS = 2.0  # then a scrape takes the last figures, and the next one gets these


class MetricsPage(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._audits = Audits(service.catalog)
        self._figures: dict[str, tuple[int, Estimate]] = {}
        self._worker = Worker()
        self._more = False
        self._refresh: asyncio.Task[None] | None = None
        self._fresh_until = 0.0
        service.metrics.registry.register(self)

    async def get(self, _: web.Request) -> web.Response:
        if self._refresh is None or (self._refresh.done() and time.monotonic() > self._fresh_until):
            self._refresh = asyncio.create_task(self._audit_all())
        await asyncio.wait([self._refresh], timeout=_PATIENCE_SECONDS)
        body = await self._worker.run(generate_latest, self._service.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _audit_all(self) -> None:
        figures = {}
        with suppress(BanditError):
            names = await self._service.management.names()
            self._more = len(names) > limits.MAX_EXPERIMENTS_IN_METRICS
            for name in names[: limits.MAX_EXPERIMENTS_IN_METRICS]:
                with suppress(BanditError):
                    snapshot, audit = await self._audits.audit(name, AuditOptions())
                    figures[name] = (snapshot.last_round, audit.regret)  # which never falls
        self._figures = figures
        self._fresh_until = time.monotonic() + _FRESH_SECONDS

    def collect(self) -> Iterator[Metric]:
        pulls = CounterMetricFamily(
            "banditd_experiment_pulls", "Pulls through all replicas.", labels=["experiment"]
        )
        regret = GaugeMetricFamily(
            "banditd_experiment_regret",
            "Regret with its 95% interval.",
            labels=["experiment", "figure"],
        )
        for name, (rounds, estimate) in self._figures.items():
            pulls.add_metric([name], rounds)
            for figure in ("estimate", "lower", "upper"):
                regret.add_metric([name, figure], getattr(estimate, figure))
        yield pulls
        yield regret
        yield GaugeMetricFamily(
            "banditd_experiments_truncated",
            "1 if there are more experiments than get figures.",
            value=self._more,
        )
