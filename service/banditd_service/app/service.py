"""One replica's parts, joined, from connecting to Redis to hanging up."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from banditd_service.app.access import Access
from banditd_service.app.admission import Admission
from banditd_service.app.audits import Audits
from banditd_service.app.catalog import Catalog
from banditd_service.app.health import Health
from banditd_service.app.management import Management
from banditd_service.app.metrics import Metrics
from banditd_service.app.settings import Settings
from banditd_service.app.traffic import Traffic
from banditd_service.app.upkeep import Upkeep
from banditd_service.domain.errors import BanditError, CannotStart
from banditd_service.store.experiments import Experiments
from banditd_service.store.inspection import inspect, wait_until_ready
from banditd_service.store.keys import KeySpace
from banditd_service.store.link import Link
from banditd_service.store.private_redis import find_redis, private_redis
from banditd_service.store.registry import Registry
from banditd_service.store.url import MEMORY_URL, Layout, RedisUrl, parse_url

log = logging.getLogger(__name__)

_INSTALL_REDIS = "install Redis or Valkey (apt install redis-server, brew install redis)"


class Service:
    def __init__(self, settings: Settings, access: Access, url: RedisUrl) -> None:
        self.access = access
        self.metrics = Metrics()
        self._key_space = KeySpace(settings.key_prefix)
        self._link = Link(url, settings.wait_replicas, self.metrics.redis_seconds.observe)
        experiments = Experiments(self._link, self._key_space)
        registry = Registry(self._link, self._key_space)
        self.admission = Admission(settings.max_calls)
        self.catalog = Catalog(experiments)
        self.traffic = Traffic(self.catalog, self.admission, settings.seed)
        self.management = Management(experiments, registry, self.catalog)
        self.audits = Audits(self.catalog)
        self.health = Health(self._link, self._key_space, self.metrics)
        self._upkeep = Upkeep(registry, self.catalog, self.management)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks: list[asyncio.Task[None]] = []
        try:
            await self._connect()
            chores = (
                self._link.follow_failovers,
                self.health.follow_redis,
                self.access.follow_files,
                self._upkeep.run,
            )
            tasks += [asyncio.create_task(chore()) for chore in chores]
            yield
        finally:
            for task in tasks:
                task.cancel()
            await self._link.close()

    async def _connect(self) -> None:
        try:
            await wait_until_ready(self._link, self._key_space)
        except BanditError as error:
            raise CannotStart(f"{self._link.url.label}: {error}; check --redis") from None
        for warning in await inspect(self._link):
            log.warning("%s", warning)


@asynccontextmanager
async def open_service(settings: Settings, access: Access) -> AsyncIterator[Service]:
    async with AsyncExitStack() as stack:
        url = parse_url(settings.redis or await _default_url(settings, stack))
        if settings.wait_replicas and (url.layout is Layout.MEMORY or not settings.redis):
            raise CannotStart("--wait-replicas needs a Redis that has replicas; pass --redis")
        service = Service(settings, access, url)
        async with service.running():
            yield service


async def _default_url(settings: Settings, stack: AsyncExitStack) -> str:
    if program := find_redis():
        url = await stack.enter_async_context(private_redis(program, settings.data_dir))
        log.info("keeping state in %s", settings.data_dir)
        return url
    if not settings.is_loopback:
        raise CannotStart(f"there is no Redis to keep state in; pass --redis, or {_INSTALL_REDIS}")
    log.warning("state is in memory and nothing is kept; to keep it, %s", _INSTALL_REDIS)
    return MEMORY_URL
