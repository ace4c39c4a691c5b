"""Takes one caller's items for one experiment through lua/serve.lua, in as many calls as needed."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from random import Random
from typing import Any

from banditd_service.domain import checks, limits
from banditd_service.domain.errors import BanditError, InvalidField, RequestIdReused, quote
from banditd_service.domain.traffic import ANYONE, BatchId, Cancel, Item, Report, Result, Select
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.lua import script
from banditd_service.store.serving import protocol
from banditd_service.store.serving.turns import Job

# Items go in pieces that end at multiples of this, whatever a script call got done. A resent
# batch therefore meets its remembered answers at the same positions, on any replica.
_PIECE = 250

# A nonce need only differ from other calls': it is the signature that makes ids unguessable.
_NONCES = Random()

# For each type of item, its kind of job and what writes it.
_KINDS: dict[type, tuple[str, Callable[..., str]]] = {
    Select: (protocol.SELECT, protocol.select_item),
    Report: (protocol.REWARD, protocol.reward_item),
    Cancel: (protocol.CANCEL, protocol.cancel_item),
}


class ItemsInProgress:
    """Items are checked against a cached definition, so a refusal stands only once the script has
    confirmed that the definition is current.
    """

    __slots__ = ("_batch", "_items", "_refusals", "_seeds", "results")

    def __init__(self, items: Sequence[Item], batch: BatchId | None, seeds: Random) -> None:
        self._items = items
        self._batch = batch
        self._seeds = seeds
        self._refusals: dict[int, BanditError] = {}
        self.results: list[Result] = []

    async def complete(self, stored: StoredExperiment) -> None:
        """Goes on until every item has its result. After Stale, call it with the new version."""
        send = partial(_send, stored, self._seeds)
        while len(self.results) < len(self._items):
            jobs = self._next_jobs(stored)
            self._accept(stored, jobs, await stored.turns.run(jobs, send))

    def fail_rest(self, error: BanditError) -> None:
        self.results += [error] * (len(self._items) - len(self.results))

    def _next_jobs(self, stored: StoredExperiment) -> list[Job]:
        experiment, signer, start = stored.experiment, stored.signer, len(self.results)
        jobs: list[Job] = []
        run: list[str] = []
        run_kind = ""
        piece = self._items[start : start + _PIECE - start % _PIECE]
        anyone = None if experiment.segment_by else ANYONE  # which needs no writing
        for position, item in enumerate(piece, start):
            if item is anyone and run_kind == protocol.SELECT:
                run.append(protocol.ANYONE)
                continue
            kind, write = _KINDS[type(item)]
            if item.request_id and not isinstance(item, Cancel):
                run_kind, run = "", []
                memo = signer.digest(item.request_id)
                jobs.append(Job(kind, memo, protocol.fingerprint(experiment, signer, item), run))
            elif kind != run_kind:
                run_kind, run = kind, []
                jobs.append(Job(kind, *self._batch_memo(stored, position), run))
            try:
                if item.request_id:
                    checks.check_size("request_id", item.request_id, limits.MAX_REQUEST_ID_BYTES)
                run.append(write(experiment, signer, item))
            except BanditError as refusal:
                self._refusals[position] = refusal.detached()
                run.append(protocol.REFUSED)
        return jobs

    def _accept(self, stored: StoredExperiment, jobs: list[Job], answers: Sequence[str]) -> None:
        """There are answers to the first jobs, of which only the last may be short of items."""
        results = self.results
        for job, answer in zip(jobs, answers, strict=False):
            if answer == protocol.REUSED:
                self._refuse_reuse()
                return
            if job.memo:  # the answer may be a remembered one
                with stored.reading("requests"):
                    read = _read(stored, job, answer)
            else:
                read = _read(stored, job, answer)
            if not all(read):
                read = [each or self._refusal(at) for at, each in enumerate(read, len(results))]
            results += read

    def _batch_memo(self, stored: StoredExperiment, position: int) -> tuple[str, str]:
        if self._batch is None:
            return "", ""
        return f"{stored.signer.digest(self._batch.request_id)}:{position}", self._batch.fingerprint

    def _refusal(self, position: int) -> BanditError:
        return self._refusals.get(position) or InvalidField(
            "the item was refused when this request_id was first sent; send it under a new one"
        )

    def _refuse_reuse(self) -> None:
        item = self._items[len(self.results)]
        if item.request_id:
            self.results.append(_reused(item.request_id))
        elif self._batch:
            self.fail_rest(_reused(self._batch.request_id))


def _send(stored: StoredExperiment, seeds: Random, jobs: Sequence[Job]) -> Awaitable[Sequence[str]]:
    args: list[str | int] = [stored.serve_settings, _NONCES.getrandbits(32), seeds.getrandbits(31)]
    for job in jobs:
        args += job.kind, job.memo, job.fingerprint, " ".join(job.items)
    return stored.run(script("serve", stored.experiment.policy), args, durable=True)


def _read(stored: StoredExperiment, job: Job, answer: str) -> Sequence[Any]:
    """A result for each item that was reached; None for one that was refused."""
    results = (
        protocol.read_decisions(stored.experiment, stored.signer, answer)
        if job.kind == protocol.SELECT
        else protocol.read_receipts(stored.experiment, answer)
    )
    if not 0 < len(results) <= len(job.items):
        raise ValueError(answer)
    return results


def _reused(request_id: str) -> RequestIdReused:
    return RequestIdReused(
        f"request_id is {quote(request_id)}, which was sent before with other arguments; "
        "give each request its own id"
    )
