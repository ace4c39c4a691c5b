"""One replica's life: start, serve, and drain on a signal."""

import asyncio
import gc
import logging
import os
import signal
import sys
from contextlib import AsyncExitStack

from banditd_service.app.access import Access
from banditd_service.app.service import open_service
from banditd_service.app.settings import Settings
from banditd_service.domain.errors import CannotStart
from banditd_service.rpc.server import grpc_server
from banditd_service.web.server import http_server

log = logging.getLogger(__name__)


async def run_replica(settings: Settings) -> None:
    access = Access(os.environ)
    if access.is_open and not settings.is_loopback and not settings.allow_anonymous:
        raise CannotStart(
            "listening beyond loopback with no token would let anyone delete experiments; "
            "set BANDITD_ADMIN_TOKEN, or pass --allow-anonymous"
        )
    if settings.tls:
        settings.tls.context()  # gRPC's own report of bad files is hard to read

    async with AsyncExitStack() as stack:
        service = await stack.enter_async_context(open_service(settings, access))
        dashboard = ""
        if settings.http:
            http = await stack.enter_async_context(
                http_server(service, settings.http, settings.tls)
            )
            dashboard = f", dashboard on {'https' if settings.tls else 'http'}://{http}"
        listen = await stack.enter_async_context(
            grpc_server(service, settings.listen, settings.tls)
        )
        signals = _watch_signals()
        _tune_interpreter()
        log.info("serving gRPC on %s%s", listen, dashboard)

        received = await signals.get()
        log.info("stopping on %s", received.name)
        await service.health.stop()
        if received is signal.SIGTERM:  # Ctrl-C has a person behind it, not a load balancer
            await asyncio.sleep(settings.drain_seconds)


def _watch_signals() -> asyncio.Queue[signal.Signals]:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


def _tune_interpreter() -> None:
    sys.setswitchinterval(0.001)  # an audit's thread soon gives way to the event loop
    gc.freeze()  # collections skip all that the imports left
    gc.set_threshold(20_000)  # a batch alone makes more objects than the default allows
