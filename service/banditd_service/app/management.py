"""Creating, listing, changing and deleting experiments."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from banditd_service import heavy
from banditd_service.domain import checks, errors, limits
from banditd_service.domain.changes import Authorship, RecordedChange, describe
from banditd_service.domain.definition import complete, with_defaults_of
from banditd_service.domain.errors import BanditError, InvalidField, quote
from banditd_service.domain.events import ChangeKind
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.lifecycle import Edit
from banditd_service.domain.settings import first_difference
from banditd_service.stats.model.spread import noise_of
from banditd_service.store.catalog import Catalog, StoredExperiment
from banditd_service.store.changes import read_changes
from banditd_service.store.definitions import Activity, Created, Definitions
from banditd_service.store.history import read_snapshot
from banditd_service.store.registry import Registry

log = logging.getLogger(__name__)

T = TypeVar("T")

# Upkeep forgets names that have no experiment, so it must leave a new name time to get one.
_CREATION_GRACE_MS = 10_000
_SUMMARIES_AT_ONCE = 25  # few enough that a selection never waits long behind them
_CHANGE_NUMBER = re.compile(r"[0-9]{1,15}")

Listed = Experiment | str  # only the name, for an experiment that cannot be read


class Management:
    def __init__(self, definitions: Definitions, registry: Registry, catalog: Catalog) -> None:
        self._definitions = definitions
        self._registry = registry
        self._catalog = catalog
        self._writes: set[asyncio.Task[Any]] = set()

    async def create(self, asked: Experiment, actor: str) -> Experiment:
        name, authorship = asked.name, await heavy.run(Authorship.of, actor, None, asked)
        # Registered first, so that a crash cannot leave an experiment unlisted.
        await self._registry.add(name, upkeep_in_ms=_CREATION_GRACE_MS, durable=True)
        write = self._definitions.create(asked, authorship)
        origin, experiment, _ = await self._logged(write, name, ChangeKind.CREATED, authorship)
        await self._registry.add(name)  # again, in case the grace ran out
        asked = with_defaults_of(origin, asked)
        if difference := await heavy.run(first_difference, origin, asked):
            raise errors.ExperimentExists(
                f"experiment {quote(name)} was created with another definition ({difference}); "
                "make changes by update or `banditd apply`, or use another name"
            )
        return experiment

    async def get(self, name: str) -> Experiment:
        async def current(stored: StoredExperiment) -> Experiment:
            await stored.confirm()
            return stored.experiment

        return await self._catalog.use(name, current)

    async def page(self, size: int = 0, token: str = "") -> tuple[list[Listed], str]:
        """Experiments by name, without their arms, and the next page's token."""
        size = _page_size(size, limits.MAX_PAGE_SIZE)
        _check_token(token, checks.NAME)
        names = await self._registry.names_after(token, size + 1)
        found = await _read_each(self._summary, names[:size])
        return list(filter(None, found)), names[size - 1] if len(names) > size else ""

    async def names(self) -> list[str]:
        """Every name, in order. One that was just deleted may still be among them."""
        names: list[str] = []
        while page := await self._registry.names_after(
            names[-1] if names else "", limits.MAX_PAGE_SIZE
        ):
            names += page
            await asyncio.sleep(0)
        return names

    async def activities(self, names: Sequence[str]) -> dict[str, Activity | BanditError]:
        async def read(name: str) -> Activity | BanditError:
            try:
                return await self._definitions.load_activity(name)
            except BanditError as error:
                return error.detached()

        return dict(zip(names, await _read_each(read, names), strict=True))

    async def changes(self, name: str, size: int, token: str) -> tuple[list[RecordedChange], str]:
        """A page of the history, oldest first, and the next page's token."""
        size = _page_size(size, limits.MAX_CHANGES_PER_PAGE)
        _check_token(token, _CHANGE_NUMBER)
        read = partial(read_changes, count=size, after=int(token or 0))
        changes, numbers, kept = await self._catalog.use(name, read)
        return changes, str(numbers[-1]) if numbers and numbers.stop in kept else ""

    async def _summary(self, name: str) -> Listed | None:
        try:
            return await self._definitions.load_without_arms(name)
        except errors.ExperimentNotFound:
            return None
        except (errors.StateDamaged, errors.FormatTooNew):
            return name

    async def change(self, name: str, edit: Edit, actor: str, etag: str = "") -> Experiment:
        """Applies an edit to the current definition, whatever other edits race with it; or, with
        an etag, only to that version."""

        async def apply(stored: StoredExperiment) -> Experiment:
            await stored.confirm()  # so that no refusal rests on an old definition
            if etag and etag != stored.experiment.etag:
                raise errors.ConcurrentChange(
                    f"etag is {quote(etag)}, but the experiment has changed since; read it again"
                )
            changed, change = await heavy.run(edit, stored.experiment)
            changed = await heavy.run(complete, changed)
            if changed == stored.experiment:
                await stored.confirm(durable=True)
                return changed
            noise = None
            if changed.needs_spread and not stored.experiment.needs_spread:
                noise = await heavy.run(noise_of, await read_snapshot(stored))
            authorship = await heavy.run(Authorship.of, actor, stored.experiment, changed)
            write = self._definitions.change(stored, changed, change, authorship, noise)
            return await self._logged(write, name, change.kind, authorship)

        experiment = await self._catalog.use(name, apply)
        await self._hasten_upkeep(name)
        return experiment

    async def delete(self, name: str, actor: str) -> None:
        checks.check_name("name", name)
        await self._logged(self._definitions.delete(name), name, "deleted", Authorship(actor, ()))
        await self._hasten_upkeep(name)  # which takes it off the list

    async def _logged(
        self, write: Coroutine[Any, Any, T], name: str, kind: str, authorship: Authorship
    ) -> T:
        """A write that has begun is finished and logged, even if its caller has gone."""

        def finish(task: asyncio.Task[T]) -> None:
            self._writes.remove(task)
            if task.cancelled() or task.exception():
                return
            if not isinstance(result := task.result(), Created) or result.is_new:
                fields = "".join(f"; {describe(field)}" for field in authorship.fields)
                done = kind.replace("_", " ")
                log.info("experiment %s: %s by %r%s", name, done, authorship.actor, fields)

        self._writes.add(task := asyncio.create_task(write))
        task.add_done_callback(finish)
        await asyncio.wait([task])
        return task.result()

    async def _hasten_upkeep(self, name: str) -> None:
        with suppress(BanditError):  # the change itself is stored, and upkeep comes in time
            await self._registry.add(name)


def _page_size(asked: int, most: int) -> int:
    if asked < 0:
        raise InvalidField(f"page_size is {asked}; use 0 for the default, or a positive number")
    return min(asked or limits.DEFAULT_PAGE_SIZE, most)


def _check_token(token: str, form: re.Pattern[str]) -> None:
    if token and not form.fullmatch(token):
        raise InvalidField(f"page_token is {quote(token)}; pass the last page's next_page_token")


async def _read_each(read: Callable[[str], Awaitable[T]], names: Sequence[str]) -> list[T]:
    found: list[T] = []
    for start in range(0, len(names), _SUMMARIES_AT_ONCE):
        await asyncio.sleep(0)
        found += await asyncio.gather(*map(read, names[start : start + _SUMMARIES_AT_ONCE]))
    return found
