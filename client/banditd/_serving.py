"""A client in one process: its parts, and the request path. AsyncClient documents each call."""

import asyncio
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from banditd import _arguments, _errors
from banditd._arguments import Item, Options, subject_of
from banditd._calls import MAX_ITEMS, AsyncioCaller, Batch, Caller
from banditd._decisions import Counters, Decision, Reason
from banditd._errors import BanditError, DeadlineExceeded, InvalidArgument
from banditd._experiments import Arm
from banditd._health import Breaker, Counting
from banditd._merge import MergeQueue, TaskQueue, ThreadQueue
from banditd._outbox import Outbox
from banditd._tracing import traced
from banditd._transport import Replica
from banditd.v1 import banditd_pb2 as pb

# A longer list is a batch worth sending by itself.
_MAX_MERGED_ITEMS = 50
# A failing experiment gets batches of its own. When more than this many fail, the cause may be
# overload, which more batches would add to. They are then hashed into this many groups.
_MAX_ISOLATED = 16
# Timeouts within a fifth of each other (2 ** 0.25) count as alike.
_TIMEOUT_CLASSES_PER_DOUBLING = 4
_MAX_QUEUES = 256
_WAIT_FOR_TRACKS = 0.2  # as a share of the timeout
_TRACKS_POLL = 0.0005

_MAX_CACHED_UNITS = 10_000
_CACHED_REASONS = (Reason.POLICY, Reason.UNIFORM, Reason.STICKY)


class Serving:
    """All that changes in a client. Locks, threads and connections do not survive a fork."""

    def __init__(self, options: Options, *, is_async: bool) -> None:
        self._timeout = options.timeout
        self._usual_class = _timeout_class(options.timeout)
        self._is_async = is_async
        self._counting = Counting()
        replicas = [Replica(target, options) for target in options.targets]
        self._breaker = Breaker(replicas, options.timeout)
        self.outbox = Outbox(Caller(self._breaker), options, self._counting)
        self.tracks = self.outbox  # whose buffered tracks a selection must not overtake
        self.caller = (AsyncioCaller if is_async else Caller)(self._breaker, self.outbox.add_cancel)
        self._queues: dict[Hashable, MergeQueue] = {}
        seconds = options.sticky_cache.total_seconds()
        self.cache = StickyCache(seconds) if seconds else None

    def counters(self) -> Counters:
        return Counters(
            **self._counting.snapshot(),
            retries=self.caller.retries + self.outbox.caller.retries,
            rewards_waiting=len(self.outbox.rewards),
        )

    async def select(self, item: Item, fallback: str | Arm | None, timeout: object) -> Decision:
        seconds = self._timeout if timeout is None else _arguments.timeout("timeout", timeout)
        began, cache = time.monotonic(), self.cache
        if cache and (cached := cache.get(item, began)):
            return cached
        circuits = self._breaker.circuits
        result: Decision | BanditError | None = None
        if circuits and fallback is not None:
            result = self._breaker.refusal(item["experiment"], began)
        if result is None:
            version, items = cache.version if cache else 0, [item]
            if self.tracks.latest_tracks:
                await self._await_tracks(items, began, seconds)
            answer: Decision | BanditError
            (answer,) = await self._queue(items, seconds).submit(items, began + seconds)
            if cache:
                cache.put(item, answer, began, version)
            if type(answer) is Decision and not circuits:
                return answer
            result = answer
            self._tell_breaker(item, result, seconds, began)
        result = self._or_fallback(item, result, fallback)
        if isinstance(result, BanditError):
            raise result
        return result

    async def report(self, item: Item, timeout: object) -> Any:
        """Gives a reward's Receipt, or a track's response."""
        seconds = self._timeout if timeout is None else _arguments.timeout("timeout", timeout)
        began, items = time.monotonic(), [item]
        queue = self._queue(items, seconds, of_tracks="event" in item)
        (result,) = await queue.submit(items, began + seconds)
        if isinstance(result, BanditError) and result.reason == _errors.BATCH_TOO_LARGE:
            # The merged tracks reach too many listeners. One alone always fits.
            (result,) = (await self.caller.send(Batch(items, began + seconds))).results
        if isinstance(result, BanditError) or self._breaker.circuits:
            self._tell_breaker(item, result, seconds, began)
        if isinstance(result, BanditError):
            raise result
        return result

    async def link(self, request: pb.LinkUnitsRequest, timeout: object) -> int:
        began, seconds = time.monotonic(), self._seconds(timeout)
        if outage := self._breaker.refusal("", began):
            raise outage
        try:
            response = await self.caller.call("LinkUnits", request, began + seconds)
            return int(response.experiment_count)
        finally:  # a call that fails may yet count
            if self.cache:
                self.cache.forget_linked(request.unit, request.alias)

    async def cancel(self, item: Item, timeout: object) -> bool:
        deadline = time.monotonic() + self._seconds(timeout)
        try:
            (result,) = (await self.caller.send(Batch([item], deadline))).results
        finally:
            if self.cache:
                self.cache.forget_cancelled(item)
        if isinstance(result, BanditError):
            raise result
        return bool(result)

    @traced
    async def select_many(self, asked: list[tuple[Any, Any]], timeout: object) -> list[Any]:
        """Takes pairs of an item, or the error in its place, and a fallback."""
        now, cache, breaker = time.monotonic(), self.cache, self._breaker
        slots: list[Any] = [item for item, _ in asked]
        if cache or breaker.circuits:
            for index, (item, fallback) in enumerate(asked):
                if isinstance(item, BanditError):
                    continue
                if cache and (cached := cache.get(item, now)):
                    slots[index] = cached
                elif fallback is not None and breaker.circuits:
                    slots[index] = breaker.refusal(item["experiment"], now) or item
        return [
            result if type(result) is Decision else self._or_fallback(item, result, fallback)
            for result, (item, fallback) in zip(
                await self._fill(slots, timeout), asked, strict=True
            )
        ]

    @traced
    async def report_many(self, slots: list[Any], timeout: object) -> list[Any]:
        return await self._fill(slots.copy(), timeout)  # its span still needs the items

    async def _fill(self, slots: list[Any], timeout: object) -> list[Any]:
        """Replaces each slot that holds an item with its result."""
        began, seconds, cache = time.monotonic(), self._seconds(timeout), self.cache
        places = [index for index, slot in enumerate(slots) if type(slot) is dict]
        items, version = [slots[index] for index in places], cache.version if cache else 0
        if self.tracks.latest_tracks:
            await self._await_tracks(items, began, seconds)
        if 0 < len(items) <= _MAX_MERGED_ITEMS:
            results = await self._queue(items, seconds).submit(items, began + seconds)
        else:
            results = await self._send_in_batches(items, seconds, for_each=timeout is None)
        circuits = self._breaker.circuits
        for index, item, result in zip(places, items, results, strict=True):
            slots[index] = result
            if cache:
                cache.put(item, result, began, version)
            if circuits or isinstance(result, BanditError):
                self._tell_breaker(item, result, seconds, began)
        return slots

    async def _await_tracks(self, items: list[Item], began: float, seconds: float) -> None:
        """Lets their units' buffered tracks go first. Otherwise a purchase would be credited to
        the decision on the thank-you page: a track's `age` is too rough to order the two."""
        last = max((self.tracks.latest_tracks.get(one.get("unit"), 0) for one in items), default=0)
        while self.tracks.hurry(last) and time.monotonic() - began < seconds * _WAIT_FOR_TRACKS:
            await self.caller.sleep(_TRACKS_POLL, None)

    async def cancel_abandoned(self) -> None:
        for queue in list(self._queues.values()):
            if isinstance(queue, TaskQueue):
                await queue.cancel_abandoned()

    def close(self, timeout: float | None) -> None:
        self.outbox.close(timeout)
        for replica in self._breaker.replicas:
            replica.close()
        if self.cache:
            self.cache.forget()

    def _seconds(self, timeout: object) -> float:
        return self._timeout if timeout is None else _arguments.timeout("timeout", timeout)

    def _queue(self, items: list[Item], seconds: float, *, of_tracks: bool = False) -> MergeQueue:
        """The queue of the calls that may share a batch with this one."""
        # A batch is as slow as its slowest item, so a failing experiment is kept apart.
        failing: Hashable = ()
        if circuits := self._breaker.circuits:
            failing = tuple(sorted({*map(subject_of, items)} & circuits.keys()))
            if failing and len(circuits) > _MAX_ISOLATED:
                failing = hash(failing) % _MAX_ISOLATED
        # Timeouts must be alike too. A call with a long one may be slow by nature, and a batch
        # waits for a silent replica for half of its longest timeout before it tries another.
        alike = self._usual_class if seconds == self._timeout else _timeout_class(seconds)
        # A track waits for every experiment that listens, so no selection waits for a track.
        key = failing, alike, of_tracks, self._is_async and asyncio.get_running_loop()
        queue = self._queues.get(key)
        if queue is None:
            if len(self._queues) >= _MAX_QUEUES:
                self._queues.clear()  # those in use still serve the calls that they have
            kind = TaskQueue if self._is_async else ThreadQueue
            queue = self._queues.setdefault(key, kind(self.caller))
        return queue

    async def _send_in_batches(
        self, items: list[Item], seconds: float, *, for_each: bool
    ) -> list[Any]:
        """`seconds` are for each batch, or else for all. It stops at one that gets no answer."""
        deadline = time.monotonic() + seconds
        results: list[Any] = []
        try:
            while rest := items[len(results) : len(results) + MAX_ITEMS]:
                batch = await self.caller.send(Batch(rest, deadline))
                results += batch.results
                if batch.failure:
                    results += [_errors.copy_of(batch.failure) for _ in items[len(results) :]]
                if for_each:
                    deadline = time.monotonic() + seconds
        except GeneratorExit:  # the collector is freeing a closed loop's task, under any lock
            raise
        except BaseException:  # whatever interrupts it, the answers of earlier batches are lost
            self.caller.abandon_results(items, results)
            raise
        return results

    def _tell_breaker(self, item: Item, result: object, seconds: float, began: float) -> None:
        """Tells the breaker how it went, unless that says nothing about the experiment."""
        was_cut_short = isinstance(result, DeadlineExceeded) and seconds < self._timeout
        is_report = "reward" in item or "event" in item
        if not _errors.is_transient(result):
            self._breaker.answered(subject_of(item), is_report=is_report)
        elif not was_cut_short and result.reason != _errors.UNREACHABLE:
            self._breaker.failed(subject_of(item), result, began, is_report=is_report)

    def _or_fallback(
        self, item: Any, result: Decision | BanditError, fallback: str | Arm | None
    ) -> Decision | BanditError:
        if fallback is None or isinstance(result, Decision | InvalidArgument):
            return result
        experiment, total = item["experiment"], self._counting.add("fallbacks")
        self._counting.warn("Served the fallback", experiment, result, "fallbacks", total)
        return _arguments.fallback_decision(experiment, fallback, result)


def _timeout_class(seconds: float) -> int:
    return round(math.log2(seconds) * _TIMEOUT_CLASSES_PER_DOUBLING) if seconds > 0 else 0


class StickyCache:
    """Units' recent decisions, by experiment and unit, to answer their next selections.

    It holds only answers that reached their caller. The client never cancels such a decision by
    itself, and the service spares it when another selection for the unit is cancelled by its
    request id.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._lock = threading.RLock()  # for writers; a reader makes one atomic look-up
        # Each with the time at which it expires, oldest first.
        self._decisions: OrderedDict[tuple[str, str], tuple[Decision, float]] = OrderedDict()
        self._keys_by_id: dict[str, set[tuple[str, str]]] = {}  # linked ids share a decision
        # Goes up with each change, which may outdate the answers that are then on their way.
        self.version = 0

    def get(self, selection: Item, now: float) -> Decision | None:
        """What the service would answer, unless the experiment has changed."""
        entry = self._decisions.get((selection["experiment"], selection.get("unit", "")))
        if entry is None or "force_arm" in selection or "request_id" in selection:
            return None  # a request id must get its first answer, however old
        decision, expires = entry
        is_excluded = "exclude_arms" in selection and decision.arm in selection["exclude_arms"]
        return None if is_excluded or now >= expires else decision

    def put(self, selection: Item, answer: object, asked_at: float, version: int) -> None:
        """`version` is the cache's when the service was asked."""
        if "unit" not in selection or "force_arm" in selection or "request_id" in selection:
            return
        if type(answer) is not Decision or answer.reason is Reason.EXCLUDED:
            return
        key = selection["experiment"], selection["unit"]
        with self._lock:
            self._drop(key)
            if answer.reason in _CACHED_REASONS and version == self.version:
                repeat = replace(answer, reason=Reason.STICKY, propensity=None)
                self._decisions[key] = repeat, asked_at + self._seconds
                self._keys_by_id.setdefault(repeat.id, set()).add(key)
                if len(self._decisions) > _MAX_CACHED_UNITS:
                    self._drop(next(iter(self._decisions)))

    def forget_cancelled(self, cancel: Item) -> None:
        experiment = cancel["experiment"]
        decision_id = _arguments.qualify(experiment, cancel.get("decision_id", ""))
        with self._lock:
            key = experiment, cancel.get("unit", "")
            self._drop_decisions([key, *self._keys_by_id.get(decision_id, ())])

    def forget_linked(self, unit: str, alias: str) -> None:
        """Drops the decisions of both, since the earlier now stands for both."""
        with self._lock:
            self._drop_decisions([key for key in self._decisions if key[1] in (unit, alias)])

    def forget(self, experiment: str | None = None) -> None:
        """Drops one experiment's decisions, or all."""
        with self._lock:
            self._drop_decisions([key for key in self._decisions if experiment in (None, key[0])])

    def _drop_decisions(self, keys: list[tuple[str, str]]) -> None:
        """Also for any other id that has one of them."""
        self.version += 1
        for entry in filter(None, map(self._decisions.get, keys)):
            for key in list(self._keys_by_id.get(entry[0].id, ())):
                self._drop(key)

    def _drop(self, key: tuple[str, str]) -> None:
        entry = self._decisions.pop(key, None)
        if entry and (others := self._keys_by_id.pop(entry[0].id, set()) - {key}):
            self._keys_by_id[entry[0].id] = others
