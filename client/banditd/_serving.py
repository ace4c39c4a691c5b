"""The calls of the request path. They are methods of both clients."""

import time
from collections.abc import Iterable
from typing import Any

from banditd import _checks, _errors, _items
from banditd._batch import MAX_ITEMS, batch_results
from banditd._buffer import FLUSH_TIMEOUT
from banditd._core import Core, ProcessState
from banditd._decisions import Decision, Receipt, Selection, Unit
from banditd._errors import BanditError, DeadlineExceeded, InvalidArgument, Unavailable
from banditd._experiments import Arm
from banditd._items import Item


async def select(
    self: Core,
    experiment: str,
    *,
    unit: Unit | None = None,
    fallback: str | Arm | None = None,
    force_arm: str | None = None,
    request_id: str | None = None,
    timeout: float | None = None,
) -> Decision:
    """Chooses an arm.

    Args:
        experiment: The experiment's name.
        unit: Who the decision is for, such as a user's id. A unit keeps its arm.
        fallback: The arm to return if the service gives none. With it, only InvalidArgument is
            raised, and the answer comes at once while the service is known to be down.
        force_arm: Returns this arm without counting a pull, for previews.
        request_id: For retries of your own: a repeat within a minute gets the first answer.
        timeout: Seconds, in place of the client's.
    """
    item = _items.selection(experiment, unit, fallback, force_arm, request_id)
    state, began = self._state(), time.monotonic()
    seconds = self._settings.timeout if timeout is None else _checks.timeout("timeout", timeout)
    result: Decision | BanditError | None = None
    if fallback is not None:
        result = _known_outage(state, experiment, began)
    if result is None:
        result = await self._send(state, item, began + seconds)
        if type(result) is Decision and not state.breaker.troubled:
            return result
        _learn(self, state, experiment, result, began, seconds)
    result = _or_fallback(state, experiment, result, fallback)
    if isinstance(result, BanditError):
        raise result
    return result


async def report(
    self: Core,
    decision: Decision | str,
    reward: float,
    *,
    experiment: str | None = None,
    timeout: float | None = None,
) -> Receipt:
    """Credits a decision with its reward, at most once. Does nothing for a fallback.

    `decision` is a Decision or its `id`. `experiment` is needed only with a bare id that some
    other program had from the gRPC API.
    """
    item = _items.decision_reward(decision, reward, experiment)
    return await _report(self, item, timeout) if item else _items.IGNORED


async def report_unit(
    self: Core, experiment: str, unit: Unit, reward: float, *, timeout: float | None = None
) -> Receipt:
    """Credits the unit's latest counted decision, even if it has since seen a fallback."""
    return await _report(self, _items.unit_reward(experiment, unit, reward), timeout)


async def select_many(
    self: Core, selections: Iterable[Selection | str], *, timeout: float | None = None
) -> list[Decision | BanditError]:
    """Makes many selections, in order. Each is a Selection or just an experiment's name.

    An item that fails has its error in its place. The items travel 200 at a time; `timeout` is
    for all of them, and without it each batch has the client's.
    """
    state, began = self._state(), time.monotonic()
    slots: list[Any] = []
    asked: list[tuple[str, str | Arm | None]] = []
    for one in _listed("selections", selections):
        slot, experiment, fallback = _selection(one)
        if fallback is not None:
            slot = _known_outage(state, experiment, began) or slot
        slots.append(slot)
        asked.append((experiment, fallback))
    sent = await _send_slots(self, state, slots, timeout)
    seconds = self._settings.timeout if timeout is None else timeout
    for index in sent:
        if type(slots[index]) is not Decision or state.breaker.troubled:
            _learn(self, state, asked[index][0], slots[index], began, seconds)
    return [
        result if fallback is None else _or_fallback(state, experiment, result, fallback)
        for result, (experiment, fallback) in zip(slots, asked, strict=True)
    ]


async def report_many(
    self: Core,
    rewards: Iterable[tuple[Decision | str, float] | tuple[str, Unit, float]],
    *,
    timeout: float | None = None,
) -> list[Receipt | BanditError]:
    """Reports many rewards, each as (decision, reward) or as (experiment, unit, reward).

    Errors and `timeout` are as in `select_many`.
    """
    slots: list[Any] = [_reward(one) for one in _listed("rewards", rewards)]
    await _send_slots(self, self._state(), slots, timeout)
    return slots


async def flush(self: Core, *, timeout: float = FLUSH_TIMEOUT) -> bool:
    """Waits for the rewards buffered so far. Returns False if some are still unsent."""
    state, seconds = self._state(), _checks.timeout("timeout", timeout)
    return await state.link.transport.run(lambda: state.buffer.flush(seconds))


async def close(self: Core, *, timeout: float = FLUSH_TIMEOUT) -> None:
    """Flushes the buffer, drops what is left after `timeout`, and disconnects."""
    state, seconds = self._state(), _checks.timeout("timeout", timeout)
    await state.link.transport.run(lambda: state.close(seconds))


async def _report(core: Core, item: Item, timeout: float | None) -> Receipt:
    seconds = core._settings.timeout if timeout is None else _checks.timeout("timeout", timeout)
    result: Receipt | BanditError = await core._send(
        core._state(), item, time.monotonic() + seconds
    )
    if isinstance(result, BanditError):
        raise result
    return result


def _listed(field: str, values: object) -> Iterable[object]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise _checks.wrong_type(field, "a list", values)
    return values


def _selection(one: object) -> tuple[Item | BanditError, str, str | Arm | None]:
    try:
        if isinstance(one, str):
            return _items.selection(one, None, None, None, None), one, None
        if not isinstance(one, Selection):
            raise _checks.wrong_type("A selection", "a Selection or an experiment's name", one)
        item = _items.selection(
            one.experiment, one.unit, one.fallback, one.force_arm, one.request_id
        )
    except InvalidArgument as error:
        return error, "", None
    return item, one.experiment, one.fallback


def _reward(one: object) -> Item | Receipt | BanditError:
    try:
        match one:
            case (decision, reward):
                return _items.decision_reward(decision, reward) or _items.IGNORED
            case (experiment, unit, reward):
                return _items.unit_reward(experiment, unit, reward)
    except InvalidArgument as error:
        return error
    return _errors.invalid("A reward must be (decision, reward) or (experiment, unit, reward).")


async def _send_slots(
    core: Core, state: ProcessState, slots: list[Any], timeout: float | None
) -> list[int]:
    """Replaces each slot that holds an item with its result. Returns the indexes of those."""
    end = None if timeout is None else time.monotonic() + _checks.timeout("timeout", timeout)
    unsent = [index for index, slot in enumerate(slots) if type(slot) is dict]
    failure = None
    for start in range(0, len(unsent), MAX_ITEMS):
        indexes = unsent[start : start + MAX_ITEMS]
        if failure:
            results = [_errors.copy_of(failure) for _ in indexes]
        else:
            deadline = time.monotonic() + core._settings.timeout if end is None else end
            items = [slots[index] for index in indexes]
            results, failure = await batch_results(state.link, items, deadline)
        for index, result in zip(indexes, results, strict=True):
            slots[index] = result
    return unsent


def _known_outage(state: ProcessState, experiment: str, now: float) -> BanditError | None:
    if state.replicas.all_down(now):
        return Unavailable("No replica of banditd answers.", _errors.UNREACHABLE)
    return state.breaker.refusal(experiment, now) if state.breaker.troubled else None


def _learn(
    core: Core, state: ProcessState, experiment: str, result: object, began: float, seconds: float
) -> None:
    """Tells the breaker how a selection went, unless that says nothing about the experiment."""
    if not isinstance(result, Unavailable):
        state.breaker.answered(experiment)
        return
    was_hasty = isinstance(result, DeadlineExceeded) and seconds < core._settings.timeout
    if not was_hasty and result.reason != _errors.UNREACHABLE:
        state.breaker.failed(experiment, result, began, time.monotonic())


def _or_fallback(
    state: ProcessState, experiment: str, result: Decision | BanditError, fallback: str | Arm | None
) -> Decision | BanditError:
    if fallback is None or isinstance(result, Decision | InvalidArgument):
        return result
    state.tally.fell_back(experiment, result)
    return _items.fallback_decision(experiment, fallback, result)
