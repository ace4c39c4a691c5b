"""Running the service in this process, as a replica or for a demo: its start, log and stop."""

import asyncio
import gc
import json
import logging
import os
import signal
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from banditd_service.app.access import Access
from banditd_service.app.config import Config, Endpoint, raise_descriptor_limit
from banditd_service.app.metrics import Metrics
from banditd_service.app.service import Service, open_service
from banditd_service.domain.errors import CannotStart
from banditd_service.rpc.connect import connect_routes
from banditd_service.rpc.grpc_server import grpc_server
from banditd_service.rpc.http_calls import HttpBinding
from banditd_service.rpc.ofrep import ofrep_routes
from banditd_service.stats.wording import printable
from banditd_service.store.redis.private import find_redis
from banditd_service.store.redis.url import MEMORY_URL
from banditd_service.web.listening import http_server
from banditd_service.web.server import application

log = logging.getLogger(__name__)


class Hosted(NamedTuple):
    service: Service
    config: Config  # with the ports that were taken


def http_application(service: Service, config: Config) -> web.Application:
    binding = HttpBinding(service, config)
    return application(
        service, config, [*connect_routes(service, binding), *ofrep_routes(service, binding)]
    )


@asynccontextmanager
async def host(
    config: Config, access: Access, metrics: Metrics | None = None
) -> AsyncIterator[Hosted]:
    async with AsyncExitStack() as stack:
        service = await stack.enter_async_context(open_service(config, access, metrics))
        listen = await stack.enter_async_context(grpc_server(service, config))
        http = None
        if config.http:  # last, so that /readyz speaks for both ports
            app = http_application(service, config)
            http = await stack.enter_async_context(
                http_server(app, config.http, config.tls, shared=config.is_worker)
            )
        yield Hosted(service, replace(config, listen=listen, http=http))


@asynccontextmanager
async def throwaway_service(seed: int) -> AsyncIterator[tuple[Config, str]]:
    """On free loopback ports, leaving nothing behind. Also yields the name of its store."""
    anywhere, program = Endpoint("127.0.0.1", 0), find_redis()
    with tempfile.TemporaryDirectory(prefix="banditd-demo-") as folder:
        config = Config(
            anywhere, anywhere, None if program else MEMORY_URL, Path(folder), seed=seed
        )
        async with host(config, Access({})) as hosted:
            yield hosted.config, program or "fakeredis"


async def run_replica(config: Config) -> None:
    async with host(config, prepare(config)) as hosted:
        await serve_until_signal(hosted)


def prepare(config: Config) -> Access:
    """What a replica does before it looks for Redis."""
    access = Access(os.environ, config.allowed_hosts)
    if access.is_open and not config.is_loopback and not config.allow_anonymous:
        raise CannotStart(
            "listening beyond loopback with no token would let anyone delete experiments; "
            "set BANDITD_ADMIN_TOKEN, or pass --allow-anonymous"
        )
    if config.tls:
        config.tls.context()  # gRPC's own report of bad files is hard to read
    raise_descriptor_limit()
    return access


async def serve_until_signal(hosted: Hosted) -> None:
    """After SIGTERM it serves on as unhealthy, so that a load balancer has time to notice."""
    gc.freeze()  # collections skip all that the imports left
    received = await until_signal(hosted.config)
    hosted.service.health.stop()
    if received is signal.SIGTERM:  # Ctrl-C has a person behind it, not a load balancer
        await asyncio.sleep(hosted.config.drain_seconds)


async def until_signal(config: Config) -> signal.Signals:
    """Logs the start and the end of service, unless a parent does."""
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    level = logging.DEBUG if config.is_worker else logging.INFO
    workers = f" with {config.workers} workers" if config.workers > 1 else ""
    scheme = "https" if config.tls else "http"
    dashboard = f", dashboard on {scheme}://{config.http}" if config.http else ""
    log.log(level, "serving gRPC on %s%s%s", config.listen, workers, dashboard)
    received = await signals.get()
    log.log(level, "stopping on %s", received.name)
    return received


class _Formatter(logging.Formatter):
    def __init__(self, log_format: str, worker: int | None) -> None:
        super().__init__()
        self._worker = worker
        self._log_format = log_format

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        if self._worker:
            message = f"worker {self._worker}: {message}"
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._log_format == "json":
            entry = {"time": time, "level": level, "message": message}
            return json.dumps(entry | ({"traceback": trace} if trace else {}))
        # Indented, so that users' text in an exception cannot pass for a record.
        return "\n  ".join(map(printable, [f"{time} {level}: {message}", *trace.splitlines()]))


def configure_logs(log_format: str, worker: int | None = None) -> None:
    """On standard error, as text or JSON, one record a line."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format, worker))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("banditd_service").setLevel(logging.INFO)
    for name in ("aiohttp.server", "grpc._cython.cygrpc"):
        logging.getLogger(name).addFilter(_is_worth_logging)
    logging.captureWarnings(True)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """aiohttp would quote a malformed request, with its authorization header. gRPC takes it for a
    fault when a caller leaves just as its answer is sent."""
    error = type(record.exc_info[1] if record.exc_info else None)
    is_malformed_request = error.__module__.startswith("aiohttp.http_exceptions")
    return not is_malformed_request and error.__name__ != "ExecuteBatchError"
