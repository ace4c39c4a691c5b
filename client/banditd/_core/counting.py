"""Counts what the client absorbs for its caller, and logs it at a bounded rate."""

import logging
import reprlib
import threading
import time
from collections import Counter
from typing import Literal

from banditd._decisions import Counters, Outcome
from banditd._errors import BanditError

_LOG_INTERVAL = 10.0
_MAX_MESSAGE_LENGTH = 300

_log = logging.getLogger("banditd")
_short = reprlib.Repr()
_short.maxstring = _MAX_MESSAGE_LENGTH

_Name = Literal[
    "fallbacks",
    "retries",
    "rewards_waiting",
    "rewards_sent",
    "rewards_dropped",
    "rewards_duplicate",
    "rewards_late",
    "rewards_ignored",
]
_REPEATED = BanditError(
    "Its decision already had a report, and only the first counts. To add reports up, the reward "
    "or metric needs aggregation=sum, and each report an event_id of its own.",
    "DUPLICATE",
)
_WASTED: dict[Outcome, tuple[_Name, BanditError]] = {
    Outcome.DUPLICATE: ("rewards_duplicate", _REPEATED),
    Outcome.LATE: ("rewards_late", BanditError("Its reward window had closed.", "LATE")),
    Outcome.IGNORED: ("rewards_ignored", BanditError("It is for no counted decision.", "IGNORED")),
}


class Counting:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._quiet_until: dict[tuple[str, str], float] = {}

    def snapshot(self) -> Counters:
        with self._lock:
            return Counters(**self._counts)

    def add(self, name: _Name, count: int = 1) -> None:
        with self._lock:
            self._counts[name] += count

    def fell_back(self, experiment: str, error: BanditError) -> None:
        self._count_and_warn("fallbacks", 1, "Served the fallback", experiment, error)

    def dropped(self, experiment: str, error: BanditError, count: int = 1) -> None:
        what = f"Dropped {count} reward(s)"
        self._count_and_warn("rewards_dropped", count, what, experiment, error)

    def sent(self, experiment: str, outcome: Outcome, *, is_resent: bool) -> None:
        self.add("rewards_sent")
        if outcome is Outcome.DUPLICATE and is_resent:  # the earlier attempt may have counted
            self.add("rewards_duplicate")
        elif outcome in _WASTED:
            name, error = _WASTED[outcome]
            self._count_and_warn(name, 1, "Wasted a reward", experiment, error)

    def held(self, experiment: str, error: BanditError) -> None:
        """For a reward that stays in the buffer, where waiting alone may not get it sent."""
        self._count_and_warn("rewards_waiting", 0, "Holding a reward", experiment, error)

    def abandoned(self, count: int) -> None:
        """Takes no lock, since a signal handler may be ending the process."""
        _log.warning(
            "Losing up to %d reward(s): the process is ending by os._exit. "
            "Call flush() at the end of each job.",
            count,
        )

    def _count_and_warn(
        self, name: _Name, count: int, what: str, experiment: str, error: BanditError
    ) -> None:
        """Logs one line per interval for each reason, of which there are few."""
        now = time.monotonic()
        with self._lock:
            self._counts[name] += count
            total = self._counts[name]
            if now < self._quiet_until.get((name, error.reason), 0.0):
                return
            self._quiet_until[name, error.reason] = now + _LOG_INTERVAL
        _log.warning(
            "%s of %s (%s=%d): %s %s",
            *(what, _short.repr(experiment), name, total, error.reason, _short.repr(str(error))),
        )
