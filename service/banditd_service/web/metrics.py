"""The Prometheus page: this replica's instruments, and figures for each experiment."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import NamedTuple

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from banditd_service import heavy
from banditd_service.app.audits import Audits, by_topic
from banditd_service.app.service import Service
from banditd_service.domain import errors, limits
from banditd_service.domain.audit import Audit
from banditd_service.domain.changes import ChangeKind
from banditd_service.domain.errors import BanditError
from banditd_service.domain.experiment import State
from banditd_service.domain.history import Snapshot
from banditd_service.domain.lifecycle import AFTER_A_PAUSE
from banditd_service.store.definitions import Summary

log = logging.getLogger(__name__)

_FRESH_SECONDS = 5.0
_PATIENCE_SECONDS = 2.0  # then a scrape takes the last figures, and the next one gets these
_FIRST_PATIENCE_SECONDS = 5.0  # there are none yet, and the process for audits has to start
# The instruments take a millisecond or two to write. That is done on the event loop, so that they
# never wait for heavy work, and after a rest, so that no rate of scrapes can crowd out selections.
_REST_SECONDS = 0.02
_CANDIDATES = 1000  # for the series that there is room for; each costs a read

# By the name of its samples after "banditd_experiment_", each family's help.
_FAMILIES = {
    "pulls_total": "Pulls through all replicas.",
    "rewards_total": "Pulls that have a reward.",
    "regret": "Regret with its 95% interval.",
    "state": "1 for the state that it is in.",
    "winner": "1 for the winner that its audit names.",
    "warning": "1 for each kind of warning that it has.",
    "concluded_timestamp_seconds": "When it was concluded, until it is reopened.",
}

_Figure = tuple[str, float, dict[str, str]]  # a family, a value, and labels beside the experiment
_UNREADABLE: _Figure = "state", 1, {"state": "unreadable"}


class _Experiments(NamedTuple):
    """A collector of their figures."""

    figures: dict[str, list[_Figure]]
    is_truncated: bool

    def collect(self) -> Iterator[Metric]:
        for family, help_ in _FAMILIES.items():
            name = f"banditd_experiment_{family}"
            kind = "counter" if family.endswith("_total") else "gauge"
            metric = Metric(name.removesuffix("_total"), help_, kind)
            for experiment, figures in self.figures.items():
                for _, value, labels in (each for each in figures if each[0] == family):
                    metric.add_sample(name, {"experiment": experiment, **labels}, value)
            yield metric
        help_ = "1 if there are more experiments than get figures."
        yield GaugeMetricFamily("banditd_experiments_truncated", help_, self.is_truncated)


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
                likely = dict.fromkeys([*await management.latest(_CANDIDATES), *names])
                names = _by_rank(
                    {n: s async for n, s in management.summaries([*likely][:_CANDIDATES])}
                )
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
            return [_UNREADABLE]
        except BanditError:
            return self._figures.get(name, [])
        except Exception:  # or one experiment would freeze the figures of all the others
            log.exception("the audit of %s failed", name)
            return [_UNREADABLE]


def _by_rank(summaries: dict[str, Summary | BaseException]) -> list[str]:
    """Those with an event in the last hour come before the idle, and in each group those that run.

    The first group goes by name, so that its series do not come and go. In the others the latest
    come first, since their winners may be news. Unreadable ones join the first group.
    """
    times = (each.latest_ms for each in summaries.values() if isinstance(each, Summary))
    active_since_ms = max(times, default=0) - limits.HOUR_MS

    def rank(name: str) -> tuple[int, int, str]:
        if not isinstance(summary := summaries[name], Summary):
            return 4 * isinstance(summary, errors.ExperimentNotFound), 0, name
        is_idle = summary.latest_ms < active_since_ms
        place = 2 * is_idle + (summary.experiment.state is not State.RUNNING)
        return place, -summary.latest_ms if place else 0, name

    return sorted(summaries, key=rank)


def _figures(snapshot: Snapshot, audit: Audit) -> list[_Figure]:
    figures: list[_Figure] = [
        ("pulls_total", snapshot.last_round, {}),  # which, unlike the audit's rounds, never falls
        ("rewards_total", int(snapshot.totals.observations.sum()), {}),
        *(("regret", value, {"figure": end}) for end, value in asdict(audit.regret).items()),
        ("state", 1, {"state": snapshot.experiment.state.value}),
    ]
    if audit.winner:
        figures.append(("winner", 1, {"arm": audit.winner}))
    topics = by_topic(audit)
    for topic in dict(topics):
        holds = any(each.holds_winner_back for its, each in topics if its == topic)
        figures.append(("warning", 1, {"kind": topic, "holds_winner_back": str(holds).lower()}))
    if snapshot.experiment.winner:  # a conclusion outlasts a pause, and keeps its time
        times = (
            at
            for at, change in snapshot.changes
            if change.kind is ChangeKind.CONCLUDED and change.note != AFTER_A_PAUSE
        )
        figures.append(("concluded_timestamp_seconds", max(times, default=0) / 1000, {}))
    return figures
