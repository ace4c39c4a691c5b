"""Every method of the API with its handler, for a transport to bind."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from google.protobuf.descriptor import MethodDescriptor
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
    request_type: type[Message]
    response_type: type[Message]
    # Takes a request, or a stream of them, and gives an awaitable response, or a stream of them.
    # A response is a message, or its bytes.
    handler: Callable[[Any], Any]
    descriptor: MethodDescriptor


def methods(service: Service) -> Iterator[tuple[str, list[Method]]]:
    """Each proto service's full name, and its methods. SelectArm is served by `select_arm`."""
    for handlers in BanditService(service), ExperimentService(service):
        descriptor = pb.DESCRIPTOR.services_by_name[type(handlers).__name__]
        for name in descriptor.methods_by_name:  # so that its series start at zero
            service.metrics.calls(name, "OK")
            service.metrics.call_seconds(name)
        yield descriptor.full_name, [_method(each, handlers) for each in descriptor.methods]


def _method(descriptor: MethodDescriptor, handlers: object) -> Method:
    handler = getattr(handlers, re.sub(r"\B([A-Z])", r"_\1", descriptor.name).lower())
    types = GetMessageClass(descriptor.input_type), GetMessageClass(descriptor.output_type)
    return Method(descriptor.name, *types, handler, descriptor)


def serialize(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


def parse(request_type: type[M], data: bytes) -> M:
    try:
        return request_type.FromString(data)
    except DecodeError:
        raise InvalidField(
            f"the request is no {request_type.__name__}; check that its text is UTF-8"
        ) from None
