"""Makes a fork wait until no thread is inside a call.

gRPC survives a fork only while it is idle: a child that inherits another thread's place in the
poller can abort. The client has threads of its own, so its user could not see to this.
"""

import os
import threading

# Longer than a probe or a batch of buffered rewards takes to time out.
_MAX_WAIT = 2.5


class _ForkLock:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # quicker to take than through its condition
        self._changed = threading.Condition(self._lock)
        self._calls = 0
        self._forks = 0

    def enter(self) -> None:
        with self._lock:
            while self._forks:
                self._changed.wait()
            self._calls += 1

    def leave(self) -> None:
        with self._lock:
            self._calls -= 1
            if self._forks:
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._lock:
            self._forks += 1
            self._changed.wait_for(lambda: not self._calls, _MAX_WAIT)

    def after_fork(self) -> None:
        with self._lock:
            self._forks -= 1
            self._changed.notify_all()


fork_lock = _ForkLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=fork_lock.before_fork,
        after_in_parent=fork_lock.after_fork,
        after_in_child=fork_lock.reset,
    )
