"""The dashboard's buttons: who may press them, and what each does.

A browser adds its sign-in to any site's request. But it lets another site's page send a header of
its own only if the service agrees beforehand, which these routes never do.
"""

from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import partial

from aiohttp import web

from banditd_service.app.gate import admin_named
from banditd_service.app.management import Management
from banditd_service.domain import errors, lifecycle
from banditd_service.domain.audit import Action
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.experiment import Experiment

ADMIN = "admin"  # a request has this key if it may act, with the name that was given at sign-in
_OTHER_SITES = ("cross-site", "same-site")  # in case a proxy agrees in its place


async def act(management: Management, request: web.Request) -> Experiment:
    """The query has a `name` and `etag`, the `action`, and any `arm` or `percent`."""
    headers, query = request.headers, request.query
    if "X-Requested-With" not in headers or headers.get("Sec-Fetch-Site") in _OTHER_SITES:
        raise errors.OriginForbidden("only the dashboard's own page may do this")
    if ADMIN not in request:
        raise errors.RoleForbidden("this needs the admin token; sign in with that")
    if not query.get("etag"):
        raise InvalidField("etag is missing; reload the page")
    edit = _edit(query.get("action", ""), query.get("arm", ""), query.get("percent", ""))
    actor = admin_named(request[ADMIN] or "(dashboard)", "the name given at sign-in")
    return await management.change(query.get("name", ""), edit, actor, query["etag"])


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
