"""Work that no call asks for: retention, compacting history, and acting on audits.

Replicas lease due experiments to share the work, but nothing depends on a lease being exclusive:
every step is atomic, and a change names the version of the experiment that it was drawn from.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from banditd_service import heavy
from banditd_service.app.audits import Audits
from banditd_service.app.management import Management
from banditd_service.domain import history, lifecycle
from banditd_service.domain.audit import Audit
from banditd_service.domain.changes import BY_AUTO_CONCLUDE, BY_GUARDRAIL
from banditd_service.domain.errors import BanditError, ConcurrentChange, ExperimentNotFound
from banditd_service.domain.events import AUTOMATIC
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Bucket, Outline, Snapshot
from banditd_service.domain.limits import EARLY_DAYS_MS
from banditd_service.stats.arrays import Floats
from banditd_service.stats.audit import periods
from banditd_service.store import upkeep
from banditd_service.store.catalog import Catalog, StoredExperiment
from banditd_service.store.history import read_outline, read_snapshot
from banditd_service.store.registry import Lease, Registry

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_LEASE_MS = 4000
_LEASES_AT_ONCE, _WOKEN_AT_ONCE = 16, 1000
_STEPS_PER_TURN = 20
_SOONEST_MS = 500
_LATEST_MS = 30_000
_JUDGING_MS = 3000  # with a lost lease and a poll, still under 10 s
# An audit costs time for each bucket. So under traffic the next one waits in proportion, unless
# the events have grown by a share that could change its answer by much. The longest rest
# ends at the second turn, so a winner or a harm is still acted on within 10 s.
_REST_MS_PER_BUCKET, _LONGEST_REST_MS, _GROWTH = 10, 5000, 1.01


class _Judgement(NamedTuple):
    """What an audit calls for, and for how long there is no need of another."""

    edits: list[tuple[lifecycle.Edit, str]]  # each with its actor
    etag: str
    events: int
    rests_until_ms: int
    holds_until_ms: float  # without a new event

    def stands(self, events: int, now_ms: int) -> bool:
        is_resting = now_ms < self.rests_until_ms and events < _GROWTH * self.events
        return now_ms < self.holds_until_ms and (events == self.events or is_resting)


class Upkeep:
    def __init__(self, registry: Registry, catalog: Catalog, management: Management) -> None:
        self.woken: set[str] = set()  # experiments that are to be made due
        self._registry = registry
        self._catalog = catalog
        self._management = management
        self._audits = Audits(catalog)
        self._judged: WeakKeyDictionary[StoredExperiment, _Judgement] = WeakKeyDictionary()
        # How many buckets compacting last left, and when time alone may let it do more.
        self._compacted: WeakKeyDictionary[StoredExperiment, tuple[int, int]] = WeakKeyDictionary()
        self._folding = asyncio.Lock()  # a snapshot may be large

    async def run(self) -> None:
        while True:
            leases = []
            with suppress(BanditError):  # the health check reports an outage
                if woken := list(islice(self.woken, _WOKEN_AT_ONCE)):
                    await self._registry.add(*woken)
                    self.woken.difference_update(woken)
                leases = await self._registry.claim(_LEASE_MS, _LEASES_AT_ONCE)
            await asyncio.gather(*map(self._take_turn, leases))
            if not leases:
                await asyncio.sleep(_POLL_SECONDS)

    async def _take_turn(self, lease: Lease) -> None:
        """After a failure the lease runs out, and the experiment is due again."""
        try:
            with suppress(BanditError):
                try:
                    delay_ms = await self._catalog.use(lease.name, self._look_after)
                except ExperimentNotFound:
                    await self._registry.forget(lease)
                else:
                    await self._registry.release(lease, delay_ms)
        except Exception:
            log.exception("upkeep of %s failed", lease.name)

    async def _look_after(self, stored: StoredExperiment) -> int:
        """Returns how long the experiment may be left alone, in milliseconds."""
        experiment = stored.experiment
        for _ in range(_STEPS_PER_TURN):
            tidied = await upkeep.tidy(stored)
            if not tidied.more_to_do:
                break
        left, again_ms = self._compacted.get(stored, (0, 0))
        is_due = tidied.buckets > left or tidied.now_ms >= again_ms
        if is_due and tidied.buckets > history.bucket_budget(experiment):
            again_ms = tidied.now_ms + history.widest_unsettled_ms(experiment)
            self._compacted[stored] = await self._compact(stored), again_ms

        delay_ms = min(upkeep.step_interval_ms(experiment), _LATEST_MS)
        if upkeep.is_watched(experiment):
            judged = await self._act_on_audit(stored, tidied.events, tidied.now_ms)
            is_asleep = tidied.now_ms >= tidied.latest_event_ms + upkeep.ASLEEP_AFTER_MS
            is_settled = is_asleep and judged.events == tidied.events
            wait_ms = judged.holds_until_ms - tidied.now_ms if is_settled else 0
            delay_ms = int(min(delay_ms, max(wait_ms, _JUDGING_MS)))
        return 0 if tidied.more_to_do else max(delay_ms, _SOONEST_MS)

    async def _compact(self, stored: StoredExperiment) -> int:
        """Returns how many buckets are left."""
        may_fold, merges, left = await heavy.run(_plan, await read_outline(stored))
        if may_fold:
            async with self._folding:
                await upkeep.fold(stored, *await heavy.run(_fold, await read_snapshot(stored)))
            _, merges, left = await heavy.run(_plan, await read_outline(stored))
        for earlier, later in merges:
            await upkeep.merge(stored, earlier, later)
        return left

    async def _act_on_audit(self, stored: StoredExperiment, events: int, now_ms: int) -> _Judgement:
        if (judgement := self._judged.get(stored)) and judgement.stands(events, now_ms):
            return judgement
        name = stored.experiment.name
        judgement = await self._audits.audit(name, _judge)
        etag = judgement.etag
        # It acts only on the version that was audited: not after a pause, nor a second time.
        with suppress(ConcurrentChange):
            for edit, actor in judgement.edits:
                etag = (await self._management.change(name, edit, actor, etag)).etag
        self._judged[stored] = judgement
        return judgement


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
    rest_ms = min(_REST_MS_PER_BUCKET * len(snapshot.buckets), _LONGEST_REST_MS)
    return _Judgement(
        edits=edits if upkeep.is_watched(experiment) else [],
        etag=experiment.etag,
        events=snapshot.events,
        rests_until_ms=snapshot.now_ms + rest_ms,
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
