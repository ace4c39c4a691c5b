"""Errors, named for their condition. rpc/errors.py gives each its gRPC code."""

from typing import ClassVar

_QUOTED_LENGTH = 48


def quote(text: str) -> str:
    """A user's text as it may stand in a message: short, with control characters escaped."""
    return repr(text if len(text) <= _QUOTED_LENGTH else text[:_QUOTED_LENGTH] + "…")


class BanditError(Exception):
    """A refusal. Its message names the field, the value and the fix; its reason never changes."""

    reason: ClassVar[str]


class InvalidField(BanditError):
    reason = "INVALID_FIELD"


class RequestIdReused(BanditError):
    reason = "REQUEST_ID_REUSED"


class BatchTooLarge(BanditError):
    reason = "BATCH_TOO_LARGE"


class ExperimentNotFound(BanditError):
    reason = "EXPERIMENT_NOT_FOUND"


class ArmNotFound(BanditError):
    reason = "ARM_NOT_FOUND"


class DecisionNotFound(BanditError):
    reason = "DECISION_NOT_FOUND"


class ExperimentExists(BanditError):
    reason = "EXPERIMENT_EXISTS"


class ArmExists(BanditError):
    reason = "ARM_EXISTS"


class WrongState(BanditError):
    reason = "WRONG_STATE"


class FormatTooNew(BanditError):
    reason = "FORMAT_TOO_NEW"


class ConcurrentChange(BanditError):
    reason = "CONCURRENT_CHANGE"


class CursorExpired(BanditError):
    reason = "CURSOR_EXPIRED"


class TokenInvalid(BanditError):
    reason = "TOKEN_INVALID"


class RoleForbidden(BanditError):
    reason = "ROLE_FORBIDDEN"


class Overloaded(BanditError):
    reason = "OVERLOADED"


class StoreFull(BanditError):
    reason = "STORE_FULL"


class StoreUnavailable(BanditError):
    reason = "STORE_UNAVAILABLE"


class ShuttingDown(BanditError):
    reason = "SHUTTING_DOWN"


class StateDamaged(BanditError):
    reason = "STATE_DAMAGED"


class CannotStart(Exception):
    """The service cannot start as configured. The message is one line for the operator."""
