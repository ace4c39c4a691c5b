"""How a call over HTTP reaches the gate, and what keeps other sites' pages from making one.

A browser sends `Origin` with every POST, and a page cannot forge it. So a call that has one is
refused unless it was named, even if it is the service's own: a site can point its name at this
machine. Only a bearer token counts, never the dashboard's sign-in, which a browser adds unasked.
"""

import asyncio
import json
import logging
import math
import re
import time
import zlib
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from banditd_service.app.access import Role
from banditd_service.app.config import Config
from banditd_service.app.gate import Call, Gate, role_for
from banditd_service.app.service import Service
from banditd_service.domain import errors, limits
from banditd_service.domain.errors import BanditError, InvalidField, quote
from banditd_service.rpc.json_bodies import JSON

log = logging.getLogger(__name__)

Answer = Callable[[web.Request, bytes], Awaitable[web.Response]]
Refuse = Callable[[web.Request, BanditError], web.Response]

_MILLISECONDS = re.compile(r"[0-9]{1,10}")
_PREFLIGHT_SECONDS = "7200"  # the longest that Chromium remembers one
_QUIET_SECONDS = 60  # between log lines on refused origins
_TOO_LARGE = f"the request is over {limits.MAX_MESSAGE_BYTES // 2**20} MiB; send less at once"


class HttpBinding:
    def __init__(self, service: Service, config: Config) -> None:
        self._gate, self._health = service.gate, service.health
        self._origins, self._access = config.cors_origins, service.access
        self._quiet_until = -math.inf
        self._needs_certificate = config.needs_certificate

    def route(self, path: str, method: str | None, answer: Answer, refuse: Refuse) -> web.RouteDef:
        """Its calls pass the gate as this method of the API. With none, `answer` must refuse."""

        async def handle(request: web.Request) -> web.Response:
            origin = request.headers.get("Origin")
            try:
                self._check_origin(origin)
                if origin and request.method == "OPTIONS":
                    response = _preflight(request)
                elif method:
                    response = await self._call(method, request, answer)
                else:
                    response = await answer(request, b"")
            except BanditError as error:
                response = refuse(request, error.detached())
                if isinstance(error, errors.TokenInvalid):
                    response.headers["WWW-Authenticate"] = 'Bearer realm="banditd"'
            response.headers["X-Content-Type-Options"] = "nosniff"
            if origin in self._origins:
                response.headers["Access-Control-Allow-Origin"] = origin
                if self._access.is_open:  # a beacon always has credentials, and never a token
                    response.headers["Access-Control-Allow-Credentials"] = "true"
            if self._health.is_stopping:  # so that the caller's next call goes to another replica
                response.force_close()
            return response

        return web.route("*", path, handle)

    def _check_origin(self, origin: str | None) -> None:
        if origin is not None and origin not in self._origins:
            # A browser shows a page no reason, so the log gives it.
            if (now := time.monotonic()) > self._quiet_until:
                self._quiet_until = now + _QUIET_SECONDS
                log.warning("refused a page of %s, which is no --cors-origin", quote(origin))
            raise errors.OriginForbidden(
                f"pages of {quote(origin)} may not call; name it with `banditd serve --cors-origin`"
            )

    async def _call(self, method: str, request: web.Request, answer: Answer) -> web.Response:
        if request.method != "POST":
            raise errors.Unsupported(f"the request is a {quote(request.method)}; use POST")
        self._access.check_host(request.headers.get("Host", ""))
        # With no tokens a page is a client, since any script on its site can make its calls.
        is_open_page = self._access.is_open and "Origin" in request.headers
        if is_open_page and role_for(method) is not Role.CLIENT:
            raise errors.RoleForbidden(f"a page may call {method} only with a token; set tokens")
        if self._needs_certificate and not request.get_extra_info("peercert"):
            raise errors.TokenInvalid("no client certificate was shown; calls need one here")
        serve, seconds = partial(answer, request), _timeout_seconds(request)
        if seconds is None:
            return await self._gate.unary(method, _Call(request, None), serve)
        if seconds == 0:
            raise errors.DeadlineExceeded("connect-timeout-ms is 0, so the call was not made")
        try:
            async with asyncio.timeout(seconds) as deadline:
                return await self._gate.unary(method, _Call(request, deadline), serve)
        except TimeoutError:
            raise errors.DeadlineExceeded(
                "no answer came within connect-timeout-ms; the call may have taken effect"
            ) from None


def media_type(request: web.Request) -> str:
    """aiohttp's own reading of the parameters can fail, or take half a second."""
    kind = request.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    is_beacon = kind in ("text/plain", "") and "Origin" in request.headers
    return JSON if is_beacon else kind


def json_response(body: object, status: int = 200) -> web.Response:
    """With no charset, since Connect names the exact content type."""
    return web.Response(body=json.dumps(body).encode(), status=status, content_type=JSON)


class _Call(Call):
    def __init__(self, request: web.Request, deadline: asyncio.Timeout | None) -> None:
        self._request, self._deadline = request, deadline

    def connection(self) -> object:
        return self._request.protocol

    def header(self, name: str) -> str:
        return self._request.headers.get(name, "")

    def seconds_left(self) -> float:
        """0 only once the timeout has fired, since it is what ends the call."""
        if not self._deadline or (end := self._deadline.when()) is None:
            return math.inf
        left = max(end - asyncio.get_running_loop().time(), math.ulp(0))
        return 0 if self._deadline.expired() else left

    async def read(self, gate: Gate) -> bytes:
        coding = self.header("content-encoding").lower() or "identity"
        if coding not in ("identity", "gzip"):
            raise errors.Unsupported(f"content-encoding is {quote(coding)}; use gzip or identity")
        if (self._request.content_length or 0) > limits.MAX_MESSAGE_BYTES:
            raise errors.RequestTooLarge(_TOO_LARGE)
        content, chunks = self._request.content, []
        try:
            while not content.at_eof():
                chunks.append(chunk := content.read_nowait() or await content.readany())
                if self.held + len(chunk) > limits.MAX_MESSAGE_BYTES:
                    raise errors.RequestTooLarge(_TOO_LARGE)
                gate.hold(self, len(chunk))
        except (HttpProcessingError, web.RequestPayloadError, OSError):
            raise InvalidField("the request's body is broken off; send it again") from None
        if (body := b"".join(chunks)) and coding == "gzip":
            gate.hold(self, len(body := _gunzip(body)))
        return body


def _gunzip(data: bytes) -> bytes:
    """No further than the limit: a few kilobytes can hold gigabytes."""
    unpacker = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        body = unpacker.decompress(data, limits.MAX_MESSAGE_BYTES + 1)
    except zlib.error:
        body = b""
    if len(body) > limits.MAX_MESSAGE_BYTES:
        raise errors.RequestTooLarge(_TOO_LARGE)
    if not unpacker.eof or unpacker.unused_data:
        raise InvalidField("the request is not one whole gzip stream; check its content-encoding")
    return body


def _timeout_seconds(request: web.Request) -> float | None:
    text = request.headers.get("connect-timeout-ms")
    if text is not None and not _MILLISECONDS.fullmatch(text):
        raise InvalidField(f"connect-timeout-ms is {quote(text)}; use milliseconds, such as 250")
    return None if text is None else int(text) / 1000


def _preflight(request: web.Request) -> web.Response:
    """A named origin may send any header, such as those that tracing adds."""
    asked = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": "POST",
        "Access-Control-Allow-Headers": asked if asked.isascii() else "",
        "Access-Control-Max-Age": _PREFLIGHT_SECONDS,
    }
    return web.Response(status=204, headers=headers)
