"""Merges the concurrent calls of several threads into batches, with no thread of its own.

A caller sends its call at once, unless enough are in flight. Then it queues, and when one of those
ends, the whole queue goes as a batch. The caller with the latest deadline sends it, so nobody is
kept past their own. The others sleep until they have a result or their time is up.
"""

import threading
import time
from collections import deque
from collections.abc import Awaitable, Hashable
from operator import attrgetter
from typing import Any

from banditd import _errors
from banditd._core.batches.sending import MAX_ITEMS, Abandon, send_alone, send_batch
from banditd._core.calls.greenlets import lock_stalls_greenlets
from banditd._core.calls.retries import Retrier
from banditd._messages import items
from banditd._messages.items import Item

# One can be at the service while the next gathers. With more, batches are smaller and gain less.
_MAX_IN_FLIGHT = 2
# The longest that a queue waits for its turn, so that slow calls hold up no others.
_MAX_QUEUE_TIME = 0.005
_MAX_QUEUES = 1000


class _Call:
    """A call that had to queue."""

    __slots__ = ("batch", "deadline", "has_gone", "item", "result", "wake_up")

    def __init__(self, item: Item, deadline: float) -> None:
        self.item, self.deadline = item, deadline
        self.batch: list[_Call] = []  # filled if this call's thread is to send them
        self.result: Any = None
        self.has_gone = False
        self.wake_up = threading.Lock()  # released to wake the caller; cheaper than an Event
        self.wake_up.acquire()

    def sleep(self, at_most: float = threading.TIMEOUT_MAX) -> bool:
        """Whether it was woken in time, by a result or by a batch to send."""
        return self.wake_up.acquire(timeout=max(min(self.deadline - time.monotonic(), at_most), 0))

    def is_waiting(self) -> bool:
        return self.result is None and not self.has_gone


class _Queue:
    def __init__(self, retrier: Retrier, abandon: Abandon) -> None:
        self._retrier = retrier
        self._abandon = abandon
        self._lock = threading.RLock()  # a signal handler may make a call too
        self._waiting: list[_Call] = []
        # The calls in flight that others wait for, by the id() of each sender's item. A batch that
        # is sent with no turn free takes that of the oldest call, which may be hanging.
        self._turns: deque[int] = deque(maxlen=_MAX_IN_FLIGHT)

    async def submit(self, item: Item, deadline: float) -> Any:
        call = None
        try:
            with self._lock:
                if len(self._turns) < _MAX_IN_FLIGHT or lock_stalls_greenlets():
                    self._turns.append(id(item))
                else:
                    self._waiting.append(call := _Call(item, deadline))
            if call is None:
                return await send_alone(self._retrier, item, deadline, self._abandon)
            self._wait(call)
            if call.batch:
                await self._send(call)
            self._leave(call)
            return call.result or _errors.too_slow()
        except BaseException:  # such as KeyboardInterrupt, or gevent's Timeout
            if call:
                self._leave(call)
                if cancel := items.cancel_unseen(item, call.result):
                    self._abandon(cancel)
            raise
        finally:
            with self._lock:
                if id(item) in self._turns:
                    self._turns.remove(id(item))
                    if self._waiting:
                        self._dispatch()

    def _wait(self, call: _Call) -> None:
        """Returns once the call has a batch to send, a result, or no time left."""
        if self._waiting[:1] == [call]:  # the first keeps the time for the whole queue
            if call.sleep(_MAX_QUEUE_TIME):
                return
            with self._lock:
                if call in self._waiting:
                    self._dispatch()
        call.sleep()

    def _dispatch(self) -> None:
        """Wakes a caller to send the waiting calls. The lock must be held."""
        now = time.monotonic()
        calls, self._waiting = [call for call in self._waiting if call.deadline > now], []
        for start in range(0, len(calls), MAX_ITEMS):
            batch = calls[start : start + MAX_ITEMS]
            sender = max(batch, key=attrgetter("deadline"))
            sender.batch = batch
            self._turns.append(id(sender.item))
            sender.wake_up.release()

    async def _send(self, sender: _Call) -> None:
        batch, deadline = sender.batch, sender.deadline

        def settle(index: int, result: object) -> bool:
            call = batch[index]
            with self._lock:
                if call.is_waiting():
                    call.result = result
                    if call is not sender:
                        call.wake_up.release()
                return call.has_gone

        if len(batch) == 1:
            settle(0, await send_alone(self._retrier, sender.item, deadline, self._abandon))
        else:
            merged = [call.item for call in batch]
            await send_batch(self._retrier, merged, deadline, settle, self._abandon)

    def _leave(self, call: _Call) -> None:
        """Sees to it that no other caller still depends on this one."""
        with self._lock:
            call.has_gone = True
            # If it was interrupted while sending, that batch is cancelled and these go in another.
            stranded, call.batch = [other for other in call.batch if other.is_waiting()], []
            if stranded or call in self._waiting:
                self._waiting = [one for one in stranded + self._waiting if one is not call]
                self._dispatch()


class ThreadMerger:
    def __init__(self, retrier: Retrier, abandon: Abandon) -> None:
        self._retrier = retrier
        self._abandon = abandon
        self._queues: dict[Hashable, _Queue] = {}

    def submit(self, item: Item, deadline: float, key: Hashable) -> Awaitable[Any]:
        """Gives the item's result or error. Only calls with the same key share a batch."""
        queue = self._queues.get(key)
        if queue is None:
            if len(self._queues) >= _MAX_QUEUES:
                self._queues.clear()  # those in use still serve the calls that they have
            queue = self._queues.setdefault(key, _Queue(self._retrier, self._abandon))
        return queue.submit(item, deadline)
