"""Which replica to call next.

A replica that fails a call is passed over while others work, and is probed in the background, so
that no caller has to find out whether it is back. The probe's word holds only while it is renewed:
where its thread does not run, the callers find out after all.
"""

import itertools
import math
import secrets
import threading
import time
from collections.abc import Container
from dataclasses import dataclass, replace

from banditd._core.background import start_thread
from banditd._core.calls.transport import Channels
from banditd._core.options import Options
from banditd._errors import UNREACHABLE, BanditError, DeadlineExceeded
from banditd.v1 import banditd_pb2 as pb

# Even if it answers the probe: its own way to Redis may be what is slow.
_REST = 1.0
_PROBE_PAUSE = 0.1
_MIN_PROBE_TIMEOUT = 0.25
_MAX_PROBE_TIMEOUT = 2.0
# Down takes two failed probes, as one may meet the only bad address of a name that has several,
# and longer than a restarted replica needs to be reconnected.
_PROBES_UNTIL_DOWN = 2
_TIME_UNTIL_DOWN = 0.5
# How long "down" holds past the time by which the next probe should have ended.
_DOWN_MARGIN = 1.0
# A probe that ran later than this was suspended or starved, and says nothing about the replica.
_MAX_LATENESS = 0.1
# The least time between two tries of a new connection, after one that worked and one that did not.
_RECONNECT_PAUSES = {True: 5.0, False: 1.0}
# A client that nobody uses stops probing, and starts afresh with its next call.
_IDLE = 30.0
# Cancellations this close together have one cause.
_CANCELLATION_GAP = 1.0


@dataclass(eq=False, slots=True)
class Replica:
    target: str
    suspect: bool = False
    probing: bool = False
    went_silent: bool = False
    down_until: float = 0.0
    rests_until: float = 0.0
    reconnects_after: float = 0.0
    first_cancelled: float = -math.inf
    last_cancelled: float = -math.inf

    def trusted(self, now: float) -> bool:
        return not self.suspect and now >= self.rests_until

    def clear(self) -> None:
        self.suspect, self.down_until = False, 0.0

    def may_be_stopping(self, call_began: float) -> bool:
        """Takes note that it cancelled a call, as it does when overloaded, and once as it stops.

        Only overload goes on to cancel calls that began after the first cancellation.
        """
        now = time.monotonic()
        if now - self.last_cancelled > _CANCELLATION_GAP:
            self.first_cancelled = now
        self.last_cancelled = now
        return call_began < self.first_cancelled


def blames_replica(error: BanditError) -> bool:
    return isinstance(error, DeadlineExceeded) or error.reason in (UNREACHABLE, "SHUTTING_DOWN")


class Replicas:
    def __init__(self, options: Options, channels: Channels) -> None:
        self._all = [Replica(target) for target in options.targets]
        self._options = options
        self._channels = channels
        self._probe_timeout = min(max(options.timeout, _MIN_PROBE_TIMEOUT), _MAX_PROBE_TIMEOUT)
        self._turns = itertools.count(secrets.randbelow(len(self._all)))
        self._lock = threading.Lock()
        self._last_used = time.monotonic()

    def __len__(self) -> int:
        return len(self._all)

    def all_down(self, now: float) -> bool:
        self._last_used = now
        return now < self._all[0].down_until and all(now < one.down_until for one in self._all)

    def pick(self, tried: Container[Replica], now: float) -> tuple[Replica, bool]:
        """The best replica not yet tried, and whether a trusted one is left besides."""
        self._last_used = now
        if len(self._all) == 1:
            return self._all[0], False
        untried = [replica for replica in self._all if replica not in tried]
        trusted = [replica for replica in untried if replica.trusted(now)]
        best = trusted or [replica for replica in untried if not replica.suspect] or untried
        # Only first attempts take a turn, or retries would skew the rotation.
        return best[0 if tried else next(self._turns) % len(best)], len(trusted) > 1

    def failed(self, replica: Replica, error: BanditError) -> None:
        with self._lock:
            replica.suspect = True
            replica.went_silent = isinstance(error, DeadlineExceeded)
            replica.rests_until = time.monotonic() + _REST
            if replica.probing or self._channels.closed:
                return
            replica.probing = True
        if not start_thread("banditd-probe", lambda: self._probe(replica)):
            # A caller tries it after its rest.
            replica.probing = replica.suspect = False

    def _probe(self, replica: Replica) -> None:
        began, failures, overslept = time.monotonic(), 0, 0.0
        while True:
            due = time.monotonic() + self._probe_timeout
            if self._check(replica):
                replica.clear()
            else:
                failures += 1
                now = time.monotonic()
                is_down = failures >= _PROBES_UNTIL_DOWN and now - began >= _TIME_UNTIL_DOWN
                if is_down and max(overslept, now - due) < _MAX_LATENESS:
                    replica.down_until = now + self._probe_timeout + _DOWN_MARGIN
                self._channels.await_connection(replica.target, _PROBE_PAUSE)
                overslept = time.monotonic() - now - _PROBE_PAUSE
            if not self._keep_probing(replica):
                return

    def _check(self, replica: Replica) -> bool:
        """After a silence it tries a new channel, and keeps that if it works.

        A new channel uses only the addresses that finish a handshake. So it leaves out a hung
        address of the name, or a connection that the network has lost, long before keepalive would.
        """
        if not replica.went_silent or time.monotonic() < replica.reconnects_after:
            return self._answers(self._channels, replica.target)
        fresh = Channels(replace(self._options, targets=(replica.target,)))
        answered = self._answers(fresh, replica.target)
        if answered:
            self._channels.adopt(fresh)
        else:
            fresh.close()
        replica.reconnects_after = time.monotonic() + _RECONNECT_PAUSES[answered]
        return answered

    def _keep_probing(self, replica: Replica) -> bool:
        with self._lock:
            idle = time.monotonic() - self._last_used > _IDLE
            if idle or self._channels.closed or not replica.suspect:
                replica.clear()
            replica.probing = replica.suspect
            return replica.probing

    def _answers(self, channels: Channels, target: str) -> bool:
        """Sends an empty batch. Even a refusal, of the token for instance, is a sign of life."""
        try:
            channels.call(target, "Batch", pb.BatchRequest(), self._probe_timeout)
        except BanditError as error:
            return not blames_replica(error)
        return True
