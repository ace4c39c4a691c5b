"""The HTTP server: health for anyone, the API's calls by their roles, and all else for viewers."""

from base64 import b64decode
from collections.abc import Awaitable, Collection, Sequence
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from banditd_service.app.access import Access, Role, bearer_token
from banditd_service.app.config import Config
from banditd_service.app.service import Service
from banditd_service.domain.errors import HostForbidden, RoleForbidden, TokenInvalid
from banditd_service.web.dashboard.pages import ADMIN, Dashboard
from banditd_service.web.metrics import MetricsPage

_NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}
_SIGN_IN = (
    "In a browser, reload and give your name, with the viewer or admin token as the password."
)


def application(service: Service, config: Config, calls: Sequence[web.RouteDef]) -> web.Application:
    """`calls` check their own tokens, and set their own headers."""

    async def live(_: web.Request) -> web.Response:
        return web.Response(text="alive\n", headers=_NO_SNIFFING)

    async def ready(_: web.Request) -> web.Response:
        if service.health.serving:
            return web.Response(text="serving\n", headers=_NO_SNIFFING)
        text = f"not serving: {service.health.cause}\n"
        return web.Response(text=text, status=503, headers=_NO_SNIFFING)

    own = [web.get("/livez", live), web.get("/readyz", ready), web.get("/healthz", ready)]
    own += calls
    app = web.Application(
        middlewares=[_viewers_only(service.access, config, but={route.handler for route in own})]
    )
    app.router.add_routes(own)
    app.router.add_get("/metrics", MetricsPage(service).get)
    app.router.add_routes(Dashboard(service).routes())
    return app


def _viewers_only(access: Access, config: Config, but: Collection[object]) -> Middleware:
    async def show(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            name, token = _sign_in(request.headers.get("Authorization", ""))
            _check_viewer(access, token, request)
            with suppress(RoleForbidden):  # an action needs all that a call would
                access.check(token, Role.ADMIN)
                if not config.needs_certificate or request.get_extra_info("peercert"):
                    request[ADMIN] = name
            response = await handler(request)
        except web.HTTPException as refusal:
            refusal.headers.update(_NO_SNIFFING)
            raise
        response.headers.update(_NO_SNIFFING)
        return response

    @web.middleware
    def choose(request: web.Request, handler: Handler) -> Awaitable[web.StreamResponse]:
        return handler(request) if request.match_info.handler in but else show(request, handler)

    return choose


def _check_viewer(access: Access, token: str, request: web.Request) -> None:
    authorization = request.headers.get("Authorization", "")
    try:
        access.check_host(request.headers.get("Host", ""))
        access.check(token, Role.VIEWER)
    except HostForbidden as error:
        raise web.HTTPForbidden(text=f"{error}\n") from None
    except (TokenInvalid, RoleForbidden) as error:
        # After a 403 a browser keeps sending the same password, and never asks for another.
        if isinstance(error, RoleForbidden) and bearer_token(authorization):
            raise web.HTTPForbidden(text=f"{error}\n") from None
        challenge = {"WWW-Authenticate": _challenge(request)}
        raise web.HTTPUnauthorized(text=f"{error}\n{_SIGN_IN}\n", headers=challenge) from None


def _challenge(request: web.Request) -> str:
    """Basic makes a browser ask for a password, which a page's own refresh must not keep doing."""
    if "X-Requested-With" in request.headers and "Authorization" in request.headers:
        return 'Bearer realm="banditd"'
    return 'Basic realm="banditd: your name, the viewer or admin token as password"'


def _sign_in(authorization: str) -> tuple[str, str]:
    """No name and a bearer token, or both by basic authentication, which browsers can ask for."""
    scheme, _, encoded = authorization.partition(" ")
    if scheme.lower() != "basic":
        return "", bearer_token(authorization)
    try:
        name, _, token = b64decode(encoded).decode().partition(":")
    except ValueError:
        return "", ""
    return name, token
