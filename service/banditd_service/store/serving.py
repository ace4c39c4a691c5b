"""Takes lists of one experiment's items through lua/serve.lua."""

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from banditd_service.domain import checks, limits
from banditd_service.domain.errors import BanditError, InvalidField, RequestIdReused, quote
from banditd_service.domain.traffic import ANYONE, BatchId, Cancel, Item, Link, Report, Select
from banditd_service.store import protocol
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.damage import damaged
from banditd_service.store.lua import PIECE, script
from banditd_service.store.upkeep import Waker

# A nonce need only differ from other calls': it is the signature that makes ids unguessable.
_NONCES = Random()

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

# For each type of item, its kind of job and what writes it.
_KINDS: dict[type, tuple[str, Callable[..., str]]] = {
    Select: (protocol.SELECT, protocol.select_item),
    Report: (protocol.REWARD, protocol.reward_item),
    Cancel: (protocol.CANCEL, protocol.cancel_item),
    Link: (protocol.LINK, protocol.link_item),
}


class ItemList:
    """One caller's items, which apply in order. The first so many have been `served`."""

    __slots__ = ("batch", "items", "results", "served")

    def __init__(self, items: Sequence[Item], batch: BatchId | None) -> None:
        self.items, self.batch, self.served = items, batch, 0
        self.results: list[Any] = [None] * len(items)

    def fail(self, error: BanditError, count: int | None = None) -> None:
        """So many of the next items, or else all the rest."""
        count = count or len(self.items) - self.served
        self.results[self.served : self.served + count] = [error] * count
        self.served += count


class Served(NamedTuple):
    """What a script call got done."""

    lists: int  # that it reached
    had_no_time: bool  # for the rest
    read: Callable[[], None]  # fills in their results, which can wait until the next call is sent


@dataclass(slots=True)
class _Job:
    """Consecutive items of one kind that are remembered, or not, together."""

    kind: str
    memo: str  # the field under which its answer is remembered
    fingerprint: str
    items: list[str]


async def serve(
    lists: Sequence[ItemList], seeds: Random, waker: Waker, stored: StoredExperiment
) -> Served:
    """Makes one script call.

    Items are checked against a cached definition, so a refusal counts only once the script has
    confirmed that the definition is current.
    """
    jobs, sizes, refusals = _write_jobs(stored, lists)
    as_json = _encode([[job.kind, job.memo, job.fingerprint, *job.items] for job in jobs])
    args = stored.serve_settings, _NONCES.getrandbits(32), seeds.getrandbits(31), as_json
    try:
        answers = await stored.run(script("serve", stored.experiment.policy), args, durable=True)
    finally:  # a call that failed may have run all the same
        waker.note_call(stored)

    if is_reused := answers[-1] == protocol.REUSED:
        answers.pop()
    counts = _count_tokens(stored, jobs, answers, may_stop_short=not is_reused)
    left = sum(counts)  # results that no list has been given yet
    shares: list[tuple[ItemList, int, int]] = []  # each list's first position and count
    for each, size in zip(lists, sizes, strict=True):
        if left or is_reused:
            shares.append((each, each.served, min(size, left)))
            each.served += min(size, left)
        if (left := left - size) < 0:
            if is_reused:
                _refuse_reuse(each)
            break

    def read() -> None:
        results: list[Any] = []
        for job, answer, count in zip(jobs, answers, counts, strict=False):
            results += _read_answer(stored, job, answer, count)
        if not all(results):
            results = [
                one or refusals.get(at) or _refused_before() for at, one in enumerate(results)
            ]
        start = 0
        for own, position, count in shares:
            own.results[position : position + count] = results[start : (start := start + count)]

    return Served(len(shares), left < 0 and not is_reused, read)


def _write_jobs(
    stored: StoredExperiment, lists: Sequence[ItemList]
) -> tuple[list[_Job], list[int], dict[int, BanditError]]:
    """The jobs for each list's next piece, the pieces' sizes, and the refusals by their places."""
    experiment, signer = stored.experiment, stored.signer
    jobs: list[_Job] = []
    sizes: list[int] = []
    refusals: dict[int, BanditError] = {}
    anyone = None if experiment.segment_by else ANYONE  # which needs no writing
    open_kind, written = "", list[str]()  # the last job's kind if it can take more, and its items
    earlier = 0  # items, in the lists before this one
    for each in lists:
        start, batch = each.served, each.batch
        piece = each.items[start : start + PIECE - start % PIECE]
        if batch:
            open_kind = ""
        for position, item in enumerate(piece, start):
            if item is anyone and open_kind == protocol.SELECT:
                written.append(protocol.ANYONE)
                continue
            kind, write = _KINDS[type(item)]
            if item.request_id and not isinstance(item, (Cancel, Link)):
                open_kind, written = "", []
                fingerprint = protocol.fingerprint(experiment, signer, item)
                jobs.append(_Job(kind, signer.digest(item.request_id), fingerprint, written))
            elif kind != open_kind:
                open_kind, written = kind, []
                memo = f"{signer.digest(batch.request_id + batch.part)}:{position}" if batch else ""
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


def _count_tokens(
    stored: StoredExperiment, jobs: Sequence[_Job], answers: Sequence[str], *, may_stop_short: bool
) -> list[int]:
    """One for each item of a job, except that the last answer may have fewer."""
    counts = []
    for place, (job, answer) in enumerate(zip(jobs, answers, strict=False), 1):
        counts.append(count := answer.count(" ") - (job.kind == protocol.SELECT))
        fewest = 1 if may_stop_short and place == len(answers) else len(job.items)
        if not fewest <= count <= len(job.items):
            raise _damaged(stored, job)
    return counts


def _read_answer(stored: StoredExperiment, job: _Job, answer: str, count: int) -> Sequence[Any]:
    """A result for each token, or None for an item that was refused."""
    try:
        if job.kind == protocol.SELECT:
            return protocol.read_decisions(stored.experiment, stored.signer, answer)
        return protocol.read_receipts(stored.experiment, answer)
    except (ValueError, LookupError, ArithmeticError, struct.error):
        return [_damaged(stored, job)] * count


def _damaged(stored: StoredExperiment, job: _Job) -> BanditError:
    """Only these two keys hold text that the script passes on unread."""
    return damaged(stored.experiment.name, f"rubbish in {'requests' if job.memo else 'units'}")


def _refused_before() -> InvalidField:
    return InvalidField(
        "the item was refused when this request_id was first sent; send it under a new one"
    )


def _refuse_reuse(items: ItemList) -> None:
    """Of its next item's request id, or else of its batch's."""
    if own_id := items.items[items.served].request_id:
        items.fail(_reused(own_id), 1)
    elif items.batch:
        items.fail(_reused(items.batch.request_id))


def _reused(request_id: str) -> RequestIdReused:
    return RequestIdReused(
        f"request_id is {quote(request_id)}, which was sent before with other arguments; "
        "give each request its own id"
    )
