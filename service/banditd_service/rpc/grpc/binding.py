"""One method of the API as a gRPC handler."""

import asyncio
import math
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import Message

from banditd_service.app.gate import Gate
from banditd_service.domain.errors import BanditError
from banditd_service.rpc.messages.errors import write_status
from banditd_service.rpc.methods import Method, parse, serialize

Context = grpc.aio.ServicerContext[Any, Any]


class GrpcCaller:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.connection = context.peer

    def header(self, name: str) -> str:
        return str(dict(self._context.invocation_metadata() or ()).get(name, ""))

    def seconds_left(self) -> float:
        left: float | None = self._context.time_remaining()
        return math.inf if left is None else left

    async def read(self) -> bytes | None:
        data = await self._context.read()
        return data if isinstance(data, bytes) else None


class Binding:
    """Wraps the handler itself, because a grpc.aio interceptor would add a third to its cost."""

    def __init__(self, method: Method, gate: Gate) -> None:
        self._name, self._request_type, _, self._handler, self._descriptor = method
        self._gate = gate

    def handler(self) -> Any:
        """Every method takes its request as a stream, which is the same on the wire. gRPC would
        otherwise read it before the gate could refuse it, and wait for it without end."""
        if self._descriptor.server_streaming:
            return grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.stream_unary_rpc_method_handler(self._unary)

    async def _unary(self, _: object, context: Context) -> bytes:
        try:
            response: Message = await self._gate.unary(self._name, GrpcCaller(context), self._serve)
        except BanditError as error:
            await refuse(context, error)
            return b""
        return serialize(response)

    async def _stream(self, _: object, context: Context) -> None:
        caller = GrpcCaller(context)
        try:
            with self._gate.stream(self._name, caller):
                await self._write_answers(caller, context)
        except BanditError as error:
            await refuse(context, error)

    async def _write_answers(self, caller: GrpcCaller, context: Context) -> None:
        if self._descriptor.client_streaming:
            responses = self._handler(self._requests(caller))
        else:
            responses = self._serve(await self._gate.intake.read_request(caller))
        try:
            async for response in responses:
                await context.write(serialize(response))
        except grpc.aio.BaseError:  # the caller has gone
            raise asyncio.CancelledError from None

    async def _requests(self, caller: GrpcCaller) -> AsyncIterator[Message]:
        while True:
            async with self._gate.intake.idling():
                data = await caller.read()
            if data is None:
                return
            yield parse(self._request_type, data)

    def _serve(self, data: bytes) -> Any:
        return self._handler(parse(self._request_type, data))


async def refuse(context: Context, error: BanditError) -> None:
    """Ends the call with this error."""
    status = write_status(error.detached())
    details = ("grpc-status-details-bin", status.SerializeToString())
    await abort(context, grpc.StatusCode[error.code], status.message, details)


async def abort(
    context: Context, code: grpc.StatusCode, message: str = "", *metadata: tuple[str, bytes]
) -> None:
    try:
        await context.abort(code, message, metadata)
    except grpc.aio.AbortError as aborted:
        # The context keeps this, and its traceback would keep the context: a cycle that holds the
        # call's buffers until the collector runs.
        aborted.__traceback__ = aborted.__context__ = None
