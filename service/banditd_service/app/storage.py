"""The Redis that a replica keeps its state in: finding it, checking it, and following it."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from banditd_service.app.config import Config
from banditd_service.app.supervision import in_background
from banditd_service.domain.errors import BanditError, CannotStart
from banditd_service.store.commands import check_commands
from banditd_service.store.keys import KeySpace
from banditd_service.store.redis.inspection import advice_on, inspect
from banditd_service.store.redis.private import find_redis, private_redis
from banditd_service.store.redis.router import Router
from banditd_service.store.redis.url import MEMORY_URL, Layout, parse_url
from banditd_service.store.scripts import Scripts

log = logging.getLogger(__name__)

_INSTALL_REDIS = "install Redis or Valkey (apt install redis-server, brew install redis)"
_NO_REPLICAS = "--wait-replicas needs a Redis that has replicas; pass --redis"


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
        router = Router(url, config.wait_replicas)
        stack.push_async_callback(router.close)
        scripts = Scripts(router, KeySpace(config.key_prefix), observe)
        try:
            await scripts.wait_until_ready()
        except BanditError as error:
            raise CannotStart(f"{url.label}: {error}; {advice_on(str(error))}") from None
        warnings = await inspect(router, needs_wait=config.wait_replicas > 0)
        await check_commands(scripts)
        if not config.is_worker:  # whose parent has given them
            for warning in warnings:
                log.warning("%s", warning)
        async with in_background(router.follow_failovers):
            yield scripts


@asynccontextmanager
async def with_redis(config: Config) -> AsyncIterator[Config]:
    """Yields settings that name a Redis: the one given, or else a private one, or else memory."""
    if config.redis:
        yield config
    elif config.wait_replicas:
        raise CannotStart(_NO_REPLICAS)
    elif find_redis():
        async with private_redis(config.data_dir) as redis, in_background(redis.restart_when_ended):
            log.info("keeping state in %s", config.data_dir)
            yield replace(config, redis=redis.url)
    elif not config.is_loopback:
        raise CannotStart(f"there is no Redis to keep state in; pass --redis, or {_INSTALL_REDIS}")
    elif config.workers > 1:
        raise CannotStart(f"--workers needs a Redis to share; pass --redis, or {_INSTALL_REDIS}")
    else:
        log.warning("state is in memory and nothing is kept; to keep it, %s", _INSTALL_REDIS)
        yield replace(config, redis=MEMORY_URL)
