"""gRPC's standard health and reflection services, held to the limits of the API's own calls."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from banditd_service.app.service import Service
from banditd_service.domain.errors import BanditError
from banditd_service.rpc.grpc.binding import Context, GrpcCaller, abort, refuse
from banditd_service.rpc.methods import parse

_Status = health_pb2.HealthCheckResponse
_Handler = Callable[[AsyncIterator[Any], Context], Awaitable[Any]]


def standard_handlers(service: Service, names: list[str]) -> dict[str, Any]:
    """By path. `names` are the API's own services.

    gRPC's own health servicer would not do: one watcher that stops reading blocks its every change.
    """
    intake, known = service.gate.intake, ("", *names)
    reflector: Any = reflection.aio.ReflectionServicer(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME]
    )

    async def asks_of_ours(context: Context) -> bool:
        data = await intake.read_request(GrpcCaller(context))
        return parse(health_pb2.HealthCheckRequest, data).service in known

    def status(is_ours: bool) -> _Status:
        if not is_ours:
            return _Status(status=_Status.SERVICE_UNKNOWN)
        return _Status(status=_Status.SERVING if service.health.serving else _Status.NOT_SERVING)

    async def check(_: object, context: Context) -> _Status | None:
        if await asks_of_ours(context):
            return status(is_ours=True)
        await abort(context, grpc.StatusCode.NOT_FOUND)
        return None

    async def watch(_: object, context: Context) -> None:
        is_ours = await asks_of_ours(context)
        async with intake.idling():
            while True:
                sent = status(is_ours)
                await context.write(sent)
                while status(is_ours) == sent:
                    await service.health.changed()

    async def reflect(requests: AsyncIterator[Any], context: Context) -> None:
        with service.gate.open_stream(reflection.SERVICE_NAME):
            async with intake.idling():
                async for response in reflector.ServerReflectionInfo(requests, context):
                    await context.write(response)

    write_status = _Status.SerializeToString
    return {
        f"/{health.SERVICE_NAME}/Check": grpc.stream_unary_rpc_method_handler(
            _refusing(check), None, write_status
        ),
        f"/{health.SERVICE_NAME}/Watch": grpc.stream_stream_rpc_method_handler(
            _refusing(watch), None, write_status
        ),
        f"/{reflection.SERVICE_NAME}/ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(
            _refusing(reflect),
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        ),
    }


def _refusing(handler: _Handler) -> _Handler:
    async def handle(requests: AsyncIterator[Any], context: Context) -> Any:
        try:
            return await handler(requests, context)
        except BanditError as error:
            return await refuse(context, error)

    return handle
