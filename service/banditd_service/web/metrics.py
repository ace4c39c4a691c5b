"""The Prometheus page: this replica's instruments, and figures for each experiment."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from banditd_service import heavy
from banditd_service.app.audits import Audits, by_topic
from banditd_service.app.service import Service
from banditd_service.domain import errors, limits
from banditd_service.domain.audit import Audit
from banditd_service.domain.errors import BanditError
from banditd_service.domain.events import ChangeKind
from banditd_service.domain.experiment import State
from banditd_service.domain.history import Snapshot
from banditd_service.domain.lifecycle import AFTER_A_PAUSE
from banditd_service.store.definitions import Summary

_FRESH_SECONDS = 5.0
_PATIENCE_SECONDS = 2.0  # then a scrape takes the last figures, and the next one gets these
_FIRST_PATIENCE_SECONDS = 5.0  # there are none yet, and the process for audits has to start
# The instruments take a millisecond or two to write. That is done on the event loop, so that they
# never wait for heavy work, and after a rest, so that no rate of scrapes can crowd out selections.
_REST_SECONDS = 0.02

# By the name after "banditd_experiment_": the type, the help, and any label beside the experiment.
_FAMILIES = {
    "pulls": (CounterMetricFamily, "Pulls through all replicas.", ()),
    "rewards": (CounterMetricFamily, "Pulls that have a reward.", ()),
    "regret": (GaugeMetricFamily, "Regret with its 95% interval.", ("figure",)),
    "state": (GaugeMetricFamily, "1 for the state that it is in.", ("state",)),
    "winner": (GaugeMetricFamily, "1 for the winner that its audit names.", ("arm",)),
    "warning": (
        GaugeMetricFamily,
        "1 for each kind of warning that it has.",
        ("kind", "holds_winner_back"),
    ),
    "concluded_timestamp_seconds": (
        GaugeMetricFamily,
        "When it was concluded, until it is reopened.",
        (),
    ),
}


class _Figure(NamedTuple):
    family: str
    value: float
    labels: tuple[str, ...] = ()


class _Experiments(NamedTuple):
    """A collector of their figures."""

    figures: dict[str, list[_Figure]]
    is_truncated: bool

    def collect(self) -> Iterator[Metric]:
        families = {
            name: kind(f"banditd_experiment_{name}", help_, labels=["experiment", *labels])
            for name, (kind, help_, labels) in _FAMILIES.items()
        }
        for name, figures in self.figures.items():
            for family, value, labels in figures:
                families[family].add_metric([name, *labels], value)
        yield from families.values()
        yield GaugeMetricFamily(
            "banditd_experiments_truncated",
            "1 if there are more experiments than get figures.",
            value=self.is_truncated,
        )


class MetricsPage:
    def __init__(self, service: Service, instruments: Collector | None = None) -> None:
        """`instruments` stand in for the service's own."""
        self._service = service
        self._instruments = instruments or service.metrics.registry
        self._audits = Audits(service.catalog)
        self._figures: dict[str, list[_Figure]] = {}
        self._text = generate_latest(_Experiments({}, is_truncated=False))
        self._refresh: asyncio.Task[None] | None = None
        self._fresh_until = 0.0
        self._writing = asyncio.Lock()

    async def get(self, _: web.Request) -> web.Response:
        body = await (self._service.metrics.page_from_parent or self.write)()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def write(self) -> bytes:
        if self._refresh is None or (self._refresh.done() and time.monotonic() > self._fresh_until):
            self._refresh = asyncio.create_task(self._audit_all())
        patience = _PATIENCE_SECONDS if self._fresh_until else _FIRST_PATIENCE_SECONDS
        await asyncio.wait([self._refresh], timeout=patience)
        async with self._writing:
            await asyncio.sleep(_REST_SECONDS)
            return generate_latest(self._instruments) + self._text

    async def _audit_all(self) -> None:
        """While Redis is away the last figures stay, or every alert would end and fire again."""
        management, most = self._service.management, limits.MAX_EXPERIMENTS_IN_METRICS
        with suppress(BanditError):
            names = await management.names()
            if is_truncated := len(names) > most:
                ranks = {name: _rank(each) async for name, each in management.summaries(names)}
                names.sort(key=ranks.__getitem__)
            self._figures = {name: await self._read(name) for name in names[:most]}
            experiments = _Experiments(self._figures, is_truncated)
            self._text = await heavy.run_if(bool(names), generate_latest, experiments)
        self._fresh_until = time.monotonic() + _FRESH_SECONDS

    async def _read(self, name: str) -> list[_Figure]:
        try:
            return await self._audits.audit(name, _figures)
        except errors.ExperimentNotFound:
            return []
        except (errors.StateDamaged, errors.FormatTooNew):
            return [_Figure("state", 1, ("unreadable",))]
        except BanditError:
            return self._figures.get(name, [])


def _rank(summary: Summary | BaseException) -> tuple[bool, int]:
    """First those that run, or may. Of the rest the latest, whose winners may be news."""
    if not isinstance(summary, Summary):
        return isinstance(summary, errors.ExperimentNotFound), 0
    return (False, 0) if summary.experiment.state is State.RUNNING else (True, -summary.latest_ms)


def _figures(snapshot: Snapshot, audit: Audit) -> list[_Figure]:
    ends = "estimate", "lower", "upper"
    figures = [
        _Figure("pulls", snapshot.last_round),  # which never falls
        _Figure("rewards", int(snapshot.totals.observations.sum())),
        *(_Figure("regret", getattr(audit.regret, end), (end,)) for end in ends),
        _Figure("state", 1, (snapshot.experiment.state.value,)),
    ]
    if audit.winner:
        figures.append(_Figure("winner", 1, (audit.winner,)))
    holds: dict[str, bool] = {}
    for topic, warning in by_topic(audit):
        holds[topic] = holds.get(topic, False) or warning.holds_winner_back
    figures += (_Figure("warning", 1, (topic, str(each).lower())) for topic, each in holds.items())
    if snapshot.experiment.winner:  # a pause does not undo a conclusion, nor its end make a new one
        times = (
            at
            for at, change in snapshot.changes
            if change.kind is ChangeKind.CONCLUDED and change.note != AFTER_A_PAUSE
        )
        figures.append(_Figure("concluded_timestamp_seconds", max(times, default=0) / 1000))
    return figures
