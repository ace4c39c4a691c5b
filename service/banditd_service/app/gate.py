"""What every call passes on any transport: its role, admission, and its count in the metrics."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar
from urllib.parse import unquote

from banditd_service.app.access import Access, Role, bearer_token
from banditd_service.app.backlog import seconds_left
from banditd_service.app.intake import Intake, Sender
from banditd_service.app.metrics import Metrics
from banditd_service.domain import checks, limits
from banditd_service.domain.errors import BanditError, Internal, Overloaded

log = logging.getLogger(__name__)

T = TypeVar("T")

# Who makes the change that is being served.
actor: ContextVar[str] = ContextVar("actor")

# A method that is not listed here is the admin's alone.
_ROLES = {
    "SelectArm": Role.CLIENT,
    "ReportReward": Role.CLIENT,
    "CancelDecision": Role.CLIENT,
    "Batch": Role.CLIENT,
    "Stream": Role.CLIENT,
    "GetExperiment": Role.VIEWER,
    "ListExperiments": Role.VIEWER,
    "ListChanges": Role.VIEWER,
    "ExportLog": Role.VIEWER,
    "AuditRegret": Role.VIEWER,
}


class Caller(Sender, Protocol):
    """What a transport knows of a call."""

    def header(self, name: str) -> str:
        """By its name in lower case. Empty if it was not sent."""

    def seconds_left(self) -> float:
        """0 once the deadline has passed, and infinite if there is none."""


class Gate:
    def __init__(self, access: Access, metrics: Metrics, max_calls: int) -> None:
        self.intake = Intake()
        self._access = access
        self._count = metrics.calls.count
        self._max_calls = max_calls
        self._calls = self._bytes = 0
        self._streams: Counter[str] = Counter()

    async def unary(self, method: str, caller: Caller, serve: Callable[[bytes], Awaitable[T]]) -> T:
        """Raises only a BanditError, for the transport to send, or CancelledError once the caller
        has gone."""
        started, code = time.perf_counter(), "OK"
        before = seconds_left.set(caller.seconds_left)
        try:
            self._check(method, caller)
            request = await self.intake.read_request(caller)
            self._admit(len(request))
            try:
                response = await serve(request)
            finally:
                self._calls -= 1
                self._bytes -= len(request)
            if not caller.seconds_left():
                code = "DEADLINE_EXCEEDED"  # which is what the caller saw
            return response
        except BaseException as error:
            code = _code_of(error, caller)
            raise _for_transport(error, method) from None
        finally:
            seconds_left.reset(before)  # or task and caller would hold each other, and the request
            self._count(method, code, time.perf_counter() - started)

    def _admit(self, size: int) -> None:
        if self._calls >= self._max_calls or self._bytes + size > limits.MAX_QUEUED_BYTES:
            raise Overloaded("the replica has all the calls it can hold; retry, or add replicas")
        self._calls += 1
        self._bytes += size

    @contextmanager
    def stream(self, method: str, caller: Caller) -> Iterator[None]:
        """A transport serves a stream inside this, which raises as `unary` does."""
        code = "OK"
        try:
            self._check(method, caller)
            with self.open_stream(method):
                yield
        except BaseException as error:
            code = _code_of(error, caller)
            raise _for_transport(error, method) from None
        finally:
            self._count(method, code)

    @contextmanager
    def open_stream(self, method: str) -> Iterator[None]:
        """The limit alone, for a stream that anyone may open."""
        if self._streams[method] >= limits.MAX_OPEN_STREAMS:
            raise Overloaded(f"too many {method} calls are open; close some, or retry")
        self._streams[method] += 1
        try:
            yield
        finally:
            self._streams[method] -= 1

    def _check(self, method: str, caller: Caller) -> None:
        if not self._access.is_open:
            token = bearer_token(caller.header("authorization"))
            self._access.check(token, _ROLES.get(method, Role.ADMIN))
        if method not in _ROLES:
            name = unquote(caller.header("banditd-actor")).strip()
            checks.check_line("banditd-actor", name, limits.MAX_ACTOR_BYTES)
            actor.set(f"admin {name}".rstrip())
        if not caller.seconds_left():  # it ran out while the call was queued
            raise asyncio.CancelledError


def _code_of(error: BaseException, caller: Caller) -> str:
    if isinstance(error, Exception):
        return error.code if isinstance(error, BanditError) else Internal.code
    return "CANCELLED" if caller.seconds_left() else "DEADLINE_EXCEEDED"


def _for_transport(error: BaseException, method: str) -> BaseException:
    if isinstance(error, BanditError):
        return error
    if isinstance(error, Exception):
        log.error("%s failed", method, exc_info=error)
        return Internal()
    return asyncio.CancelledError()
