"""Notices an experiment that keeps failing while the replicas themselves answer.

That is what a hung Redis, a lost shard or one overloaded experiment looks like. It is kept by
experiment, so that the others go on being served.
"""

import threading
from dataclasses import dataclass

from banditd._errors import BanditError, copy_of

_STRIKES = 3
_TRIAL_INTERVAL = 1.0
_FORGET_AFTER = 10.0
_MAX_EXPERIMENTS = 10_000


@dataclass(slots=True)
class _Trouble:
    error: BanditError
    strikes: int
    struck_at: float
    next_trial: float


class Breaker:
    def __init__(self) -> None:
        # Empty in good times, which is all that the fast path needs to know.
        self.troubled: dict[str, _Trouble] = {}
        self._lock = threading.Lock()

    def refusal(self, experiment: str, now: float) -> BanditError | None:
        """The error to expect, or None if the call should be tried."""
        with self._lock:
            trouble = self.troubled.get(experiment)
            if trouble is None:
                return None
            if now - trouble.struck_at > _FORGET_AFTER:
                del self.troubled[experiment]
            elif trouble.strikes >= _STRIKES:
                if now < trouble.next_trial:
                    return trouble.error
                trouble.next_trial = now + _TRIAL_INTERVAL
            return None

    def answered(self, experiment: str) -> None:
        with self._lock:
            self.troubled.pop(experiment, None)

    def failed(self, experiment: str, error: BanditError, began: float, now: float) -> None:
        with self._lock:
            last = self.troubled.get(experiment)
            # Calls that were in flight together met the same hiccup, and count as one.
            if last and last.strikes and began < last.struck_at:
                return
            if len(self.troubled) >= _MAX_EXPERIMENTS:
                self.troubled.clear()
            strikes = last.strikes + 1 if last else 1
            self.troubled[experiment] = _Trouble(
                copy_of(error), strikes, now, now + _TRIAL_INTERVAL
            )

    def report_failed(self, experiment: str, error: BanditError, now: float) -> None:
        """The experiment is troubled, with no strike: only selections can stop selections."""
        with self._lock:
            if len(self.troubled) < _MAX_EXPERIMENTS:
                self.troubled.setdefault(experiment, _Trouble(copy_of(error), 0, now, now))

    def report_answered(self, experiment: str) -> None:
        if experiment in self.troubled:
            with self._lock:
                if (trouble := self.troubled.get(experiment)) and not trouble.strikes:
                    del self.troubled[experiment]
