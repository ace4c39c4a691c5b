"""Creating, listing, changing and deleting experiments.

A write runs as a task of its own, so that it is finished and logged even if its caller has gone.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from banditd_service import heavy
from banditd_service.app.notices import tell_last_changes
from banditd_service.domain import checks, errors, limits
from banditd_service.domain.changes import Authorship, RecordedChange, describe
from banditd_service.domain.definition import complete, with_defaults_of
from banditd_service.domain.errors import BanditError, InvalidField, quote
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Snapshot
from banditd_service.domain.lifecycle import Edit
from banditd_service.domain.settings import first_difference
from banditd_service.stats.model import noise_of
from banditd_service.store import definitions
from banditd_service.store.catalog import Catalog, StoredExperiment, outcome_of, start_task
from banditd_service.store.definitions import Summary, Write, is_large
from banditd_service.store.history import read_snapshot
from banditd_service.store.outbox import Outbox
from banditd_service.store.registry import Registry, entries_of
from banditd_service.store.scripts import Scripts

log = logging.getLogger(__name__)

_SUMMARIES_AT_ONCE = 25  # few enough that a selection never waits long behind them
_NAMES_AT_ONCE = 1000
_CHANGE_NUMBER = re.compile(r"[0-9]{1,15}")


class Management:
    def __init__(self, scripts: Scripts, catalog: Catalog) -> None:
        self._scripts, self._registry, self._catalog = scripts, Registry(scripts), catalog

    async def create(self, asked: Experiment, actor: str) -> Experiment:
        name, is_heavy = asked.name, is_large(asked)
        write = await heavy.run_if(is_heavy, definitions.prepare_create, asked, actor)
        await self._registry.announce(asked)

        async def store() -> Callable[[], tuple[Experiment, Experiment]]:
            is_new, decode = await definitions.create(self._scripts, asked, write)
            if is_new:
                _log(name, write.kind, write.authorship)
            return decode

        decode = await outcome_of(start_task(store()))
        await self._registry.add(name, entries_of(asked))  # again, in case that was slow
        return await heavy.run_if(is_heavy, _as_asked, decode, asked)

    async def get(self, name: str) -> Experiment:
        async def current(stored: StoredExperiment) -> Experiment:
            await stored.confirm()
            return stored.experiment

        return await self._catalog.use(name, current)

    async def page(self, size: int = 0, token: str = "") -> tuple[list[Experiment | str], str]:
        """Experiments by name, without their arms, and the next page's token. Of one that cannot be
        read there is only the name."""
        size = _page_size(size, limits.MAX_PAGE_SIZE)
        _check_token(token, checks.NAME)
        names = await self._registry.names_after(token, size + 1)
        found: list[Experiment | str] = []
        async for name, summary in self.summaries(names[:size]):
            if isinstance(summary, Summary):
                found.append(summary.experiment)
            elif isinstance(summary, errors.StateDamaged | errors.FormatTooNew):
                found.append(name)
            elif not isinstance(summary, errors.ExperimentNotFound):
                raise summary
        return found, names[size - 1] if len(names) > size else ""

    async def names(self) -> list[str]:
        return [name async for page in self._registry.pages(_NAMES_AT_ONCE) for name in page]

    async def latest(self, count: int) -> list[str]:
        """The experiments that were most recently called or changed."""
        return await self._registry.latest(count)

    async def summaries(
        self, names: Sequence[str]
    ) -> AsyncIterator[tuple[str, Summary | BaseException]]:
        for start in range(0, len(names), _SUMMARIES_AT_ONCE):
            some = names[start : start + _SUMMARIES_AT_ONCE]
            reads = (definitions.summarize(self._scripts, name) for name in some)
            found = await asyncio.gather(*reads, return_exceptions=True)
            for each in zip(some, found, strict=True):
                yield each

    async def changes(self, name: str, size: int, token: str) -> tuple[list[RecordedChange], str]:
        """A page of the history, oldest first, and the next page's token."""
        size = _page_size(size, limits.MAX_CHANGES_PER_PAGE)
        _check_token(token, _CHANGE_NUMBER)
        read = partial(definitions.read_changes, count=size, after=int(token or 0))
        changes, numbers, kept = await self._catalog.use(name, read)
        return changes, str(numbers[-1]) if numbers and numbers.stop in kept else ""

    async def change(
        self, name: str, edit: Edit, actor: str, etag: str = "", *, is_long: bool = False
    ) -> Experiment:
        """Applies an edit to the current definition, whatever other edits race with it; or, with
        an etag, only to that version. An edit that lists many arms `is_long`."""

        async def apply(stored: StoredExperiment) -> Experiment:
            old = stored.experiment
            await stored.confirm()  # so that no refusal rests on an old definition
            if etag and etag != old.etag:
                raise errors.ConcurrentChange(
                    f"etag is {quote(etag)}, but the experiment has changed since; read it again"
                )
            edited = await heavy.run_if(is_long or is_large(old), _edited, old, edit, actor)
            if edited and edited[0].needs_spread and not old.needs_spread:
                edited = await heavy.run(_edited, old, edit, actor, await read_snapshot(stored))
            if edited is None:
                await stored.confirm(durable=True)
                await self._hasten_upkeep(name)
                return old
            if entries_of(edited[0]) - entries_of(old):
                await self._registry.announce(edited[0])
            return await outcome_of(start_task(store(stored, *edited)))

        async def store(stored: StoredExperiment, changed: Experiment, write: Write) -> Experiment:
            await definitions.change(stored, changed, write)
            _log(name, write.kind, write.authorship)
            await self._hasten_upkeep(name, entries_of(changed))
            return replace(changed, etag=write.etag)

        return await self._catalog.use(name, apply)

    async def delete(self, name: str, actor: str) -> None:
        async def remove() -> None:
            with suppress(BanditError):  # so that a damaged one can be deleted
                await tell_last_changes(Outbox(self._scripts), self._catalog, name)
            await definitions.delete(self._scripts, name)
            _log(name, "deleted", Authorship(actor, ()))

        checks.check_name("name", name)
        await outcome_of(start_task(remove()))
        await self._hasten_upkeep(name)  # which takes it off the list

    async def _hasten_upkeep(self, name: str, entries: Iterable[str] = ()) -> None:
        with suppress(BanditError):  # the change itself is stored, and upkeep comes in time
            await self._registry.add(name, entries)


def _as_asked(decode: Callable[[], tuple[Experiment, Experiment]], asked: Experiment) -> Experiment:
    """The experiment that has the name, if it was created as this one would have been."""
    origin, current = decode()
    if difference := first_difference(origin, with_defaults_of(origin, asked)):
        raise errors.ExperimentExists(
            f"experiment {quote(asked.name)} was created with another definition ({difference}); "
            "make changes by update or `banditd apply`, or use another name"
        )
    return current


def _edited(
    old: Experiment, edit: Edit, actor: str, parse: Callable[[], Snapshot] | None = None
) -> tuple[Experiment, Write] | None:
    """None if the edit changes nothing. A model that now needs the rewards' noise needs `parse`."""
    changed, change = edit(old)
    if (changed := complete(changed)) == old:
        return None
    noise = noise_of(parse()) if parse else None
    return changed, definitions.prepare_change(old, changed, change, actor, noise)


def _log(name: str, kind: str, authorship: Authorship) -> None:
    fields = "".join(f"; {describe(field)}" for field in authorship.fields)
    log.info("experiment %s: %s by %r%s", name, kind.replace("_", " "), authorship.actor, fields)


def _page_size(asked: int, most: int) -> int:
    if asked < 0:
        raise InvalidField(f"page_size is {asked}; use 0 for the default, or a positive number")
    return min(asked or limits.DEFAULT_PAGE_SIZE, most)


def _check_token(token: str, form: re.Pattern[str]) -> None:
    if token and not form.fullmatch(token):
        raise InvalidField(f"page_token is {quote(token)}; pass the last page's next_page_token")
