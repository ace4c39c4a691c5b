"""Concluding an experiment by its `auto_conclude` rule."""

from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from banditd_service.app.audits import Audits
from banditd_service.app.management import Management
from banditd_service.domain import lifecycle
from banditd_service.domain.audit import AuditOptions
from banditd_service.domain.changes import BY_AUTO_CONCLUDE
from banditd_service.domain.errors import ConcurrentChange
from banditd_service.domain.events import AUTOMATIC
from banditd_service.domain.experiment import AutoConclude, Experiment
from banditd_service.store.catalog import Catalog, StoredExperiment
from banditd_service.store.history import read_outline


class Concluder:
    def __init__(self, catalog: Catalog, management: Management) -> None:
        self._management = management
        self._audits = Audits(catalog)
        # An audit says the same until there is a new event or a newly settled bucket.
        self._judged: WeakKeyDictionary[StoredExperiment, tuple[int, int]] = WeakKeyDictionary()

    async def conclude_if_certain(self, stored: StoredExperiment, rule: AutoConclude) -> None:
        experiment, outline = stored.experiment, await read_outline(stored)
        settled = [each.end_ms for each in outline.buckets if outline.is_settled(each)]
        evidence = (outline.events, max(settled, default=0))
        too_young = outline.now_ms < experiment.create_time_ms + rule.min_duration_ms
        if too_young or self._judged.get(stored) == evidence:
            return
        _, audit = await self._audits.audit(experiment.name, AuditOptions())
        if rule.accepts(audit.winner_basis):
            await self._conclude(experiment, audit.winner)
        self._judged[stored] = evidence

    async def _conclude(self, audited: Experiment, winner: str) -> None:
        """Only the version that was audited: not after a pause, nor a second time."""
        conclude = partial(lifecycle.conclude, winner=winner, note=AUTOMATIC)
        with suppress(ConcurrentChange):
            await self._management.change(audited.name, conclude, BY_AUTO_CONCLUDE, audited.etag)
