"""Running the service in this process: as a replica, or to throw away after a demo."""

import asyncio
import gc
import logging
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from banditd_service.app import descriptors
from banditd_service.app.access import Access
from banditd_service.app.config import Config, Endpoint
from banditd_service.app.service import Service, open_service
from banditd_service.domain.errors import CannotStart
from banditd_service.rpc.grpc.server import grpc_server
from banditd_service.rpc.http.connect import connect_routes
from banditd_service.rpc.http.entrance import Entrance
from banditd_service.rpc.http.ofrep import ofrep_routes
from banditd_service.store.redis.private import find_redis
from banditd_service.store.redis.url import MEMORY_URL
from banditd_service.web.listening import http_server
from banditd_service.web.server import application

log = logging.getLogger(__name__)


class Hosted(NamedTuple):
    service: Service
    address: str
    dashboard: str  # its URL, if there is one


def http_application(service: Service, config: Config) -> web.Application:
    entrance = Entrance(service, config)
    calls = [*connect_routes(service, entrance), *ofrep_routes(service, entrance)]
    return application(service, calls)


@asynccontextmanager
async def _host(config: Config, access: Access) -> AsyncIterator[Hosted]:
    async with AsyncExitStack() as stack:
        service = await stack.enter_async_context(open_service(config, access))
        listen = await stack.enter_async_context(grpc_server(service, config))
        dashboard = ""
        if config.http:  # last, so that /readyz speaks for both ports
            app = http_application(service, config)
            http = await stack.enter_async_context(http_server(app, config.http, config.tls))
            dashboard = f"{'https' if config.tls else 'http'}://{http}"
        yield Hosted(service, str(listen), dashboard)


@asynccontextmanager
async def throwaway_service(seed: int) -> AsyncIterator[tuple[Hosted, str]]:
    """On free loopback ports, leaving nothing behind. Also yields the name of its store."""
    anywhere, program = Endpoint("127.0.0.1", 0), find_redis()
    with tempfile.TemporaryDirectory(prefix="banditd-demo-") as folder:
        config = Config(
            anywhere, anywhere, None if program else MEMORY_URL, Path(folder), seed=seed
        )
        async with _host(config, Access({})) as hosted:
            yield hosted, Path(program).name if program else "fakeredis"


async def run_replica(config: Config) -> None:
    """Serves until a signal, and then drains."""
    access = Access(os.environ)
    if access.is_open and not config.is_loopback and not config.allow_anonymous:
        raise CannotStart(
            "listening beyond loopback with no token would let anyone delete experiments; "
            "set BANDITD_ADMIN_TOKEN, or pass --allow-anonymous"
        )
    if config.tls:
        config.tls.context()  # gRPC's own report of bad files is hard to read
    descriptors.raise_limit()

    async with _host(config, access) as (service, address, dashboard):
        signals = _watch_signals()
        _tune_interpreter()
        log.info("serving gRPC on %s%s", address, dashboard and f", dashboard on {dashboard}")

        received = await signals.get()
        log.info("stopping on %s", received.name)
        service.health.stop()
        if received is signal.SIGTERM:  # Ctrl-C has a person behind it, not a load balancer
            await asyncio.sleep(config.drain_seconds)


def _watch_signals() -> asyncio.Queue[signal.Signals]:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


def _tune_interpreter() -> None:
    sys.setswitchinterval(0.001)  # how long the event loop waits for a thread that is computing
    gc.freeze()  # collections skip all that the imports left
