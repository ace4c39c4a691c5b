"""The calls that name a person and no experiment.

An id's hash is keyed by experiment and lies in that one's slot, so these fan out. Each is atomic
for one experiment, and safe to repeat as a whole.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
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
        served = await self._dispatcher.serve_parcels([_parcel(to, [track]) for to in listeners])
        if isinstance(tracked := self._outcome(listeners, [r for (r,) in served]), BanditError):
            raise type(tracked)(*tracked.args)
        return tracked

    async def serve_batch(self, batch: Batch, tracks: Sequence[Track]) -> list[list[Any]]:
        """As the dispatcher's, but the first list has a result for each track."""
        outcomes: list[Any] = list(map(_refusal_of, tracks))
        places: dict[str, list[int]] = defaultdict(list)  # by event
        for place, track in enumerate(tracks):
            if not outcomes[place]:
                places[track.event].append(place)
        listeners = await self._registry.listeners(places)
        batch.size += sum(len(listeners[event]) * len(own) for event, own in places.items())
        check_batch_size(batch.size, ", with each reward and metric that its tracks reach")
        batch.tracked = [
            _parcel(to, [tracks[place] for place in own], batch.id)
            for event, own in places.items()
            for to in listeners[event]
        ]
        by_parcel, *others = await self._dispatcher.serve_batch(batch)
        unread = iter(by_parcel)
        for event, own in places.items():
            by_listener = list(islice(unread, len(listeners[event])))
            for place, *results in zip(own, *by_listener, strict=True):
                outcomes[place] = self._outcome(listeners[event], results)
        for failure in (each for each in outcomes if isinstance(each, BanditError)):
            self._metrics.batch_item_errors.labels(failure.code).inc()
        return [outcomes, *others]

    def _outcome(
        self, listeners: Sequence[Listener], results: Sequence[Result]
    ) -> list[Tracked] | BanditError:
        """Of one track."""
        tracked, failure = [], None
        for listener, result in zip(listeners, results, strict=True):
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
        served = await self._dispatcher.serve_parcels([Parcel(name, [link]) for name in names])
        results = [result for (result,) in served]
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


def _parcel(to: Listener, tracks: Sequence[Track], batch: BatchId | None = None) -> Parcel:
    """A batch's answers are remembered for each listener apart, since others may come or go before
    it is sent again."""
    reports = [
        Report("", t.unit, t.value, "", to.metric, t.event_id, t.age_ms, t.event) for t in tracks
    ]
    return Parcel(to.experiment, reports, batch and replace(batch, part=f"\n{to.metric}"))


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
