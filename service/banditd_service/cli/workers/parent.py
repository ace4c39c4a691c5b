"""The parent: all that a replica has only one of."""

import asyncio
import math
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import replace

from banditd_service.app.config import Config
from banditd_service.app.metrics import Metrics
from banditd_service.app.service import Service
from banditd_service.app.storage import open_storage, with_redis
from banditd_service.cli import hosting
from banditd_service.cli.output.service_log import LogFormat
from banditd_service.cli.workers.pool import Pool
from banditd_service.cli.workers.ports import held
from banditd_service.cli.workers.totals import Totals
from banditd_service.domain.errors import CannotStart
from banditd_service.web.metrics import MetricsPage


async def run_parent(config: Config, log_format: LogFormat) -> None:
    """Has workers serve until a signal, and then drain. It tries first all that they will need, so
    that a fault or a warning is reported once."""
    if sys.platform != "linux":
        raise CannotStart(
            "--workers needs Linux, which shares a port's connections out among processes; "
            "leave it out, and run more replicas"
        )
    access, metrics = hosting.prepare(config), Metrics()
    async with AsyncExitStack() as stack:
        config = await stack.enter_async_context(with_redis(config))
        scripts = await stack.enter_async_context(open_storage(config, metrics.calls.redis.observe))
        config = replace(
            config,
            listen=stack.enter_context(held(config.listen, "--listen", dual_stack=True)),
            http=config.http and stack.enter_context(held(config.http, "--http")),
        )
        pool = _Parent(Service(config, access, metrics, scripts), config, log_format).pool
        await stack.enter_async_context(pool.running())
        await pool.drain(await hosting.until_signal(config, hosting.watch_signals()))


class _Parent:
    """Its service takes no calls and does no chores. It reads the experiments' figures, so that
    they are read once and are the same whichever worker is scraped."""

    def __init__(self, service: Service, config: Config, log_format: LogFormat) -> None:
        totals = Totals(service.metrics.registry)
        self.pool = Pool(config, log_format, totals, self._page)
        self._metrics_page = MetricsPage(service, totals)
        self._writing = asyncio.Lock()
        self._latest, self._latest_began = b"", -math.inf

    async def _page(self) -> bytes:
        """Scrapes that come while a page is being written share the next one."""
        asked = time.monotonic()
        async with self._writing:
            if self._latest_began <= asked:
                began = time.monotonic()
                await self.pool.read()
                self._latest, self._latest_began = await self._metrics_page.write(), began
            return self._latest
