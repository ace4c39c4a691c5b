"""OpenTelemetry spans for selections, reports and tracks. Each is made by its caller, so it does
not matter who sends the batch.

A span holds names and codes only. Ids, contexts and errors' messages could all identify a person.
No span is made current: an interrupted call could leave it so.
"""

import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from functools import cache, wraps
from importlib.util import find_spec
from itertools import islice
from typing import Any, TypeVar, cast

import grpc

from banditd._arguments import is_from_signal
from banditd._decisions import Decision, Receipt, TrackedReport
from banditd._errors import BanditError

F = TypeVar("F", bound=Callable[..., Any])

# By the name of an argument, or of a result's field. These are all that a span is told.
_ATTRIBUTES = {
    "experiment": "feature_flag.key",
    "arm": "feature_flag.result.variant",
    "reason": "feature_flag.result.reason",
    "error": "error.type",
    "metric": "banditd.metric",
    "event": "banditd.event",
    "outcome": "banditd.outcome",
}
_OF_A_DECISION = ("experiment", "arm", "reason")  # for the span of its report
_MAX_LENGTH = 256
_MAX_EVENTS = 128  # as many as the SDK keeps by default
# gRPC's instrumentation would put a merged batch in one caller's trace, record messages that quote
# ids, and give a stream that cannot be cancelled.
_NOT_FOR_INSTRUMENTATION = ("SelectArm", "ReportReward", "Track", "Batch", "ExportLog")

try:
    _IS_INSTALLED = find_spec("opentelemetry") is not None
except (ImportError, ValueError):  # it is blocked, or is a mock
    _IS_INSTALLED = False


def traced(function: F) -> F:
    """Makes each call a span, named for the function. Without OpenTelemetry it adds nothing."""
    if not _IS_INSTALLED:
        return function
    name, parameters = function.__name__.lstrip("_"), [*inspect.signature(function).parameters]

    def call(*args: Any, **kwargs: Any) -> Any:
        if not _is_configured():
            return function(*args, **kwargs)
        with _Span(name, dict(zip(parameters, args, strict=False), **kwargs)):
            return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if not _is_configured():
            return await function(*args, **kwargs)
        with _Span(name, dict(zip(parameters, args, strict=False), **kwargs)) as span:
            span.result = await function(*args, **kwargs)
        return span.result

    return cast(F, wraps(function)(call_async if inspect.iscoroutinefunction(function) else call))


def channel_for(method: str, channel: grpc.Channel) -> grpc.Channel:
    """The channel, or the plain one that opentelemetry-instrumentation-grpc has wrapped in it."""
    if method in _NOT_FOR_INSTRUMENTATION and type(channel).__module__.startswith("opentelemetry."):
        return getattr(channel, "_channel", channel)
    return channel


def _is_configured() -> bool:
    """An application that traces has imported the API, so the client never does.

    `get_tracer_provider` would say it too, but reads the environment each time that there is none.
    """
    api = sys.modules.get("opentelemetry.trace")
    return api is not None and getattr(api, "_TRACER_PROVIDER", True) is not None


@cache
def _tracer(provider: Any) -> Any:
    return provider.get_tracer("banditd")


class _Span:
    """Whatever goes wrong in OpenTelemetry, the call goes on."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self.result: object = None
        self._name, self._arguments = name, arguments
        self._span: Any = None

    def __enter__(self) -> "_Span":
        try:
            self._api = api = sys.modules["opentelemetry.trace"]
            kind = api.SpanKind.PRODUCER if self._name.endswith("_later") else api.SpanKind.CLIENT
            attributes = {"feature_flag.provider.name": "banditd", **_describe(self._arguments)}
            tracer = _tracer(api.get_tracer_provider())
            self._span = tracer.start_span(f"banditd.{self._name}", None, kind, attributes)
        except Exception as fault:
            _log_fault(fault)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # With GeneratorExit, the collector is freeing a closed loop's task, under any lock.
        if self._span is None or isinstance(error, GeneratorExit):
            return
        try:
            if self._span.is_recording():
                self._record(self.result if error is None else error)
            self._span.end()
        except Exception as fault:
            _log_fault(fault)

    def _record(self, result: object) -> None:
        """Each of a list of results is an event. The call has failed if any of them has."""
        attributes = _describe(result)
        if isinstance(result, list):
            items = self._arguments.get("slots") or [i for i, _ in self._arguments.get("asked", ())]
            for index, one in enumerate(islice(result, _MAX_EVENTS)):
                asked = _describe(items[index]) if items else {}
                self._span.add_event("banditd.result", asked | _describe(one))
            failure = next(filter(None, map(_error_of, result)), None)
            attributes = _describe({"error": failure}) | {"banditd.results": len(result)}
        for key, value in attributes.items():
            self._span.set_attribute(key, value)
        if "error.type" in attributes:
            self._span.set_status(self._api.Status(self._api.StatusCode.ERROR))


def _describe(subject: object) -> dict[str, Any]:
    """The attributes of a call's arguments, which may not be valid, or of its result or error."""
    fields: Mapping[str, object] = {"error": _error_of(subject)}
    if isinstance(subject, Decision | Receipt | TrackedReport):
        fields = {name: getattr(subject, name, None) for name in _ATTRIBUTES}
    elif isinstance(subject, dict):
        fields = subject
        if isinstance(given := subject.get("decision"), Decision):
            fields = subject | {name: getattr(given, name) for name in _OF_A_DECISION}
        elif isinstance(given, str) and "~" in given:
            fields = subject | {"experiment": given.rpartition("~")[0]}
    # An exporter could not encode a lone surrogate, and would lose other spans with this one.
    return {
        key: value[:_MAX_LENGTH].encode(errors="replace").decode()
        for name, key in _ATTRIBUTES.items()
        if isinstance(value := fields.get(name), str) and value
    }


def _error_of(result: object) -> str:
    if isinstance(result, BaseException):
        return result.reason if isinstance(result, BanditError) else type(result).__name__
    return getattr(result, "error", "")


def _log_fault(fault: Exception) -> None:
    if is_from_signal(fault):  # such as a job's time limit, which is not OpenTelemetry's
        raise fault
    logging.getLogger("banditd").debug("Could not trace a call.", exc_info=fault)
