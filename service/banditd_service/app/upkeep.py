"""Work that no call asks for: retention, compacting history and concluding by itself.

Replicas lease due experiments to share the work, but nothing depends on a lease being exclusive:
every step is atomic, and a conclusion names the version of the experiment that it was drawn from.
"""

import asyncio
import logging
from contextlib import suppress

from banditd_service.app.audits import Audits
from banditd_service.app.catalog import Catalog
from banditd_service.app.management import Management
from banditd_service.domain import buckets, lifecycle
from banditd_service.domain.audit import AuditOptions, WinnerBasis
from banditd_service.domain.errors import BanditError, ConcurrentChange, ExperimentNotFound
from banditd_service.domain.experiment import AutoConclude, Experiment, State
from banditd_service.store import history, retention
from banditd_service.store.handle import Handle
from banditd_service.store.registry import Lease, Registry

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_LEASE_MS = 4000
_LEASES_AT_ONCE = 16
_STEPS_PER_TURN = 20
_SOONEST_MS = 500
_LATEST_MS = 30_000
_CONCLUSION_CHECK_MS = 2000


class Upkeep:
    def __init__(self, registry: Registry, catalog: Catalog, management: Management) -> None:
        self._registry = registry
        self._catalog = catalog
        self._management = management
        self._audits = Audits(catalog)

    async def run(self) -> None:
        while True:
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
                    await self._management.unregister(lease.name)
                else:
                    await self._registry.release(lease, delay_ms)
        except Exception:
            log.exception("upkeep of %s failed", lease.name)

    async def _look_after(self, handle: Handle) -> int:
        """Returns how long the experiment may be left alone, in milliseconds."""
        experiment = handle.experiment
        for _ in range(_STEPS_PER_TURN):
            tidied = await retention.tidy(handle)
            if not tidied.more_to_do:
                break
        if tidied.buckets > buckets.bucket_budget(experiment):
            now_ms, stored = await history.read_buckets(handle)
            for earlier, later in buckets.plan_merges(experiment, stored, now_ms):
                await history.merge(handle, earlier, later)

        delay_ms = min(retention.step_interval_ms(experiment), _LATEST_MS)
        if experiment.auto_conclude and experiment.state is State.RUNNING:
            await self._conclude_if_certain(experiment, experiment.auto_conclude)
            delay_ms = min(delay_ms, _CONCLUSION_CHECK_MS)
        return 0 if tidied.more_to_do else max(delay_ms, _SOONEST_MS)

    async def _conclude_if_certain(self, experiment: Experiment, rule: AutoConclude) -> None:
        options = AuditOptions(confidence=rule.confidence, tolerance=rule.tolerance)
        snapshot, audit = await self._audits.audit(experiment.name, options)
        old_enough = snapshot.now_ms >= experiment.create_time_ms + rule.min_duration_ms
        if audit.winner_basis is not WinnerBasis.RANDOMIZED or not old_enough:
            return

        def conclude(current: Experiment) -> lifecycle.Changed:
            if current.etag != experiment.etag:
                raise ConcurrentChange("the experiment changed during its audit")
            return lifecycle.conclude(current, audit.winner, note="automatic")

        with suppress(ConcurrentChange):
            await self._management.change(experiment.name, conclude)
            log.info("concluded %s on %r", experiment.name, audit.winner)
