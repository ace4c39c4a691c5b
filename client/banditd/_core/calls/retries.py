"""Calls the service: one deadline, as many replicas and attempts as fit in it.

Every request that comes through here is safe to repeat.
"""

import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from banditd._core.calls.replicas import Replica, Replicas, blames_replica
from banditd._core.calls.transport import Transport
from banditd._core.counting import Counting
from banditd._errors import (
    UNREACHABLE,
    BanditError,
    Conflict,
    DeadlineExceeded,
    Overloaded,
    is_passing,
    too_slow,
)

T = TypeVar("T")

# Between passes over the replicas. They ride out a reconnection, yet a wrong address is reported
# within a second, whatever the deadline.
_PAUSES = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32)
_MIN_RETRY_TIME = 0.01
# The service remembers a request id for a minute. A later repeat could count twice.
_MAX_RETRY_AGE = 50.0

_random = random.SystemRandom()


class Retrier:
    def __init__(self, transport: Transport, replicas: Replicas, counting: Counting) -> None:
        self.transport = transport
        self._replicas = replicas
        self._counting = counting

    def call(
        self,
        method: str,
        request: object,
        deadline: float,
        accept: Callable[[Any], None] | None = None,
    ) -> Awaitable[Any]:
        """Gives the response. `accept` sees each one, and raises a passing error for another."""

        async def attempt(replica: Replica, timeout: float) -> Any:
            response = await self.transport.call(replica.target, method, request, timeout)
            replica.clear()
            if accept:
                accept(response)
            return response

        return self._retry(attempt, deadline)

    async def stream(
        self, method: str, request: object, timeout: float
    ) -> AsyncGenerator[Any, None]:
        """Yields a stream's messages. It is retried only until the first has come."""

        async def attempt(replica: Replica, _: float) -> tuple[Any, AsyncGenerator[Any, None]]:
            messages = self.transport.stream(replica.target, method, request, timeout)
            return await anext(messages, None), messages

        # Time for a second replica after one that stays silent.
        patience = timeout * min(len(self._replicas), 2)
        first, rest = await self._retry(attempt, time.monotonic() + patience)
        async with aclosing(rest):
            if first is not None:
                yield first
            async for message in rest:
                yield message

    async def _retry(self, attempt: Callable[[Replica, float], Awaitable[T]], deadline: float) -> T:
        began = now = time.monotonic()
        if now >= deadline:
            raise too_slow()
        last_start = min(deadline - _MIN_RETRY_TIME, began + _MAX_RETRY_AGE)
        pauses = iter(_PAUSES)
        tried: list[Replica] = []
        is_in_doubt = False
        while True:
            replica, has_spare = self._replicas.pick(tried, now)
            tried.append(replica)
            try:
                # A hung replica may use up only half of the time while another could answer.
                return await attempt(replica, (deadline - now) / (2 if has_spare else 1))
            except BanditError as error:
                if not is_passing(error):
                    raise
                if blames_replica(error):
                    self._replicas.failed(replica, error)
                stopping = error.code == "CANCELLED" and replica.may_be_stopping(call_began=now)
                is_in_doubt = (
                    is_in_doubt or stopping or not isinstance(error, Overloaded | Conflict)
                )
                error._is_in_doubt = is_in_doubt
                if len(tried) == len(self._replicas):
                    # Asking an overloaded service again would only add to its load.
                    if isinstance(error, Overloaded | DeadlineExceeded) and not stopping:
                        raise
                    tried.clear()
                    await self._pause(replica, error, next(pauses, None), last_start)
                now = time.monotonic()
                if now >= last_start:
                    raise
            self._counting.add("retries")

    async def _pause(
        self, replica: Replica, error: BanditError, seconds: float | None, last_start: float
    ) -> None:
        """Waits for the next pass, or raises the error if there should be none."""
        left = last_start - time.monotonic()
        if seconds is None or left <= 0:
            raise error
        lost = replica.target if error.reason == UNREACHABLE else None
        await self.transport.sleep(min(seconds * _random.uniform(0.75, 1.25), left * 0.75), lost)
