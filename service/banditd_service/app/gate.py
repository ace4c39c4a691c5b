"""What every call passes on any transport: the check of its role, the replica's one budget of calls
and bytes, the limits on waiting for its request, and its count in the metrics."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote
from weakref import WeakValueDictionary

from banditd_service.app.access import Access, Role, bearer_token
from banditd_service.app.metrics import Metrics
from banditd_service.domain import checks, errors, limits
from banditd_service.domain.errors import BanditError, Internal, Overloaded

log = logging.getLogger(__name__)

T = TypeVar("T")

# Of the call that is being served: who makes its change, and its deadline on the monotonic clock.
actor: ContextVar[str] = ContextVar("actor")
deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)

# A method that is not listed here is the admin's alone.
_ROLES = {
    **dict.fromkeys(
        ("SelectArm", "ReportReward", "Track", "LinkUnits", "CancelDecision", "Batch", "Stream"),
        Role.CLIENT,
    ),
    **dict.fromkeys(
        ("GetExperiment", "ListExperiments", "ListChanges", "ExportLog", "AuditRegret"), Role.VIEWER
    ),
}
# A call that holds no more than this is limited only by count, so large ones cannot lock it out.
_SMALL_BYTES = 16 * 1024
# Work is measured in bytes: a call counts for its request's size plus a fixed share. One turn of
# the event loop starts about 5 ms of it.
_WORK_PER_TURN, _WORK_PER_CALL = 20_000, 300
_NO_TIME = "the calls waiting for this replica would outlast the deadline; retry, or add replicas"


class Call(ABC):
    """What a transport knows of a call."""

    held = 0  # bytes of the budget

    @abstractmethod
    def connection(self) -> object:
        """The same for all calls that share one."""

    @abstractmethod
    def header(self, name: str) -> str:
        """By its name in lower case. Empty if it was not sent."""

    @abstractmethod
    def seconds_left(self) -> float:
        """0 once the deadline has passed, and infinite if there is none."""

    @abstractmethod
    async def read(self, gate: "Gate") -> bytes:
        """Its one request, whose bytes it must `hold` as they arrive."""


class _Waiting(NamedTuple):
    work: int
    until: float
    turn: asyncio.Future[None]


class Gate:
    def __init__(self, access: Access, metrics: Metrics, max_calls: int) -> None:
        self._access = access
        self._metrics = metrics
        self._max_calls = max_calls
        self._loop = asyncio.get_running_loop()
        self._calls = self._bytes = 0
        self._streams: Counter[str] = Counter()
        self._reading: dict[asyncio.Task[Any], float] = {}  # since when
        self._read_slots: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()
        self._idle: set[asyncio.Timeout] = set()
        self._is_closed = False
        self._taken_up = 0  # work, since this turn began
        self._next_up: deque[_Waiting] = deque()

    async def unary(self, method: str, call: Call, serve: Callable[[bytes], Awaitable[T]]) -> T:
        """Raises only a BanditError, for the transport to send, or CancelledError once the caller
        has gone."""
        started, code = time.monotonic(), "OK"
        try:
            deadline.set(ends := started + self._check(method, call))
            request = await self.read(call)
            if self._calls >= self._max_calls:
                raise Overloaded(
                    "the replica has all the calls it can hold; retry, or add replicas"
                )
            self._calls += 1
            try:
                work = _WORK_PER_CALL + len(request)
                if self._taken_up < _WORK_PER_TURN and not self._next_up:
                    self._taken_up += work
                else:
                    await self._wait_for_turn(work, ends)
                response = await serve(request)
            finally:
                self._calls -= 1
            if time.monotonic() >= ends:
                code = "DEADLINE_EXCEEDED"  # which is what the caller saw
            return response
        except BaseException as error:
            code = _code_of(error, call)
            raise _for_transport(error, method) from None
        finally:
            self.release(call)
            # Once the answer has been sent, so that the caller need not wait for it.
            self._loop.call_soon(self._count, method, code, time.monotonic() - started)

    def _count(self, method: str, code: str, seconds: float) -> None:
        self._metrics.calls(method, code).inc()
        self._metrics.call_seconds(method).observe(seconds)

    def _wait_for_turn(self, work: int, ends: float) -> asyncio.Future[None]:
        """The event loop reads every connection that has a request before it answers any. Under
        overload it would begin them all, and finish none in time. So it takes up a few in each
        turn, and a call that has waited for half of its time is refused before it costs more."""
        if not self._next_up:
            self._loop.call_soon(self._start_turn)
        until = (time.monotonic() + ends) / 2  # a request that was slow to arrive is no overload
        self._next_up.append(_Waiting(work, until, turn := self._loop.create_future()))
        return turn

    def _start_turn(self) -> None:
        self._taken_up, now = 0, time.monotonic()
        while self._next_up and self._taken_up < _WORK_PER_TURN:
            work, until, turn = self._next_up.popleft()
            if turn.done():  # its caller has gone
                continue
            if now > until:
                turn.set_exception(Overloaded(_NO_TIME))
            else:
                turn.set_result(None)
                self._taken_up += work
        if self._next_up:
            self._loop.call_soon(self._start_turn)

    @contextmanager
    def stream(self, method: str, call: Call) -> Iterator[None]:
        """A transport serves a stream inside this, which raises as `unary` does."""
        code = "OK"
        try:
            self._check(method, call)
            with self.open_stream(method):
                yield
        except BaseException as error:
            code = _code_of(error, call)
            raise _for_transport(error, method) from None
        finally:
            self.release(call)
            self._metrics.calls(method, code).inc()

    @contextmanager
    def open_stream(self, method: str) -> Iterator[None]:
        """Counts a stream against the limit on open ones. It checks no token."""
        if self._streams[method] >= limits.MAX_OPEN_STREAMS:
            raise Overloaded(f"too many {method} calls are open; close some, or retry")
        self._streams[method] += 1
        try:
            yield
        finally:
            self._streams[method] -= 1

    def hold(self, call: Call, size: int) -> None:
        """Takes more of the budget for a call, until its `release`."""
        self._take(size, call.held + size)
        call.held += size

    def release(self, call: Call) -> None:
        self._bytes, call.held = self._bytes - call.held, 0

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Takes some of the budget for a part of a call."""
        self._take(size, size)
        try:
            yield
        finally:
            self._bytes -= size

    def _take(self, size: int, in_all: int) -> None:
        if in_all > _SMALL_BYTES and self._bytes + size > limits.MAX_QUEUED_BYTES:
            raise Overloaded("the replica has all the requests it can hold; retry, or add replicas")
        self._bytes += size

    def check_token(self, method: str, call: Call) -> None:
        """A stream repeats this for each message, since it may outlive its token."""
        if not self._access.is_open:
            self._access.check(bearer_token(call.header("authorization")), role_for(method))

    def _check(self, method: str, call: Call) -> float:
        """Returns the seconds that the call has left."""
        self.check_token(method, call)
        if method not in _ROLES:
            actor.set(admin_named(unquote(call.header("banditd-actor")), "banditd-actor"))
        if not (left := call.seconds_left()):  # it ran out before the call was taken up
            raise asyncio.CancelledError
        return left

    async def read(self, call: Call) -> bytes:
        """gRPC gives a message only whole, so one that is being read may hold 4 MiB that the budget
        does not know of. A connection's calls therefore share a few slots for reading."""
        task = asyncio.current_task()
        assert task
        self._reading[task] = time.monotonic()
        try:
            if len(self._reading) <= limits.MAX_READS_AT_ONCE:
                return await call.read(self)
            slots = asyncio.Semaphore(limits.MAX_READS_AT_ONCE)
            async with self._read_slots.setdefault(call.connection(), slots):
                return await call.read(self)
        except asyncio.CancelledError:
            if self._reading[task] > -math.inf or task.uncancel():
                raise
            raise errors.RequestStalled(
                f"the request had not all arrived after {limits.MAX_SENDING_SECONDS} s; "
                "send it again"
            ) from None
        finally:
            del self._reading[task]

    async def end_stalled_reads(self) -> None:
        """In the background, since a timer for each call would add a fiftieth to its cost."""
        while True:
            await asyncio.sleep(1)
            for task, since in self._reading.items():
                if since < time.monotonic() - limits.MAX_SENDING_SECONDS:
                    self._reading[task] = -math.inf  # so that `read` reports a stall
                    task.cancel()

    @asynccontextmanager
    async def idling(self) -> AsyncIterator[None]:
        """For a stream that has nothing to do until its caller or the service's health acts."""
        try:
            async with asyncio.timeout(0 if self._is_closed else None) as wait:
                self._idle.add(wait)
                try:
                    yield
                finally:
                    self._idle.remove(wait)
        except TimeoutError:
            raise errors.ShuttingDown from None

    def close(self) -> None:
        """Ends the streams that are idle, now or later."""
        self._is_closed = True
        for wait in self._idle:
            wait.reschedule(0)


def admin_named(name: str, field: str) -> str:
    """The actor that the history records for an admin who gave this name."""
    checks.check_line(field, name := name.strip(), limits.MAX_ACTOR_BYTES)
    return f"admin {name}".rstrip()


def role_for(method: str) -> Role:
    return _ROLES.get(method, Role.ADMIN)


def _code_of(error: BaseException, call: Call) -> str:
    if isinstance(error, Exception):
        return error.code if isinstance(error, BanditError) else Internal.code
    return "CANCELLED" if call.seconds_left() else "DEADLINE_EXCEEDED"


def _for_transport(error: BaseException, method: str) -> BaseException:
    if isinstance(error, BanditError):
        return error
    if isinstance(error, Exception):
        log.error("%s failed", method, exc_info=error)
        return Internal()
    return asyncio.CancelledError()
