"""Sends one item or a batch, and again unchanged while it meets an outage."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from banditd import _errors
from banditd._core.calls.retries import Retrier
from banditd._errors import BanditError, Overloaded, Unavailable
from banditd._messages import items as messages
from banditd._messages.items import Item, is_cancel, is_reward
from banditd.v1 import banditd_pb2 as pb

# The most that the service accepts whatever the size of the payloads.
MAX_ITEMS = 200

# Takes the cancel for selections that may have been made, but whose answers never came.
Abandon = Callable[[Item], None]


async def send_alone(retrier: Retrier, item: Item, deadline: float, abandon: Abandon) -> Any:
    """Gives the result of a selection or reward, or returns its error."""
    own_id = ""
    try:
        if is_reward(item):
            reward = pb.ReportRewardRequest(**item)
            return messages.receipt(item, await retrier.call("ReportReward", reward, deadline))
        selection = pb.SelectArmRequest(**item)
        if "request_id" not in item:
            selection.request_id = own_id = messages.new_request_id()
        return messages.decision(item, await retrier.call("SelectArm", selection, deadline))
    except BaseException as error:
        if own_id and (not isinstance(error, BanditError) or _errors.is_in_doubt(error)):
            abandon(messages.cancel_request(item["experiment"], own_id))
        if isinstance(error, BanditError):
            return _as_caller_sees(item, error)
        raise


def _as_caller_sees(item: Item, error: BanditError) -> BanditError:
    """The client never reuses an id of its own. If one is refused as such, an earlier attempt
    was served by a replica of another release, whose answer this one cannot read."""
    if error.reason == _errors.REQUEST_ID_REUSED and (is_reward(item) or "request_id" not in item):
        return Unavailable("The answer was lost while banditd was being upgraded.", error.reason)
    return error


async def send_batch(
    retrier: Retrier,
    items: Sequence[Item],
    deadline: float,
    settle: Callable[[int, Any], bool | None],
    abandon: Abandon | None = None,
) -> BanditError | None:
    """Calls `settle` once for each item, with its index and its result or error, as soon as known.

    `settle` returns True if the item's caller has gone. This returns the batch's own error, if it
    was never answered.
    """
    request = pb.BatchRequest(request_id=messages.new_request_id())
    rewards: list[int] = []
    cancels: list[int] = []
    selects: list[int] = []
    add_reward, add_select = request.rewards.add, request.selects.add
    for index, item in enumerate(items):
        if is_reward(item):
            add_reward(**item)
            rewards.append(index)
        elif is_cancel(item):
            request.cancels.add(**item)
            cancels.append(index)
        else:
            add_select(**item)
            selects.append(index)
    # The items without a result, each with its latest error.
    unsettled: dict[int, BanditError | None] = dict.fromkeys(range(len(items)))
    unwanted: dict[int, object] = {}

    def take(indexes: list[int], results: Any, convert: Callable[[Item, Any], object]) -> None:
        for index, result in zip(indexes, results, strict=True):
            if index not in unsettled:
                continue
            if result.HasField("response"):
                outcome = convert(items[index], result.response)
            else:
                outcome = _as_caller_sees(items[index], _errors.from_item(result.error))
                if _errors.is_passing(outcome):
                    unsettled[index] = outcome
                    continue
            del unsettled[index]
            if settle(index, outcome) and not isinstance(outcome, BanditError):
                unwanted[index] = outcome

    def accept(response: pb.BatchResponse) -> None:
        take(rewards, response.rewards, messages.receipt)
        take(cancels, response.cancels, messages.is_cancelled)
        take(selects, response.selects, messages.decision)
        if errors := [error for error in unsettled.values() if error]:
            # Overloaded ends the retries, so it is raised only if nothing else is wrong.
            raise min(errors, key=lambda error: isinstance(error, Overloaded))

    is_in_doubt = False
    try:
        await retrier.call("Batch", request, deadline, accept)
    except BanditError as failure:
        is_in_doubt = _errors.is_in_doubt(failure)
        for index, error in unsettled.items():
            settle(index, error or _errors.copy_of(failure))
        if None in unsettled.values():
            return failure
    except BaseException as interruption:
        # Not while the collector frees a task of a closed loop: any lock may be held then.
        is_in_doubt = not isinstance(interruption, GeneratorExit)
        raise
    finally:
        if abandon and (unwanted or is_in_doubt):
            lost = unwanted | dict.fromkeys(unsettled if is_in_doubt else ())
            for cancel in _cancels(request.request_id, items, selects, lost):
                abandon(cancel)
    return None


def _cancels(
    batch_id: str, items: Sequence[Item], selects: list[int], lost: Mapping[int, object]
) -> Iterator[Item]:
    """For the selections whose results, if they came, nobody took.

    One cancel for the batch's id does for all of an experiment's, and is exact. If some of those
    were taken, the others go one by one, which spares any decision that a unit got twice.
    """
    by_experiment = defaultdict(list)
    for index in selects:
        if "request_id" not in items[index]:
            by_experiment[items[index]["experiment"]].append(index)
    for experiment, indexes in by_experiment.items():
        if all(index in lost for index in indexes):
            yield messages.cancel_request(experiment, batch_id)
        else:
            yield from filter(
                None, (messages.cancel_unseen(items[i], lost.get(i)) for i in indexes)
            )


async def batch_results(
    retrier: Retrier, items: Sequence[Item], deadline: float, abandon: Abandon | None = None
) -> tuple[list[Any], BanditError | None]:
    """The items' results in order, and the batch's own error if it was never answered."""
    results: list[Any] = [None] * len(items)
    return results, await send_batch(retrier, items, deadline, results.__setitem__, abandon)
