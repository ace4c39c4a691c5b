"""Work that no call asks for: retention, compacting history, acting on audits, and finding news.

An experiment has a turn every few seconds while it is being called, and otherwise only when time
gives it work. Replicas lease turns to share them, but nothing depends on a lease being exclusive:
every step is atomic, and a change names the version of the experiment that it was drawn from.
"""

import asyncio
import logging
import math
from bisect import bisect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from banditd_service import heavy
from banditd_service.app.audits import audit_of
from banditd_service.app.management import Management
from banditd_service.app.notices import News, Notice, findings_of
from banditd_service.domain import history, lifecycle
from banditd_service.domain.audit import Audit, AuditOptions
from banditd_service.domain.changes import AUTOMATIC, BY_AUTO_CONCLUDE, BY_GUARDRAIL
from banditd_service.domain.errors import BanditError, ConcurrentChange, ExperimentNotFound
from banditd_service.domain.experiment import Experiment, State
from banditd_service.domain.history import Bucket, Outline, Snapshot
from banditd_service.domain.limits import EARLY_DAYS_MS, HOUR_MS
from banditd_service.stats.arrays import Floats
from banditd_service.stats.audit import periods
from banditd_service.store import upkeep
from banditd_service.store.catalog import Catalog, StoredExperiment
from banditd_service.store.history import read_outline, read_snapshot
from banditd_service.store.outbox import Outbox
from banditd_service.store.registry import Lease, Registry, entries_of
from banditd_service.store.upkeep import Tidied

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_LEASES_FROM_EACH_END = 8
_PATIENCE_SECONDS = 0.1  # then slower turns go on beside the next ones
_STEPS_PER_TURN = 20
_FIRST_RETRY_MS, _LAST_RETRY_MS, _RETRY_NEWS_MS = 1000, 60_000, 10_000
_LONGEST_SLEEP_MS = 6 * HOUR_MS  # in case a crash or a failover has lost a wake
# An audit costs time for each bucket. So under traffic the next one waits in proportion, unless
# the events have grown by a share that could change its answer by much.
_SHORTEST_REST_MS, _REST_MS_PER_BUCKET, _LONGEST_REST_MS, _GROWTH = 2500, 10, 5000, 1.01
# Heavy jobs queue only behind those of like size. An audit takes a microsecond or more a cell.
_LANES = "upkeep of small experiments", "upkeep of large experiments", "upkeep of huge experiments"
_CELLS_BETWEEN_LANES, _CELLS_PER_ARM = (20_000, 200_000), 6


class _Judgement(NamedTuple):
    """What an audit calls for, and for how long there is no need of another."""

    edits: list[tuple[lifecycle.Edit, str]]  # each with its actor
    findings: dict[str, Notice]
    etag: str
    events: int
    time_ms: int
    rest_ms: int
    holds_until_ms: float  # without a new event

    def stands_until_ms(self, events: int) -> float:
        rest_ms = self.rest_ms if events < _GROWTH * self.events else 0
        until_ms = math.inf if events == self.events else self.time_ms + rest_ms
        return max(min(until_ms, self.holds_until_ms), self.time_ms + _SHORTEST_REST_MS)


class Upkeep:
    def __init__(
        self, registry: Registry, catalog: Catalog, management: Management, outbox: Outbox
    ) -> None:
        self.waker = upkeep.Waker(registry)
        self._registry = registry
        self._catalog = catalog
        self._management = management
        self._outbox = outbox
        self._leases: dict[str, Lease] = {}  # the latest, of each that is having a turn
        self._retry_ms: dict[str, int] = {}  # of each whose last turn failed
        self._judged: WeakKeyDictionary[StoredExperiment, _Judgement] = WeakKeyDictionary()
        # How many buckets compacting last left, and when.
        self._compacted: WeakKeyDictionary[StoredExperiment, tuple[int, int]] = WeakKeyDictionary()
        # Larger snapshots are held one at a time in each lane, which bounds their memory.
        self._snapshot_locks = {lane: asyncio.Lock() for lane in _LANES[1:]}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.waker.run())
            while True:
                leases = []
                with suppress(BanditError):  # the health check reports an outage
                    leases = await self._registry.claim(_LEASES_FROM_EACH_END)
                names = [lease.name for lease in leases if lease.name not in self._leases]
                self._leases |= {lease.name: lease for lease in leases}
                if turns := [tasks.create_task(self._take_turns(name)) for name in names]:
                    await asyncio.wait(turns, timeout=_PATIENCE_SECONDS)
                    # A backlog is left in Redis, where other replicas can take a share of it.
                    await heavy.wait_for_turn(_LANES[0])
                if not leases:
                    await asyncio.sleep(_POLL_SECONDS)

    async def _take_turns(self, name: str) -> None:
        """One, and another if the experiment was leased again meanwhile."""
        try:
            lease = None
            while lease != (lease := self._leases[name]):
                with suppress(BanditError):  # it is retried when the lease runs out
                    await self._take_turn(lease)
        finally:
            del self._leases[name]

    async def _take_turn(self, lease: Lease) -> None:
        """One that keeps failing, being damaged or on a dead shard, is tried ever less often."""
        retry_ms = self._retry_ms.pop(lease.name, _FIRST_RETRY_MS)
        news = News(self._outbox, lease.name) if lease.has_webhook else None
        try:
            if news:
                await news.read()
            next_turn = await self._catalog.use(lease.name, partial(self._look_after, news))
        except ExperimentNotFound:
            if news:
                await news.tell_deletion()
            await self._registry.forget(lease)
        except Exception as error:
            if not isinstance(error, BanditError):
                log.exception("upkeep of %s failed", lease.name)
            self._retry_ms[lease.name] = min(2 * retry_ms, _LAST_RETRY_MS)
            await self._registry.postpone(lease, retry_ms)
        else:
            await self._registry.release(lease, *next_turn)

    async def _look_after(
        self, news: News | None, stored: StoredExperiment
    ) -> tuple[int, int, set[str]]:
        """One turn's work. Returns the milliseconds until the next turn if the experiment stays
        idle, those if it is called, and its entries in the registry's index."""
        experiment = stored.experiment
        for _ in range(_STEPS_PER_TURN):
            tidied = await upkeep.tidy(stored)
            if not (has_more := tidied.due_ms == tidied.now_ms):
                break
        if news:
            await news.tell_changes(stored)
        size = tidied.cells + _CELLS_PER_ARM * len(experiment.arms)
        lane = _LANES[bisect(_CELLS_BETWEEN_LANES, size)]
        judge_ms = await self._act_when_due(stored, tidied, lane, news)
        free_ms = min(tidied.due_ms or math.inf, await self._compact_when_due(stored, tidied, lane))
        free_ms = max(free_ms, tidied.now_ms + upkeep.step_interval_ms(experiment))
        longest_ms = _RETRY_NEWS_MS if news and news.is_behind else _LONGEST_SLEEP_MS
        delay_ms = min(min(judge_ms, free_ms) - tidied.now_ms, longest_ms)
        closed = tidied.latest_event_ms + experiment.reward_window_ms <= tidied.now_ms
        entries = entries_of(experiment, windows_closed=closed)
        return 0 if has_more else int(delay_ms), upkeep.pace_ms(experiment), entries

    async def _compact_when_due(self, stored: StoredExperiment, tidied: Tidied, lane: str) -> float:
        """Like `_act_when_due`, returns when it is next due if no event comes."""
        experiment = stored.experiment
        if tidied.buckets <= history.bucket_budget(experiment):
            return math.inf
        widest_ms = history.widest_unsettled_ms(experiment)
        left, last_ms = self._compacted.get(stored, (0, 0))
        rest_ms = max(widest_ms, _SHORTEST_REST_MS)
        if tidied.buckets > left and tidied.now_ms < last_ms + _SHORTEST_REST_MS:
            return last_ms + _SHORTEST_REST_MS
        if tidied.buckets > left or tidied.now_ms >= last_ms + rest_ms:
            last_ms = tidied.now_ms
            self._compacted[stored] = await self._compact(stored, lane), last_ms
        all_settled_ms = tidied.latest_event_ms + widest_ms + experiment.reward_window_ms
        return last_ms + rest_ms if last_ms < all_settled_ms else math.inf

    async def _act_when_due(
        self, stored: StoredExperiment, tidied: Tidied, lane: str, news: News | None
    ) -> float:
        may_have_news = news and stored.experiment.state is not State.PAUSED
        if not (tidied.buckets and (may_have_news or upkeep.is_watched(stored.experiment))):
            return math.inf
        judgement, edits = self._judged.get(stored), []
        if not judgement or tidied.now_ms >= judgement.stands_until_ms(tidied.events):
            async with self._snapshot_locks.get(lane) or nullcontext():
                judgement = await audit_of(_judge, lane, AuditOptions(), stored)
            edits = judgement.edits
        if news:  # first, since a winner is no finding once the experiment is concluded
            await news.tell_findings(stored.experiment, judgement.findings, tidied.now_ms)
        name, etag = stored.experiment.name, judgement.etag
        # It acts only on the version that was audited: not after a pause, nor a second time.
        with suppress(ConcurrentChange):
            for edit, actor in edits:
                etag = (await self._management.change(name, edit, actor, etag)).etag
        self._judged[stored] = judgement
        return judgement.stands_until_ms(max(tidied.events, judgement.events))

    async def _compact(self, stored: StoredExperiment, lane: str) -> int:
        """Returns how many buckets are left."""
        may_fold, merges, left = await heavy.run(_plan, await read_outline(stored), kind=lane)
        if may_fold:
            async with self._snapshot_locks.get(lane) or nullcontext():
                folded = await heavy.run(_fold, await read_snapshot(stored), kind=lane)
            await upkeep.fold(stored, *folded)
            _, merges, left = await heavy.run(_plan, await read_outline(stored), kind=lane)
        for earlier, later in merges:
            await upkeep.merge(stored, earlier, later)
        return left


def _plan(parse: Callable[[], Outline]) -> tuple[bool, list[tuple[Bucket, Bucket]], int]:
    """Whether there are periods to fold, the buckets to merge, and how many that leaves."""
    outline = parse()
    may_fold = outline.foldable_before > outline.folded_before
    merges = list(history.plan_merges(outline))
    return may_fold, merges, len(outline.buckets) - len(merges)


def _fold(parse: Callable[[], Snapshot]) -> tuple[int, int, Floats]:
    snapshot = parse()
    return snapshot.folded_before, snapshot.foldable_before, periods.fold(snapshot)


def _judge(snapshot: Snapshot, audit: Audit) -> _Judgement:
    """Harmful arms are retired. Once none is left to retire, a winner concludes the experiment."""
    experiment = snapshot.experiment
    edits: list[tuple[lifecycle.Edit, str]] = [
        (partial(lifecycle.retire_arm, name=harm.arm, guardrail=harm.metric), BY_GUARDRAIL)
        for harm in audit.harms
        if harm.calls_for_retiring
    ]
    if audit.winner and not edits and snapshot.now_ms >= _earliest_ms(experiment):
        conclude = partial(lifecycle.conclude, winner=audit.winner, note=AUTOMATIC)
        edits.append((conclude, BY_AUTO_CONCLUDE))
    return _Judgement(
        edits=edits if upkeep.is_watched(experiment) else [],
        findings=findings_of(snapshot, audit),
        etag=experiment.etag,
        events=snapshot.events,
        time_ms=snapshot.now_ms,
        rest_ms=min(_REST_MS_PER_BUCKET * len(snapshot.buckets), _LONGEST_REST_MS),
        holds_until_ms=_next_turn_ms(snapshot),
    )


def _earliest_ms(experiment: Experiment) -> float:
    rule = experiment.auto_conclude
    return experiment.create_time_ms + rule.min_duration_ms if rule else math.inf


def _next_turn_ms(snapshot: Snapshot) -> float:
    """The next time at which time alone can change what an audit calls for."""
    experiment = snapshot.experiment
    starts, ends = np.reshape([(b.start_ms, b.end_ms) for b in snapshot.buckets], (-1, 2)).T
    waits = history.FIRST_HOUR_MS, history.ripe_ms(experiment), experiment.reward_window_ms
    times = np.hstack(
        [_earliest_ms(experiment), starts + EARLY_DAYS_MS, *(ends + w for w in waits)]
    )
    return float(min(times[times > snapshot.now_ms], default=math.inf))
