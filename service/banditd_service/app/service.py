"""One replica's parts, joined, and the Redis that they keep their state in."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

from banditd_service.app.access import Access
from banditd_service.app.audits import Audits
from banditd_service.app.background import in_background
from banditd_service.app.config import Config
from banditd_service.app.dispatcher import Dispatcher
from banditd_service.app.gate import Gate
from banditd_service.app.health import Health
from banditd_service.app.management import Management
from banditd_service.app.metrics import Metrics
from banditd_service.app.people import People
from banditd_service.app.upkeep import Upkeep
from banditd_service.app.webhook import Sender
from banditd_service.domain.errors import BanditError, CannotStart
from banditd_service.store import definitions
from banditd_service.store.catalog import Catalog
from banditd_service.store.inspection import advice_on, check_commands, inspect
from banditd_service.store.keys import KeySpace
from banditd_service.store.outbox import Outbox
from banditd_service.store.redis.private import INSTALL_REDIS, find_redis, private_redis
from banditd_service.store.redis.router import router_for
from banditd_service.store.redis.url import MEMORY_URL, Layout, parse_url
from banditd_service.store.registry import Registry
from banditd_service.store.scripts import Scripts

log = logging.getLogger(__name__)

_NO_REPLICAS = "--wait-replicas needs a Redis that has replicas; pass --redis"


class Service:
    """All that a transport may use."""

    def __init__(self, config: Config, access: Access, metrics: Metrics, scripts: Scripts) -> None:
        self.access = access
        self.metrics = metrics
        self.gate = Gate(access, metrics, config.max_calls)
        self.catalog = Catalog(partial(definitions.load, scripts), config.cache_mb * 2**20)
        self.management = Management(scripts, self.catalog)
        self.audits = Audits(self.catalog)
        self.health = Health(scripts, metrics)
        outbox = Outbox(scripts)
        upkeep = Upkeep(Registry(scripts), self.catalog, self.management, outbox)
        self.dispatcher = Dispatcher(config, self.catalog, self.gate, metrics, upkeep.waker)
        self.people = People(scripts, self.catalog, self.dispatcher, metrics)
        self.chores = (
            *([Sender(config.webhook, outbox, self.health).run] if config.webhook else ()),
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


@asynccontextmanager
async def open_storage(config: Config, observe: Callable[[float], None]) -> AsyncIterator[Scripts]:
    """`observe` gets the seconds of each script's round trip."""
    async with AsyncExitStack() as stack:
        config = await stack.enter_async_context(with_redis(config))
        assert config.redis
        url = parse_url(config.redis)
        if url.layout is Layout.MEMORY and config.wait_replicas:
            raise CannotStart(_NO_REPLICAS)
        if url.layout is Layout.MEMORY and config.workers > 1:
            raise CannotStart(
                f"workers cannot share {MEMORY_URL}; pass another --redis, or leave out --workers"
            )
        router = router_for(url, config.wait_replicas)
        stack.callback(router.close)
        scripts = Scripts(router, KeySpace(config.key_prefix), observe)
        try:
            await scripts.wait_until_ready()
        except BanditError as error:
            raise CannotStart(f"{url.label}: {error}; {advice_on(str(error))}") from None
        warnings = await inspect(router, needs_wait=config.wait_replicas > 0)
        await check_commands(scripts)
        if not config.is_worker:  # a worker's parent has logged them
            for warning in warnings:
                log.warning("%s", warning)
        async with in_background(router.follow_failovers):
            yield scripts


@asynccontextmanager
async def with_redis(config: Config) -> AsyncIterator[Config]:
    """Yields settings that name a Redis: the one given, or else a private one."""
    if config.redis:
        yield config
    elif config.wait_replicas:
        raise CannotStart(_NO_REPLICAS)
    elif not (config.is_loopback or find_redis()):
        raise CannotStart(f"serving beyond loopback needs Redis; pass --redis, or {INSTALL_REDIS}")
    else:
        async with private_redis(config.data_dir) as redis, in_background(redis.restart_when_ended):
            log.info("keeping state in %s", config.data_dir)
            if not find_redis():
                log.info("this is the embedded store; for production, %s", INSTALL_REDIS)
            yield replace(config, redis=redis.url)
