"""Serving an application on the HTTP port, so that connections that stall are few and do not stay.

aiohttp accepts without a limit, and knows nothing of a connection whose TLS handshake is not done.
"""

import asyncio
import socket
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace

from aiohttp import web
from aiohttp.typedefs import Handler

from banditd_service.app.background import in_background
from banditd_service.app.config import Endpoint, Tls, most_connections
from banditd_service.domain import limits

# Longer than load balancers keep an idle connection, since they take a close for a failure.
_IDLE_SECONDS = 620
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

        async with in_background(accept):
            yield replace(listen, port=listeners[0].getsockname()[1])


def _listeners(listen: Endpoint, shared: bool) -> Iterator[socket.socket]:
    for family, address in listen.addresses():
        listener = socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=shared)
        listener.setblocking(False)
        yield listener


@dataclass(slots=True)
class _Connection:
    socket: socket.socket
    timer: asyncio.TimerHandle
    ends: float = 0  # if later than its timer, which would cost too much to move at each request


class _Connections:
    """At the limit, a new connection takes the place of the one longest without a request."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._known: dict[int, _Connection] = {}  # by descriptor; that one first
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
            self._make_room()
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
            self._known[descriptor], known.ends = known, time.monotonic() + _IDLE_SECONDS

    def _add(self, accepted: socket.socket) -> None:
        self._forget(descriptor := accepted.fileno())
        timer = self._timer(descriptor, limits.MAX_SENDING_SECONDS)
        self._known[descriptor] = _Connection(accepted, timer)

    def _timer(self, descriptor: int, seconds: float) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self._end_if_due, descriptor)

    def _end_if_due(self, descriptor: int) -> None:
        known = self._known[descriptor]
        if (left := known.ends - time.monotonic()) > 0:
            known.timer = self._timer(descriptor, left)
        else:
            self._end(descriptor)

    def _make_room(self) -> None:
        if len(self._known) > self._most:
            for closed in [key for key, each in self._known.items() if each.socket.fileno() < 0]:
                self._forget(closed)
        if len(self._known) > self._most:
            self._end(next(iter(self._known)))

    def _end(self, descriptor: int) -> None:
        """Its transport sees the end, and closes it."""
        with suppress(OSError):  # it has closed already
            self._known[descriptor].socket.shutdown(socket.SHUT_RDWR)
        self._forget(descriptor)

    def _forget(self, descriptor: int) -> None:
        if known := self._known.pop(descriptor, None):
            known.timer.cancel()
