"""Takes lists of one experiment's items through lua/serve.lua."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from banditd_service.domain import checks, limits
from banditd_service.domain.errors import (
    BanditError,
    InvalidField,
    RequestIdReused,
    StoreUnavailable,
    quote,
)
from banditd_service.domain.traffic import ANYONE, BatchId, Cancel, Item, Report, Result, Select
from banditd_service.store import protocol
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.damage import damaged
from banditd_service.store.lua import PIECE, script
from banditd_service.store.upkeep import is_watched

# A nonce need only differ from other calls': it is the signature that makes ids unguessable.
_NONCES = Random()

# For each type of item, its kind of job and what writes it.
_KINDS: dict[type, tuple[str, Callable[..., str]]] = {
    Select: (protocol.SELECT, protocol.select_item),
    Report: (protocol.REWARD, protocol.reward_item),
    Cancel: (protocol.CANCEL, protocol.cancel_item),
}


class ItemList:
    """One caller's items, which apply in order, and the results of the first so many."""

    __slots__ = ("batch", "items", "results")

    def __init__(self, items: Sequence[Item], batch: BatchId | None) -> None:
        self.items, self.batch = items, batch
        self.results: list[Result] = []

    def fail_rest(self, error: BanditError) -> None:
        self.results += [error] * (len(self.items) - len(self.results))


@dataclass(slots=True)
class _Job:
    """Consecutive items of one kind that are remembered, or not, together."""

    kind: str
    memo: str  # the field under which its answer is remembered
    fingerprint: str
    items: list[str]


async def serve(
    lists: Sequence[ItemList], seeds: Random, woken: set[str], stored: StoredExperiment
) -> tuple[int, bool]:
    """Adds to the lists' results what one script call gets done. Returns how many of the lists it
    reached, and whether it stopped early. Adds the experiment to `woken` if it may have woken.

    Items are checked against a cached definition, so a refusal counts only once the script has
    confirmed that the definition is current.
    """
    jobs, sizes, refusals = _write_jobs(stored, lists)
    args = stored.serve_settings, _NONCES.getrandbits(32), seeds.getrandbits(31), _as_json(jobs)
    try:
        answers = await stored.run(script("serve", stored.experiment.policy), args, durable=True)
    except StoreUnavailable:  # the call may have run all the same
        if is_watched(stored.experiment):
            woken.add(stored.experiment.name)
        raise
    if answers[-1] == protocol.AWAKE:
        woken.add(stored.experiment.name)
        answers.pop()

    is_reused, results = answers[-1] == protocol.REUSED, list[Any]()
    for place, answer in enumerate(answers[: len(answers) - is_reused]):
        results += _read_answer(stored, jobs[place], answer, is_last=place == len(answers) - 1)
    if not all(results):
        results = [each or refusals.get(at) or _refused_before() for at, each in enumerate(results)]
    start = 0
    for place, each in enumerate(lists):
        each.results += results[start : start + sizes[place]]
        if start + sizes[place] > len(results):
            if is_reused:
                _refuse_reuse(each)
            return place + (is_reused or start < len(results)), not is_reused
        start += sizes[place]
    return len(lists), False


def _write_jobs(
    stored: StoredExperiment, lists: Sequence[ItemList]
) -> tuple[list[_Job], list[int], dict[int, BanditError]]:
    """The jobs for each list's next piece, the pieces' sizes, and the refusals by their places."""
    experiment, signer = stored.experiment, stored.signer
    jobs: list[_Job] = []
    sizes: list[int] = []
    refusals: dict[int, BanditError] = {}
    anyone = None if experiment.segment_by else ANYONE  # which needs no writing
    open_kind, written, earlier = "", list[str](), 0  # the last job's, if it can take more items
    for each in lists:
        start, batch = len(each.results), each.batch
        piece = each.items[start : start + PIECE - start % PIECE]
        if batch:
            open_kind = ""
        for position, item in enumerate(piece, start):
            if item is anyone and open_kind == protocol.SELECT:
                written.append(protocol.ANYONE)
                continue
            kind, write = _KINDS[type(item)]
            if item.request_id and not isinstance(item, Cancel):
                open_kind, written = "", []
                fingerprint = protocol.fingerprint(experiment, signer, item)
                jobs.append(_Job(kind, signer.digest(item.request_id), fingerprint, written))
            elif kind != open_kind:
                open_kind, written = kind, []
                memo = f"{signer.digest(batch.request_id)}:{position}" if batch else ""
                jobs.append(_Job(kind, memo, batch.fingerprint if batch else "", written))
            try:
                if item.request_id:
                    checks.check_size("request_id", item.request_id, limits.MAX_REQUEST_ID_BYTES)
                written.append(write(experiment, signer, item))
            except BanditError as refusal:
                refusals[earlier + position - start] = refusal.detached()
                written.append(protocol.REFUSED)
        if batch:
            open_kind = ""
        sizes.append(len(piece))
        earlier += len(piece)
    return jobs, sizes, refusals


def _as_json(jobs: Sequence[_Job]) -> str:
    lists = ('","'.join([job.kind, job.memo, job.fingerprint, *job.items]) for job in jobs)
    return '[["' + '"],["'.join(lists) + '"]]'


def _read_answer(
    stored: StoredExperiment, job: _Job, answer: str, *, is_last: bool
) -> Sequence[Any]:
    """A result for each item, or None if it was refused. The last job's may stop short."""
    try:
        results = (
            protocol.read_decisions(stored.experiment, stored.signer, answer)
            if job.kind == protocol.SELECT
            else protocol.read_receipts(stored.experiment, answer)
        )
    except (ValueError, LookupError, ArithmeticError, struct.error):
        results = ()
    if not (1 if is_last else len(job.items)) <= len(results) <= len(job.items):
        # Only these two keys hold text that the script passes on unread.
        raise damaged(stored.experiment.name, f"rubbish in {'requests' if job.memo else 'units'}")
    return results


def _refused_before() -> InvalidField:
    return InvalidField(
        "the item was refused when this request_id was first sent; send it under a new one"
    )


def _refuse_reuse(items: ItemList) -> None:
    """Of its next item's request id, or else of its batch's."""
    if own_id := items.items[len(items.results)].request_id:
        items.results.append(_reused(own_id))
    elif items.batch:
        items.fail_rest(_reused(items.batch.request_id))


def _reused(request_id: str) -> RequestIdReused:
    return RequestIdReused(
        f"request_id is {quote(request_id)}, which was sent before with other arguments; "
        "give each request its own id"
    )
