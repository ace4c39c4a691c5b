"""The dashboard's routes. Viewers share their audits, so these do not grow with their number.

Both pages lie at the root, so the same relative links work on each and under a proxy's sub-path.
An experiment is named in the query, because browsers rewrite "." and ".." in a path.
"""

import asyncio
import gzip
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import Generic, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from banditd_service import heavy
from banditd_service.app.audits import Audits
from banditd_service.app.gate import admin_named
from banditd_service.app.service import Service
from banditd_service.domain import errors, lifecycle
from banditd_service.domain.audit import Action, AuditOptions
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.store.definitions import ChangePage, read_changes
from banditd_service.web.dashboard import rendering
from banditd_service.web.dashboard.listing import UNREADABLE, Row, Survey, oldest_ms

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

ADMIN = "admin"  # a request has this key if it may act, with the name that was given at sign-in

_EXPERIMENTS_PER_PAGE = 25
_CHANGES_SHOWN = 20
_KEPT_PER_SECOND_SPENT = 10
_LONGEST_SECONDS = 30.0

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FOREVER = "private, max-age=31536000, immutable"
# plotly.js adds an empty <style> and fills it through the CSSOM; this is the hash of nothing.
_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_PAGE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE}; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Content-Type": "text/html; charset=utf-8",
    "Referrer-Policy": "no-referrer",
}

# On 503, and on no other status, an open page keeps its figures and marks them as stale.
_PASSING_PROBLEM = HTTPStatus.SERVICE_UNAVAILABLE, "The service cannot answer just now"
_PROBLEMS = {
    InvalidField: (HTTPStatus.NOT_FOUND, "There is no such experiment"),
    errors.ExperimentNotFound: (HTTPStatus.NOT_FOUND, "There is no such experiment"),
    errors.StateDamaged: (HTTPStatus.INTERNAL_SERVER_ERROR, "This experiment is damaged"),
    errors.FormatTooNew: (HTTPStatus.INTERNAL_SERVER_ERROR, "This needs a newer banditd"),
    errors.StoreUnavailable: (HTTPStatus.SERVICE_UNAVAILABLE, "Redis is not available"),
}
_REFUSALS = {  # of an action
    errors.OriginForbidden: HTTPStatus.FORBIDDEN,
    errors.RoleForbidden: HTTPStatus.FORBIDDEN,
    errors.ConcurrentChange: HTTPStatus.CONFLICT,
    errors.StoreUnavailable: HTTPStatus.SERVICE_UNAVAILABLE,
}


class Dashboard:
    def __init__(self, service: Service) -> None:
        self._catalog, self._management = service.catalog, service.management
        self._audits = Audits(service.catalog)
        self._names = BriefCache[str, list[str]](lambda _: service.management.names(), seconds=1)
        self._survey = Survey(self._read_row)
        self._details = BriefCache(self._read_details, seconds=1)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", _page(self._list)),
            web.get("/experiment", _page(self._experiment)),
            web.post("/action", self._act),
            web.get("/static/{name}", _static_file),
        ]

    async def _list(self, request: web.Request) -> bytes:
        query = dict(request.query)
        filters = {key: query.get(key, "").lower() for key in ("state", "warning")}
        state, warning = filters.values()

        def page_now() -> rendering.SearchPage:
            rows = [row for row in self._survey.listing().rows if row.passes(state, warning)]
            return rendering.find_page(rows, query, _EXPERIMENTS_PER_PAGE)

        self._survey.follow(await self._names.get(""))
        await self._survey.refresh(row.name for row in page_now().items)
        page, overview = page_now(), self._survey.listing().overview
        time_ms = oldest_ms(page.items) or overview.oldest_ms or int(time.time() * 1000)
        values = {"listing": overview, "filters": filters, "page": page, "time_ms": time_ms}
        return await heavy.run(rendering.render, "list.html", values)

    async def _read_row(self, name: str) -> Row | None:
        try:
            return await self._audits.audit(name, Row.of)
        except errors.ExperimentNotFound:
            return None
        except errors.BanditError as error:
            if isinstance(error, errors.StoreUnavailable):
                # Raises in turn if all of Redis is away, which is no fault of this experiment.
                await self._management.page(size=1)
            return Row(name, UNREADABLE, str(error))
        except Exception:  # or one experiment would keep all those after it from being read
            log.exception("the audit of %s failed", name)
            return Row(name, UNREADABLE, "its audit failed; the service's log says why")

    async def _experiment(self, request: web.Request) -> bytes:
        """A change shows at once, whichever replica made it, since an action needs its etag."""
        query, may_act = dict(request.query), ADMIN in request
        experiment = await self._management.get(query.get("name", ""))
        details, history = await self._details.get((experiment.name, experiment.etag))
        return await heavy.run(rendering.render_experiment, details, history, query, may_act)

    async def _act(self, request: web.Request) -> web.Response:
        """The query has a `name` and `etag`, the `action`, and any `arm` or `percent`."""
        query, name = request.query, request.query.get("name", "")
        try:
            _check_may_act(request)
            if not query.get("etag"):
                raise InvalidField("etag is missing; reload the page")
            edit = _edit(query.get("action", ""), query.get("arm", ""), query.get("percent", ""))
            actor = admin_named(request[ADMIN] or "(dashboard)", "the name given at sign-in")
            await self._management.change(name, edit, actor, query["etag"])
        except errors.BanditError as error:
            status = _REFUSALS.get(type(error), HTTPStatus.BAD_REQUEST)
            return web.Response(text=f"It failed: {error}.", status=status)
        self._survey.outdate(name)
        return web.Response(status=HTTPStatus.NO_CONTENT)

    async def _read_details(self, version: tuple[str, str]) -> tuple[bytes, ChangePage]:
        name, options = version[0], AuditOptions(include_timeline=True)
        details = await self._audits.audit(name, rendering.details, options)
        latest = partial(read_changes, count=_CHANGES_SHOWN, after=None)
        return details, await self._catalog.use(name, latest)


def _check_may_act(request: web.Request) -> None:
    """A browser adds its sign-in to any site's request. But it lets another site's page send a
    header of its own only if the service agrees beforehand, which these routes never do. The second
    test is in case a proxy agrees in their place."""
    site = request.headers.get("Sec-Fetch-Site")
    if "X-Requested-With" not in request.headers or site in ("cross-site", "same-site"):
        raise errors.OriginForbidden("only the dashboard's own page may do this")
    if ADMIN not in request:
        raise errors.RoleForbidden("this needs the admin token; sign in with that")


def _edit(action: str, arm: str, percent: str) -> lifecycle.Edit:
    match action:
        case Action.PAUSE:
            return lifecycle.pause
        case Action.RESUME | Action.REOPEN:
            return partial(lifecycle.resume, reopen=action == Action.REOPEN)
        case Action.CONCLUDE:
            return partial(lifecycle.conclude, winner=arm)
        case Action.RETIRE:
            return partial(lifecycle.retire_arm, name=arm)
        case Action.SHARE:
            share = {"traffic_share": _share(percent)}
            return partial(lifecycle.update, new=lifecycle.Update(list(share), share))
    raise InvalidField(f"action is {quote(action)}; use one of {', '.join(Action)}")


def _share(percent: str) -> float:
    """In decimal, or 1.1% would be stored as 0.011000000000000001."""
    with suppress(InvalidOperation):
        if 0 <= Decimal(percent) <= 100:
            return abs(float(Decimal(percent) / 100))
    raise InvalidField(f"the share is {quote(percent)}; use a percentage from 0 to 100")


def _page(write: Callable[[web.Request], Awaitable[bytes]]) -> Handler:
    """`write` gives the HTML."""

    async def get(request: web.Request) -> web.Response:
        try:
            # A trivial job starts the process for heavy work and has it import the dashboard. That
            # time must not count towards a reading, which is kept for longer the longer it took.
            await heavy.run(rendering.version_of, "icon.svg")
            status, html = HTTPStatus.OK, await write(request)
        except errors.BanditError as error:
            status, title = _PROBLEMS.get(type(error), _PASSING_PROBLEM)
            values = {"title": title, "detail": str(error), "time_ms": None}
            html = await heavy.run(rendering.render, "problem.html", values)
        return web.Response(body=html, status=status, headers=_PAGE_HEADERS)

    return get


async def _static_file(request: web.Request) -> web.Response:
    path = rendering.static_files().get(request.match_info["name"])
    if path is None or path.suffix not in _TYPES:
        raise web.HTTPNotFound
    # During an upgrade, a page from one replica may ask another for a version it lacks.
    is_current = request.query.get("v") == rendering.version_of(path.name)
    headers = {
        "Cache-Control": _FOREVER if is_current else "no-store",
        "Content-Type": f"{_TYPES[path.suffix]}; charset=utf-8",
        "Vary": "Accept-Encoding",
    }
    read: Callable[[Path], bytes] = Path.read_bytes
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        read, headers["Content-Encoding"] = _compressed, "gzip"
    # Reading and compressing do not hold the interpreter's lock, so a thread will do.
    return web.Response(body=await asyncio.to_thread(read, path), headers=headers)


@cache
def _compressed(path: Path) -> bytes:
    return gzip.compress(path.read_bytes(), compresslevel=6)


class BriefCache(Generic[K, T]):
    """Keeps a result for `seconds`, and a costly one for longer, so that watching stays cheap.

    Callers that miss together share one computation. A failure is not kept.
    """

    def __init__(self, compute: Callable[[K], Awaitable[T]], seconds: float) -> None:
        self._compute = compute
        self._seconds = seconds
        self._results: dict[K, asyncio.Future[T]] = {}

    async def get(self, key: K) -> T:
        if key not in self._results:
            self._start(key)
        return await asyncio.shield(self._results[key])

    def _start(self, key: K) -> None:
        loop = asyncio.get_running_loop()
        started = loop.time()

        def forget_in_time(result: asyncio.Future[T]) -> None:
            if result.cancelled() or result.exception():
                del self._results[key]
                return
            earned = min((loop.time() - started) * _KEPT_PER_SECOND_SPENT, _LONGEST_SECONDS)
            loop.call_later(max(self._seconds, earned), self._results.pop, key)

        self._results[key] = asyncio.ensure_future(self._compute(key))
        self._results[key].add_done_callback(forget_in_time)
