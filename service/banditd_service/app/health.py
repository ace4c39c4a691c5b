"""Whether this replica should be sent traffic."""

import asyncio
import logging

from banditd_service.app.metrics import Metrics
from banditd_service.store.inspection import Outage, Probe
from banditd_service.store.scripts import Scripts

log = logging.getLogger(__name__)

_PROBE_SECONDS = 0.5


class Health:
    """Healthy while Redis takes writes, until the replica starts to stop."""

    def __init__(self, scripts: Scripts, metrics: Metrics) -> None:
        self._probe = Probe(scripts)
        self._outages: list[Outage] = []
        self._logged: set[Outage] = set()  # since Redis was last well
        self.is_stopping = False
        self._change = asyncio.Event()
        metrics.redis_up.set_function(lambda: not self._outages)

    @property
    def serving(self) -> bool:
        return not self._outages and not self.is_stopping

    @property
    def cause(self) -> str:
        """Why it is not serving, in words that anyone may read."""
        if self.is_stopping:
            return "stopping"
        slots = ", ".join(outage.slots for outage in self._outages)
        return "Redis does not take writes" + (slots and f" for slots {slots}")

    async def follow_redis(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            await self.check_redis()

    async def check_redis(self) -> None:
        """Logs each cause once, however long it lasts."""
        before, self._outages = self._outages, await self._probe.outages()
        for outage in self._outages:
            if outage not in self._logged:
                log.error("%s", outage.message)
                self._logged.add(outage)
        if before and not self._outages:
            log.info("Redis is back")
            self._logged.clear()
        if bool(before) != bool(self._outages):
            self._announce()

    def stop(self) -> None:
        self.is_stopping = True
        self._announce()

    async def changed(self) -> None:
        """Waits until `serving` may have changed."""
        await self._change.wait()

    def _announce(self) -> None:
        self._change.set()
        self._change.clear()
