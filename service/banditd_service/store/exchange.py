"""One caller's items for one experiment, on their way through lua/serve.lua."""

from collections.abc import Sequence
from random import Random

from banditd_service.domain import checks, limits
from banditd_service.domain.errors import BanditError, InvalidField, RequestIdReused, quote
from banditd_service.domain.traffic import ANYONE, BatchId, Decision, Receipt, Report, Select
from banditd_service.store.handle import Handle
from banditd_service.store.serve_answers import REUSED, read_decisions, read_receipts
from banditd_service.store.serve_jobs import (
    ANONYMOUS,
    REFUSED,
    Job,
    report_item,
    select_item,
    serve,
)

Result = Decision | Receipt | BanditError

# Items go in pieces that end at multiples of this, whatever a script call got done. A resent
# batch therefore meets its remembered answers at the same positions, on any replica and release.
_PIECE = 250


class Exchange:
    """Items are checked against a cached definition, so a refusal stands only once the script has
    confirmed that the definition is current.
    """

    __slots__ = ("_batch", "_items", "_refusals", "_seeds", "results")

    def __init__(
        self, items: Sequence[Report | Select], batch: BatchId | None, seeds: Random
    ) -> None:
        self._items = items
        self._batch = batch
        self._seeds = seeds
        self._refusals: dict[int, BanditError] = {}
        self.results: list[Result] = []

    async def complete(self, handle: Handle) -> None:
        """Goes on until every item has its result. After Stale, call it with a new handle."""
        while len(self.results) < len(self._items):
            jobs = self._next_jobs(handle)
            async with handle.turns:
                answers = await serve(handle, jobs, self._seeds.getrandbits(31))
            self._accept(handle, jobs, answers)

    def fail_rest(self, error: BanditError) -> None:
        self.results += [error] * (len(self._items) - len(self.results))

    def _next_jobs(self, handle: Handle) -> list[Job]:
        start = len(self.results)
        jobs: list[Job] = []
        run: list[str] = []
        run_kind = ""
        piece = self._items[start : start + _PIECE - start % _PIECE]
        for position, item in enumerate(piece, start):
            if item is ANYONE and run_kind == "s":
                run.append(ANONYMOUS)
                continue
            kind = "s" if isinstance(item, Select) else "r"
            if item.request_id:
                run_kind, run = "", []
                memo = handle.signer.digest(item.request_id)
                jobs.append(Job(kind, memo, _fingerprint(handle, item), run))
            elif kind != run_kind:
                run_kind, run = kind, []
                jobs.append(Job(kind, *self._batch_memo(handle, position), run))
            try:
                if item.request_id:
                    checks.check_size("request_id", item.request_id, limits.MAX_REQUEST_ID_BYTES)
                if isinstance(item, Select):
                    run.append(select_item(handle, item))
                else:
                    run.append(report_item(handle, item))
            except BanditError as refusal:
                self._refusals[position] = refusal.with_traceback(None)
                run.append(REFUSED)
        return jobs

    def _accept(self, handle: Handle, jobs: list[Job], answers: Sequence[str]) -> None:
        results = self.results
        for job, answer in zip(jobs, answers, strict=False):
            if answer == REUSED:
                self._refuse_reuse()
                return
            read = read_decisions if job.kind == "s" else read_receipts
            results += [
                result or self._refusal(position)
                for position, result in enumerate(read(handle, answer), len(results))
            ]

    def _batch_memo(self, handle: Handle, position: int) -> tuple[str, str]:
        if self._batch is None:
            return "", ""
        return f"{handle.signer.digest(self._batch.request_id)}:{position}", self._batch.fingerprint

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


def _reused(request_id: str) -> RequestIdReused:
    return RequestIdReused(
        f"request_id is {quote(request_id)}, which was sent before with other arguments; "
        "give each request its own id"
    )


def _fingerprint(handle: Handle, item: Select | Report) -> str:
    if isinstance(item, Report):
        return handle.signer.digest(
            f"r{item.reward}:{len(item.unit)}:{item.unit}{item.decision_id}"
        )
    if item.unit or item.force_arm:
        return handle.signer.digest(f"s{len(item.unit)}:{item.unit}{item.force_arm}")
    return "-"
