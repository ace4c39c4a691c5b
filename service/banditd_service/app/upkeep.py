"""Work that no call asks for: retention, compacting history, and acting on audits.

Replicas lease due experiments to share the work, but nothing depends on a lease being exclusive:
every step is atomic, and a change names the version of the experiment that it was drawn from.
"""

import asyncio
import logging
from contextlib import suppress
from weakref import WeakKeyDictionary

from banditd_service import heavy
from banditd_service.app.audits import Audits
from banditd_service.app.management import Management
from banditd_service.app.steward import Steward, is_watched
from banditd_service.domain.errors import BanditError, ExperimentNotFound
from banditd_service.domain.history import bucket_budget, plan_merges, widest_unsettled_ms
from banditd_service.stats.audit import periods
from banditd_service.store import history, upkeep
from banditd_service.store.catalog import Catalog, StoredExperiment
from banditd_service.store.registry import Lease, Registry

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_LEASE_MS = 4000
_LEASES_AT_ONCE = 16
_STEPS_PER_TURN = 20
_SOONEST_MS = 500
_LATEST_MS = 30_000
_JUDGING_MS = 3000  # with a lost lease and a poll, still under 10 s


class Upkeep:
    def __init__(self, registry: Registry, catalog: Catalog, management: Management) -> None:
        self._registry = registry
        self._catalog = catalog
        self._steward = Steward(Audits(catalog), management)
        # How many buckets compacting last left, and when time alone may let it do more.
        self._compacted: WeakKeyDictionary[StoredExperiment, tuple[int, int]] = WeakKeyDictionary()
        self._folding = asyncio.Lock()  # a snapshot may be large

    async def run(self) -> None:
        while True:
            await asyncio.sleep(0)
            leases = []
            with suppress(BanditError):  # the health check reports an outage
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
            await asyncio.sleep(0)
        left, again_ms = self._compacted.get(stored, (0, 0))
        is_due = tidied.buckets > left or tidied.now_ms >= again_ms
        if is_due and tidied.buckets > bucket_budget(experiment):
            again_ms = tidied.now_ms + widest_unsettled_ms(experiment)
            self._compacted[stored] = await self._compact(stored), again_ms

        delay_ms = min(upkeep.step_interval_ms(experiment), _LATEST_MS)
        if is_watched(experiment):
            await self._steward.judge(stored, tidied.events, tidied.now_ms)
            delay_ms = min(delay_ms, _JUDGING_MS)
        return 0 if tidied.more_to_do else max(delay_ms, _SOONEST_MS)

    async def _compact(self, stored: StoredExperiment) -> int:
        """Returns how many buckets are left."""
        outline = await history.read_outline(stored)
        if outline.foldable_before > outline.folded_before:
            async with self._folding:
                snapshot = await history.read_snapshot(stored)
                rows = await heavy.run(periods.fold, snapshot)
                await upkeep.fold(stored, snapshot, rows)
            outline = await history.read_outline(stored)
        merges = await heavy.run(list, plan_merges(outline))
        for earlier, later in merges:
            await asyncio.sleep(0)
            await upkeep.merge(stored, earlier, later)
        return len(outline.buckets) - len(merges)
