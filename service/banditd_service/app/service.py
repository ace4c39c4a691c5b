"""One replica's parts, joined."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from banditd_service.app.access import Access
from banditd_service.app.audits import Audits
from banditd_service.app.config import Config
from banditd_service.app.dispatcher import Dispatcher
from banditd_service.app.gate import Gate
from banditd_service.app.health import Health
from banditd_service.app.management import Management
from banditd_service.app.metrics import Metrics
from banditd_service.app.storage import open_storage
from banditd_service.app.supervision import in_background
from banditd_service.app.upkeep import Upkeep
from banditd_service.store.catalog import Catalog
from banditd_service.store.definitions import Definitions
from banditd_service.store.registry import Registry
from banditd_service.store.scripts import Scripts


class Service:
    """All that a transport may use."""

    def __init__(self, config: Config, access: Access, metrics: Metrics, scripts: Scripts) -> None:
        self.access = access
        self.metrics = metrics
        self.gate = Gate(access, metrics, config.max_calls)
        definitions, registry = Definitions(scripts), Registry(scripts)
        self.catalog = Catalog(definitions.load, config.cache_mb * 2**20)
        self.dispatcher = Dispatcher(
            self.catalog, self.gate, metrics, config.max_calls, config.seed
        )
        self.management = Management(definitions, registry, self.catalog)
        self.audits = Audits(self.catalog)
        self.health = Health(scripts, registry, metrics)
        upkeep = Upkeep(registry, self.catalog, self.management)
        self.chores = (
            self.health.follow_redis,
            access.follow_files,
            upkeep.run,
            metrics.follow_loop_lag,
            self.gate.end_stalled_reads,
        )


@asynccontextmanager
async def open_service(
    config: Config, access: Access, metrics: Metrics | None = None
) -> AsyncIterator[Service]:
    metrics = metrics or Metrics()
    async with open_storage(config, metrics.redis_seconds.observe) as scripts:
        service = Service(config, access, metrics, scripts)
        await service.health.check_redis()
        async with in_background(*service.chores):
            yield service
