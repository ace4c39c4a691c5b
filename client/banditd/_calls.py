"""Calls the service: one deadline, as many replicas and attempts as fit in it.

Every request that comes through here is safe to repeat. The logic is written once, as coroutines.
Those of a blocking `Caller` never suspend, so they need no event loop.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

from google.protobuf.message import Message

from banditd import _arguments, _errors
from banditd._arguments import Item
from banditd._decisions import Decision, Outcome, Reason, Receipt, TrackedReport
from banditd._errors import BanditError, Conflict, DeadlineExceeded, Overloaded, Unavailable
from banditd._health import Breaker, jittered
from banditd._protobuf import enum_reader
from banditd._transport import Replica
from banditd.v1 import banditd_pb2 as pb

T = TypeVar("T")

# The most that the service accepts in a batch, whatever the size of the payloads.
MAX_ITEMS = 200

# The pauses between passes over the replicas. They ride out a reconnection, yet a wrong address is
# reported within a second, whatever the deadline.
_PAUSES = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32)
_MIN_RETRY_TIME = 0.01
# The service remembers a request id for a minute. A later repeat could count twice.
_MAX_RETRY_AGE = 50.0

read_reason = enum_reader(Reason, pb.Reason.DESCRIPTOR)
_read_outcome = enum_reader(Outcome, pb.Outcome.DESCRIPTOR)


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that waits only on a blocking Caller."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise RuntimeError("a blocking call tried to suspend")


class Batch:
    """Items that travel together, and what has become of them."""

    def __init__(self, items: list[Item], deadline: float) -> None:
        self.items, self.deadline = items, deadline
        self.results: list[Any] = [None] * len(items)  # each a result or an error, once final
        self.unseen: set[int] = set()  # the items whose callers have given up
        self.failure: BanditError | None = None  # the batch's own, if it was never answered

    def deliver(self) -> None:
        """Is called whenever there are new results."""


class Caller:
    """Blocks its thread. `abandon` is given a cancel for each selection that nobody saw."""

    def __init__(self, breaker: Breaker, abandon: Callable[[Item], None] | None = None) -> None:
        self.retries = 0
        self._breaker = breaker
        self._abandon = abandon

    async def call(
        self,
        method: str,
        request: Message,
        deadline: float,
        accept: Callable[[Any], None] | None = None,
        attempt: Callable[[Replica, str, Message, float], Awaitable[Any]] | None = None,
    ) -> Any:
        """Gives the response. `accept` sees each one, and may raise a transient error to retry."""
        began = now = time.monotonic()
        if now >= deadline:
            raise _errors.too_slow()
        breaker, attempt = self._breaker, attempt or self._attempt
        pauses, is_in_doubt = iter(_PAUSES), False
        tried: list[Replica] = []
        while True:
            replica, has_spare = breaker.pick(tried, now)
            try:
                # A hung replica may use up only half of the time while another could answer.
                end = (now + deadline) / 2 if has_spare else deadline
                response = await attempt(replica, method, request, end)
                if breaker.circuits:
                    breaker.replica_answered(replica)
                if accept:
                    accept(response)
                return response
            except BanditError as error:
                if not _errors.is_transient(error):
                    raise
                if _errors.blames_replica(error):
                    breaker.replica_failed(replica, error)
                stopping = error.code == "CANCELLED" and breaker.may_be_stopping(replica, now)
                is_in_doubt |= stopping or not isinstance(error, Overloaded | Conflict)
                error._is_in_doubt = is_in_doubt
                last_start = min(deadline - _MIN_RETRY_TIME, began + _MAX_RETRY_AGE)
                tried.append(replica)
                if len(tried) == len(breaker.replicas):
                    tried.clear()
                    pause, left = next(pauses, None), last_start - time.monotonic()
                    # Asking an overloaded service again would only add to its load.
                    is_overloaded = (
                        isinstance(error, Overloaded | DeadlineExceeded) and not stopping
                    )
                    if is_overloaded or pause is None or left <= 0:
                        raise
                    lost = replica if error.reason == _errors.UNREACHABLE else None
                    await self.sleep(min(jittered(pause), left * 0.75), lost)
                now = time.monotonic()
                if now >= last_start:
                    raise
            self.retries += 1

    async def stream(
        self, method: str, request: Message, timeout: float
    ) -> AsyncGenerator[Any, None]:
        """Yields a stream's messages. It is retried only until the first has come."""

        async def attempt(replica: Replica, *_: object) -> Any:
            read, cancel = replica.open(method, request, timeout)
            try:
                return await self.run(read), read, cancel
            except BaseException:
                cancel()
                raise

        # Time for a second replica after one that stays silent.
        deadline = time.monotonic() + timeout * min(len(self._breaker.replicas), 2)
        message, read, cancel = await self.call(method, request, deadline, attempt=attempt)
        try:
            while message is not None:
                yield message
                message = await self.run(read)
        finally:
            cancel()

    async def send(self, batch: Batch) -> Batch:
        """Fills in the results. While some items meet an outage, it sends all again unchanged."""
        items, results, own_id = batch.items, batch.results, _arguments.new_request_id()
        in_doubt: list[int] = []
        transient: dict[int, BanditError] = {}  # the latest error of each item without a result
        try:
            item, kind = items[0], _kind_of(items[0])
            # A cancel needs a batch's id, since by a retry its unit may have a new decision.
            if len(items) > 1 or kind == "cancels":
                await self._send_together(batch, own_id, transient)
            else:
                method, request_type, read = _KINDS[kind]
                request = request_type(**item)
                if kind == "selects":
                    request.request_id = item.get("request_id", own_id)
                results[0] = read(item, await self.call(method, request, batch.deadline))
            batch.deliver()
        except BanditError as failure:
            unanswered = [index for index, result in enumerate(results) if result is None]
            in_doubt = unanswered if failure._is_in_doubt else []
            batch.failure = None if transient else failure
            for index in unanswered:
                error = transient.get(index) or (_errors.copy_of(failure) if index else failure)
                results[index] = _as_caller_sees(items[index], error)
            batch.deliver()
        except GeneratorExit:  # the collector is freeing a closed loop's task, under any lock
            batch.unseen.clear()
            raise
        except BaseException:
            in_doubt = [index for index, result in enumerate(results) if result is None]
            batch.deliver()
            raise
        finally:
            if self._abandon and (batch.unseen or in_doubt):
                for cancel in _cancels(batch, own_id, in_doubt):
                    self._abandon(cancel)
        return batch

    def _send_together(
        self, batch: Batch, own_id: str, transient: dict[int, BanditError]
    ) -> Awaitable[Any]:
        items, results, request = batch.items, batch.results, pb.BatchRequest(request_id=own_id)
        places: dict[str, list[int]] = {kind: [] for kind in _KINDS}
        for index, item in enumerate(items):
            places[_kind_of(item)].append(index)
        for kind, indexes in places.items():
            add = getattr(request, kind).add
            for index in indexes:
                add(**items[index])

        def accept(response: pb.BatchResponse) -> None:
            if len(response.tracks) < len(request.tracks):  # protobuf skips an unknown field
                raise BanditError("banditd is too old to track events.", code="UNIMPLEMENTED")
            transient.clear()
            for kind, indexes in places.items():
                _, _, read = _KINDS[kind]
                for index, answer in zip(indexes, getattr(response, kind), strict=True):
                    if results[index] is not None:
                        continue
                    if answer.HasField("response"):
                        results[index] = read(items[index], answer.response)
                        continue
                    error = _as_caller_sees(items[index], _errors.from_item(answer.error))
                    (transient if _errors.is_transient(error) else results)[index] = error
            if transient:
                batch.deliver()
                # Overloaded ends the retries, so it is raised only if nothing else is wrong.
                raise min(transient.values(), key=lambda error: isinstance(error, Overloaded))

        return self.call("Batch", request, batch.deadline, accept)

    def abandon_results(self, items: list[Item], results: list[Any]) -> None:
        """Cancels the decisions that came for a caller who was then interrupted."""
        for cancel in map(_arguments.cancel_unseen, items, results):
            if cancel and self._abandon:
                self._abandon(cancel)

    async def run(self, blocking: Callable[[], T]) -> T:
        """Calls a function that may block."""
        return blocking()

    async def _attempt(self, replica: Replica, method: str, request: Message, end: float) -> Any:
        return replica.call(method, request, end)

    async def sleep(self, seconds: float, lost: Replica | None) -> None:
        """Waits between attempts. `lost` is the last attempt's replica, if that was unreachable."""
        if lost:  # The probe also reconnects, but its thread cannot run everywhere.
            lost.await_connection(seconds)
        else:
            time.sleep(seconds)


class AsyncioCaller(Caller):
    """Lets other tasks run while it waits."""

    async def run(self, blocking: Callable[[], T]) -> T:
        return await asyncio.to_thread(blocking)

    async def _attempt(self, replica: Replica, method: str, request: Message, end: float) -> Any:
        return await replica.call_async(method, request, end)

    async def sleep(self, seconds: float, lost: Replica | None) -> None:
        await asyncio.sleep(seconds)


class _Draft:
    """Becomes a Decision once filled in, in a third of the time that a frozen dataclass takes."""

    __slots__ = Decision.__slots__


def _decision(item: Item, response: pb.SelectArmResponse) -> Decision:
    draft: Any = _Draft()
    draft.experiment = experiment = item["experiment"]
    draft.arm = response.arm
    draft.payload = response.payload
    draft.id = _arguments.qualify(experiment, response.decision_id)
    draft.round = response.round
    draft.reason = read_reason(response.reason)
    draft.propensity = response.propensity if response.HasField("propensity") else None
    draft.is_fallback, draft.error = False, ""
    draft.__class__ = Decision
    return draft  # type: ignore[no-any-return]


def _receipt(_: Item, response: pb.ReportRewardResponse) -> Receipt:
    return Receipt(
        _read_outcome(response.outcome), response.arm, response.observations, response.mean
    )


# For each of a batch's lists: the method and request for a single item, and its answer's reader.
_KINDS: dict[str, tuple[str, Any, Callable[[Item, Any], object]]] = {
    "selects": ("SelectArm", pb.SelectArmRequest, _decision),
    "rewards": ("ReportReward", pb.ReportRewardRequest, _receipt),
    # It stays a message, since the merge queue would take an empty list for no result.
    "tracks": ("Track", pb.TrackRequest, lambda _, response: response),
    "cancels": ("CancelDecision", pb.CancelDecisionRequest, lambda _, response: response.cancelled),
}


def _kind_of(item: Item) -> str:
    if "reward" in item:
        return "rewards"
    if "event" in item:
        return "tracks"
    return "cancels" if "if_given_once" in item else "selects"


def tracked_reports(response: pb.TrackResponse) -> list[TrackedReport]:
    return [
        TrackedReport(r.experiment, r.metric, _read_outcome(r.outcome), r.arm, r.error.reason)
        for r in response.reports
    ]


def _as_caller_sees(item: Item, error: BanditError) -> BanditError:
    """The client never reuses an id of its own. If one is refused as such, an earlier attempt
    was served by a replica of another release, whose answer this one cannot read."""
    if error.reason == _errors.REQUEST_ID_REUSED and ("reward" in item or "request_id" not in item):
        return Unavailable("The answer was lost while banditd was being upgraded.", error.reason)
    return error


def _cancels(batch: Batch, own_id: str, doubted: list[int]) -> Iterator[Item]:
    """For the selections whose results, if they came, nobody took.

    One cancel for the request's id does for all of an experiment's, and is exact. If some of those
    were taken, the others go one by one, which spares any decision that a unit got twice.
    """
    items, results = batch.items, batch.results
    lost = {index for index in batch.unseen if type(results[index]) is Decision}.union(doubted)
    by_experiment = defaultdict(list)
    for index, item in enumerate(items):
        is_no_pull = type(results[index]) is Decision and not results[index].round
        if _kind_of(item) == "selects" and "request_id" not in item and not is_no_pull:
            by_experiment[item["experiment"]].append(index)
    for experiment, indexes in by_experiment.items():
        if lost.issuperset(indexes):
            yield _arguments.cancel_request(experiment, own_id)
        else:
            unseen = (_arguments.cancel_unseen(items[i], results[i]) for i in indexes if i in lost)
            yield from filter(None, unseen)
