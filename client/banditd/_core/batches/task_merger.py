"""Merges the concurrent calls of one event loop into batches.

A call costs one future. The timer, the task and the request id are the batch's.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from banditd import _errors
from banditd._core.batches.sending import MAX_ITEMS, Abandon, send_batch
from banditd._core.calls.retries import Retrier
from banditd._errors import BanditError
from banditd._messages.items import Item

# Enough to keep client, service and Redis busy at once. Past it, calls gather into fuller batches.
_MAX_IN_FLIGHT = 4
# Deadlines this close together share one wake-up.
_TIMER_SLACK = 0.002

_Call = tuple[Item, "asyncio.Future[Any]", float]


class _PendingBatch:
    """Calls that will travel together, with one timer for the earliest of their deadlines."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.calls: list[_Call] = []
        self.alarm_at = math.inf
        self._loop = loop
        self._alarm: asyncio.TimerHandle | None = None

    def set_alarm(self, deadline: float) -> None:
        self._cancel_alarm()
        self.alarm_at = deadline
        delay = max(deadline - time.monotonic(), 0) + _TIMER_SLACK
        self._alarm = self._loop.call_later(delay, self._ring)

    def waiting(self) -> list[_Call]:
        """Fails the calls whose time is up, and returns those that are still wanted."""
        now = time.monotonic()
        if now >= self.alarm_at:
            for _, future, deadline in self.calls:
                if deadline <= now and not future.done():
                    future.set_result(_errors.too_slow())
        return [call for call in self.calls if not call[1].done()]

    def end(self) -> None:
        """Leaves no caller waiting, even if the batch's task was cancelled."""
        self._cancel_alarm()
        for _, future, _ in self.calls:
            if not future.done():
                future.set_result(BanditError("The batch was interrupted.", code="CANCELLED"))

    def _ring(self) -> None:
        self.calls = self.waiting()
        self.alarm_at = math.inf
        if self.calls:
            self.set_alarm(min(deadline for _, _, deadline in self.calls))

    def _cancel_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()


@dataclass(slots=True)
class _Queue:
    waiting: deque[_PendingBatch] = field(default_factory=deque)
    in_flight: dict[_PendingBatch, asyncio.Task[None]] = field(default_factory=dict)


class TaskMerger:
    def __init__(self, retrier: Retrier, abandon: Abandon) -> None:
        self._retrier = retrier
        self._abandon = abandon
        self._loop = asyncio.get_running_loop()
        self._queues: dict[Hashable, _Queue] = {}

    def submit(self, item: Item, deadline: float, key: Hashable) -> "asyncio.Future[Any]":
        """A future of the item's result or error. Only calls with the same key share a batch."""
        queue = self._queues.get(key)
        if queue is None:
            queue = self._queues[key] = _Queue()
        if not queue.waiting or len(queue.waiting[-1].calls) >= MAX_ITEMS:
            queue.waiting.append(_PendingBatch(self._loop))
            # Soon, not later: only calls made in this turn of the loop are waited for.
            self._loop.call_soon(self._dispatch, key)
        batch = queue.waiting[-1]
        future = self._loop.create_future()
        batch.calls.append((item, future, deadline))
        if deadline < batch.alarm_at:
            batch.set_alarm(deadline)
        return future

    async def drop_unwanted(self) -> None:
        """Ends the batches in flight whose callers have all gone, so that they can be cancelled."""
        flights = (each for queue in self._queues.values() for each in queue.in_flight.items())
        if tasks := [task for batch, task in flights if not batch.waiting() and task.cancel()]:
            await asyncio.wait(tasks)

    def _dispatch(self, key: Hashable) -> None:
        queue = self._queues.get(key)
        if queue is None:
            return
        while queue.waiting and len(queue.in_flight) < _MAX_IN_FLIGHT:
            batch = queue.waiting.popleft()
            queue.in_flight[batch] = self._loop.create_task(self._send(batch, queue, key))
        if not queue.in_flight:
            del self._queues[key]

    async def _send(self, batch: _PendingBatch, queue: _Queue, key: Hashable) -> None:
        calls = batch.waiting()

        def settle(index: int, result: object) -> bool:
            future = calls[index][1]
            if not (has_gone := future.done()):
                future.set_result(result)
            return has_gone

        try:
            if calls:
                items, _, deadlines = zip(*calls, strict=True)
                await send_batch(self._retrier, items, max(deadlines), settle, self._abandon)
        finally:
            batch.end()
            del queue.in_flight[batch]
            self._loop.call_soon(self._dispatch, key)
