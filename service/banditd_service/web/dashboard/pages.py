"""The dashboard's routes.

Both pages lie at the root, so the same relative links work on each and under a proxy's sub-path.
An experiment is named in the query, because browsers rewrite "." and ".." in a path.
"""

import time
from http import HTTPStatus
from operator import attrgetter

from aiohttp import web

from banditd_service import heavy
from banditd_service.app.service import Service
from banditd_service.domain import errors
from banditd_service.web.dashboard.assets import Assets
from banditd_service.web.dashboard.listing import Listing, Row, oldest_ms
from banditd_service.web.dashboard.paging import Page, find_page
from banditd_service.web.dashboard.reader import Reader
from banditd_service.web.dashboard.rendering import environment
from banditd_service.web.dashboard.views import arm_table

_EXPERIMENTS_PER_PAGE = 25
_ARMS_PER_PAGE = 20

# plotly.js adds an empty <style> and fills it through the CSSOM; this is the hash of nothing.
_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_PAGE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE}; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
}

# On 503, and on no other status, an open page keeps its figures and marks them as stale.
_PASSING_PROBLEM = HTTPStatus.SERVICE_UNAVAILABLE, "The service cannot answer just now"
_PROBLEMS = {
    errors.InvalidField: (HTTPStatus.NOT_FOUND, "There is no such experiment"),
    errors.ExperimentNotFound: (HTTPStatus.NOT_FOUND, "There is no such experiment"),
    errors.StateDamaged: (HTTPStatus.INTERNAL_SERVER_ERROR, "This experiment is damaged"),
    errors.FormatTooNew: (HTTPStatus.INTERNAL_SERVER_ERROR, "This needs a newer banditd"),
    errors.StoreUnavailable: (HTTPStatus.SERVICE_UNAVAILABLE, "Redis is not available"),
}


class Dashboard:
    def __init__(self, service: Service) -> None:
        self._reader = Reader(service)
        self._assets = Assets()
        self._templates = environment(self._assets)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._list),
            web.get("/experiment", self._experiment),
            web.get("/static/{name}", self._assets.get),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        filters = {key: request.query.get(key, "").lower() for key in ("state", "warning")}

        def page_of(listing: Listing) -> Page[Row]:
            rows = listing.having(**filters)
            return find_page(rows, attrgetter("name"), request.query, _EXPERIMENTS_PER_PAGE)

        try:
            listing = await self._reader.listing(page_of)
        except errors.BanditError as error:
            return await self._problem(error)
        page = page_of(listing)
        time_ms = oldest_ms(page.items) or listing.oldest_ms or int(time.time() * 1000)
        return await self._render(
            "list.html", listing=listing, filters=filters, page=page, time_ms=time_ms
        )

    async def _experiment(self, request: web.Request) -> web.Response:
        try:
            details = await self._reader.details(request.query.get("name", ""))
        except errors.BanditError as error:
            return await self._problem(error)
        page = find_page(details.ranking, attrgetter("name"), request.query, _ARMS_PER_PAGE)
        table = arm_table(details, page.items)
        return await self._render(
            "experiment.html", page=page, details=details, table=table, time_ms=details.time_ms
        )

    async def _problem(self, error: errors.BanditError) -> web.Response:
        status, title = _PROBLEMS.get(type(error), _PASSING_PROBLEM)
        return await self._render(
            "problem.html", status, title=title, detail=str(error), time_ms=None
        )

    async def _render(
        self, template: str, status: int = HTTPStatus.OK, **values: object
    ) -> web.Response:
        html = await heavy.run(lambda: self._templates.get_template(template).render(values))
        return web.Response(
            text=html, status=status, content_type="text/html", headers=_PAGE_HEADERS
        )
