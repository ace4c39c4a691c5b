"""Serving an application on the HTTP port."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from banditd_service.app.config import Endpoint, Tls
from banditd_service.app.descriptors import most_connections
from banditd_service.app.supervision import in_background
from banditd_service.domain import limits
from banditd_service.web.connections import Connections

# Handlers by their whole paths, which need nothing of the application's router, middlewares or
# signals. Going round those saves a seventh of a call's time.
DIRECT = web.AppKey("direct", dict[str, Handler])

_BACKLOG = 4096  # SOMAXCONN is 128 in some builds, and a caller beyond it waits for a second


@asynccontextmanager
async def http_server(
    app: web.Application, listen: Endpoint, tls: Tls | None, *, shared: bool = False
) -> AsyncIterator[Endpoint]:
    """Serves, and yields where. On the way out it finishes the requests in flight."""
    connections = Connections(most_connections().http)
    runner = web.AppRunner(
        app,
        access_log=None,
        auto_decompress=False,  # it would unpack any body, of any size, before a token is checked
        handler_cancellation=True,  # a call whose caller has gone is dropped, as in gRPC
        shutdown_timeout=limits.SHUTDOWN_GRACE_SECONDS / 2,  # which it waits for twice
    )
    await runner.setup()
    server = runner.server
    assert server
    server.request_handler = _dispatch(app, server.request_handler, connections)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        ssl_context = tls.context() if tls else None
        try:
            listeners = [stack.enter_context(each) for each in _listeners(listen, shared)]
        except OSError as error:
            raise listen.unavailable("--http", error) from None

        async def accept() -> None:
            async with asyncio.TaskGroup() as group:
                for each in listeners:
                    group.create_task(connections.accept(each, server, ssl_context))

        async with in_background(accept):
            yield replace(listen, port=listeners[0].getsockname()[1])


def _listeners(listen: Endpoint, shared: bool) -> Iterator[socket.socket]:
    for family, address in listen.addresses():
        listener = socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=shared)
        listener.setblocking(False)
        yield listener


def _dispatch(app: web.Application, route: Any, connections: Connections) -> Any:
    """`route` is aiohttp's own way through the application."""
    direct = app[DIRECT]

    def dispatch(request: web.Request) -> Awaitable[web.StreamResponse]:
        if request.transport:
            connections.note_request(request.transport)
        handler: Handler = direct.get(request.raw_path, route)
        return (route if "Expect" in request.headers else handler)(request)

    return dispatch
