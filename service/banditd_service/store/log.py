"""Reading the log.

A cursor is an event's position and its time, because after a failover another event may have the
same position.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from banditd_service import heavy
from banditd_service.domain.errors import CursorExpired, InvalidField, quote
from banditd_service.domain.events import ArmCounts, Checkpoint, Counts, Event, MetricCounts, Totals
from banditd_service.stats.verification import handover
from banditd_service.store import codec, memory, records
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.lua import script
from banditd_service.store.records import Position
from banditd_service.store.values import Values

_ENTRIES_PER_PAGE = 100
_CURSOR = re.compile("[0-9a-f]{8}-([0-9]{1,18}-[0-9]{1,18})-[0-9]{1,18}")


async def read_ends(stored: StoredExperiment) -> tuple[Event, Event]:
    """The checkpoint and the totals, at one instant."""
    args = ("ends", len(stored.experiment.arms))
    now_ms, start, end, numbered, origin = await stored.run(script("read"), args)
    values = await _values(stored, numbered)
    first = handover.steering_of(codec.decode_origin(stored.experiment.name, origin))
    if "\n" not in end:  # no steering and no memory: the definition says all
        first = {}
    with stored.reading("checkpoints"):
        totals = _counts(stored, Totals, end, values, first)
        checkpoint = _counts(stored, Checkpoint, start, values, first)
    return checkpoint, totals._replace(time_ms=now_ms)


async def read_page(stored: StoredExperiment, after: str, last: str) -> Iterator[Event]:
    """Some of the events between two cursors, decoded as they are asked for."""
    position = _position_of(after)
    args = ("log", str(position), str(_position_of(last)), _ENTRIES_PER_PAGE)
    start, entries, numbered = await stored.run(script("read"), args)
    with stored.reading("meta"):
        start_ms, start_position, _ = records.read_mark(start)
    events = _events_from(stored, await _values(stored, numbered), position, entries)
    if after == _cursor(stored, start_position, start_ms):
        return (event for event in events if event.cursor != after)
    if position > start_position and any(event.cursor == after for event in islice(events, 1)):
        return events
    raise CursorExpired(
        f"the log does not hold the cursor {quote(after)}: it was trimmed, lost in a failover, or "
        "is another experiment's; export again from the start"
    )


async def _values(stored: StoredExperiment, numbered: list[str]) -> Values:
    with stored.reading("values"):
        if not numbered:
            return Values(stored.experiment, numbered)
        return await heavy.run(Values, stored.experiment, numbered)


def _events_from(
    stored: StoredExperiment, values: Values, first: Position, entries: Any
) -> Iterator[Event]:
    with stored.reading("log"):
        for entry_id, (_, text) in entries:
            end = Position.read(entry_id)
            for at, time_ms, body in records.read_entry(
                stored.experiment, stored.signer, values, end, text
            ):
                if at >= first:
                    yield Event(_cursor(stored, at, time_ms), time_ms, body)


def _cursor(stored: StoredExperiment, position: Position, time_ms: int) -> str:
    return f"{stored.signer.incarnation}-{position}-{time_ms}"


def _position_of(cursor: str) -> Position:
    if found := _CURSOR.fullmatch(cursor):
        return Position.read(found[1])
    raise InvalidField(f"after is {quote(cursor)}; pass an event's cursor, unchanged")


def _counts(
    stored: StoredExperiment,
    kind: type[Counts],
    checkpoint: str,
    values: Values,
    first: handover.Handover,
) -> Event:
    """`first` is the steering that the experiment was created with."""
    time_ms, position, state = records.read_mark(checkpoint)
    counts, text, steering, rows_of_model = records.split_checkpoint(state)
    experiment, extras = stored.experiment, records.read_extras(stored.experiment, text)

    def arm_counts(
        arm: int, active: float, pulls: float, reports: float, total: float
    ) -> ArmCounts:
        clipped, *of_metrics = extras.clipped[:, arm].tolist()
        figures = zip(extras.observations[:, arm], extras.sums[:, arm], of_metrics, strict=True)
        metrics = tuple(
            MetricCounts(metric.name, int(observations), float(its_sum), its_clipped)
            for metric, (observations, its_sum, its_clipped) in zip(
                experiment.metrics, figures, strict=True
            )
            if observations
        )
        record = experiment.arms[arm].name, not active, int(pulls), int(reports), total
        return ArmCounts(*record, int(extras.cancelled[arm]), clipped, metrics)

    # A checkpoint may be older than the latest arms.
    rows = enumerate(records.read_counts(counts).tolist())
    arms = tuple(arm_counts(arm, *row) for arm, row in rows)
    model = json.loads(steering) if steering else first
    if model and (then := handover.steered(experiment, model)).has_memory:
        words = rows_of_model.split()
        read = memory.read_memory(then, dict(zip(words[::2], words[1::2], strict=True)), time_ms)
        model = model | handover.packed(read, values.by_number) | {"time_ms": time_ms}
    body = kind(position.rounds, arms, handover.write(model) if model else "")
    return Event(_cursor(stored, position, time_ms), time_ms, body)
