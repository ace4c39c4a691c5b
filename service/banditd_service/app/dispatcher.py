"""The request path. A single call is a list of one item, and a batch is a list for each experiment.

Lists wait in their experiment's queue, and those that wait together share a script call, since much
of its cost is fixed. An experiment has one script call at Redis, so it cannot starve another.
"""

import asyncio
import logging
import math
import random
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Iterable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from banditd_service.app.config import Config
from banditd_service.app.gate import Gate, deadline
from banditd_service.app.metrics import Metrics
from banditd_service.domain import checks, errors, limits
from banditd_service.domain.errors import BanditError, Overloaded, quote
from banditd_service.domain.traffic import Answer, Batch, BatchId, Item, Parcel, Receipt, Result
from banditd_service.store.catalog import Catalog, StoredExperiment
from banditd_service.store.serving import ItemList, Served, serve
from banditd_service.store.upkeep import Waker

log = logging.getLogger(__name__)

_FULL_CALL = 200  # items, after which a script call takes no further list
_FEW_CALLS = 2  # up to this many calls at once never linger
_ENOUGH = 32  # calls, or items of one list, after which lingering would save too little
# The longest linger is 2 ms, and grows to 5 ms with the number of calls that are expected.
_LINGER_SECONDS, _LINGER_SECONDS_PER_CALL = 0.002, 0.005 / _ENOUGH
_PARCELS_AT_ONCE = 32  # of one batch, so that its thousands do not queue ahead of all others
_DECISION_BYTES = 100  # all of a decision's answer but its arm's name and payload
_LARGEST_DECISION = limits.MAX_ARM_NAME_BYTES + limits.MAX_PAYLOAD_BYTES + _DECISION_BYTES
_NAMES_OF_TRACKED = 2 * limits.MAX_NAME_LENGTH + 16  # its experiment and its metric
_ANSWER_BUDGET = limits.MAX_MESSAGE_BYTES - 16  # a stream wraps the answer


class _Waiter(ItemList):
    __slots__ = ("came", "deadline", "done")
    came: float
    deadline: float
    done: asyncio.Future[list[Result]]


class _Queue:
    """One experiment's lists. It exists while it has any."""

    __slots__ = ("is_behind", "name", "sender", "sent", "waiting")

    def __init__(self, name: str) -> None:
        self.name = name
        self.waiting: deque[_Waiter] = deque()
        self.sent = 0  # lists that are at Redis
        self.sender: asyncio.Task[None] | None = None
        self.is_behind = False  # the latest script call lacked room or time for all that waited

    def take(self) -> list[_Waiter]:
        """The lists for one script call.

        In an overload, a plain queue would reach each call just as its deadline passed. So while
        the queue is behind, a call that has waited for over half of its time is refused.
        """
        taken, items, now = [], 0, time.monotonic()
        while self.waiting and items < _FULL_CALL:
            each = self.waiting.popleft()
            if each.done.done():  # its caller has gone
                continue
            if self.is_behind and now - each.came > each.deadline - now and not each.served:
                each.done.set_exception(self.too_late())
            else:
                taken.append(each)
                items += len(each.items) - each.served
        return taken

    def too_late(self) -> Overloaded:
        return Overloaded(
            f"the calls waiting for experiment {quote(self.name)} would outlast the deadline; "
            "retry, or allow more time"
        )


class _Linger:
    """The rule for when the queues are flushed. Each call is served inside it.

    gRPC hands calls over one at a time, so each would have a script call and a round trip of its
    own. Under load the queues therefore wait, for a moment at most, until as many calls have come
    as were lately in progress at once. More may never come: their callers wait for these answers.
    """

    def __init__(self) -> None:
        self.since = math.inf  # the lists that came from then on are lingering
        self.flushed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._in_progress = self._peak = self._expected = 0

    def __enter__(self) -> None:
        self._in_progress += 1
        self._peak = max(self._peak, self._in_progress)
        self._expected -= 1
        if self._expected <= 0:
            self.flush()
        elif not self._timer:
            self.since = time.monotonic()
            seconds = max(_LINGER_SECONDS, self._expected * _LINGER_SECONDS_PER_CALL)
            self._timer = asyncio.get_running_loop().call_later(seconds, self.flush)

    def __exit__(self, *_: object) -> None:
        self._in_progress -= 1

    def flush(self) -> None:
        self._expected, self._peak = min(self._peak, _ENOUGH) if self._peak > _FEW_CALLS else 0, 0
        if self._timer:
            self._timer.cancel()
            self.since, self._timer = math.inf, None
            self.flushed.set()
            self.flushed.clear()


class Dispatcher:
    def __init__(
        self, config: Config, catalog: Catalog, gate: Gate, metrics: Metrics, waker: Waker
    ) -> None:
        self._catalog, self._gate, self._metrics, self._waker = catalog, gate, metrics, waker
        self._most_lists = (config.max_calls + 1) // 2  # of one experiment
        self._seeds = random.Random(config.seed)
        self._loop = asyncio.get_running_loop()
        self._queues: dict[str, _Queue] = {}
        self._linger = _Linger()

    async def serve_one(self, name: str, item: Item) -> Answer:
        with self._linger:
            if self._queues or self._linger.since < math.inf:
                (result,) = await self._submit(name, (item,), None)
            else:
                result = await self._serve_alone(name, item)
        if isinstance(result, BanditError):
            raise type(result)(*result.args)  # a copy, to avoid a cycle through this frame
        if isinstance(result, Receipt):
            self._metrics.rewards[result.outcome].inc()
        return result

    async def _serve_alone(self, name: str, item: Item) -> Result:
        """Serves a call in its own task, which saves two turns of the event loop. Calls that come
        meanwhile queue behind it."""
        own, queue = ItemList((item,), None), _Queue(name)
        self._queues[name], queue.sent = queue, 1
        try:
            (await self._serve(name, [own])).read()
        finally:
            queue.sent = 0
            if queue.waiting:
                queue.sender = self._loop.create_task(self._send(queue))
            else:
                del self._queues[name]
        result: Result = own.results[0]
        return result

    async def serve_batch(self, batch: Batch) -> list[list[Any]]:
        """The results of its tracked parcels, its reports, its cancels and its selects, which
        apply in that order."""
        check_batch_size(batch.size)
        if batch.id:
            checks.check_size("request_id", batch.id.request_id, limits.MAX_REQUEST_ID_BYTES)
        with self._gate.holding(batch.size * limits.BYTES_PER_ITEM), self._linger:
            items: dict[str, list[Item]] = defaultdict(list)
            kinds = batch.reports, batch.cancels, batch.selects
            names = [_sort_into(items, each) for each in kinds]
            if batch.size * _LARGEST_DECISION > _ANSWER_BUDGET:
                await self._check_answer_fits(batch, Counter(names[-1]))
            self._metrics.batch_items.observe(batch.size)
            tracked = await self._serve_each(batch.tracked) if batch.tracked else []
            parcels = [Parcel(name, own, batch.id) for name, own in items.items()]
            if len(parcels) == 1 and not tracked:  # one refusal costs less than one for each item
                answered = [await self._submit(*parcels[0])]
            else:
                answered = await self._serve_each(parcels)
        served = dict(zip(items, map(iter, answered), strict=True))
        results = [[next(served[name]) for name in each] for each in names]
        self._count(*results)
        return [tracked, *results]

    async def serve_parcels(self, parcels: Sequence[Parcel]) -> list[list[Result]]:
        """For one call that has an item for each of many experiments."""
        with self._gate.holding(len(parcels) * limits.BYTES_PER_ITEM), self._linger:
            return await self._serve_each(parcels)

    async def _serve_each(self, parcels: Sequence[Parcel]) -> list[list[Result]]:
        results: list[list[Result]] = []
        unsent, pending = iter(parcels), deque[asyncio.Future[list[Result]]]()
        try:
            for parcel in parcels:
                for each in islice(unsent, _PARCELS_AT_ONCE - len(pending)):
                    pending.append(self._submit(*each))
                try:
                    results.append(await pending.popleft())
                except Overloaded as error:
                    results.append([error.detached()] * len(parcel.items))
        finally:
            for done in pending:
                _ = done.cancel() or done.exception()  # or asyncio would log it as never retrieved
        return results

    def _submit(
        self, name: str, items: Sequence[Item], batch: BatchId | None
    ) -> asyncio.Future[list[Result]]:
        """Each item gets an answer or its own error, unless the list is refused as `Overloaded`.
        Cancelling drops the items that have not been sent."""
        queue = self._queues.get(name) or self._queues.setdefault(name, _Queue(name))
        waiter, now = _Waiter(items, batch), time.monotonic()
        waiter.came, waiter.deadline, waiter.done = now, deadline.get(), self._loop.create_future()
        if refusal := self._refusal(queue, waiter):
            waiter.done.set_exception(refusal)
            return waiter.done
        queue.waiting.append(waiter)
        if len(items) >= _ENOUGH:
            self._linger.flush()
        if not (queue.sender or queue.sent):
            queue.sender = self._loop.create_task(self._send(queue))
        return waiter.done

    def _refusal(self, queue: _Queue, new: _Waiter) -> Overloaded | None:
        while queue.waiting and queue.waiting[0].done.done():  # its caller has gone
            queue.waiting.popleft()
        if len(queue.waiting) + queue.sent >= self._most_lists:
            return Overloaded(
                f"too many calls are waiting for experiment {quote(queue.name)}; "
                "retry, or use batches"
            )
        if queue.is_behind and queue.waiting:
            longest_wait, allowed = new.came - queue.waiting[0].came, new.deadline - new.came
            return queue.too_late() if longest_wait > allowed / 2 else None
        return None

    async def _send(self, queue: _Queue) -> None:
        """Makes script calls until the queue is empty."""
        try:
            while queue.waiting:
                if queue.waiting[0].came >= self._linger.since:
                    await self._linger.flushed.wait()
                if taken := queue.take():
                    await self._call_script(queue, taken)
        finally:
            del self._queues[queue.name]

    async def _call_script(self, queue: _Queue, taken: list[_Waiter]) -> None:
        had_no_room, queue.sent = bool(queue.waiting), len(taken)
        try:
            served = await self._serve(queue.name, taken)
        except Exception as error:
            if not isinstance(error, BanditError):
                log.exception("serving experiment %s failed", quote(queue.name))
            failure = error.detached() if isinstance(error, BanditError) else errors.Internal()
            for each in taken:
                each.fail(failure)
            reached, queue.is_behind = taken, False  # a failure says nothing of the pace
        else:
            reached, queue.is_behind = taken[: served.lists], had_no_room or served.had_no_time
            self._loop.call_soon(served.read)  # after the next script call has been sent
        # Those not reached keep their places, and a long list takes turns with the others.
        queue.sent = 0
        queue.waiting.extendleft(reversed(taken[len(reached) :]))
        queue.waiting.extend(each for each in reached if each.served < len(each.items))
        self._loop.call_soon(_answer, [each for each in reached if each.served == len(each.items)])

    def _serve(self, name: str, lists: Sequence[ItemList]) -> Awaitable[Served]:
        script_call = partial(serve, lists, self._seeds, self._waker)
        return self._catalog.use(name, script_call, field="experiment")

    async def _check_answer_fits(self, batch: Batch, selects: Counter[str]) -> None:
        """Assumes the largest arms allowed, and looks up the real ones until it would fit."""
        most = (batch.size - selects.total()) * limits.MAX_ITEM_ERROR_BYTES
        most += selects.total() * _LARGEST_DECISION
        most += sum(len(each.items) for each in batch.tracked) * _NAMES_OF_TRACKED
        unmeasured = iter(selects.most_common())
        while most > _ANSWER_BUDGET and (some := dict(islice(unmeasured, _PARCELS_AT_ONCE))):
            arms = await asyncio.gather(*map(self._largest_arm, some))
            for count, arm in zip(some.values(), arms, strict=True):
                largest = max(arm + _DECISION_BYTES, limits.MAX_ITEM_ERROR_BYTES)
                most -= count * (_LARGEST_DECISION - largest)
        if most > _ANSWER_BUDGET:
            raise errors.BatchTooLarge(
                f"the answer might take {most:,} bytes and a message holds "
                f"{limits.MAX_MESSAGE_BYTES:,}; send fewer items at once"
            )

    async def _largest_arm(self, name: str) -> int:
        """In bytes, as of now. 0 if the experiment will give an error instead."""

        async def measure(stored: StoredExperiment) -> int:
            await stored.confirm()
            return stored.largest_arm

        try:
            return await self._catalog.use(name, measure)
        except (
            errors.ExperimentNotFound,
            errors.InvalidField,
            errors.FormatTooNew,
            errors.StateDamaged,
        ):
            return 0

    def _count(self, receipts: Sequence[Result], *others: Iterable[Result]) -> None:
        outcomes = [each.outcome for each in receipts if type(each) is Receipt]
        for outcome in set(outcomes):
            self._metrics.rewards[outcome].inc(outcomes.count(outcome))
        for kind, count in Counter(map(type, chain(receipts, *others))).items():
            if issubclass(kind, BanditError):
                self._metrics.batch_item_errors.labels(kind.code).inc(count)


def check_batch_size(size: int, counted_how: str = "") -> None:
    if size > limits.MAX_BATCH_ITEMS:
        raise errors.BatchTooLarge(
            f"the batch has {size:,} items{counted_how}; "
            f"send at most {limits.MAX_BATCH_ITEMS:,} at once"
        )


def _answer(finished: Iterable[_Waiter]) -> None:
    for each in finished:
        if not each.done.done():
            each.done.set_result(each.results)


def _sort_into(items: dict[str, list[Item]], named: Iterable[tuple[str, Item]]) -> list[str]:
    """Adds each item to its experiment's list, and returns each one's experiment."""
    names = []
    for name, item in named:
        items[name].append(item)
        names.append(name)
    return names
