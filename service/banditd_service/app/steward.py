"""What the service does by itself on an audit: retiring a harmful arm, and concluding."""

import math
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from banditd_service.app.audits import Audits
from banditd_service.app.management import Management
from banditd_service.domain import lifecycle
from banditd_service.domain.audit import Audit, AuditOptions
from banditd_service.domain.changes import BY_AUTO_CONCLUDE, BY_GUARDRAIL
from banditd_service.domain.errors import ConcurrentChange
from banditd_service.domain.events import AUTOMATIC
from banditd_service.domain.experiment import Experiment, State
from banditd_service.domain.history import FIRST_HOUR_MS, Snapshot, ripe_ms
from banditd_service.domain.limits import EARLY_DAYS_MS
from banditd_service.store.catalog import StoredExperiment

# An audit costs time for each bucket. So under traffic the next one waits in proportion, unless
# the events have grown by a share that could change its answer by much.
_REST_MS_PER_BUCKET, _GROWTH = 10, 1.01


class _Judged(NamedTuple):
    events: int
    rests_until_ms: int
    holds_until_ms: float  # without a new event

    def stands(self, events: int, now_ms: int) -> bool:
        is_resting = now_ms < self.rests_until_ms and events < _GROWTH * self.events
        return now_ms < self.holds_until_ms and (events == self.events or is_resting)


def is_watched(experiment: Experiment) -> bool:
    has_rule = experiment.auto_conclude or any(metric.guardrail for metric in experiment.metrics)
    return bool(has_rule) and experiment.state is State.RUNNING


class Steward:
    def __init__(self, audits: Audits, management: Management) -> None:
        self._audits, self._management = audits, management
        self._judged: WeakKeyDictionary[StoredExperiment, _Judged] = WeakKeyDictionary()

    async def judge(self, stored: StoredExperiment, events: int, now_ms: int) -> None:
        if (judged := self._judged.get(stored)) and judged.stands(events, now_ms):
            return
        snapshot, audit = await self._audits.audit(stored.experiment.name, AuditOptions())
        # It acts only on the version that was audited: not after a pause, nor a second time.
        with suppress(ConcurrentChange):
            if is_watched(snapshot.experiment):
                await self._act(snapshot, audit)
        rests_until_ms = snapshot.now_ms + _REST_MS_PER_BUCKET * len(snapshot.buckets)
        self._judged[stored] = _Judged(snapshot.events, rests_until_ms, _next_turn_ms(snapshot))

    async def _act(self, snapshot: Snapshot, audit: Audit) -> None:
        name, etag = snapshot.experiment.name, snapshot.experiment.etag
        due = [harm for harm in audit.harms if harm.calls_for_retiring]
        for harm in due:
            retire = partial(lifecycle.retire_arm, name=harm.arm, guardrail=harm.metric)
            etag = (await self._management.change(name, retire, BY_GUARDRAIL, etag)).etag
        if audit.winner and not due and snapshot.now_ms >= _earliest_ms(snapshot.experiment):
            conclude = partial(lifecycle.conclude, winner=audit.winner, note=AUTOMATIC)
            await self._management.change(name, conclude, BY_AUTO_CONCLUDE, etag)


def _earliest_ms(experiment: Experiment) -> float:
    rule = experiment.auto_conclude
    return experiment.create_time_ms + rule.min_duration_ms if rule else math.inf


def _next_turn_ms(snapshot: Snapshot) -> float:
    """The next time at which time alone can change what an audit calls for."""
    experiment = snapshot.experiment
    starts, ends = np.reshape([(b.start_ms, b.end_ms) for b in snapshot.buckets], (-1, 2)).T
    waits = FIRST_HOUR_MS, ripe_ms(experiment), experiment.reward_window_ms
    times = np.hstack(
        [_earliest_ms(experiment), starts + EARLY_DAYS_MS, *(ends + w for w in waits)]
    )
    return float(min(times[times > snapshot.now_ms], default=math.inf))
