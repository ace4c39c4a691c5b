"""Serving an application on the HTTP port, so that connections that stall are few and do not stay.

aiohttp accepts without a limit, and knows nothing of a connection whose TLS handshake is not done.
"""

import asyncio
import socket
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace

from aiohttp import web
from aiohttp.typedefs import Handler

from banditd_service.app.background import in_background
from banditd_service.app.config import Endpoint, Tls, most_connections
from banditd_service.domain import limits

# Longer than load balancers keep an idle connection, since they take a close for a failure.
_IDLE_SECONDS = 620
_SWEEP_SECONDS = 0.5
_BACKLOG = 4096  # SOMAXCONN is 128 in some builds, and a caller beyond it waits for a second


@asynccontextmanager
async def http_server(
    app: web.Application, listen: Endpoint, tls: Tls | None, *, shared: bool = False
) -> AsyncIterator[Endpoint]:
    """Serves, and yields where. On the way out it finishes the requests in flight."""
    connections = _Connections(most_connections().http)

    @web.middleware
    def note_request(request: web.Request, handler: Handler) -> Awaitable[web.StreamResponse]:
        if transport := request.transport:
            connections.note_request(transport)
        return handler(request)

    app.middlewares.insert(0, note_request)
    runner = web.AppRunner(
        app,
        access_log=None,
        auto_decompress=False,  # it would unpack any body, of any size, before a token is checked
        read_bufsize=16 * 1024,  # what a connection holds before the gate has counted it
        handler_cancellation=True,  # a call whose caller has gone is dropped, as in gRPC
        shutdown_timeout=limits.SHUTDOWN_GRACE_SECONDS / 2,  # which it waits for twice
    )
    await runner.setup()
    server = runner.server
    assert server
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
                while True:
                    await asyncio.sleep(_SWEEP_SECONDS)
                    connections.sweep()

        async with in_background(accept):
            yield replace(listen, port=listeners[0].getsockname()[1])


def _listeners(listen: Endpoint, shared: bool) -> Iterator[socket.socket]:
    for family, address in listen.addresses():
        listener = socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=shared)
        listener.setblocking(False)
        yield listener


class _Connections:
    """At the limit, a new connection takes the place of the one longest without a request."""

    def __init__(self, most: int) -> None:
        self._most = most
        # By descriptor, each socket and its deadline, in the order of their latest requests.
        self._known: dict[int, tuple[socket.socket, float]] = {}
        self._handshakes: set[asyncio.Task[None]] = set()

    async def accept(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        loop = asyncio.get_running_loop()

        async def shake_hands(accepted: socket.socket) -> None:
            with suppress(OSError):
                await loop.connect_accepted_socket(protocol, accepted, ssl=tls)

        def take(accepted: socket.socket) -> None:
            self._add(accepted)
            self._handshakes.add(task := asyncio.create_task(shake_hands(accepted)))
            task.add_done_callback(self._handshakes.remove)

        while True:
            with suppress(BlockingIOError, ConnectionError):  # no more wait, or one gave up
                take((await loop.sock_accept(listener))[0])
                # A busy event loop comes round seldom. The spare descriptors bound the burst.
                for _ in range(self._most // 8):
                    take(listener.accept()[0])
            await asyncio.sleep(0)  # for those that made room to close

    def note_request(self, transport: asyncio.BaseTransport) -> None:
        descriptor = transport.get_extra_info("socket").fileno()
        if known := self._known.pop(descriptor, None):
            self._known[descriptor] = known[0], time.monotonic() + _IDLE_SECONDS

    def sweep(self) -> None:
        """Ends those that are past their deadlines, and forgets those that have closed."""
        now, known = time.monotonic(), self._known.items()
        for descriptor in [key for key, (each, due) in known if due <= now or each.fileno() < 0]:
            self._end(descriptor)

    def _add(self, accepted: socket.socket) -> None:
        self._known.pop(accepted.fileno(), None)  # a closed one may have had this descriptor
        self._known[accepted.fileno()] = accepted, time.monotonic() + limits.MAX_SENDING_SECONDS
        if len(self._known) > self._most:
            self.sweep()
        if len(self._known) > self._most:
            self._end(next(iter(self._known)))

    def _end(self, descriptor: int) -> None:
        """Its transport sees the end, and closes it."""
        with suppress(OSError):  # it has closed already
            self._known.pop(descriptor)[0].shutdown(socket.SHUT_RDWR)
