"""The request path. Unary, batch and stream calls all end as lists of items for the store."""

import asyncio
import random
from collections.abc import Mapping, Sequence

from banditd_service.app.admission import Admission
from banditd_service.app.catalog import Catalog
from banditd_service.app.lanes import Item, Lanes
from banditd_service.domain.errors import (
    BanditError,
    ExperimentNotFound,
    FormatTooNew,
    InvalidField,
    Overloaded,
    StateDamaged,
)
from banditd_service.domain.traffic import BatchId
from banditd_service.store.exchange import Exchange, Result
from banditd_service.store.handle import Handle

_EXPERIMENTS_AT_ONCE = 32  # of one batch, so that its thousands do not queue ahead of all others


class Traffic:
    def __init__(self, catalog: Catalog, admission: Admission, seed: int | None) -> None:
        self._catalog = catalog
        self._admission = admission
        self._seeds = random.Random(seed)
        self._lanes = Lanes(self._serve)

    async def serve_one(self, name: str, item: Item) -> Result:
        self._admission.enter_experiment(name)
        try:
            return await self._lanes.submit(name, item)
        finally:
            self._admission.leave_experiment(name)

    async def serve_many(
        self, items: Mapping[str, Sequence[Item]], batch: BatchId | None
    ) -> dict[str, list[Result]]:
        results: dict[str, list[Result]] = {}
        names = iter(items)

        async def work() -> None:
            for name in names:
                try:
                    self._admission.enter_experiment(name)
                except Overloaded as error:
                    results[name] = [error] * len(items[name])
                    continue
                try:
                    results[name] = await self._serve(name, items[name], batch)
                finally:
                    self._admission.leave_experiment(name)

        if len(items) == 1:
            await work()
        else:
            await asyncio.gather(*(work() for _ in range(min(len(items), _EXPERIMENTS_AT_ONCE))))
        return results

    async def _serve(
        self, name: str, items: Sequence[Item], batch: BatchId | None = None
    ) -> list[Result]:
        """Applies one experiment's items in order. Each gets an answer or its own error."""
        exchange = Exchange(items, batch, self._seeds)
        try:
            await self._catalog.use(name, exchange.complete, field="experiment")
        except BanditError as error:
            exchange.fail_rest(error)
        return exchange.results

    async def largest_arm(self, name: str) -> int:
        """In bytes, as of now. 0 if the experiment will give an error instead."""

        async def measure(handle: Handle) -> int:
            await handle.confirm()
            return max(arm.size for arm in handle.experiment.arms)

        try:
            return await self._catalog.use(name, measure)
        except (ExperimentNotFound, InvalidField, FormatTooNew, StateDamaged):
            return 0
