"""The API over gRPC, with gRPC's standard health and reflection services."""

import asyncio
import math
import socket
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_channelz.v1 import channelz, channelz_pb2
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from banditd.v1 import banditd_pb2 as pb
from banditd_service.app.background import in_background
from banditd_service.app.config import Config, Endpoint, most_connections
from banditd_service.app.gate import Call, Gate
from banditd_service.app.service import Service
from banditd_service.domain import limits
from banditd_service.domain.errors import BanditError, InvalidField
from banditd_service.rpc.messages import write_status
from banditd_service.rpc.methods import Method, methods, parse, serialize

Context = grpc.aio.ServicerContext[Any, Any]
_Status = health_pb2.HealthCheckResponse
_Handler = Callable[[AsyncIterator[Any], Context], Awaitable[Any]]

_SAMPLE_SECONDS, _QUIET_SECONDS = 0.5, 0.002
_BEYOND_THE_QUEUE = 2  # calls that can wait in the core besides those that its limit counts


@asynccontextmanager
async def grpc_server(service: Service, config: Config) -> AsyncIterator[Endpoint]:
    """Serves, and yields where. On the way out it finishes the calls in flight."""
    by_path = {method.path: _bind(method, service.gate) for method in methods(service)}
    most_waiting, count_shed = config.max_waiting_calls * 16 // 15, service.metrics.calls_shed.inc
    handlers = _Handlers(by_path | _standard_handlers(service), most_waiting, count_shed)
    options = _options(config, most_waiting).items()
    server = grpc.aio.server(handlers=[handlers], options=list(options))
    port = _listen(server, config)
    await server.start()
    try:
        async with in_background(handlers.count_shed_calls):
            yield replace(config.listen, port=port)
    finally:
        service.gate.close()
        await server.stop(limits.SHUTDOWN_GRACE_SECONDS)


def _options(config: Config, most_waiting: int) -> dict[str, int]:
    age_ms = config.max_connection_age_ms
    return {
        # The core sheds overload, since to refuse a call in Python costs nearly as much as to serve
        # it. A gap between the soft and the hard limit would only lengthen the wait.
        "grpc.server.max_pending_requests": most_waiting,
        "grpc.server.max_pending_requests_hard_limit": most_waiting,
        # Below those limits, so one connection is never shed: its client queues further calls.
        "grpc.max_concurrent_streams": config.max_waiting_calls,
        # A new client sends calls before it has learnt that limit, and must not be refused.
        "grpc.http.overload_protection": 0,
        # A second server would silently share the port, unless a parent is holding it.
        "grpc.so_reuseport": int(config.is_worker),
        "grpc.max_receive_message_length": limits.MAX_MESSAGE_BYTES,
        # Probing grows the window of a stream that is not being read, and so what it can hold.
        "grpc.http2.bdp_probe": 0,
        "grpc.max_allowed_incoming_connections": most_connections().grpc,
        "grpc.server_handshake_timeout_ms": limits.MAX_SENDING_SECONDS * 1000,
        "grpc.keepalive_time_ms": 60_000,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 4000,
    } | ({"grpc.max_connection_age_ms": age_ms} if age_ms else {})


def _listen(server: grpc.aio.Server, config: Config) -> int:
    listen, tls = config.listen, config.tls
    try:
        # gRPC reports a failure at length and on standard error, so try the address first.
        if not config.is_worker:  # a worker's parent holds the port
            family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
            socket.create_server((listen.host, listen.port), family=family).close()
        if tls is None:
            return server.add_insecure_port(str(listen))
        credentials = grpc.ssl_server_credentials(
            [(tls.key.read_bytes(), tls.cert.read_bytes())],
            root_certificates=tls.client_ca.read_bytes() if tls.client_ca else None,
            require_client_auth=tls.client_ca is not None,
        )
        return server.add_secure_port(str(listen), credentials)
    except (OSError, RuntimeError) as error:
        raise listen.unavailable("--listen", error) from None


class _Handlers(grpc.GenericRpcHandler):
    """Finds each call's handler, and so knows how many calls have reached Python."""

    def __init__(
        self, by_path: dict[str, Any], most_waiting: int, count_shed: Callable[[int], None]
    ) -> None:
        self._by_path, self._most_waiting, self._count_shed = by_path, most_waiting, count_shed
        self._reached = 0

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        self._reached += 1
        return self._by_path.get(handler_call_details.method)

    async def count_shed_calls(self) -> None:
        """gRPC's core counts the calls that begin, but not those that it sheds. A call that began
        and has not reached Python was shed, or is still waiting. At most `most_waiting` are, and
        none is if Python gets no call for a moment. A thread of the core may just be late, though,
        so it takes a few samples to be sure of either."""
        statistics: Any = channelz.ChannelzServicer()
        shed, missing, missing_when_quiet = 0, deque([0], 2), deque([0], 3)
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            servers = statistics.GetServers(channelz_pb2.GetServersRequest(), None).server
            reached = self._reached
            missing.append(sum(each.data.calls_started for each in servers) - reached)
            await asyncio.sleep(_QUIET_SECONDS)
            if self._reached == reached:
                missing_when_quiet.append(missing[-1])
            exact = missing_when_quiet[0] if len(set(missing_when_quiet)) == 1 else 0
            known = max(shed, exact, min(missing) - self._most_waiting - _BEYOND_THE_QUEUE)
            self._count_shed(known - shed)
            shed = known


class _Call(Call):
    def __init__(self, context: Context) -> None:
        self._context = context

    def connection(self) -> object:
        return self._context.peer()

    def header(self, name: str) -> str:
        return str(dict(self._context.invocation_metadata() or ()).get(name, ""))

    def seconds_left(self) -> float:
        left: float | None = self._context.time_remaining()
        return math.inf if left is None else left

    async def read(self, gate: Gate) -> bytes:
        if not isinstance(data := await self._context.read(), bytes):
            raise InvalidField("the call has no request; send one message")
        gate.hold(self, len(data))
        return data


def _bind(method: Method, gate: Gate) -> Any:
    """Wraps the handler itself, because a grpc.aio interceptor would add a third to its cost.

    Every method takes its request as a stream, which is the same on the wire. gRPC would otherwise
    read it before the gate could refuse it, and wait for it without end.
    """
    name, _, request_type, _, handler, takes_stream, gives_stream = method

    def serve(data: bytes) -> Any:
        return handler(parse(request_type, data))

    def unary(_: object, context: Context) -> Awaitable[Message | bytes]:
        return gate.unary(name, _Call(context), serve)

    async def requests(context: Context) -> AsyncIterator[Message]:
        while True:
            async with gate.idling():
                data = await context.read()
            if not isinstance(data, bytes):
                return
            gate.check_token(name, _Call(context))
            yield parse(request_type, data)

    async def stream(_: object, context: Context) -> None:
        with gate.stream(name, call := _Call(context)):
            responses = handler(requests(context)) if takes_stream else serve(await gate.read(call))
            try:
                async for response in responses:
                    if not takes_stream:  # or its request was just checked, and has taken effect
                        gate.check_token(name, call)
                    await context.write(response)
            except grpc.aio.BaseError:  # the caller has gone
                raise asyncio.CancelledError from None

    return _answering(stream, is_stream=True) if gives_stream else _answering(unary)


def _answering(
    handler: _Handler, *, is_stream: bool = False, read: Callable[[bytes], Any] | None = None
) -> Any:
    """gRPC's handler for one of ours, which may raise a BanditError to end its call."""

    async def handle(requests: AsyncIterator[Any], context: Context) -> Any:
        try:
            return await handler(requests, context)
        except BanditError as error:
            status = write_status(error.detached())
            details = ("grpc-status-details-bin", status.SerializeToString())
            await _abort(context, grpc.StatusCode[error.code], status.message, details)
            return b""

    if is_stream:
        return grpc.stream_stream_rpc_method_handler(handle, read, serialize)
    return grpc.stream_unary_rpc_method_handler(handle, read, serialize)


async def _abort(
    context: Context, code: grpc.StatusCode, message: str = "", *metadata: tuple[str, bytes]
) -> None:
    try:
        await context.abort(code, message, metadata)
    except grpc.aio.AbortError as aborted:
        # The context keeps this, and its traceback would keep the context: a cycle that holds the
        # call's buffers until the collector runs.
        aborted.__traceback__ = aborted.__context__ = None


def _standard_handlers(service: Service) -> dict[str, Any]:
    """By path. In gRPC's own health servicer, a watcher that stops reading blocks all others."""
    names = [each.full_name for each in pb.DESCRIPTOR.services_by_name.values()]
    gate, known = service.gate, ("", *names)
    reflector: Any = reflection.aio.ReflectionServicer(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME]
    )

    async def asks_of_ours(context: Context) -> bool:
        data = await gate.read(call := _Call(context))
        gate.release(call)
        return parse(health_pb2.HealthCheckRequest, data).service in known

    def status(is_ours: bool) -> _Status:
        if not is_ours:
            return _Status(status=_Status.SERVICE_UNKNOWN)
        return _Status(status=_Status.SERVING if service.health.serving else _Status.NOT_SERVING)

    async def check(_: object, context: Context) -> _Status | bytes:
        if await asks_of_ours(context):
            return status(is_ours=True)
        await _abort(context, grpc.StatusCode.NOT_FOUND)
        return b""

    async def watch(_: object, context: Context) -> None:
        is_ours = await asks_of_ours(context)
        async with gate.idling():
            while True:
                sent = status(is_ours)
                await context.write(sent)
                while status(is_ours) == sent:
                    await service.health.changed()

    async def reflect(requests: AsyncIterator[Any], context: Context) -> None:
        with gate.open_stream(reflection.SERVICE_NAME):
            async with gate.idling():
                async for response in reflector.ServerReflectionInfo(requests, context):
                    await context.write(response)

    read = reflection_pb2.ServerReflectionRequest.FromString
    return {
        f"/{health.SERVICE_NAME}/Check": _answering(check),
        f"/{health.SERVICE_NAME}/Watch": _answering(watch, is_stream=True),
        f"/{reflection.SERVICE_NAME}/ServerReflectionInfo": _answering(
            reflect, is_stream=True, read=read
        ),
    }
