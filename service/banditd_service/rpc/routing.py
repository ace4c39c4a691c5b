"""Binds handlers to a service's methods, behind the checks that every call must pass.

This wraps each handler itself, because a grpc.aio interceptor would add a third to a call's cost.
"""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from banditd_service.app.access import Role, bearer_token
from banditd_service.app.service import Service
from banditd_service.domain import limits
from banditd_service.domain.errors import BanditError, InvalidField, Overloaded
from banditd_service.rpc.errors import status_of

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[bytes, bytes]

# A method that is not listed here is the admin's alone.
_ROLES = {
    "SelectArm": Role.CLIENT,
    "ReportReward": Role.CLIENT,
    "Batch": Role.CLIENT,
    "Stream": Role.CLIENT,
    "GetExperiment": Role.VIEWER,
    "ListExperiments": Role.VIEWER,
    "ExportLog": Role.VIEWER,
    "AuditRegret": Role.VIEWER,
}


def bind(descriptor: ServiceDescriptor, handlers: object, service: Service) -> dict[str, Any]:
    """Serves each method, such as SelectArm, by the handler of that name, such as `select_arm`."""
    bound: dict[str, Any] = {}
    for method in descriptor.methods:
        handler = getattr(handlers, re.sub(r"\B([A-Z])", r"_\1", method.name).lower())
        route = _Route(method, handler, service)
        if method.client_streaming:
            bound[method.name] = grpc.stream_stream_rpc_method_handler(route.stream_stream)
        elif method.server_streaming:
            bound[method.name] = grpc.unary_stream_rpc_method_handler(route.unary_stream)
        else:
            bound[method.name] = grpc.unary_unary_rpc_method_handler(route.unary_unary)
    return bound


class _Route:
    def __init__(
        self, method: MethodDescriptor, handler: Callable[[Any], Any], service: Service
    ) -> None:
        self._name = method.name
        self._request_type = GetMessageClass(method.input_type)
        self._role = _ROLES.get(method.name, Role.ADMIN)
        self._handler = handler
        self._access = service.access
        self._admission = service.admission
        self._calls = service.metrics.calls
        self._count_success = self._calls.labels(method.name, "OK").inc
        self._observe = service.metrics.call_seconds.labels(method.name).observe
        self._streams = 0

    async def unary_unary(self, data: bytes, context: Context) -> bytes:
        started = time.perf_counter()
        try:
            self._let_in(context)
            self._admission.enter(len(data))
            try:
                response: Message = await self._handler(self._parse(data))
            finally:
                self._admission.leave(len(data))
        except BaseException as error:
            await self._fail(context, error)
        finally:
            self._observe(time.perf_counter() - started)
        self._count_success()
        return response.SerializeToString()

    async def unary_stream(self, data: bytes, context: Context) -> None:
        await self._stream(context, lambda: self._handler(self._parse(data)))

    async def stream_stream(self, messages: AsyncIterator[bytes], context: Context) -> None:
        await self._stream(context, lambda: self._handler(self._parse(m) async for m in messages))

    async def _stream(self, context: Context, start: Callable[[], AsyncIterator[Message]]) -> None:
        self._streams += 1
        try:
            self._let_in(context)
            if self._streams > limits.MAX_OPEN_STREAMS:
                raise Overloaded(f"too many {self._name} calls are open; close some, or retry")
            async for response in start():
                await context.write(response.SerializeToString())
        except BaseException as error:
            await self._fail(context, error)
        finally:
            self._streams -= 1
        self._count_success()

    def _let_in(self, context: Context) -> None:
        if not self._access.is_open:
            metadata = dict(context.invocation_metadata() or ())
            self._access.check(bearer_token(str(metadata.get("authorization", ""))), self._role)
        if context.time_remaining() == 0:  # it ran out while the call was queued
            raise asyncio.CancelledError

    def _parse(self, data: bytes) -> Message:
        try:
            return self._request_type.FromString(data)
        except DecodeError:
            raise InvalidField(
                f"the request is no {self._request_type.__name__}; check that its text is UTF-8"
            ) from None

    async def _fail(self, context: Context, error: BaseException) -> NoReturn:
        if isinstance(error, BanditError):
            code, message, metadata = status_of(error)
        elif not isinstance(error, Exception) or isinstance(error, grpc.aio.BaseError):
            expired = context.time_remaining() == 0
            self._calls.labels(self._name, "DEADLINE_EXCEEDED" if expired else "CANCELLED").inc()
            raise asyncio.CancelledError from None  # the caller has gone
        else:
            log.error("%s failed", self._name, exc_info=error)
            code, message, metadata = grpc.StatusCode.INTERNAL, "see the service's log", ()
        self._calls.labels(self._name, code.name).inc()
        await context.abort(code, message, metadata)
