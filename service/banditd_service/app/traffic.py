"""The request path. A unary call is a batch of one."""

import asyncio
from collections.abc import Mapping, Sequence

from banditd_service.app.admission import Admission
from banditd_service.app.catalog import Catalog
from banditd_service.app.lanes import Lanes
from banditd_service.domain.errors import (
    BanditError,
    ExperimentNotFound,
    FormatTooNew,
    InvalidField,
    StateDamaged,
)
from banditd_service.domain.traffic import BatchId, Report, Select
from banditd_service.store.exchange import Exchange, Result
from banditd_service.store.handle import Handle

_EXPERIMENTS_AT_ONCE = 32  # of one batch, so that its thousands do not queue ahead of all others

Items = Sequence[Report | Select]


class Traffic:
    def __init__(self, catalog: Catalog, admission: Admission, seed: int | None) -> None:
        self._catalog = catalog
        self._admission = admission
        self._lanes = Lanes(seed)

    async def serve(self, name: str, items: Items, batch: BatchId | None = None) -> list[Result]:
        """Applies one experiment's items in order. Each gets an answer or its own error."""
        exchange = Exchange(items, batch)

        async def advance(handle: Handle) -> None:
            while exchange.remaining:
                exchange.accept(
                    handle, await self._lanes.submit(handle, exchange.next_jobs(handle))
                )

        try:
            self._admission.enter_experiment(name)
            try:
                await self._catalog.use(name, advance, field="experiment")
            finally:
                self._admission.leave_experiment(name)
        except BanditError as error:
            exchange.fail_rest(error)
        return exchange.results

    async def serve_many(
        self, items: Mapping[str, Items], batch: BatchId | None
    ) -> dict[str, list[Result]]:
        results: dict[str, list[Result]] = {}
        names = iter(items)

        async def work() -> None:
            for name in names:
                results[name] = await self.serve(name, items[name], batch)

        if len(items) == 1:
            await work()
        else:
            await asyncio.gather(*(work() for _ in range(min(len(items), _EXPERIMENTS_AT_ONCE))))
        return results

    async def largest_arm(self, name: str) -> int:
        """In bytes, as of now. 0 if the experiment will give an error instead."""

        async def measure(handle: Handle) -> int:
            await handle.confirm()
            return max(arm.size for arm in handle.experiment.arms)

        try:
            return await self._catalog.use(name, measure)
        except (ExperimentNotFound, InvalidField, FormatTooNew, StateDamaged):
            return 0
