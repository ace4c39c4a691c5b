"""Every method of the API with its handler, for a transport to bind."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from banditd.v1 import banditd_pb2 as pb
from banditd_service.app.service import Service
from banditd_service.domain.errors import InvalidField
from banditd_service.rpc.bandit_service import BanditService
from banditd_service.rpc.experiment_service import ExperimentService

M = TypeVar("M", bound=Message)


class Method(NamedTuple):
    name: str
    path: str
    request_type: type[Message]
    response_type: type[Message]
    # Takes a request, or a stream of them, and gives an awaitable response, or a stream of them.
    # A response is a message, or its bytes.
    handler: Callable[[Any], Any]
    takes_stream: bool
    gives_stream: bool


def methods(service: Service) -> Iterator[Method]:
    """SelectArm is served by `select_arm`, and so on."""
    for handlers in BanditService(service), ExperimentService(service):
        for each in pb.DESCRIPTOR.services_by_name[type(handlers).__name__].methods:
            service.metrics.calls(each.name, "OK")  # so that its series start at zero
            service.metrics.call_seconds(each.name)
            path = f"/{each.containing_service.full_name}/{each.name}"
            types = GetMessageClass(each.input_type), GetMessageClass(each.output_type)
            handler = getattr(handlers, re.sub(r"\B([A-Z])", r"_\1", each.name).lower())
            streams = each.client_streaming, each.server_streaming
            yield Method(each.name, path, *types, handler, *streams)


def serialize(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


def parse(request_type: type[M], data: bytes) -> M:
    try:
        return request_type.FromString(data)
    except DecodeError:
        raise InvalidField(
            f"the request is no {request_type.__name__}; check that its text is UTF-8"
        ) from None
