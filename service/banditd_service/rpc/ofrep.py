"""OpenFeature's remote evaluation protocol: https://github.com/open-feature/protocol

Flags map to experiments as in `banditd.openfeature`, except that a request names no type.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import web

from banditd_service.app.service import Service
from banditd_service.domain import checks, errors, limits
from banditd_service.domain.errors import BanditError, InvalidField, quote
from banditd_service.domain.traffic import Reason, Select
from banditd_service.rpc.flag_values import flag_value
from banditd_service.rpc.http_calls import HttpBinding, json_response, media_type
from banditd_service.rpc.json_bodies import JSON, read_json

_FLAGS = "/ofrep/v1/evaluate/flags"
# A pause is not DISABLED, on which Go's provider gives the code's default for the control's value.
_REASONS = {Reason.PAUSED: "STATIC", Reason.CONCLUDED: "STATIC", Reason.NOT_ENROLLED: "DEFAULT"}


class _NoTargetingKey(InvalidField):
    pass


class _InvalidContext(InvalidField):
    pass


class _Bulk(InvalidField):
    pass


# Anything else is a 500 and GENERAL.
_FAILURES: dict[type[BanditError], tuple[int, str]] = {
    _NoTargetingKey: (400, "TARGETING_KEY_MISSING"),
    _InvalidContext: (400, "INVALID_CONTEXT"),
    InvalidField: (400, "PARSE_ERROR"),
    **dict.fromkeys((_Bulk, errors.Unsupported, errors.RequestTooLarge), (400, "GENERAL")),
    errors.TokenInvalid: (401, "GENERAL"),
    errors.RoleForbidden: (403, "GENERAL"),
    **dict.fromkeys((errors.OriginForbidden, errors.HostForbidden), (403, "GENERAL")),
    errors.ExperimentNotFound: (404, "FLAG_NOT_FOUND"),
    errors.Overloaded: (429, "GENERAL"),
}


def ofrep_routes(service: Service, binding: HttpBinding) -> Iterator[web.RouteDef]:
    yield binding.route(f"{_FLAGS}/{{key:.*}}", "SelectArm", partial(_evaluate, service), _refuse)
    yield binding.route(_FLAGS, "SelectArm", _evaluate_all, _refuse)


async def _evaluate(service: Service, request: web.Request, body: bytes) -> web.Response:
    if (kind := media_type(request)) not in (JSON, ""):  # Go's provider has long sent none
        raise errors.Unsupported(f"content-type is {quote(kind)}; use {JSON}")
    name, select = request.match_info["key"], await read_json(body, _select)
    if not checks.NAME.fullmatch(name):
        raise errors.ExperimentNotFound(f"there is no experiment {quote(name)}; check the name")
    decision: Any = await service.dispatcher.serve_one(name, select)
    return json_response(
        {
            "key": name,
            "value": await flag_value(service.catalog, name, decision.arm),
            "variant": decision.arm.name,
            "reason": _REASONS.get(decision.reason, "SPLIT"),
            "metadata": {
                "decision_id": f"{name}~{decision.id}",  # as the Python client's
                "round": decision.round,
                "paused": decision.reason is Reason.PAUSED,
            },
        }
    )


async def _evaluate_all(_: web.Request, __: bytes) -> web.Response:
    raise _Bulk(
        "bulk evaluation would enrol the user in every experiment at once, seen or not; "
        "evaluate one flag at a time, as server-side providers do"
    )


def _select(body: dict[str, Any]) -> Select:
    context = body.get("context") or {}
    if not isinstance(context, dict):
        raise _InvalidContext("context is no JSON object; send one, with a targetingKey")
    # A decision without a unit could never be tracked, and would count against its arm.
    if (key := context.pop("targetingKey", None)) in (None, ""):
        raise _NoTargetingKey("the context needs a targetingKey, such as the user's id")
    unit = _text(key, limits.MAX_UNIT_BYTES) if type(key) in (str, int) else ""
    if not unit:
        raise _InvalidContext(
            f"targetingKey is {quote(str(key))}; use text of up to {limits.MAX_UNIT_BYTES:,} bytes"
        )
    # Other providers may be an attribute's real readers, so none may fail an evaluation.
    texts = {name: _text(each, limits.MAX_VALUE_BYTES) for name, each in context.items()}
    return Select(unit, context=texts)


def _text(value: object, most_bytes: int) -> str:
    """Empty, which counts as missing, unless it is a string, number or boolean that fits."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int | float):
        value = str(value).lower()
    with suppress(UnicodeEncodeError):
        if isinstance(value, str) and len(value.encode()) <= most_bytes:
            return value
    return ""


def _refuse(request: web.Request, error: BanditError) -> web.Response:
    status, code = _FAILURES.get(type(error), (500, "GENERAL"))
    # Java's provider throws on a body without metadata.
    body = {**request.match_info, "errorCode": code, "errorDetails": str(error), "metadata": {}}
    response = json_response(body, status)
    if status == 429:  # without this, .NET's provider gives every default for a minute
        response.headers["Retry-After"] = "0"
    return response
