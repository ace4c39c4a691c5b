"""Creating, listing, changing and deleting experiments."""

import asyncio
from contextlib import suppress

from banditd_service.domain import checks, errors, limits
from banditd_service.domain.definition import complete
from banditd_service.domain.errors import BanditError, InvalidField, quote
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.lifecycle import Edit
from banditd_service.domain.settings import first_difference
from banditd_service.pacing import Worker, give_way
from banditd_service.stats.model.spread import noise_of
from banditd_service.store.catalog import Catalog, StoredExperiment
from banditd_service.store.definitions import Definitions
from banditd_service.store.history import read_snapshot
from banditd_service.store.registry import Registry

# Upkeep forgets names that have no experiment, so it must leave a new name time to get one.
_CREATION_GRACE_MS = 10_000
_SUMMARIES_AT_ONCE = 25  # few enough that a selection never waits long behind them

Listed = Experiment | str  # only the name, for an experiment that cannot be read


class Management:
    def __init__(self, definitions: Definitions, registry: Registry, catalog: Catalog) -> None:
        self._definitions = definitions
        self._registry = registry
        self._catalog = catalog
        self._worker = Worker()

    async def create(self, asked: Experiment) -> Experiment:
        name = asked.name
        # Registered first, so that a crash cannot leave an experiment unlisted.
        await self._registry.add(name, upkeep_in_ms=_CREATION_GRACE_MS, durable=True)
        origin, experiment = await self._definitions.create(asked)
        await self._registry.add(name)  # again, in case the grace ran out
        if difference := await self._worker.run(first_difference, origin, asked):
            raise errors.ExperimentExists(
                f"experiment {quote(name)} was created with another definition ({difference}); "
                "send it as first created and make changes by update, or use another name"
            )
        return experiment

    async def get(self, name: str) -> Experiment:
        async def current(stored: StoredExperiment) -> Experiment:
            await stored.confirm()
            return stored.experiment

        return await self._catalog.use(name, current)

    async def page(self, size: int = 0, token: str = "") -> tuple[list[Listed], str]:
        """Experiments by name, without their arms, and the next page's token."""
        if size < 0:
            raise InvalidField(f"page_size is {size}; use 0 for the default, or a positive number")
        try:
            checks.check_name("page_token", token or "-")
        except InvalidField:
            raise InvalidField(
                f"page_token is {quote(token)}; pass the last page's next_page_token"
            ) from None
        size = min(size or limits.DEFAULT_PAGE_SIZE, limits.MAX_PAGE_SIZE)
        names = await self._registry.names_after(token, size + 1)
        found: list[Listed | None] = []
        for start in range(0, min(size, len(names)), _SUMMARIES_AT_ONCE):
            some = names[start : min(start + _SUMMARIES_AT_ONCE, size)]
            await give_way()
            found += await asyncio.gather(*map(self._summary, some))
        return list(filter(None, found)), names[size - 1] if len(names) > size else ""

    async def names(self) -> list[str]:
        """Every name, in order. One that was just deleted may still be among them."""
        names: list[str] = []
        while page := await self._registry.names_after(
            names[-1] if names else "", limits.MAX_PAGE_SIZE
        ):
            names += page
            await give_way()
        return names

    async def _summary(self, name: str) -> Listed | None:
        try:
            return await self._definitions.load_without_arms(name)
        except errors.ExperimentNotFound:
            return None
        except (errors.StateDamaged, errors.FormatTooNew):
            return name

    async def change(self, name: str, edit: Edit) -> Experiment:
        """Applies an edit to the current definition, whatever other edits race with it."""

        async def apply(stored: StoredExperiment) -> Experiment:
            await stored.confirm()  # so that no refusal rests on an old definition
            changed, change = await self._worker.run(edit, stored.experiment)
            changed = await self._worker.run(complete, changed)
            if changed == stored.experiment:
                await stored.confirm(durable=True)
                return changed
            noise = None
            if changed.needs_spread and not stored.experiment.needs_spread:
                noise = await self._worker.run(noise_of, await read_snapshot(stored))
            return await self._definitions.change(stored, changed, change, noise)

        experiment = await self._catalog.use(name, apply)
        await self._hasten_upkeep(name)
        return experiment

    async def delete(self, name: str) -> None:
        checks.check_name("name", name)
        await self._definitions.delete(name)
        await self._hasten_upkeep(name)  # which takes it off the list

    async def _hasten_upkeep(self, name: str) -> None:
        with suppress(BanditError):  # the change itself is stored, and upkeep comes in time
            await self._registry.add(name)
