"""Errors as messages."""

from typing import Any

from google.rpc import code_pb2, error_details_pb2, status_pb2

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain import limits
from banditd_service.domain.errors import BanditError, cut

_ITEM_MESSAGE_BYTES = limits.MAX_ITEM_ERROR_BYTES - 50  # the rest is its reason and framing
# A gRPC status travels in a header, twice and escaped, and clients refuse headers over 8 KiB.
_STATUS_MESSAGE_BYTES = 1200


def write_status(error: BanditError) -> Any:
    """A google.rpc.Status, for a call that fails whole."""
    status = status_pb2.Status(code=code_pb2.Code.Value(error.code), message=status_message(error))
    status.details.add().Pack(error_info(error.reason))
    return status


def status_message(error: BanditError) -> str:
    return cut(str(error), _STATUS_MESSAGE_BYTES)


def error_info(reason: str) -> Any:
    return error_details_pb2.ErrorInfo(reason=reason, domain="banditd")


def write_item_error(error: BanditError) -> pb.Error:
    message = cut(str(error), _ITEM_MESSAGE_BYTES)
    return pb.Error(code=code_pb2.Code.Value(error.code), reason=error.reason, message=message)
