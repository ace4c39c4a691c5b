"""Cancels, in the background, the decisions whose answers the client gave up on.

They come when the service is slow, so they must not add to its trouble: one batch is in flight at a
time, and a second's rest follows it. While whole batches wait, a quick one gets as short a rest.
"""

import threading
import time
from collections import deque

from banditd._core.background import start_thread
from banditd._core.batches.sending import MAX_ITEMS, batch_results
from banditd._core.calls.retries import Retrier
from banditd._core.calls.transport import finish
from banditd._errors import is_passing
from banditd._messages.items import Item

_MOST_WAITING = 100_000
_LINGER = 1.0
_SEND_TIMEOUT = 5.0
_USEFUL_FOR = 60.0  # as long as the service remembers a request


class Canceller:
    def __init__(self, retrier: Retrier) -> None:
        self._retrier = retrier
        self._waiting: deque[tuple[float, Item]] = deque(maxlen=_MOST_WAITING)
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        self._has_sender = False

    def add(self, cancel: Item) -> None:
        """Where no thread can start, it waits for `flush`."""
        with self._lock:
            self._waiting.append((time.monotonic() + _USEFUL_FOR, cancel))
            self._has_sender = self._has_sender or start_thread("banditd-cancels", self._run)

    def flush(self, timeout: float, patience: float) -> None:
        """Sends what is waiting, until a batch takes longer than the patience."""
        end = time.monotonic() + timeout
        while self._send_some(min(time.monotonic() + patience, end)) and self._waiting:
            pass

    def _run(self) -> None:
        rest = _LINGER
        while self._has_work():
            time.sleep(rest)
            began = time.monotonic()
            is_behind = self._send_some(began + _SEND_TIMEOUT) and len(self._waiting) >= MAX_ITEMS
            rest = min(time.monotonic() - began, _LINGER) if is_behind else _LINGER

    def _has_work(self) -> bool:
        with self._lock:
            self._has_sender = bool(self._waiting)
            return self._has_sender

    def _send_some(self, deadline: float) -> bool:
        """False if any have to be sent again."""
        if not self._sending.acquire(timeout=max(deadline - time.monotonic(), 0)):
            return False
        try:
            some: list[tuple[float, Item]] = []
            while self._waiting and len(some) < MAX_ITEMS:
                if (oldest := self._waiting.popleft())[0] > time.monotonic():
                    some.append(oldest)
            if not some:
                return True
            results, _ = finish(batch_results(self._retrier, [item for _, item in some], deadline))
            # At the back, so that one stuck experiment holds up no other.
            again = [one for one, r in zip(some, results, strict=True) if is_passing(r)]
            with self._lock:
                self._waiting += again
            return not again
        finally:
            self._sending.release()
