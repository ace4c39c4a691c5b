"""OpenFeature's remote evaluation protocol: https://github.com/open-feature/protocol

Flags map to experiments as in `banditd.openfeature`, except that a request names no type, so an
arm's text decides the type of the flag's value.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from aiohttp import web

from banditd_service import heavy
from banditd_service.app.service import Service
from banditd_service.domain import checks, errors, limits
from banditd_service.domain.errors import BanditError, InvalidField, quote
from banditd_service.domain.experiment import Arm
from banditd_service.domain.traffic import Reason, Select
from banditd_service.rpc.http_calls import HttpBinding, json_response, media_type
from banditd_service.rpc.json_bodies import JSON, SHORT_BYTES, load_object, without_repeats
from banditd_service.store.catalog import Catalog, StoredExperiment

_FLAGS = "/ofrep/v1/evaluate/flags"
# A pause is not DISABLED, on which Go's provider gives the code's default for the control's value.
_REASONS = {Reason.PAUSED: "STATIC", Reason.CONCLUDED: "STATIC", Reason.NOT_ENROLLED: "DEFAULT"}
_NUMERIC = re.compile(r"\s*-?[0-9]")  # at the start of a number, but also of 2.0.1 or 10px
_TYPES = int, float, str  # each can hold those before it
_LARGEST_INTEGER = 2**53 - 1  # JavaScript and Go read every number as a double

_widest_types: WeakKeyDictionary[StoredExperiment, type] = WeakKeyDictionary()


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
    select = await heavy.run_if(len(body) > SHORT_BYTES, _select, body)
    if not checks.NAME.fullmatch(name := request.match_info["key"]):
        raise errors.ExperimentNotFound(f"there is no experiment {quote(name)}; check the name")
    decision: Any = await service.dispatcher.serve_one(name, select)
    return json_response(
        {
            "key": name,
            "value": await _flag_value(service.catalog, name, decision.arm),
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


def _select(body: bytes) -> Select:
    context = load_object(body).get("context") or {}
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
    # The context may be meant for other providers too, so an odd attribute is no error.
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


async def _flag_value(catalog: Catalog, name: str, arm: Arm) -> object:
    """An experiment's numeric values share one type. If 1.9 came as a number and 1.10 as text, the
    users of one arm would get the code's default, and their rewards would count for that arm."""
    if not _NUMERIC.match(text := arm.payload or arm.name):
        return _json_or_text(text)
    # The arm may have been edited since it was chosen.
    return max(_type_of(text), await catalog.use(name, _widest_type), key=_TYPES.index)(text)


async def _widest_type(stored: StoredExperiment) -> type:
    """Retired arms count, so that a guardrail cannot change the type."""
    if stored not in _widest_types:
        texts = filter(_NUMERIC.match, (arm.payload or arm.name for arm in stored.experiment.arms))
        _widest_types[stored] = max(map(_type_of, texts), key=_TYPES.index, default=int)
    return _widest_types[stored]


def _type_of(text: str) -> type:
    """int or float only if the number prints as the same text, which 1.10 and 007 do not."""
    with suppress(ValueError):
        return int if str(_integer(text)) == text else str
    with suppress(ValueError):
        shortest = repr(float(text))
        if text == shortest or ("." in text and text == f"{Decimal(shortest):f}"):
            return float
    return str


def _integer(text: str) -> int:
    if abs(value := int(text)) > _LARGEST_INTEGER:
        raise ValueError(text)
    return value


def _json_or_text(text: str) -> object:
    """A boolean, object or list, if all providers would read it alike, as in RFC 7493."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text, object_pairs_hook=without_repeats, parse_int=_integer)
        if isinstance(value, bool | dict | list):
            # Raises for NaN, for half a character, and if it is too deep to go in an answer.
            json.dumps([value], allow_nan=False, ensure_ascii=False).encode()
            return value
    return text


def _refuse(request: web.Request, error: BanditError) -> web.Response:
    status, code = _FAILURES.get(type(error), (500, "GENERAL"))
    # Java's provider throws on a body without metadata.
    body = {**request.match_info, "errorCode": code, "errorDetails": str(error), "metadata": {}}
    response = json_response(body, status)
    if status == 429:  # without this, .NET's provider gives every default for a minute
        response.headers["Retry-After"] = "0"
    return response
