"""Merges concurrent calls into batches. A call is a list of items, most often of one.

Calls wait in a queue while enough batches are in flight, and leave it together. The two kinds of
queue differ in how a caller waits, and in who sends a batch.
"""

import asyncio
import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from operator import itemgetter
from typing import Any

from banditd import _errors
from banditd._arguments import Item, subject_of
from banditd._calls import MAX_ITEMS, Batch, Caller
from banditd._errors import BanditError
from banditd._gevent import lock_stalls_greenlets

# A turn is the right to have one batch in flight. With two, threads have a batch at the service
# while the next gathers; with more, batches are smaller and gain less. Tasks fill their batches,
# and need more turns to keep client, service and Redis busy.
_THREAD_TURNS, _TASK_TURNS = 2, 4
# Once a batch holds this many threads' calls, and for several experiments, threads use one turn
# for this long. The other would carry small batches, each costing a script call per experiment.
_CROWD, _CROWD_TIME = 8, 0.05
# The longest that threads wait for a turn, so that slow calls hold up no others.
_MAX_QUEUE_TIME = 0.005
# Deadlines of tasks this close together share one wake-up.
_TIMER_SLACK = 0.002

# The items; an asyncio future or a _ThreadWaiter, which is given their results; and the deadline.
_Call = tuple[list[Item], Any, float]


class _Merged(Batch):
    def __init__(self, calls: list[_Call], lock: threading.RLock) -> None:
        items = [item for call in calls for item in call[0]]
        super().__init__(items, max(map(itemgetter(2), calls), default=0.0))
        self.calls = calls
        self._lock = lock

    def deliver(self) -> None:
        """Ends each call that has all its results, or no time left. It is safe to repeat."""
        with self._lock:
            now, end = time.monotonic(), 0
            for items, waiter, deadline in self.calls:
                start, end = end, end + len(items)
                if waiter.done():
                    if waiter.cancelled():
                        self.unseen.update(range(start, end))
                elif all(results := self.results[start:end]):
                    waiter.set_result(results)
                elif deadline <= now:
                    self.unseen.update(start + n for n, one in enumerate(results) if not one)
                    waiter.set_result([result or _errors.too_slow() for result in results])


class MergeQueue(ABC):
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._lock = threading.RLock()  # a signal handler may make a call too
        self._waiting: list[_Call] = []

    @abstractmethod
    async def submit(self, items: list[Item], deadline: float) -> list[Any]:
        """Gives each item's result or error."""

    def _next_batch(self) -> tuple[_Merged, int]:
        """The oldest calls that fit in a batch, and how far into the queue they reach.

        A call that has ended by now is left out, and so costs no pull.
        """
        now, room, reach, calls = time.monotonic(), MAX_ITEMS, 0, []
        for call in self._waiting:
            items, waiter, deadline = call
            if deadline <= now:
                _time_out(call)
            elif not waiter.done():
                room -= len(items)
                if room < 0:
                    break
                calls.append(call)
            reach += 1
        return _Merged(calls, self._lock), reach


def _time_out(call: _Call) -> None:
    items, waiter, _ = call
    if not waiter.done():
        waiter.set_result([_errors.too_slow() for _ in items])


class _ThreadWaiter:
    """A thread's call that had to queue. It has the same methods as a future."""

    __slots__ = ("alarm", "batch", "has_left", "results", "sends")

    def __init__(self) -> None:
        self.results: list[Any] | None = None
        self.batch: _Merged | None = None
        self.sends = self.has_left = False
        self.alarm = threading.Lock()  # released to wake the thread; cheaper than an Event
        self.alarm.acquire()

    def done(self) -> bool:
        return self.results is not None or self.has_left

    def cancelled(self) -> bool:
        return self.has_left

    def set_result(self, results: list[Any]) -> None:
        self.results = results
        if not self.sends:
            self.batch = None  # or the two would be left for the garbage collector
            self.alarm.release()


class ThreadQueue(MergeQueue):
    """It has no thread of its own. A caller that finds a turn free sends its call at once. A batch
    is sent by its caller with the latest deadline, so that nobody is kept past their own.

    A signal handler can raise after any function call. So each step that others depend on is
    recorded and acted on with no call in between, and `_leave` is safe to repeat.
    """

    def __init__(self, caller: Caller) -> None:
        super().__init__(caller)
        # The calls in flight that others wait for, by the id() of each sender's items. A batch that
        # is sent with no turn free takes that of the oldest call, which may be hanging.
        self._turns: deque[int] = deque(maxlen=_THREAD_TURNS)
        self._crowded_until = 0.0

    async def submit(self, items: list[Item], deadline: float) -> list[Any]:
        waiter: _ThreadWaiter | None = None
        results: list[Any] | None = None
        try:
            with self._lock:
                if self._has_free_turn() or lock_stalls_greenlets():
                    self._turns.append(id(items))
                else:
                    is_first = not self._waiting
                    self._waiting.append((items, waiter := _ThreadWaiter(), deadline))
            if waiter is None:
                results = (alone := Batch(items, deadline)).results
                await self._caller.send(alone)
            elif batch := self._wait(waiter, deadline, is_first):
                await self._caller.send(batch)
            elif waiter.results:
                return waiter.results
            self._leave(items, waiter)
            return results or (waiter and waiter.results) or [_errors.too_slow() for _ in items]
        except BaseException:  # such as KeyboardInterrupt, or gevent's Timeout
            self._leave(items, waiter)
            self._caller.abandon_results(items, results or (waiter and waiter.results) or [])
            raise

    def _wait(self, waiter: _ThreadWaiter, deadline: float, is_first: bool) -> _Merged | None:
        """Sleeps until the call has results, a batch to send, which it returns, or no time left."""
        left = max(deadline - time.monotonic(), 0)
        # The first in the queue wakes after _MAX_QUEUE_TIME, and has all the waiting calls sent.
        if not waiter.alarm.acquire(timeout=min(left, _MAX_QUEUE_TIME) if is_first else left):
            with self._lock:
                if not (waiter.batch or waiter.done()):
                    self._dispatch()
            if not waiter.alarm.acquire(timeout=max(deadline - time.monotonic(), 0)):
                with self._lock:
                    if waiter.batch and not waiter.sends:
                        waiter.batch.deliver()  # it takes the results that it has
        return waiter.batch if waiter.sends else None

    def _dispatch(self) -> None:
        """Wakes callers to send all the waiting calls. The lock must be held."""
        while self._waiting:
            batch, reach = self._next_batch()
            if not batch.calls:
                self._waiting.clear()
                return
            for _, waiter, _ in batch.calls:
                waiter.batch = batch
            items, sender, _ = max(batch.calls, key=itemgetter(2))
            sender.sends, self._waiting = True, self._waiting[reach:]
            sender.alarm.release()
            self._turns.append(id(items))
            if len(batch.calls) >= _CROWD and len({*map(subject_of, batch.items)}) > 1:
                self._crowded_until = time.monotonic() + _CROWD_TIME

    def _has_free_turn(self) -> bool:
        taken = len(self._turns)
        return not taken or (taken < _THREAD_TURNS and time.monotonic() > self._crowded_until)

    def _leave(self, items: list[Item], waiter: _ThreadWaiter | None) -> None:
        """Sees to it that no other caller still depends on this one."""
        with self._lock:
            stranded: list[_Call] = []
            if waiter:
                waiter.has_left = waiter.results is None
                if waiter.sends and waiter.batch:
                    # If it was interrupted, its batch is cancelled and the rest go in another.
                    stranded = [call for call in waiter.batch.calls if not call[1].done()]
                    waiter.batch, self._waiting = None, stranded + self._waiting
            if id(items) in self._turns:
                self._turns.remove(id(items))
            if self._waiting:
                was_first = self._waiting[0][1] is waiter
                if stranded or was_first or self._has_free_turn():
                    self._dispatch()


class TaskQueue(MergeQueue):
    """For one event loop. A call costs one future: each batch is sent by a task of its own, which
    no caller's cancellation touches, and one timer keeps all the deadlines."""

    def __init__(self, caller: Caller) -> None:
        super().__init__(caller)
        self._loop = asyncio.get_running_loop()
        self._in_flight: dict[asyncio.Task[Batch], _Merged] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = math.inf

    async def submit(self, items: list[Item], deadline: float) -> list[Any]:
        if not self._waiting:
            # Soon, not later: only calls made in this turn of the loop are waited for.
            self._loop.call_soon(self._dispatch)
        future: asyncio.Future[list[Any]] = self._loop.create_future()
        self._waiting.append((items, future, deadline))
        if deadline < self._timer_deadline:
            self._set_timer(deadline)
        try:
            return await future
        except asyncio.CancelledError:
            if future.done() and not future.cancelled():  # the answer came just before
                self._caller.abandon_results(items, future.result())
            raise

    async def cancel_abandoned(self) -> None:
        """Ends the batches in flight whose callers have all gone, so that they can be cancelled."""
        if self._loop is asyncio.get_running_loop():
            flights = self._in_flight.items()
            unwanted = [task for task, batch in flights if all(c[1].done() for c in batch.calls)]
            for task in unwanted:
                task.cancel()
            await asyncio.gather(*unwanted, return_exceptions=True)

    def _dispatch(self) -> None:
        while self._waiting and len(self._in_flight) < _TASK_TURNS:
            batch, reach = self._next_batch()
            del self._waiting[:reach]
            if batch.calls:
                task = self._loop.create_task(self._caller.send(batch))
                self._in_flight[task] = batch
                task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[Batch]) -> None:
        """Leaves no caller waiting, even if the batch's task was cancelled."""
        batch = self._in_flight.pop(task)
        if not all(batch.results) or task.cancelled():
            batch.results = [
                result or BanditError("The batch was interrupted.", code="CANCELLED")
                for result in batch.results
            ]
            batch.deliver()
        self._dispatch()

    def _set_timer(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_deadline = deadline
        delay = max(deadline - time.monotonic(), 0) + _TIMER_SLACK
        self._timer = self._loop.call_later(delay, self._ring)

    def _ring(self) -> None:
        now, self._timer_deadline = time.monotonic(), math.inf
        for call in self._waiting:
            if call[2] <= now:
                _time_out(call)
        self._waiting = [call for call in self._waiting if not call[1].done()]
        calls = self._waiting.copy()
        for batch in self._in_flight.values():
            batch.deliver()
            calls += batch.calls
        if deadlines := [deadline for _, future, deadline in calls if not future.done()]:
            self._set_timer(min(deadlines))
