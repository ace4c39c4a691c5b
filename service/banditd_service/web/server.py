"""The HTTP server: health for anyone, the API's calls by their roles, and all else for viewers."""

import asyncio
import binascii
import socket
from base64 import b64decode
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from banditd_service.app.access import Access, Role, bearer_token
from banditd_service.app.config import Endpoint, Tls
from banditd_service.app.descriptors import most_connections
from banditd_service.app.service import Service
from banditd_service.app.supervision import in_background
from banditd_service.domain import limits
from banditd_service.domain.errors import RoleForbidden, TokenInvalid
from banditd_service.web.connections import Connections
from banditd_service.web.dashboard.pages import Dashboard
from banditd_service.web.metrics import MetricsPage

_BACKLOG = 4096  # SOMAXCONN is 128 in some builds, and a caller beyond it waits for a second
_SIGN_IN = "In a browser, reload and give any name, with the viewer or admin token as the password."


def application(service: Service, calls: Sequence[web.RouteDef]) -> web.Application:
    """`calls` check their own tokens."""

    async def live(_: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def ready(_: web.Request) -> web.Response:
        if service.health.serving:
            return web.Response(text="serving\n")
        return web.Response(text=f"not serving: {service.health.cause}\n", status=503)

    own = [web.get("/livez", live), web.get("/readyz", ready), web.get("/healthz", ready), *calls]
    app = web.Application(
        middlewares=[_viewers_only(service.access, but={route.handler for route in own})],
        client_max_size=limits.MAX_MESSAGE_BYTES,
    )
    app.router.add_routes(own)
    app.router.add_get("/metrics", MetricsPage(service).get)
    app.router.add_routes(Dashboard(service).routes())
    app.on_response_prepare.append(_forbid_sniffing)
    return app


@asynccontextmanager
async def http_server(
    app: web.Application, listen: Endpoint, tls: Tls | None
) -> AsyncIterator[Endpoint]:
    """Serves, and yields where. On the way out it finishes the requests in flight."""
    connections = Connections(most_connections().http)
    app.middlewares.insert(0, _noting(connections))
    runner = web.AppRunner(
        app,
        access_log=None,
        auto_decompress=False,  # it would unpack any body, of any size, before a token is checked
        handler_cancellation=True,  # a call whose caller has gone is dropped, as in gRPC
        shutdown_timeout=limits.SHUTDOWN_GRACE_SECONDS / 2,  # which it waits for twice
    )
    await runner.setup()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        ssl_context = tls.context() if tls else None
        try:
            listeners = [stack.enter_context(each) for each in _listeners(listen)]
        except OSError as error:
            raise listen.unavailable("--http", error) from None

        async def accept() -> None:
            assert runner.server
            async with asyncio.TaskGroup() as group:
                for each in listeners:
                    group.create_task(connections.accept(each, runner.server, ssl_context))

        async with in_background(accept):
            yield replace(listen, port=listeners[0].getsockname()[1])


def _listeners(listen: Endpoint) -> Iterator[socket.socket]:
    """A name such as localhost may have several addresses, of which the machine may lack a kind."""
    flags = 0 if listen.ip else socket.AI_ADDRCONFIG
    found = socket.getaddrinfo(listen.host, listen.port, type=socket.SOCK_STREAM, flags=flags)
    for family, address in dict.fromkeys((each[0], each[4]) for each in found):
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
        listener.setblocking(False)
        yield listener


def _noting(connections: Connections) -> Middleware:
    @web.middleware
    async def note(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.transport:
            connections.note_request(request.transport)
        return await handler(request)

    return note


async def _forbid_sniffing(_: web.Request, response: web.StreamResponse) -> None:
    response.headers["X-Content-Type-Options"] = "nosniff"


def _viewers_only(access: Access, but: Collection[object]) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        authorization = request.headers.get("Authorization", "")
        try:
            if request.match_info.handler not in but:
                access.check(_token(authorization), Role.VIEWER)
        except (TokenInvalid, RoleForbidden) as error:
            # After a 403 a browser keeps sending the same password, and never asks for another.
            if isinstance(error, RoleForbidden) and bearer_token(authorization):
                raise web.HTTPForbidden(text=f"{error}\n") from None
            challenge = {"WWW-Authenticate": _challenge(request)}
            raise web.HTTPUnauthorized(text=f"{error}\n{_SIGN_IN}\n", headers=challenge) from None
        return await handler(request)

    return check


def _challenge(request: web.Request) -> str:
    """Basic makes a browser ask for a password, which a page's own refresh must not keep doing."""
    if "X-Requested-With" in request.headers and "Authorization" in request.headers:
        return 'Bearer realm="banditd"'
    return 'Basic realm="banditd: any name, the viewer or admin token as password"'


def _token(authorization: str) -> str:
    """A bearer token, or the password of basic authentication, which browsers can ask for."""
    scheme, _, encoded = authorization.partition(" ")
    if scheme.lower() != "basic":
        return bearer_token(authorization)
    try:
        return b64decode(encoded).decode().partition(":")[2]
    except (binascii.Error, ValueError):
        return ""
