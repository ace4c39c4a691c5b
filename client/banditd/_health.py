"""The breaker that steers calls away from what is failing, and the client's counts and warnings."""

import itertools
import logging
import math
import random
import reprlib
import threading
import time
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from functools import partial

from banditd import _errors
from banditd._background import Background
from banditd._errors import BanditError, Unavailable
from banditd._transport import Replica
from banditd.v1 import banditd_pb2 as pb

_STRIKES = 3
# How long an open circuit holds without being renewed, and how long a replica that failed is passed
# over even if it answers the probe, which does not test its connection to Redis.
_REST = 1.0
_FORGET_AFTER = 10.0
_MAX_CIRCUITS = 10_000

_PROBE_PAUSE = 0.1
_MIN_PROBE_TIMEOUT, _MAX_PROBE_TIMEOUT = 0.25, 2.0
# Longer than a restarted replica needs to be reconnected.
_TIME_UNTIL_DOWN = 0.5
# A probe that ran later than this was suspended or starved, and says nothing about the replica.
_MAX_LATENESS = 0.1
# A client that nobody uses stops probing, and starts afresh with its next call.
_IDLE = 30.0
# Cancellations this close together have one cause.
_CANCELLATION_GAP = 1.0

_LOG_INTERVAL = 10.0
# How long a warning is waited for: by any call, and where the process may be about to end.
_LOG_WAIT, _MAX_LOG_WAIT = 0.02, 1.0
_LOG_POLL = 0.0005
_log = logging.getLogger("banditd")
_short = reprlib.Repr()
_short.maxstring = 300
_random = random.SystemRandom()  # the application's own may be seeded


def jittered(seconds: float) -> float:
    return seconds * _random.uniform(0.75, 1.25)


@dataclass(slots=True)
class _Circuit:
    error: BanditError
    struck_at: float
    strikes: int
    open_until: float = 0.0


class Breaker:
    """Keeps a circuit for each replica or experiment that has failed of late.

    Three strikes open a circuit, and a selection with a fallback is not sent while its experiment's
    is open, or every replica's. An experiment is struck by its selections: that is how a hung Redis
    or a lost shard shows, and one call a second is let through. A replica is struck by a background
    probe, so that no caller has to find out whether it is back. Where the probe cannot run, the
    circuit lapses and the callers find out after all.
    """

    def __init__(self, replicas: list[Replica], timeout: float) -> None:
        self.replicas = replicas
        # Empty in good times, which is all that a call needs to know then.
        self.circuits: dict[Replica | str, _Circuit] = {}
        self._lock = threading.RLock()
        self._turns = itertools.count(_random.randrange(len(replicas)))
        self._probes = {replica: Background("banditd-probe") for replica in replicas}
        self._probe_timeout = min(max(timeout, _MIN_PROBE_TIMEOUT), _MAX_PROBE_TIMEOUT)
        self._last_used = 0.0
        # The first and the last of each replica's latest run of cancellations.
        self._cancellations = dict.fromkeys(replicas, (-math.inf, -math.inf))

    def refusal(self, experiment: str, now: float) -> BanditError | None:
        """The error to expect of a selection, or None if it should be tried."""
        self._last_used = now
        if all((one := self.circuits.get(each)) and now < one.open_until for each in self.replicas):
            return Unavailable("No replica of banditd answers.", _errors.UNREACHABLE)
        with self._lock:
            circuit = self.circuits.get(experiment)
            if circuit is None:
                return None
            if now < circuit.open_until:
                return circuit.error
            if now - circuit.struck_at > _FORGET_AFTER:
                del self.circuits[experiment]
            elif circuit.strikes >= _STRIKES:  # this call is the trial
                circuit.open_until = now + _REST
            return None

    def pick(self, tried: Container[Replica], now: float) -> tuple[Replica, bool]:
        """The best replica not yet tried, and whether a trusted one is left besides."""
        self._last_used = now
        if len(self.replicas) == 1:
            return self.replicas[0], False
        untried = trusted = answering = [each for each in self.replicas if each not in tried]
        if circuits := self.circuits:
            answering = [each for each in untried if not self._is_struck(each)]
            resting = [r for r in answering if (c := circuits.get(r)) and now < c.struck_at + _REST]
            trusted = [each for each in answering if each not in resting]
        best = trusted or answering or untried
        # Only first attempts take a turn, or retries would skew the rotation.
        return best[0 if tried else next(self._turns) % len(best)], len(trusted) > 1

    def failed(self, experiment: str, error: BanditError, began: float, *, is_report: bool) -> None:
        """Only a selection is a strike. A failed report just keeps its experiment's calls apart."""
        now = time.monotonic()
        with self._lock:
            if len(self.circuits) >= _MAX_CIRCUITS:
                self.circuits.clear()
            last = self.circuits.setdefault(experiment, _Circuit(_errors.copy_of(error), now, 0))
            # Calls that were in flight together met the same hiccup, and count as one.
            if not is_report and (not last.strikes or began >= last.struck_at):
                strikes = last.strikes + 1
                # The experiments of one list fail together. If their trials came together too,
                # one that hangs would fail the others' for as long as it does.
                until = now + jittered(_REST) if strikes >= _STRIKES else 0.0
                self.circuits[experiment] = _Circuit(_errors.copy_of(error), now, strikes, until)

    def answered(self, experiment: str, *, is_report: bool) -> None:
        if experiment in self.circuits and not (is_report and self._is_struck(experiment)):
            with self._lock:
                self.circuits.pop(experiment, None)

    def replica_failed(self, replica: Replica, error: BanditError) -> None:
        now = time.monotonic()
        with self._lock:
            circuit = self.circuits.setdefault(replica, _Circuit(_errors.copy_of(error), now, 1))
            circuit.struck_at, circuit.strikes = now, circuit.strikes or 1
        is_struck, probe = partial(self._is_struck, replica), partial(self._probe, replica)
        if not self._probes[replica].start(is_struck, probe):
            self.replica_answered(replica)  # a caller tries it after its rest

    def replica_answered(self, replica: Replica) -> None:
        with self._lock:
            if circuit := self.circuits.get(replica):
                circuit.strikes, circuit.open_until = 0, 0.0
                if time.monotonic() >= circuit.struck_at + _REST:
                    del self.circuits[replica]

    def may_be_stopping(self, replica: Replica, call_began: float) -> bool:
        """Records that the replica cancelled a call, and says whether it may be shutting down.

        A replica that stops cancels its calls all at once. An overloaded one goes on to cancel
        calls that began after the first cancellation.
        """
        now = time.monotonic()
        first, last = self._cancellations[replica]
        if now - last > _CANCELLATION_GAP:
            first = now
        self._cancellations[replica] = first, now
        return call_began < first

    def _is_struck(self, key: Replica | str) -> bool:
        circuit = self.circuits.get(key)
        return bool(circuit and circuit.strikes)

    def _probe(self, replica: Replica) -> None:
        began, overslept = time.monotonic(), 0.0
        while (circuit := self.circuits.get(replica)) and circuit.strikes:
            due = time.monotonic() + self._probe_timeout
            if time.monotonic() - self._last_used > _IDLE or _answers(replica, due):
                self.replica_answered(replica)
                return
            now = time.monotonic()
            with self._lock:
                if circuit.strikes:  # unless a caller has had an answer meanwhile
                    circuit.strikes += 1
                is_down = circuit.strikes >= _STRIKES and now - began >= _TIME_UNTIL_DOWN
                if is_down and max(overslept, now - due) < _MAX_LATENESS:
                    circuit.open_until = now + self._probe_timeout + _REST
            replica.renew_after(now - due)
            replica.await_connection(_PROBE_PAUSE)
            replica.renew_after(overslept := time.monotonic() - now - _PROBE_PAUSE)


def _answers(replica: Replica, deadline: float) -> bool:
    """Sends an empty batch. Even a refusal, of the token for instance, is a sign of life."""
    try:
        replica.call("Batch", pb.BatchRequest(), deadline)
    except BanditError as error:
        return not _errors.blames_replica(error)
    return True


class Counting:
    """Counts what the client absorbs for its caller, under the names of `Counters`' fields."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._counts: Counter[str] = Counter()
        self._quiet_until: dict[tuple[str, str], float] = {}
        # A thread writes them, so that a log which is slow or blocked holds up no call.
        self._unwritten: dict[tuple[str, str], tuple[object, ...]] = {}
        self._writer, self._warned_at = Background("banditd-log"), 0.0

    def snapshot(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)

    def add(self, name: str, count: int = 1) -> int:
        with self._lock:
            self._counts[name] += count
            return self._counts[name]

    def warn(self, what: str, experiment: str, error: BanditError, name: str, total: int) -> None:
        """Logs one line per interval for each counter and reason, of which there are few."""
        now, key = time.monotonic(), (name, error.reason)
        with self._lock:
            if now < self._quiet_until.get(key, 0.0):
                return
            why = error.reason, _short.repr(str(error))
            self._unwritten[key] = what, _short.repr(experiment), name, total, *why
            self._quiet_until[key], self._warned_at = now + _LOG_INTERVAL, now
        self.await_log(now + _LOG_WAIT)

    def await_log(self, end: float = math.inf) -> None:
        if self._unwritten and not self._writer.start(lambda: bool(self._unwritten), self._write):
            self._write()
        while self._unwritten and time.monotonic() < min(end, self._warned_at + _MAX_LOG_WAIT):
            time.sleep(_LOG_POLL)

    def _write(self) -> None:
        for key, parts in self._unwritten.copy().items():
            try:
                _log.warning("%s of %s (%s=%d): %s %s", *parts)
            finally:
                self._unwritten.pop(key, None)
