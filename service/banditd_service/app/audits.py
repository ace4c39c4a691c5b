"""Audits, computed beside the event loop and few at a time, so that they never stall selection."""

import asyncio
from dataclasses import replace
from functools import partial

from banditd_service import heavy
from banditd_service.domain import limits
from banditd_service.domain.audit import Audit, AuditOptions
from banditd_service.domain.errors import Overloaded
from banditd_service.domain.experiment import WinnerBasis
from banditd_service.domain.history import Snapshot
from banditd_service.stats.audit.findings import audit
from banditd_service.store.catalog import Catalog, StoredExperiment
from banditd_service.store.history import read_snapshot
from banditd_service.store.twins import find_twin

_AT_ONCE = 2


class Audits:
    """Each user of audits has its own instance, so that none can crowd out another."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._turn = asyncio.Semaphore(_AT_ONCE)
        self._waiting = 0

    async def audit(self, name: str, options: AuditOptions) -> tuple[Snapshot, Audit]:
        if self._waiting >= limits.MAX_QUEUED_AUDITS:
            raise Overloaded("too many audits are waiting; ask again in a moment")
        self._waiting += 1
        try:
            async with self._turn:
                return await self._catalog.use(name, partial(self._audit, options))
        finally:
            self._waiting -= 1

    async def _audit(
        self, options: AuditOptions, stored: StoredExperiment
    ) -> tuple[Snapshot, Audit]:
        snapshot = await read_snapshot(stored)
        found = await heavy.run(audit, snapshot, options)
        rests_on_policy = found.winner and stored.experiment.basis is WinnerBasis.ADAPTIVE
        if rests_on_policy and (twin := await find_twin(stored, snapshot.last_round)):
            snapshot = replace(snapshot, twin=twin)
            found = await heavy.run(audit, snapshot, options)
        return snapshot, found
