"""Errors, named for their condition. Each has the canonical status code that transports send."""

from typing import ClassVar, Self

_QUOTED_LENGTH = 48


def quote(text: str) -> str:
    """A user's text as it may stand in a message: short, with control characters escaped."""
    return repr(text if len(text) <= _QUOTED_LENGTH else text[:_QUOTED_LENGTH] + "…")


def cut(text: str, most_bytes: int) -> str:
    return text.encode(errors="replace")[:most_bytes].decode(errors="ignore")


class BanditError(Exception):
    """A refusal. Its message names the field, the value and the fix; its reason never changes."""

    code: ClassVar[str]
    reason: ClassVar[str]

    def detached(self) -> Self:
        """The error without its traceback, for keeping as a value.

        The traceback's frames hold the request. If one of them also holds the error, that is a
        cycle, and the request stays in memory until the collector runs.
        """
        self.__traceback__ = self.__context__ = None
        return self


class InvalidField(BanditError):
    code, reason = "INVALID_ARGUMENT", "INVALID_FIELD"


class RequestIdReused(BanditError):
    code, reason = "INVALID_ARGUMENT", "REQUEST_ID_REUSED"


class BatchTooLarge(BanditError):
    code, reason = "INVALID_ARGUMENT", "BATCH_TOO_LARGE"


class ExperimentNotFound(BanditError):
    code, reason = "NOT_FOUND", "EXPERIMENT_NOT_FOUND"


class Unconcerned(ExperimentNotFound):
    """An item went to an experiment that the registry lists for it, but that no longer wants it."""


class ArmNotFound(BanditError):
    code, reason = "NOT_FOUND", "ARM_NOT_FOUND"


class DecisionNotFound(BanditError):
    code, reason = "NOT_FOUND", "DECISION_NOT_FOUND"


class ExperimentExists(BanditError):
    code, reason = "ALREADY_EXISTS", "EXPERIMENT_EXISTS"


class ArmExists(BanditError):
    code, reason = "ALREADY_EXISTS", "ARM_EXISTS"


class WrongState(BanditError):
    code, reason = "FAILED_PRECONDITION", "WRONG_STATE"


class NoArmLeft(BanditError):
    code, reason = "FAILED_PRECONDITION", "NO_ARM_LEFT"


class TooManyReports(BanditError):
    code, reason = "FAILED_PRECONDITION", "TOO_MANY_REPORTS"


class TooManyAliases(BanditError):
    code, reason = "FAILED_PRECONDITION", "TOO_MANY_ALIASES"


class FormatTooNew(BanditError):
    code, reason = "FAILED_PRECONDITION", "FORMAT_TOO_NEW"


class RequestStalled(BanditError):
    code, reason = "DEADLINE_EXCEEDED", "REQUEST_STALLED"


class DeadlineExceeded(BanditError):
    code, reason = "DEADLINE_EXCEEDED", "DEADLINE_EXCEEDED"


class ConcurrentChange(BanditError):
    code, reason = "ABORTED", "CONCURRENT_CHANGE"


class CursorExpired(BanditError):
    code, reason = "OUT_OF_RANGE", "CURSOR_EXPIRED"


class TokenInvalid(BanditError):
    code, reason = "UNAUTHENTICATED", "TOKEN_INVALID"


class RoleForbidden(BanditError):
    code, reason = "PERMISSION_DENIED", "ROLE_FORBIDDEN"


class HostForbidden(BanditError):
    code, reason = "PERMISSION_DENIED", "HOST_FORBIDDEN"


class OriginForbidden(BanditError):
    code, reason = "PERMISSION_DENIED", "ORIGIN_FORBIDDEN"


class Unsupported(BanditError):
    code, reason = "UNIMPLEMENTED", "UNSUPPORTED"


class RequestTooLarge(BanditError):
    code, reason = "RESOURCE_EXHAUSTED", "REQUEST_TOO_LARGE"


class Overloaded(BanditError):
    code, reason = "RESOURCE_EXHAUSTED", "OVERLOADED"


class StoreFull(BanditError):
    code, reason = "RESOURCE_EXHAUSTED", "STORE_FULL"


class StoreUnavailable(BanditError):
    code, reason = "UNAVAILABLE", "STORE_UNAVAILABLE"


class ShuttingDown(BanditError):
    code, reason = "UNAVAILABLE", "SHUTTING_DOWN"

    def __init__(
        self, message: str = "the replica is stopping; open the stream on another"
    ) -> None:
        super().__init__(message)


class StateDamaged(BanditError):
    code, reason = "DATA_LOSS", "STATE_DAMAGED"


class Internal(BanditError):
    """A fault of the service's own. Whoever raises this has logged the cause."""

    code, reason = "INTERNAL", "INTERNAL"

    def __init__(self, message: str = "see the service's log") -> None:
        super().__init__(message)


class CannotStart(Exception):
    """The service cannot start as configured. The message is one line for the operator."""
