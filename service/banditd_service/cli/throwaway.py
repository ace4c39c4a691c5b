"""A service inside this process, on free loopback ports, that leaves nothing behind."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from banditd_service.app.access import Access
from banditd_service.app.service import open_service
from banditd_service.app.settings import Endpoint, Settings
from banditd_service.rpc.server import grpc_server
from banditd_service.store.private_redis import find_redis
from banditd_service.store.url import MEMORY_URL
from banditd_service.web.server import http_server


class Throwaway(NamedTuple):
    address: str
    dashboard: str
    store: str


@asynccontextmanager
async def throwaway_service(seed: int) -> AsyncIterator[Throwaway]:
    anywhere, program = Endpoint("127.0.0.1", 0), find_redis()
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="banditd-demo-"))
        redis = None if program else MEMORY_URL
        settings = Settings(anywhere, anywhere, redis, Path(folder), seed=seed)
        service = await stack.enter_async_context(open_service(settings, Access({})))
        http = await stack.enter_async_context(http_server(service, anywhere, None))
        listen = await stack.enter_async_context(grpc_server(service, anywhere, None))
        store = Path(program).name if program else "fakeredis"
        yield Throwaway(str(listen), f"http://{http}/", store)
