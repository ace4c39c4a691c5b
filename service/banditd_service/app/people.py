"""The calls that name a person and no experiment.

An id's hash is keyed by experiment and lies in that one's slot, so these fan out. Each is atomic
for one experiment, and safe to repeat as a whole.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from banditd_service.app.dispatcher import Dispatcher, check_batch_size
from banditd_service.app.metrics import Metrics
from banditd_service.domain import checks, errors, limits
from banditd_service.domain.errors import BanditError, InvalidField, quote
from banditd_service.domain.traffic import (
    Batch,
    BatchId,
    Link,
    Parcel,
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
_LASTING = errors.TooManyReports, errors.StateDamaged, InvalidField  # no repeat would mend these


class People:
    def __init__(
        self, scripts: Scripts, catalog: Catalog, dispatcher: Dispatcher, metrics: Metrics
    ) -> None:
        self._scripts, self._registry, self._catalog = scripts, Registry(scripts), catalog
        self._dispatcher, self._metrics = dispatcher, metrics

    async def track(self, track: Track) -> list[Tracked]:
        _check_track(track)
        listeners = (await self._registry.listeners([track.event]))[track.event]
        parcels = [_parcel(to, track.event, [track]) for to in listeners]
        if track.also_by_name:
            listeners = listeners + (namesakes := _namesakes(track.event))
            parcels += [_parcel(to, "", [track]) for to in namesakes]
        served = await self._dispatcher.serve_parcels(parcels)
        tracked = self._outcome(zip(listeners, (result for (result,) in served), strict=True))
        if isinstance(tracked, BanditError):
            raise type(tracked)(*tracked.args)
        return tracked

    async def serve_batch(self, batch: Batch, tracks: Sequence[Track]) -> list[list[Any]]:
        """As the dispatcher's, but the first list has a result for each track."""
        refusals = list(map(_refusal_of, tracks))
        by_event, by_name = (defaultdict[str, list[int]](list) for _ in range(2))
        for place, track in enumerate(tracks):
            if not refusals[place]:
                by_event[track.event].append(place)
                if track.also_by_name:
                    by_name[track.event].append(place)
        listeners = await self._registry.listeners(by_event)
        routes = [(to, event, own) for event, own in by_event.items() for to in listeners[event]]
        routes += [(to, "", own) for name, own in by_name.items() for to in _namesakes(name)]
        batch.size += sum(len(own) for _, _, own in routes)
        check_batch_size(batch.size, ", with each reward and metric that its tracks reach")
        batch.tracked = [
            _parcel(to, event, [tracks[place] for place in own], batch.id)
            for to, event, own in routes
        ]
        by_route, *others = await self._dispatcher.serve_batch(batch)
        by_track: list[list[tuple[Listener, Result]]] = [[] for _ in tracks]
        for (to, _, own), results in zip(routes, by_route, strict=True):
            for place, result in zip(own, results, strict=True):
                by_track[place].append((to, result))
        outcomes = [bad or self._outcome(own) for bad, own in zip(refusals, by_track, strict=True)]
        for failure in (each for each in outcomes if isinstance(each, BanditError)):
            self._metrics.batch_item_errors.labels(failure.code).inc()
        return [outcomes, *others]

    def _outcome(self, results: Iterable[tuple[Listener, Result]]) -> list[Tracked] | BanditError:
        """What one track reached, or the failure for which its caller should send it again."""
        tracked, failure = [], None
        for listener, result in results:
            if isinstance(result, Receipt) and result.arm:
                self._metrics.rewards[result.outcome].inc()
                tracked.append(Tracked(*listener, result))
            elif isinstance(result, _LASTING):
                tracked.append(Tracked(*listener, result))
            elif isinstance(result, BanditError):
                failure = failure if isinstance(result, errors.ExperimentNotFound) else result
        return failure or tracked

    async def link(self, unit: str, alias: str, experiments: Sequence[str]) -> int:
        """Returns how many experiments have the link."""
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
        served = await self._dispatcher.serve_parcels([Parcel(name, [link]) for name in names])
        results = [result for (result,) in served]
        ignored = () if experiments else (errors.ExperimentNotFound, errors.StateDamaged)
        for result in results:
            if isinstance(result, BanditError) and not isinstance(result, ignored):
                raise type(result)(*result.args)
        return results.count(True)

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


def _namesakes(event: str) -> list[Listener]:
    """The event read as "EXPERIMENT" or "EXPERIMENT/METRIC", if it has that form."""
    experiment, slash, metric = event.partition("/")
    with suppress(InvalidField):
        checks.check_name("event", experiment)
        return [Listener(experiment, metric)] if metric or not slash else []
    return []


def _parcel(
    to: Listener, event: str, tracks: Sequence[Track], batch: BatchId | None = None
) -> Parcel:
    """`event` is empty for a namesake. A batch's answers are remembered for each listener apart,
    since others may come or go before it is sent again."""
    reports = [
        Report("", t.unit, t.value, "", to.metric, t.event_id, t.age_ms, event) for t in tracks
    ]
    return Parcel(to.experiment, reports, batch and replace(batch, part=f"\n{to.metric}\n{event}"))


def _check_id(field: str, id_: str) -> None:
    if not id_:
        raise InvalidField(f"{field} is empty; send an id, such as the user's")
    checks.check_size(field, id_, limits.MAX_UNIT_BYTES)


def _check_track(track: Track) -> None:
    """Before the fan-out, so that a bad track is refused even if nothing listens."""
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
