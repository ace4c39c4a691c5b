"""The client's errors, and the one place where gRPC's become them."""

from typing import Any, TypeGuard

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from banditd.v1 import banditd_pb2 as pb

# Reasons that the client gives itself. The service's are listed in the proto file.
UNREACHABLE = "UNREACHABLE"
CLIENT_CLOSED = "CLIENT_CLOSED"
# Those of the service's that the client acts on.
BATCH_TOO_LARGE = "BATCH_TOO_LARGE"
FORMAT_TOO_NEW = "FORMAT_TOO_NEW"
REQUEST_ID_REUSED = "REQUEST_ID_REUSED"


class BanditError(Exception):
    """Any failure of a call.

    `code` is the name of the gRPC status, such as "NOT_FOUND". `reason` is narrower and just as
    stable, such as "EXPERIMENT_NOT_FOUND". The message is for people and may change.
    """

    code: str = "UNKNOWN"
    _is_in_doubt = False  # whether some attempt was sent, and not plainly refused

    def __init__(self, message: str, reason: str = "", code: str = "") -> None:
        super().__init__(message)
        self.code = code or self.code
        self.reason = reason or self.code


class InvalidArgument(BanditError):
    """An argument has the wrong type, is malformed or is past a limit. Nothing was changed."""

    code = "INVALID_ARGUMENT"


class NotFound(BanditError):
    """There is no such experiment, arm or decision."""

    code = "NOT_FOUND"


class Conflict(BanditError):
    """The call does not fit what is stored: a name in use, a stale etag, no arm left, or an
    experiment that is newer than every replica."""

    code = "FAILED_PRECONDITION"


class AccessDenied(BanditError):
    """The token is missing or wrong, or its role may not make this call."""

    code = "UNAUTHENTICATED"


class Unavailable(BanditError):
    """The service gave no answer for now. The call may or may not have taken effect."""

    code = "UNAVAILABLE"


class DeadlineExceeded(Unavailable):
    """No answer came in time."""

    code = "DEADLINE_EXCEEDED"


class Overloaded(Unavailable):
    """The service's queues are full, or Redis is. A call that gRPC shed has the code CANCELLED."""

    code = "RESOURCE_EXHAUSTED"


_CLASSES: dict[str, type[BanditError]] = {
    "INVALID_ARGUMENT": InvalidArgument,
    "OUT_OF_RANGE": InvalidArgument,
    "NOT_FOUND": NotFound,
    "ALREADY_EXISTS": Conflict,
    "FAILED_PRECONDITION": Conflict,
    "ABORTED": Conflict,
    "UNAUTHENTICATED": AccessDenied,
    "PERMISSION_DENIED": AccessDenied,
    "UNAVAILABLE": Unavailable,
    "DEADLINE_EXCEEDED": DeadlineExceeded,
    "RESOURCE_EXHAUSTED": Overloaded,
}
_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}


def invalid(message: str) -> InvalidArgument:
    return InvalidArgument(message, "INVALID_FIELD")


def closed() -> BanditError:
    return BanditError("The client is closed.", CLIENT_CLOSED, "CANCELLED")


def too_slow(target: str = "") -> DeadlineExceeded:
    return DeadlineExceeded(f"banditd{target and f' at {target}'} did not answer in time.")


def is_transient(result: object) -> TypeGuard[BanditError]:
    """Whether it is an error that another replica, or a later attempt, may not give.

    During an upgrade, the old replicas refuse each experiment that a new one has written to.
    """
    return isinstance(result, Unavailable) or (
        isinstance(result, Conflict) and result.reason == FORMAT_TOO_NEW
    )


def blames_replica(error: BanditError) -> bool:
    """Whether the fault may lie with the replica or the way to it, rather than behind it."""
    return isinstance(error, DeadlineExceeded) or error.reason in (UNREACHABLE, "SHUTTING_DOWN")


def copy_of(error: BanditError) -> BanditError:
    """The error without its traceback, for another caller to raise."""
    return type(error)(str(error), error.reason, error.code)


def from_item(error: pb.Error) -> BanditError:
    """The error of one item in a batch."""
    code = _CODE_NAMES.get(error.code, "UNKNOWN")
    return _CLASSES.get(code, BanditError)(error.message, error.reason, code)


def from_call(call: grpc.RpcError, target: str) -> BanditError:
    """The error of a whole call, unless the client itself cancelled that."""
    code, details = call.code().name, call.details() or ""
    reason = _reason(call.trailing_metadata() or ())
    if code == "DEADLINE_EXCEEDED":
        return too_slow(target)
    # gRPC's core sheds calls in this way, before the service has seen them.
    if not reason and code == "CANCELLED":
        message = f"banditd at {target} has more calls than it can take."
        return Overloaded(message, "OVERLOADED", code)
    if not reason and code == "UNAVAILABLE":
        return Unavailable(f"Cannot reach banditd at {target}: {details}", UNREACHABLE)
    return _CLASSES.get(code, BanditError)(details or code, reason, code)


def _reason(metadata: Any) -> str:
    info = error_details_pb2.ErrorInfo()
    for key, value in metadata:
        if key == "grpc-status-details-bin":
            try:
                if any(
                    detail.Unpack(info) for detail in status_pb2.Status.FromString(value).details
                ):
                    return str(info.reason)
            except DecodeError:
                break
    return ""
