"""Every unary method by the Connect protocol: https://connectrpc.com/docs/protocol"""

from base64 import b64encode
from collections.abc import Iterator
from functools import cache, partial

from aiohttp import web
from google.protobuf.json_format import MessageToDict

from banditd.v1 import banditd_pb2 as pb
from banditd_service.app.service import Service
from banditd_service.domain.errors import BanditError, Unsupported, quote
from banditd_service.rpc.http_calls import HttpBinding, json_response, media_type
from banditd_service.rpc.json_bodies import JSON, read_message, write_message
from banditd_service.rpc.messages import error_info, status_message
from banditd_service.rpc.methods import Method, methods, parse, serialize

_PROTO = "application/proto"
_STATUSES = {
    **dict.fromkeys(("INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE"), 400),
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    **dict.fromkeys(("ALREADY_EXISTS", "ABORTED"), 409),
    "RESOURCE_EXHAUSTED": 429,
    **dict.fromkeys(("INTERNAL", "DATA_LOSS"), 500),
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


class _UnknownContentType(Unsupported):
    pass


class _UnknownMethod(Unsupported):
    pass


# A client of a stream reads only the status, and takes a 404 as unimplemented but a 501 as unknown.
_OWN_STATUSES: dict[type, int] = {_UnknownContentType: 415, _UnknownMethod: 404}


def connect_routes(service: Service, binding: HttpBinding) -> Iterator[web.RouteDef]:
    for method in methods(service):
        if not method.gives_stream:
            yield binding.route(method.path, method.name, partial(_answer, method), _refuse)
    yield binding.route(f"/{pb.DESCRIPTOR.package}.{{other:.*}}", None, _no_method, _refuse)


async def _answer(method: Method, request: web.Request, body: bytes) -> web.Response:
    kind = media_type(request)
    if kind == JSON:
        response = await method.handler(await read_message(method.request_type, body))
        return web.Response(
            body=await write_message(method.response_type, response), content_type=JSON
        )
    if kind == _PROTO:
        response = await method.handler(parse(method.request_type, body))
        return web.Response(body=serialize(response), content_type=_PROTO)
    raise _UnknownContentType(f"content-type is {quote(kind)}; use {JSON} or {_PROTO}")


async def _no_method(request: web.Request, _: bytes) -> web.Response:
    raise _UnknownMethod(
        f"{quote(request.match_info['other'])} is no unary method of the API; "
        "check its name, or use gRPC for a stream"
    )


@cache  # so that a refusal costs less than an answer
def _detail(reason: str) -> dict[str, object]:
    info = error_info(reason)
    value = b64encode(info.SerializeToString()).decode().rstrip("=")
    return {"type": info.DESCRIPTOR.full_name, "value": value, "debug": MessageToDict(info)}


def _refuse(_: web.Request, error: BanditError) -> web.Response:
    detail = _detail(error.reason)
    body = {"code": error.code.lower(), "message": status_message(error), "details": [detail]}
    return json_response(body, _OWN_STATUSES.get(type(error)) or _STATUSES[error.code])
