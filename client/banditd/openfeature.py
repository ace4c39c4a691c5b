"""An OpenFeature provider. It needs the `openfeature` extra."""

import json
import math
import re
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from hashlib import sha256
from itertools import accumulate
from typing import Any, cast

from openfeature.evaluation_context import EvaluationContext
from openfeature.exception import ErrorCode
from openfeature.flag_evaluation import FlagResolutionDetails, FlagType
from openfeature.flag_evaluation import Reason as FlagReason
from openfeature.provider import AbstractProvider, Metadata
from openfeature.track import TrackingEventDetails

from banditd import _arguments
from banditd._calls import finish
from banditd._clients import AsyncClient, BaseClient, Client
from banditd._decisions import Decision, Reason
from banditd._errors import InvalidArgument, invalid
from banditd._outbox import FLUSH_TIMEOUT
from banditd._tracing import traced

__all__ = ["BanditdProvider"]

_NAME = re.compile(r"[A-Za-z0-9._-]{1,128}")  # of an experiment, or of an attribute
_MEASURE = re.compile(f"({_NAME.pattern})(?:/({_NAME.pattern}))?")  # an experiment, and a metric
_MAX_VALUE_BYTES = 256
_MAX_EVENT_BYTES = _MAX_EVENT_ID_BYTES = 128
_NO_KEY = "The evaluation context needs a targeting key, such as the user's id."
_REASONS = {
    Reason.POLICY: FlagReason.SPLIT,
    Reason.UNIFORM: FlagReason.SPLIT,
    Reason.STICKY: FlagReason.SPLIT,
    Reason.PAUSED: FlagReason.DISABLED,
    Reason.CONCLUDED: FlagReason.STATIC,
    Reason.NOT_ENROLLED: FlagReason.DEFAULT,
}
_JSON_TYPES: dict[FlagType, tuple[type, ...]] = {
    FlagType.BOOLEAN: (bool,),
    FlagType.INTEGER: (int,),
    FlagType.FLOAT: (int, float),
    FlagType.OBJECT: (dict, list),
}


def _resolver(kind: FlagType) -> Callable[..., FlagResolutionDetails[Any]]:
    def resolve(
        self: "BanditdProvider",
        flag_key: str,
        default_value: object,
        evaluation_context: EvaluationContext | None = None,
    ) -> FlagResolutionDetails[Any]:
        return finish(_resolve(self._client, kind, flag_key, default_value, evaluation_context))

    return resolve


def _async_resolver(
    kind: FlagType,
) -> Callable[..., Coroutine[Any, Any, FlagResolutionDetails[Any]]]:
    async def resolve(
        self: "BanditdProvider",
        flag_key: str,
        default_value: object,
        evaluation_context: EvaluationContext | None = None,
    ) -> FlagResolutionDetails[Any]:
        self._async_client._serving().tracks = self._client._serving().outbox
        return await _resolve(self._async_client, kind, flag_key, default_value, evaluation_context)

    return resolve


class BanditdProvider(AbstractProvider):
    """Serves experiments as flags. It takes the arguments of `banditd.Client`.

    The flag is the experiment, the targeting key the unit and the variant the arm. The value is
    the arm's payload, or its name if it has none, read as JSON unless a string is asked for. The
    evaluation context's attributes are the selection's context. Async evaluations do not block.

    Any error gives the caller's default, with FLAG_NOT_FOUND, TARGETING_KEY_MISSING,
    INVALID_CONTEXT, PARSE_ERROR, TYPE_MISMATCH or, for an outage, GENERAL.
    """

    def __init__(self, target: str | Iterable[str] = "localhost:50051", **options: Any) -> None:
        super().__init__()
        self._targets = _arguments.parse_targets(target)
        self._options = options
        self._make_clients()

    resolve_boolean_details = _resolver(FlagType.BOOLEAN)
    resolve_string_details = _resolver(FlagType.STRING)
    resolve_integer_details = _resolver(FlagType.INTEGER)
    resolve_float_details = _resolver(FlagType.FLOAT)
    resolve_object_details = _resolver(FlagType.OBJECT)

    resolve_boolean_details_async = _async_resolver(FlagType.BOOLEAN)
    resolve_string_details_async = _async_resolver(FlagType.STRING)
    resolve_integer_details_async = _async_resolver(FlagType.INTEGER)
    resolve_float_details_async = _async_resolver(FlagType.FLOAT)
    resolve_object_details_async = _async_resolver(FlagType.OBJECT)

    def get_metadata(self) -> Metadata:
        return Metadata("banditd")

    def track(
        self,
        tracking_event_name: str,
        evaluation_context: EvaluationContext | None = None,
        tracking_event_details: TrackingEventDetails | None = None,
    ) -> None:
        """Tracks the event for the unit, with the value or else 1.

        A name such as "EXPERIMENT" or "EXPERIMENT/METRIC" also reports to that reward or metric,
        unless an event feeds it. The details' attribute `event_id` makes a summed report count
        once. It neither waits nor raises. A reward that cannot be sent is logged.
        """
        unit = evaluation_context.targeting_key if evaluation_context else None
        details = tracking_event_details or TrackingEventDetails()
        try:
            self._track_later(unit, tracking_event_name, details)
        except InvalidArgument as error:
            self._client._serving().outbox.dropped(tracking_event_name, error)

    @traced
    def _track_later(self, unit: str | None, event: str, details: TrackingEventDetails) -> None:
        if unit is None or unit == "":
            raise invalid(_NO_KEY)
        value, event_id = 1 if details.value is None else details.value, _event_id(details)
        item = _arguments.track(unit, event, value, event_id) | {"also_by_name": True}
        if len(event) > _MAX_EVENT_BYTES and (named := _MEASURE.fullmatch(event)):
            item = _arguments.unit_reward(named[1], unit, value, named[2], event_id)
        self._client._serving().outbox.add_reward(item)

    def flush(self, *, timeout: float = FLUSH_TIMEOUT) -> bool:
        """Waits for the rewards tracked so far. See `Client.flush`."""
        return self._client.flush(timeout=timeout)

    def shutdown(self) -> None:
        """Sends the tracked rewards and disconnects. The provider may be set again afterwards."""
        client, async_client = self._client, self._async_client
        self._make_clients()
        async_client._serving().close(0)
        client.close()

    def _make_clients(self) -> None:
        self._client = Client(self._targets, **self._options)
        self._async_client = AsyncClient(self._targets, **self._options)


def _event_id(details: TrackingEventDetails) -> str | None:
    """An attribute may hold anything, and other providers may be its real readers."""
    given = details.attributes.get("event_id")
    if given is None or given == "":
        return None
    text = str(given).encode(errors="replace")
    return text.decode() if len(text) <= _MAX_EVENT_ID_BYTES else sha256(text).hexdigest()


def _attributes(context: EvaluationContext) -> dict[str, str]:
    """Those that an experiment could segment by, the shortest first, for as long as they fit.

    Other providers may be their real readers, so none of them may fail an evaluation.
    """
    usable = []
    for name, value in context.attributes.items():
        with suppress(InvalidArgument):
            size = len((text := _arguments.context_value(name, value)).encode())
            if _NAME.fullmatch(_arguments.text("name", name)) and size <= _MAX_VALUE_BYTES:
                usable.append((_arguments.BYTES_PER_ATTRIBUTE + len(name) + size, name, text))
    usable.sort()
    totals = accumulate(size for size, _, _ in usable)
    return {
        name: text
        for total, (_, name, text) in zip(totals, usable, strict=True)
        if total <= _arguments.MAX_CONTEXT_BYTES
    }


async def _resolve(
    client: BaseClient,
    kind: FlagType,
    flag: str,
    default: object,
    context: EvaluationContext | None,
) -> FlagResolutionDetails[Any]:
    # A decision without a unit could never be tracked, and would count against its arm.
    unit = context.targeting_key if context else None
    if context is None or unit is None or unit == "":
        return _failure(default, ErrorCode.TARGETING_KEY_MISSING, _NO_KEY)
    try:
        decision = await AsyncClient.select(
            cast(Any, client), flag, unit=unit, fallback="", context=_attributes(context) or None
        )
    except InvalidArgument as error:
        # No experiment can have a malformed name. Failing that, it was the key that was refused.
        named_well = isinstance(flag, str) and _NAME.fullmatch(flag)
        code = ErrorCode.INVALID_CONTEXT if named_well else ErrorCode.FLAG_NOT_FOUND
        return _failure(default, code, str(error))
    if decision.error == "EXPERIMENT_NOT_FOUND":
        return _failure(default, ErrorCode.FLAG_NOT_FOUND, f"There is no experiment {flag!r}.")
    if decision.is_fallback:
        return _failure(default, ErrorCode.GENERAL, f"banditd gave no arm: {decision.error}.")
    return _details(kind, decision, default)


def _details(kind: FlagType, decision: Decision, default: object) -> FlagResolutionDetails[Any]:
    value: Any = decision.payload or decision.arm
    if kind is not FlagType.STRING:
        source = f"The value of arm {decision.arm!r}"
        try:
            value = json.loads(value, parse_float=_finite, parse_constant=_finite)
            if type(value) not in _JSON_TYPES[kind]:
                return _failure(default, ErrorCode.TYPE_MISMATCH, f"{source} is no {kind.lower()}.")
            if kind is FlagType.FLOAT:
                value = float(value)
        except (ValueError, OverflowError, RecursionError):
            return _failure(default, ErrorCode.PARSE_ERROR, f"{source} cannot be read as JSON.")
    return FlagResolutionDetails(
        value,
        variant=decision.arm,
        reason=_REASONS.get(decision.reason, FlagReason.UNKNOWN),
        flag_metadata={"decision_id": decision.id, "round": decision.round},
    )


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _failure(default: object, code: ErrorCode, message: str) -> FlagResolutionDetails[Any]:
    return FlagResolutionDetails(default, code, message, FlagReason.ERROR)
