"""The calls that name a person and no experiment.

An id's hash is keyed by experiment and lies in that one's slot, so these fan out. Each is atomic
for one experiment, and safe to repeat as a whole.
"""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from banditd_service.app.dispatcher import Dispatcher, check_batch_size
from banditd_service.app.metrics import Metrics
from banditd_service.domain import checks, errors, limits
from banditd_service.domain.errors import BanditError, InvalidField, quote
from banditd_service.domain.traffic import (
    Batch,
    Link,
    Receipt,
    Report,
    Result,
    Track,
    Tracked,
    means_no_id,
)
from banditd_service.store import units
from banditd_service.store.catalog import Catalog
from banditd_service.store.registry import Listener, Registry
from banditd_service.store.scripts import Scripts

_FORGETTING_AT_ONCE = 50  # few enough that a selection never waits long behind them
_LASTING = errors.TooManyReports, errors.StateDamaged  # no repeat would mend these


class People:
    def __init__(
        self, scripts: Scripts, catalog: Catalog, dispatcher: Dispatcher, metrics: Metrics
    ) -> None:
        self._scripts, self._registry, self._catalog = scripts, Registry(scripts), catalog
        self._dispatcher, self._metrics = dispatcher, metrics

    async def track(self, track: Track) -> list[Tracked]:
        _check_track(track)
        listeners = (await self._registry.listeners([track.event]))[track.event]
        results = await self._dispatcher.serve_all(list(_reports(track, listeners)))
        if isinstance(tracked := self._outcome(listeners, iter(results)), BanditError):
            raise type(tracked)(*tracked.args)
        return tracked

    async def serve_batch(self, batch: Batch, tracks: Sequence[Track]) -> list[list[Any]]:
        """As the dispatcher's, but the first list has a result for each track."""
        refusals = list(map(_refusal_of, tracks))
        sound = [track for track, refusal in zip(tracks, refusals, strict=True) if not refusal]
        listeners = await self._registry.listeners({track.event for track in sound})
        batch.size += sum(len(listeners[track.event]) for track in sound)
        check_batch_size(batch.size, ", with each reward and metric that its tracks reach")
        if batch.id:
            # Who listens may change between two tries, so answers cannot be remembered by position.
            for place, track in enumerate(sound):
                track.event_id = track.event_id or f"{batch.id.fingerprint}:{place}"
        batch.tracked = [each for t in sound for each in _reports(t, listeners[t.event])]
        of_reports, *others = await self._dispatcher.serve_batch(batch)
        results = iter(of_reports)
        outcomes = [
            refusal or self._outcome(listeners[track.event], results)
            for track, refusal in zip(tracks, refusals, strict=True)
        ]
        for failure in (each for each in outcomes if isinstance(each, BanditError)):
            self._metrics.batch_item_errors.labels(failure.code).inc()
        return [outcomes, *others]

    def _outcome(
        self, listeners: Sequence[Listener], results: Iterator[Result]
    ) -> list[Tracked] | BanditError:
        """Takes one track's results."""
        tracked, failure = [], None
        for listener, result in zip(listeners, islice(results, len(listeners)), strict=True):
            if isinstance(result, Receipt) and result.arm:
                self._metrics.rewards[result.outcome].inc()
                tracked.append(Tracked(*listener, result))
            elif isinstance(result, _LASTING):
                tracked.append(Tracked(*listener, result))
            elif isinstance(result, BanditError) and not isinstance(
                result, errors.ExperimentNotFound
            ):
                failure = result
        return failure or tracked

    async def link(self, unit: str, alias: str, experiments: Sequence[str]) -> list[str]:
        """Returns the experiments that have the link."""
        for field, id_ in ("unit", unit), ("alias", alias):
            _check_id(field, id_)
            if means_no_id(id_):
                raise InvalidField(
                    f"{field} is {quote(id_)}, which means no id and would make one person of "
                    "everybody; link only real ids"
                )
        most = limits.MAX_EXPERIMENTS_PER_LINK
        if len(experiments) > most:
            raise InvalidField(f"experiments has {len(experiments):,}; give at most {most:,}")
        for place, name in enumerate(experiments):
            checks.check_name(f"experiments[{place}]", name)
        names = list(dict.fromkeys(experiments)) or await self._registry.unconcluded(most + 1)
        if len(names) > most:
            raise InvalidField(
                f"experiments is empty, and over {most:,} are not concluded; name those to link in"
            )
        link = Link(unit, alias, unless_concluded=not experiments)
        results = await self._dispatcher.serve_all([(name, link) for name in names])
        ignored = () if experiments else (errors.ExperimentNotFound, errors.StateDamaged)
        for result in results:
            if isinstance(result, BanditError) and not isinstance(result, ignored):
                raise type(result)(*result.args)
        return [name for name, result in zip(names, results, strict=True) if result is True]

    async def forget(self, unit: str) -> list[str]:
        """Returns the experiments that held the id."""
        _check_id("unit", unit)
        held, failure = [], None
        async for names in self._registry.pages(_FORGETTING_AT_ONCE):
            each = (units.forget(self._scripts, name, unit) for name in names)
            results = await asyncio.gather(*each, return_exceptions=True)
            for name, result in zip(names, results, strict=True):
                if result is True:
                    held.append(name)
                elif result and not isinstance(result, errors.ExperimentNotFound):
                    failure = result
        if failure:
            raise failure
        return held

    async def look_up(self, name: str, ids: Sequence[str]) -> list[int]:
        """The round of each one's decision, or 0."""
        if len(ids) > (most := limits.MAX_UNITS_LOOKED_UP):
            raise InvalidField(f"units has {len(ids):,}; give at most {most:,} at once")
        for place, id_ in enumerate(ids):
            checks.check_size(f"units[{place}]", id_, limits.MAX_UNIT_BYTES)
        return await self._catalog.use(name, partial(units.rounds_of, ids))


def _reports(track: Track, listeners: Sequence[Listener]) -> Iterator[tuple[str, Report]]:
    for name, metric in listeners:
        yield (
            name,
            Report(
                "", track.unit, track.value, "", metric, track.event_id, track.age_ms, track.event
            ),
        )


def _check_id(field: str, id_: str) -> None:
    if not id_:
        raise InvalidField(f"{field} is empty; send an id, such as the user's")
    checks.check_size(field, id_, limits.MAX_UNIT_BYTES)


def _check_track(track: Track) -> None:
    """Here, so that a bad one is refused whether or not anything listens."""
    _check_id("unit", track.unit)
    if not track.event:
        raise InvalidField('event is empty; send its name, such as "purchase"')
    checks.check_event("event", track.event)
    checks.check_number("value", track.value)
    checks.check_size("event_id", track.event_id, limits.MAX_EVENT_ID_BYTES)
    checks.check_age(track.age_ms)


def _refusal_of(track: Track) -> BanditError | None:
    try:
        _check_track(track)
    except BanditError as refusal:
        return refusal.detached()
    return None
