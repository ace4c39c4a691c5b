"""What nobody waits for: buffered rewards and tracks, and the cancels of unseen selections.

One thread sends them on in batches, one batch at a time. Where no thread can start, or the process
would end without waiting for it, the caller sends the rewards. A track counts as a reward.
"""

import math
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from itertools import islice, starmap
from multiprocessing.util import is_exiting

from banditd import _errors
from banditd._arguments import Item, Options, subject_of
from banditd._background import Background, at_exit, will_end_unannounced
from banditd._calls import MAX_ITEMS, Batch, Caller, finish, tracked_reports
from banditd._decisions import Outcome, Receipt
from banditd._errors import AccessDenied, BanditError, Overloaded, Unavailable
from banditd._health import Counting
from banditd.v1 import banditd_pb2 as pb

FLUSH_TIMEOUT = 5.0

_SEND_TIMEOUT = 2.0
_IDLE = 10.0
_FLUSH_POLL = 0.002
_REWARD_LINGER, _REWARD_RETRY_PAUSE = 0.01, 0.5
# Cancels come when the service is slow, so they must not add to its trouble.
_CANCEL_LINGER = 1.0
_MAX_CANCELS = 100_000
_CANCEL_LIFE = 60.0  # as long as the service remembers a request
# A thread that runs this late was suspended: no busy process delays one for so long.
_SUSPENSION = 2.0
# A reward's age is understated by this much, so that it never seems older than its decision.
_AGE_MARGIN = 1.0

_FULL = Overloaded("The reward buffer is full.", "BUFFER_FULL")
_SUSPENDED = BanditError(
    "The process was suspended before it was sent. Call flush() at the end of each invocation.",
    "SUSPENDED",
)
_NO_THREAD = BanditError(
    "It could not be sent, and no thread may be there to retry it. Call flush() before the end.",
    "NO_THREAD",
)
_WHY_WASTED = {
    Outcome.DUPLICATE: "Its decision already had a report, and only the first counts. To add "
    "reports up, the reward or metric needs aggregation=sum, and each report an event_id of its "
    "own.",
    Outcome.LATE: "Its reward window had closed.",
    Outcome.IGNORED: "It is for no counted decision.",
}


class Outbox:
    def __init__(self, caller: Caller, options: Options, counting: Counting) -> None:
        self.caller = caller
        self._options = options
        self._counting = counting
        # Plain locks and no Condition, which an interrupted caller could leave held.
        self._lock = threading.RLock()
        self._alarm = threading.Lock()  # released to wake the thread
        self._sender = Background("banditd-outbox")
        # By number of arrival. An item stays here, and counts towards its bound, until settled.
        self.rewards: OrderedDict[int, tuple[Item, float]] = OrderedDict()  # each with its time
        self._cancels: OrderedDict[int, tuple[Item, float]] = OrderedDict()  # each with its expiry
        # The tracks that have failed, oldest first. A track fails if any listener is down, though
        # the others have taken it, so these are the first to go from a full buffer.
        self._failed: OrderedDict[int, None] = OrderedDict()
        self.latest_tracks: dict[str | None, int] = {}  # the number of each unit's latest
        self._arrivals = 0
        self._last_tried = 0  # the rewards up to this one have been sent at least once
        self._rewards_due = self._cancels_due = self._caller_retries_at = 0.0
        self._cancel_exit_handler: Callable[[], None] | None = None
        self._ends_unannounced: bool | None = None
        self._closed = False

    def add_reward(self, item: Item) -> None:
        if self._ends_unannounced is None:
            self._ends_unannounced = will_end_unannounced()
        sends_itself = self._ends_unannounced or is_exiting()
        with self._lock:
            if self._failed and len(self.rewards) >= self._options.buffer_size:
                self._settle(next(iter(self._failed)), _FULL)
            is_refused = self._closed or len(self.rewards) >= self._options.buffer_size
            if not is_refused:
                if not self.rewards:
                    self._cancel_exit_handler = self._cancel_exit_handler or at_exit(self._drain)
                    self._rewards_due = time.monotonic() + _REWARD_LINGER
                    if not sends_itself:
                        self._wake()
                self._arrivals += 1
                self.rewards[self._arrivals] = item, time.monotonic()
                if "event" in item:
                    self.latest_tracks[item["unit"]] = self._arrivals
        if is_refused:
            self.dropped(subject_of(item), _errors.closed() if self._closed else _FULL)
        elif sends_itself or not self._start():
            self._send_for_caller(subject_of(item))
            self._counting.await_log()

    def _send_for_caller(self, experiment: str) -> None:
        # In an outage, a job with many rewards must not wait out the timeout for each.
        if len(self.rewards) == 1 or time.monotonic() >= self._caller_retries_at:
            if self._send_rewards(time.monotonic() + self._options.timeout):
                return
            self._rewards_due = self._caller_retries_at = time.monotonic() + _REWARD_RETRY_PAUSE
        self._warn_held(experiment, _NO_THREAD)
        self._wake()
        self._start()

    def hurry(self, number: int) -> bool:
        """Asks for this track to be sent now. False if it has gone, or tracks are failing."""
        if number not in self.rewards or self._failed:
            return False
        self._rewards_due = min(self._rewards_due, time.monotonic())
        self._wake()
        return True

    def add_cancel(self, item: Item) -> None:
        """Where no thread can start, it waits for `flush`."""
        with self._lock:
            if self._closed:
                return
            if not self._cancels:
                self._cancels_due = time.monotonic() + _CANCEL_LINGER
                self._wake()
            elif len(self._cancels) >= _MAX_CANCELS:
                self._cancels.popitem(last=False)
            self._arrivals += 1
            self._cancels[self._arrivals] = item, time.monotonic() + _CANCEL_LIFE
        self._start()

    def flush(self, timeout: float | None) -> bool:
        """Waits for the rewards added so far, however many follow them, and says whether they were
        sent. Cancels get the time that is left, until a batch of them fails.

        With no timeout, it waits for as long as rewards are getting through.
        """
        end = time.monotonic() + (FLUSH_TIMEOUT if timeout is None else timeout)
        last = self._arrivals

        def oldest() -> int:
            with self._lock:
                return next(iter(self.rewards), last + 1)

        self._wake()
        while (awaited := oldest()) <= last and time.monotonic() < end:
            if self._start():
                time.sleep(_FLUSH_POLL)
            elif not self._send_rewards(end):
                time.sleep(min(_REWARD_RETRY_PAUSE, max(end - time.monotonic(), 0)))
            if timeout is None and oldest() != awaited:
                end = time.monotonic() + FLUSH_TIMEOUT
        # The thread may be sending the same ones, but a cancel that comes twice does no harm.
        while self._cancels and (now := time.monotonic()) < end:
            if not self._send_cancels(min(now + self._options.timeout, end)):
                break
        self._counting.await_log(end)
        return oldest() > last and not self._closed

    def close(self, timeout: float | None) -> None:
        self.flush(timeout)
        with self._lock:
            self._closed = True
            self._remove_exit_handler()
        self._drain(0)
        self._wake()

    def dropped(self, experiment: str, error: BanditError, count: int = 1) -> None:
        total = self._counting.add("rewards_dropped", count)
        what = f"Dropped {count} reward(s)"
        self._counting.warn(what, experiment, error, "rewards_dropped", total)

    def _warn_held(self, experiment: str, error: BanditError) -> None:
        """For a reward that stays buffered, and may not be sent unless somebody acts."""
        waiting = len(self.rewards)
        self._counting.warn("Holding a reward", experiment, error, "rewards_waiting", waiting)

    def _drain(self, timeout: float | None = None) -> None:
        """Flushes, and drops what is left."""
        self.flush(timeout)
        with self._lock:
            lost = [item for item, _ in self.rewards.values()]
            self._failed.clear()
            self.latest_tracks.clear()
            self.rewards.clear()
            self._cancels.clear()
        if lost:
            self.dropped(subject_of(lost[0]), _errors.closed(), len(lost))
        if timeout is None:  # the process is ending
            self._counting.await_log()

    def _remove_exit_handler(self) -> None:
        """The exit handler would keep a client that nobody uses, and its connections."""
        if self._cancel_exit_handler:
            self._cancel_exit_handler()
        self._cancel_exit_handler = None

    def _wake(self) -> None:
        with suppress(RuntimeError):  # it is awake
            self._alarm.release()

    def _start(self) -> bool:
        return self._sender.start(self._has_work, self._run)

    def _has_work(self) -> bool:
        return bool(self.rewards or self._cancels)

    def _run(self) -> None:
        """Returns after a while with nothing to send. The next item starts another thread."""
        idle_until = time.monotonic() + _IDLE
        while True:
            with self._lock:
                rewards_due = self._rewards_due if self.rewards else math.inf
                due = min(rewards_due, self._cancels_due if self._cancels else math.inf)
                now = time.monotonic()
                if due == math.inf and (self._closed or now >= idle_until):
                    self._remove_exit_handler()
                    return
                if now - rewards_due > _SUSPENSION:
                    self._warn_held(subject_of(next(iter(self.rewards.values()))[0]), _SUSPENDED)
            if due > now:
                self._alarm.acquire(timeout=(idle_until if due == math.inf else due) - now)
                continue
            if due == rewards_due:
                pause = _REWARD_LINGER if self._send_rewards() else _REWARD_RETRY_PAUSE
                self._rewards_due = time.monotonic() + pause
            else:
                is_behind = (
                    self._send_cancels(now + _SEND_TIMEOUT) and len(self._cancels) >= MAX_ITEMS
                )
                took = time.monotonic() - now
                # With a backlog, it rests only for as long as the last batch took.
                rest = min(took, _CANCEL_LINGER) if is_behind else _CANCEL_LINGER
                self._cancels_due = now + took + rest
                self._rewards_due = max(self._rewards_due, now + took)  # that was no suspension
            idle_until = time.monotonic() + _IDLE

    def _send_rewards(self, end: float = math.inf) -> bool:
        """Tries each once, so that one stuck experiment holds up no other. True if all settle."""
        with self._lock:
            rewards = [n for n, (item, _) in self.rewards.items() if "event" not in item]
        all_settled = self._send(rewards, end)
        # Each event with a failed track gets its own batches, sent last, with new tracks first.
        tracks: dict[str, list[int]] = defaultdict(list, {"": []})
        with self._lock:
            stuck = {self.rewards[number][0]["event"] for number in self._failed}
            for number, (item, _) in self.rewards.items():
                if "event" in item:
                    tracks[item["event"] if item["event"] in stuck else ""].append(number)
        for numbers in tracks.values():
            all_settled &= self._send(sorted(numbers, key=self._failed.__contains__), end)
        return all_settled

    def _send(self, numbers: list[int], end: float) -> bool:
        """True if all settle. It stops at a batch that fails in a way that the rest would too."""
        all_settled, size = True, MAX_ITEMS
        while numbers:
            entries = {n: entry for n in numbers[:size] if (entry := self.rewards.get(n))}
            if not entries:  # another thread has settled them
                del numbers[:size]
                continue
            items = list(starmap(_with_age, entries.values()))
            tried, retries = self._last_tried, self.caller.retries
            had_failed = any(number in self._failed for number in entries)
            if "reward" in items[0]:
                self._last_tried = max(tried, *entries)
            deadline = min(time.monotonic() + _SEND_TIMEOUT, end)
            batch = finish(self.caller.send(Batch(items, deadline)))
            if batch.failure and batch.failure.reason == _errors.BATCH_TOO_LARGE and len(items) > 1:
                size = len(items) // 2  # a track counts once more for each of its listeners
                continue
            del numbers[:size]
            was_retried = had_failed or self.caller.retries > retries
            for (number, entry), result in zip(entries.items(), batch.results, strict=True):
                with self._lock:  # so that a flush returns only once this is counted and logged
                    if self.rewards.get(number) is not entry:
                        continue
                    # A refused token may be in the middle of its rotation.
                    if not (_errors.is_transient(result) or isinstance(result, AccessDenied)):
                        self._settle(number, result, is_resent=was_retried or number <= tried)
                        continue
                    all_settled = False
                    if "event" in entry[0]:
                        self._failed[number] = None
                if not isinstance(result, Unavailable):  # somebody may have to act
                    self._warn_held(subject_of(entry[0]), result)
            if batch.failure or (had_failed and not all_settled):
                return False
        return all_settled

    def _settle(
        self,
        number: int,
        result: Receipt | pb.TrackResponse | BanditError,
        *,
        is_resent: bool = False,
    ) -> None:
        """The lock must be held."""
        self._failed.pop(number, None)
        item, _ = self.rewards.pop(number)
        if self.latest_tracks.get(item.get("unit")) == number:
            del self.latest_tracks[item["unit"]]
        if isinstance(result, pb.TrackResponse):
            self._count_track(item, result, is_resent)
        elif isinstance(result, BanditError):
            self.dropped(subject_of(item), result)
        else:
            # The service gives out ids that count for nothing, as in a ramp or after a conclusion.
            is_expected = result.outcome is Outcome.IGNORED and "decision_id" in item
            self._count("" if is_expected else item["experiment"], result.outcome, is_resent)

    def _count(self, experiment: str, outcome: Outcome, is_resent: bool) -> None:
        """Counts a reward as sent. Warns if it was wasted, unless `experiment` is empty."""
        self._counting.add("rewards_sent")
        if why := _WHY_WASTED.get(outcome):
            total = self._counting.add(name := f"rewards_{outcome}")
            # The earlier attempt may have counted.
            if experiment and not (is_resent and outcome is Outcome.DUPLICATE):
                error = BanditError(why, outcome.name)
                self._counting.warn("Wasted a reward", experiment, error, name, total)

    def _count_track(self, item: Item, response: pb.TrackResponse, is_resent: bool) -> None:
        """A wasted track is normal, and is logged only if the event's name is an experiment's."""
        if refused := next((one for one in response.reports if one.HasField("error")), None):
            self.dropped(refused.experiment, _errors.from_item(refused.error))
            return
        reports = [one for one in tracked_reports(response) if one.outcome is not Outcome.IGNORED]
        outcomes = {one.outcome for one in reports}
        named = item["event"].partition("/")[0] if "also_by_name" in item else ""
        named = named if any(one.experiment == named for one in reports) else ""
        self._count(named, outcomes.pop() if len(outcomes) == 1 else Outcome.RECORDED, is_resent)

    def _send_cancels(self, deadline: float) -> bool:
        """Sends one batch. True if all of it is settled."""
        with self._lock:
            oldest, now = list(islice(self._cancels.items(), MAX_ITEMS)), time.monotonic()
        useful = {number: item for number, (item, expiry) in oldest if expiry > now}
        again = set()
        if useful:
            results = finish(self.caller.send(Batch(list(useful.values()), deadline))).results
            again = {n for n, one in zip(useful, results, strict=True) if _errors.is_transient(one)}
        with self._lock:
            for number, _ in oldest:
                # At the back, so that one stuck experiment holds up no other.
                if (entry := self._cancels.pop(number, None)) and number in again:
                    self._cancels[number] = entry
        return not again


def _with_age(item: Item, added_at: float) -> Item:
    """A reward by unit that has waited must not go to a decision that the unit got meanwhile."""
    age = time.monotonic() - added_at - _AGE_MARGIN
    return item | {"age": timedelta(seconds=age)} if age > 0 and "unit" in item else item
