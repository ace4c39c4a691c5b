"""The request path. Client has each call's documentation."""

import math
import time
from collections.abc import Awaitable, Hashable
from typing import Any

from banditd import _errors
from banditd._core.batches.sending import MAX_ITEMS, batch_results
from banditd._core.calls.transport import AsyncioTransport
from banditd._core.state import Core, ProcessState
from banditd._decisions import Decision, Receipt, Selection
from banditd._errors import BanditError, DeadlineExceeded, InvalidArgument, Unavailable
from banditd._experiments import Arm
from banditd._messages import checks, items
from banditd._messages.items import Item

# When more experiments than this are in trouble the cause is common to them, and a batch for each
# would add to it.
_MOST_TRAVELLING_ALONE = 16
_ALL_TROUBLED = "~"  # no experiment's name
# Timeouts within a fifth of each other (2 ** 0.25) count as alike.
_TIMEOUT_CLASSES_PER_DOUBLING = 4


class Serving:
    def __init__(self, core: Core) -> None:
        self._state = core.state
        self._timeout = core.options.timeout
        self._is_async = core.transport is AsyncioTransport

    async def select(
        self,
        experiment: str,
        unit: object,
        fallback: str | Arm | None,
        force_arm: str | None = None,
        request_id: str | None = None,
        exclude_arms: object = None,
        context: object = None,
        timeout: float | None = None,
    ) -> Decision:
        item = items.selection(
            experiment, unit, fallback, force_arm, request_id, exclude_arms, context
        )
        state, began = self._state(), time.monotonic()
        seconds = self._seconds(timeout)
        cache = state.sticky_cache
        if cache and (cached := cache.get(item, began)):
            return cached
        result: Decision | BanditError | None = None
        if fallback is not None:
            result = _known_outage(state, experiment, began)
        if result is None:
            version = cache.version if cache else 0
            result = await self._send(state, item, seconds)
            if cache:
                cache.put(item, result, began, version)
            if type(result) is Decision and not state.breaker.troubled:
                return result
            self._learn(state, experiment, result, began, seconds)
        result = _or_fallback(state, experiment, result, fallback)
        if isinstance(result, BanditError):
            raise result
        return result

    async def report(self, item: Item | None, timeout: float | None) -> Receipt:
        if item is None:  # it is for a fallback
            return items.IGNORED
        state, seconds = self._state(), self._seconds(timeout)
        result: Receipt | BanditError = await self._send(state, item, seconds)
        if not _errors.is_passing(result):
            state.breaker.report_answered(item["experiment"])
        elif self._blames_experiment(result, seconds):
            state.breaker.report_failed(item["experiment"], result, time.monotonic())
        if isinstance(result, BanditError):
            raise result
        return result

    async def cancel(self, item: Item | None, timeout: float | None) -> bool:
        if item is None:  # it is for a fallback
            return False
        state = self._state()
        try:
            # In a batch, whose id makes a retry safe even if the unit has a new decision by then.
            await self._send_slots(state, slots := [item], timeout)
        finally:
            if state.sticky_cache:
                state.sticky_cache.forget_cancelled(item)
        result: Any = slots[0]
        if isinstance(result, BanditError):
            raise result
        return bool(result)

    def report_later(self, item: Item | None) -> None:
        if item:
            self._state().buffer.add(item)

    async def select_many(
        self, selections: object, timeout: float | None
    ) -> list[Decision | BanditError]:
        state, began = self._state(), time.monotonic()
        cache = state.sticky_cache
        version = cache.version if cache else 0
        slots: list[Any] = []
        asked: list[tuple[str, str | Arm | None]] = []
        for one in checks.listed("selections", selections):
            slot, experiment, fallback = _selection(one)
            cached = cache.get(slot, began) if cache and isinstance(slot, dict) else None
            if not cached and fallback is not None:
                slot = _known_outage(state, experiment, began) or slot
            slots.append(cached or slot)
            asked.append((experiment, fallback))
        items_sent = slots.copy()
        try:
            sent = await self._send_slots(state, slots, timeout)
        except GeneratorExit:  # the collector is freeing a closed loop's task, under any lock
            raise
        except BaseException:  # whatever interrupts it, the answers of earlier batches are lost
            for cancel in filter(None, map(items.cancel_unseen, items_sent, slots)):
                state.canceller.add(cancel)
            raise
        seconds = self._seconds(timeout)
        for index in sent:
            if cache:
                cache.put(items_sent[index], slots[index], began, version)
            if type(slots[index]) is not Decision or state.breaker.troubled:
                self._learn(state, asked[index][0], slots[index], began, seconds)
        return [
            result if fallback is None else _or_fallback(state, experiment, result, fallback)
            for result, (experiment, fallback) in zip(slots, asked, strict=True)
        ]

    async def report_many(
        self, rewards: object, metric: object, event_id: object, timeout: float | None
    ) -> list[Receipt | BanditError]:
        slots: list[Any] = [
            _reward(one, metric, event_id) for one in checks.listed("rewards", rewards)
        ]
        await self._send_slots(self._state(), slots, timeout)
        return slots

    async def flush(self, timeout: float) -> bool:
        state, seconds = self._state(), checks.timeout("timeout", timeout)
        return await state.retrier.transport.run(lambda: state.flush(seconds))

    async def close(self, timeout: float) -> None:
        state, seconds = self._state(), checks.timeout("timeout", timeout)
        if self._is_async:
            await state.task_merger().drop_unwanted()
        await state.retrier.transport.run(lambda: state.close(seconds))

    def _seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else checks.timeout("timeout", timeout)

    def _send(self, state: ProcessState, item: Item, seconds: float) -> Awaitable[Any]:
        """Gives the item's result or error. Calls that are made at the same time share a batch."""
        merger = state.task_merger() if self._is_async else state.thread_merger
        key = _batch_key(state, item["experiment"], seconds)
        return merger.submit(item, time.monotonic() + seconds, key)

    async def _send_slots(
        self, state: ProcessState, slots: list[Any], timeout: float | None
    ) -> list[int]:
        """Replaces each slot that holds an item with its result. Returns the indexes of those."""
        end = None if timeout is None else time.monotonic() + checks.timeout("timeout", timeout)
        unsent = [index for index, slot in enumerate(slots) if type(slot) is dict]
        failure = None
        for start in range(0, len(unsent), MAX_ITEMS):
            indexes = unsent[start : start + MAX_ITEMS]
            if failure:
                results = [_errors.copy_of(failure) for _ in indexes]
            else:
                deadline = time.monotonic() + self._timeout if end is None else end
                batch = [slots[index] for index in indexes]
                results, failure = await batch_results(
                    state.retrier, batch, deadline, state.canceller.add
                )
            for index, result in zip(indexes, results, strict=True):
                slots[index] = result
        return unsent

    def _learn(
        self, state: ProcessState, experiment: str, result: object, began: float, seconds: float
    ) -> None:
        """Tells the breaker how a selection went, unless that says nothing about the experiment."""
        if not _errors.is_passing(result):
            state.breaker.answered(experiment)
        elif self._blames_experiment(result, seconds):
            state.breaker.failed(experiment, result, began, time.monotonic())

    def _blames_experiment(self, error: BanditError, seconds: float) -> bool:
        was_hasty = isinstance(error, DeadlineExceeded) and seconds < self._timeout
        return not was_hasty and error.reason != _errors.UNREACHABLE


def _batch_key(state: ProcessState, experiment: str, seconds: float) -> Hashable:
    """Only calls with the same key may share a batch."""
    # A batch is as slow as its slowest item, so an experiment in trouble travels alone.
    troubled, group = state.breaker.troubled, ""
    if experiment in troubled:
        group = experiment if len(troubled) <= _MOST_TRAVELLING_ALONE else _ALL_TROUBLED
    # Timeouts must be alike too. A patient call may be slow with no trouble at all, and a batch
    # waits for a silent replica for half of its longest timeout before it tries another.
    return group, round(math.log2(seconds) * _TIMEOUT_CLASSES_PER_DOUBLING) if seconds > 0 else 0


def _selection(one: object) -> tuple[Item | BanditError, str, str | Arm | None]:
    try:
        if isinstance(one, str):
            return items.selection(one, None, None, None, None, None, None), one, None
        if not isinstance(one, Selection):
            raise checks.wrong_type("A selection", "a Selection or an experiment's name", one)
        item = items.selection(
            one.experiment,
            one.unit,
            one.fallback,
            one.force_arm,
            one.request_id,
            one.exclude_arms,
            one.context,
        )
    except InvalidArgument as error:
        return error, "", None
    return item, one.experiment, one.fallback


def _reward(one: object, metric: object, event_id: object) -> Item | Receipt | BanditError:
    try:
        match one:
            case (decision, reward):
                return (
                    items.decision_reward(decision, reward, None, metric, event_id) or items.IGNORED
                )
            case (experiment, unit, reward):
                return items.unit_reward(experiment, unit, reward, metric, event_id)
    except InvalidArgument as error:
        return error
    return _errors.invalid("A reward must be (decision, reward) or (experiment, unit, reward).")


def _known_outage(state: ProcessState, experiment: str, now: float) -> BanditError | None:
    if state.replicas.all_down(now):
        return Unavailable("No replica of banditd answers.", _errors.UNREACHABLE)
    return state.breaker.refusal(experiment, now) if state.breaker.troubled else None


def _or_fallback(
    state: ProcessState, experiment: str, result: Decision | BanditError, fallback: str | Arm | None
) -> Decision | BanditError:
    if fallback is None or isinstance(result, Decision | InvalidArgument):
        return result
    state.counting.fell_back(experiment, result)
    return items.fallback_decision(experiment, fallback, result)
