"""The one map from errors to gRPC statuses."""

import grpc
from google.rpc import error_details_pb2, status_pb2

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain import errors

Metadata = tuple[tuple[str, bytes], ...]

_Code = grpc.StatusCode
CODES: dict[type[errors.BanditError], grpc.StatusCode] = {
    errors.InvalidField: _Code.INVALID_ARGUMENT,
    errors.RequestIdReused: _Code.INVALID_ARGUMENT,
    errors.BatchTooLarge: _Code.INVALID_ARGUMENT,
    errors.ExperimentNotFound: _Code.NOT_FOUND,
    errors.ArmNotFound: _Code.NOT_FOUND,
    errors.DecisionNotFound: _Code.NOT_FOUND,
    errors.ExperimentExists: _Code.ALREADY_EXISTS,
    errors.ArmExists: _Code.ALREADY_EXISTS,
    errors.WrongState: _Code.FAILED_PRECONDITION,
    errors.FormatTooNew: _Code.FAILED_PRECONDITION,
    errors.ConcurrentChange: _Code.ABORTED,
    errors.CursorExpired: _Code.OUT_OF_RANGE,
    errors.TokenInvalid: _Code.UNAUTHENTICATED,
    errors.RoleForbidden: _Code.PERMISSION_DENIED,
    errors.Overloaded: _Code.RESOURCE_EXHAUSTED,
    errors.StoreFull: _Code.RESOURCE_EXHAUSTED,
    errors.StoreUnavailable: _Code.UNAVAILABLE,
    errors.ShuttingDown: _Code.UNAVAILABLE,
    errors.StateDamaged: _Code.DATA_LOSS,
}

# 10,000 failed items must fit one message, with their reasons and framing.
_ITEM_MESSAGE_BYTES = 350
ITEM_ERROR_BYTES = _ITEM_MESSAGE_BYTES + 50
# A status travels in a header, twice and escaped, and clients refuse headers over 8 KiB.
_STATUS_MESSAGE_BYTES = 1200


def status_of(error: errors.BanditError) -> tuple[grpc.StatusCode, str, Metadata]:
    """The code, the sentence and the trailing metadata."""
    code, message = CODES[type(error)], _cut(str(error), _STATUS_MESSAGE_BYTES)
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain="banditd"))
    return code, message, (("grpc-status-details-bin", status.SerializeToString()),)


def item_error(error: errors.BanditError) -> pb.Error:
    return pb.Error(
        code=CODES[type(error)].value[0],
        reason=error.reason,
        message=_cut(str(error), _ITEM_MESSAGE_BYTES),
    )


def _cut(text: str, most_bytes: int) -> str:
    return text.encode()[:most_bytes].decode(errors="ignore")
