"""Whether this replica should be sent traffic."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from banditd_service.app.metrics import Metrics
from banditd_service.domain.errors import BanditError
from banditd_service.store.inspection import probe
from banditd_service.store.keys import KeySpace
from banditd_service.store.link import Link

log = logging.getLogger(__name__)

_PROBE_SECONDS = 0.5


class Health:
    """Healthy while Redis takes writes, until the replica starts to stop."""

    def __init__(self, link: Link, key_space: KeySpace, metrics: Metrics) -> None:
        self._link = link
        self._key_space = key_space
        self._redis_up = True
        self.stopping = False
        self.listeners: list[Callable[[], Awaitable[None]]] = []
        metrics.redis_up.set_function(lambda: self._redis_up)

    @property
    def serving(self) -> bool:
        return self._redis_up and not self.stopping

    async def follow_redis(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            was_up = self._redis_up
            try:
                await probe(self._link, self._key_space)
                self._redis_up = True
                if not was_up:
                    log.info("Redis is back")
            except BanditError as error:
                self._redis_up = False
                if was_up:
                    log.error("%s", error)
            if was_up != self._redis_up:
                await self._announce()

    async def stop(self) -> None:
        self.stopping = True
        await self._announce()

    async def _announce(self) -> None:
        for listener in self.listeners:
            await listener()
