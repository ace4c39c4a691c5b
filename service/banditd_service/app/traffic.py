"""The request path. Single calls and batches all end as lists of one experiment's items."""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

from banditd_service.app.backlog import Backlogs
from banditd_service.app.gathering import Gatherer
from banditd_service.app.metrics import Metrics
from banditd_service.domain import checks, errors, limits
from banditd_service.domain.errors import BanditError, InvalidField
from banditd_service.domain.traffic import (
    Answer,
    Batch,
    BatchId,
    Cancellation,
    Decision,
    Item,
    Receipt,
    Result,
)
from banditd_service.store.catalog import Catalog, StoredExperiment
from banditd_service.store.serving.jobs import ItemsInProgress

_EXPERIMENTS_AT_ONCE = 32  # of one batch, so that its thousands do not queue ahead of all others
_DECISION_BYTES = 100  # all of a decision's answer but its arm's name and payload
_LARGEST_DECISION = limits.MAX_ARM_NAME_BYTES + limits.MAX_PAYLOAD_BYTES + _DECISION_BYTES
_ANSWER_BUDGET = limits.MAX_MESSAGE_BYTES - 16  # a stream wraps the answer

_ANSWERS = (Decision, Receipt, Cancellation)
_Runs = list[tuple[str, int]]  # of consecutive items: their experiment, and how many


class Traffic:
    def __init__(
        self, catalog: Catalog, metrics: Metrics, max_calls: int, seed: int | None
    ) -> None:
        self._catalog = catalog
        self._metrics = metrics
        self._seeds = random.Random(seed)
        self._gatherer = Gatherer(self._serve)
        self._batch_items = 0
        self._backlogs = Backlogs(max_calls)

    async def serve_one(self, name: str, item: Item) -> Answer:
        ticket, result = self._backlogs.enter(name, 1), None
        try:
            result = await self._gatherer.submit(name, item)
        finally:
            self._backlogs.leave(ticket, isinstance(result, _ANSWERS))
        if isinstance(result, BanditError):
            raise type(result)(*result.args)  # a copy, since it would hold this frame, and this it
        if isinstance(result, Receipt):
            self._metrics.rewards[result.outcome].inc()
        return result

    async def serve_batch(
        self, batch: Batch
    ) -> tuple[
        list[Receipt | BanditError], list[Cancellation | BanditError], list[Decision | BanditError]
    ]:
        """A result for each report, each cancel and each select, which apply in that order."""
        if batch.size > limits.MAX_BATCH_ITEMS:
            raise errors.BatchTooLarge(
                f"the batch has {batch.size:,} items; "
                f"send at most {limits.MAX_BATCH_ITEMS:,} at once"
            )
        if batch.id:
            checks.check_size("request_id", batch.id.request_id, limits.MAX_REQUEST_ID_BYTES)
        if self._batch_items + batch.size > limits.MAX_QUEUED_ITEMS:
            raise errors.Overloaded(
                "the replica has all the items it can hold; retry, or add replicas"
            )
        self._batch_items += batch.size
        try:
            items: dict[str, list[Item]] = defaultdict(list)
            runs = [
                _sort_into(items, each) for each in (batch.reports, batch.cancels, batch.selects)
            ]
            if len(items) == 1:  # one error costs less than one for each item
                self._backlogs.check_time(next(iter(items)))
            if batch.size * _LARGEST_DECISION > _ANSWER_BUDGET:
                await self._check_answer_fits(batch.size, runs[-1])
            self._metrics.batch_items.observe(batch.size)
            served = await self._serve_each(items, batch.id)
        finally:
            self._batch_items -= batch.size

        results = {name: iter(of_experiment) for name, of_experiment in served.items()}
        receipts, cancels, decisions = (_take(results, each) if each else [] for each in runs)
        self._count(receipts, chain(cancels, decisions))
        return receipts, cancels, decisions

    async def _serve_each(
        self, items: Mapping[str, Sequence[Item]], batch: BatchId | None
    ) -> dict[str, list[Result]]:
        results: dict[str, list[Result]] = {}
        names = iter(items)

        async def work() -> None:
            for name in names:
                try:
                    ticket = self._backlogs.enter(name, len(items[name]))
                except errors.Overloaded as error:
                    results[name] = [error.detached()] * len(items[name])
                    continue
                try:
                    results[name] = await self._serve(name, items[name], batch)
                finally:
                    answered = name in results and isinstance(results[name][-1], _ANSWERS)
                    self._backlogs.leave(ticket, answered)

        if len(items) == 1:
            await work()
        else:
            await asyncio.gather(*(work() for _ in range(min(len(items), _EXPERIMENTS_AT_ONCE))))
        return results

    async def _serve(
        self, name: str, items: Sequence[Item], batch: BatchId | None = None
    ) -> list[Result]:
        """Applies one experiment's items in order. Each gets an answer or its own error."""
        progress = ItemsInProgress(items, batch, self._seeds)
        try:
            await self._catalog.use(name, progress.complete, field="experiment")
        except BanditError as error:
            progress.fail_rest(error.detached())
        return progress.results

    async def _check_answer_fits(self, size: int, selecting: _Runs) -> None:
        """Assumes the largest arms allowed, and looks up the real ones until it would fit."""
        selects: Counter[str] = Counter()
        for name, count in selecting:
            selects[name] += count
        most = (size - selects.total()) * limits.MAX_ITEM_ERROR_BYTES
        most += selects.total() * _LARGEST_DECISION
        unmeasured = iter(selects.most_common())
        while most > _ANSWER_BUDGET and (some := dict(islice(unmeasured, _EXPERIMENTS_AT_ONCE))):
            arms = await asyncio.gather(*map(self._largest_arm, some))
            for count, arm in zip(some.values(), arms, strict=True):
                largest = max(arm + _DECISION_BYTES, limits.MAX_ITEM_ERROR_BYTES)
                most -= count * (_LARGEST_DECISION - largest)
        if most > _ANSWER_BUDGET:
            raise errors.BatchTooLarge(
                f"the answer might take {most:,} bytes and a message holds "
                f"{limits.MAX_MESSAGE_BYTES:,}; send fewer selects at once"
            )

    async def _largest_arm(self, name: str) -> int:
        """In bytes, as of now. 0 if the experiment will give an error instead."""

        async def measure(stored: StoredExperiment) -> int:
            await stored.confirm()
            return stored.largest_arm

        try:
            return await self._catalog.use(name, measure)
        except (errors.ExperimentNotFound, InvalidField, errors.FormatTooNew, errors.StateDamaged):
            return 0

    def _count(self, receipts: Sequence[Result], others: Iterable[Result]) -> None:
        outcomes = [each.outcome for each in receipts if type(each) is Receipt]
        for outcome in set(outcomes):
            self._metrics.rewards[outcome].inc(outcomes.count(outcome))
        for kind, count in Counter(map(type, chain(receipts, others))).items():
            if issubclass(kind, BanditError):
                self._metrics.batch_item_errors.labels(kind.code).inc(count)


def _sort_into(items: dict[str, list[Item]], named: Iterable[tuple[str, Item]]) -> _Runs:
    """Adds each item to its experiment's list."""
    runs = []
    for name, run in groupby(named, itemgetter(0)):
        items[name] += (some := list(map(itemgetter(1), run)))
        runs.append((name, len(some)))
    return runs


def _take(results: Mapping[str, Iterator[Result]], runs: _Runs) -> list[Any]:
    """Results in the order in which their items came."""
    return list(chain.from_iterable(islice(results[name], count) for name, count in runs))
