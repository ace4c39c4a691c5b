"""Rewards that nobody waits for: a bounded queue that one thread sends on in batches.

Where no thread can start, the caller sends them. Where the thread is kept from running, or the
process ends under it, the log says so.
"""

import atexit
import math
import os
import threading
import time
from collections import OrderedDict

from banditd import _errors
from banditd._core.background import start_thread
from banditd._core.batches import exits
from banditd._core.batches.sending import MAX_ITEMS, batch_results
from banditd._core.calls.retries import Retrier
from banditd._core.calls.transport import finish
from banditd._core.counting import Counting
from banditd._core.options import Options
from banditd._decisions import Receipt
from banditd._errors import AccessDenied, BanditError, Overloaded, Unavailable
from banditd._messages.items import Item

FLUSH_TIMEOUT = 5.0

_LINGER = 0.01
_RETRY_PAUSE = 0.5
_SEND_TIMEOUT = 2.0
_IDLE = 10.0
# No busy process keeps a thread waiting this long.
_SUSPENSION = 2.0
_SUSPENDED = BanditError(
    "The process was suspended before it was sent. Call flush() at the end of each invocation.",
    "SUSPENDED",
)
_NO_THREAD = BanditError("It could not be sent, and no thread can start to retry it.", "NO_THREAD")


class RewardBuffer:
    def __init__(self, retrier: Retrier, options: Options, counting: Counting) -> None:
        self._retrier = retrier
        self._options = options
        self._counting = counting
        self._pid = os.getpid()
        lock = threading.RLock()
        self._added = threading.Condition(lock)
        self._settled = threading.Condition(lock)
        # By order of arrival. A reward stays here, and counts towards the bound, until settled.
        self._waiting: OrderedDict[int, Item] = OrderedDict()
        self._arrivals = 0
        self._last_tried = 0  # the arrivals up to this one have been sent at least once
        self._has_sender = False
        # When the oldest of those waiting was last ready to be sent.
        self._ready_at = 0.0
        self._watches_exit = False
        self._closed = False

    def add(self, item: Item) -> None:
        if refusal := self._append(item):
            self._counting.dropped(item["experiment"], refusal)
        elif not self._start_sender():
            self._send_all(time.monotonic() + self._options.timeout)
            if self._waiting:
                self._counting.held(item["experiment"], _NO_THREAD)

    def flush(self, timeout: float) -> bool:
        """Waits for the rewards added so far, however many follow them."""
        end, last = time.monotonic() + timeout, self._arrivals

        def is_over() -> bool:
            with self._settled:
                return next(iter(self._waiting), last + 1) > last or self._closed

        while not (is_over() or self._start_sender()) and time.monotonic() < end:
            if not self._send_all(end):
                time.sleep(min(_RETRY_PAUSE, max(end - time.monotonic(), 0)))
        with self._settled:
            return self._settled.wait_for(is_over, end - time.monotonic()) and not self._closed

    def close(self, timeout: float = FLUSH_TIMEOUT) -> None:
        # A forked child inherits the exit handler, but these rewards are the parent's to send.
        if os.getpid() != self._pid:
            return
        self.flush(timeout)
        with self._added:
            self._closed = True
            lost = list(self._waiting.values())
            self._waiting.clear()
            self._counting.add("rewards_waiting", -len(lost))
            self._added.notify()
            self._settled.notify_all()
        if lost:
            self._counting.dropped(lost[0]["experiment"], _errors.closed(), len(lost))

    def _append(self, item: Item) -> BanditError | None:
        """Returns why not, if it cannot."""
        with self._added:
            if self._closed:
                return _errors.closed()
            if len(self._waiting) >= self._options.buffer_size:
                return Overloaded("The reward buffer is full.", "BUFFER_FULL")
            if not self._waiting:
                self._ready_at = time.monotonic()
                self._added.notify()
            self._arrivals += 1
            self._waiting[self._arrivals] = item
            self._counting.add("rewards_waiting")
            if not self._watches_exit:
                self._watches_exit = True
                atexit.register(self.close)
                exits.add_notice(self._tell_of_loss)
            return None

    def _tell_of_loss(self) -> None:
        if self._waiting and os.getpid() == self._pid:
            self._counting.abandoned(len(self._waiting))

    def _start_sender(self) -> bool:
        """Whether there now is one."""
        with self._added:
            self._has_sender = self._has_sender or start_thread("banditd-rewards", self._run)
            return self._has_sender

    def _run(self) -> None:
        while self._await_rewards():
            time.sleep(_LINGER)
            self._tell_of_suspension()
            all_settled = self._send_all()
            self._ready_at = time.monotonic()
            if not all_settled:
                time.sleep(_RETRY_PAUSE)

    def _await_rewards(self) -> bool:
        """False when the thread should end. The next reward starts another."""
        with self._added:
            self._added.wait_for(lambda: self._waiting or self._closed, _IDLE)
            if not self._waiting:
                self._has_sender = self._watches_exit = False
                atexit.unregister(self.close)
                exits.remove_notice(self._tell_of_loss)
            return bool(self._waiting)

    def _tell_of_suspension(self) -> None:
        with self._added:
            oldest = next(iter(self._waiting.values()), None)
        if oldest and time.monotonic() - self._ready_at > _SUSPENSION:
            self._counting.held(oldest["experiment"], _SUSPENDED)

    def _send_all(self, end: float = math.inf) -> bool:
        """Tries each waiting reward once, so that one stuck experiment holds up no other."""
        with self._added:
            waiting = list(self._waiting.items())
        all_settled = True
        for start in range(0, len(waiting), MAX_ITEMS):
            numbers, items = zip(*waiting[start : start + MAX_ITEMS], strict=True)
            deadline = min(time.monotonic() + _SEND_TIMEOUT, end)
            tried, self._last_tried = self._last_tried, max(self._last_tried, numbers[-1])
            retries = self._counting.snapshot().retries
            results, failure = finish(batch_results(self._retrier, items, deadline))
            # Another call's retry looks the same, which at worst keeps a duplicate out of the log.
            was_retried = self._counting.snapshot().retries > retries
            for number, item, result in zip(numbers, items, results, strict=True):
                # A refused token may be in the middle of its rotation.
                if _errors.is_passing(result) or isinstance(result, AccessDenied):
                    all_settled = False
                    if not isinstance(result, Unavailable):  # somebody may have to act
                        self._counting.held(item["experiment"], result)
                else:
                    self._settle(number, result, is_resent=was_retried or number <= tried)
            if failure:
                return False
        return all_settled

    def _settle(self, number: int, result: Receipt | BanditError, *, is_resent: bool) -> None:
        with self._settled:
            item = self._waiting.pop(number, None)
            if item is None:
                return
            self._counting.add("rewards_waiting", -1)
            if isinstance(result, BanditError):
                self._counting.dropped(item["experiment"], result)
            else:
                self._counting.sent(item["experiment"], result.outcome, is_resent=is_resent)
            self._settled.notify_all()
