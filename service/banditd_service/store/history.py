"""Reading what an audit needs: an experiment's totals, its buckets of time, and any twin.

Parsing is heavy work. So a reader gives a function that does it, which holds Redis's replies
and is cheap to pickle.
"""

import asyncio
import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from banditd_service.domain import errors
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Cells, Outline, Snapshot, Tallies, UnitReports
from banditd_service.stats.arrays import Mask
from banditd_service.store import records
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.codec import whole
from banditd_service.store.damage import damaged, reading
from banditd_service.store.lua import script
from banditd_service.store.model import StoredModel, read_model
from banditd_service.store.records import KINDS, LATE_PART, TAKEN_BACK, Table
from banditd_service.store.registry import Registry
from banditd_service.store.scripts import Scripts

_CELLS_PER_PAGE = 2000
# A merge between two pages spoils a reading, and merges of thousands of arms go on for seconds.
_MOST_TRIES, _PAUSE_SECONDS = 20, 0.05  # the pause grows with each try

_LATEST_NOTES = 4  # rounds double between notes, so at most an eighth come before these
_NOTES_AT_ONCE = 100
_SAME_TIME_MS = 60_000


async def read_outline(stored: StoredExperiment) -> Callable[[], Outline]:
    return partial(_outline, stored.experiment, await stored.run(script("read"), ("outline",)))


async def read_snapshot(stored: StoredExperiment) -> Callable[[], Snapshot]:
    """Reads in pages, so that no script call is long however many arms there are."""
    experiment, lua = stored.experiment, script("read")
    sizes = _CELLS_PER_PAGE, len(experiment.arms)
    fields = ["known_units", "unknown_units", "lowest_share", "missing_ids"]
    fields += "changes", "folded", "steered_at"
    for number in range(len(experiment.measures)):
        fields += f"late:{number}" if number else "late", f"replaced:{number}"
    for tries in range(_MOST_TRIES):
        cursor, page, merges, head = await stored.run(lua, ("history", 0, *sizes, *fields))
        pages, merges_now = [page], merges
        while cursor != "0" and merges_now == merges:
            cursor, page, merges_now, _ = await stored.run(lua, ("history", cursor, *sizes))
            pages.append(page)
        if merges_now == merges:
            model = await read_model(stored) if experiment.has_memory else None
            return partial(_snapshot, experiment, head, pages, model)
        await asyncio.sleep(tries * _PAUSE_SECONDS)
    raise errors.ConcurrentChange(
        "the experiment's history kept being compacted while read; ask again"
    )


def _snapshot(
    experiment: Experiment, head: Any, pages: list[str], model: StoredModel | None
) -> Snapshot:
    outline, counts, extras, fields = head
    known, unknown, lowest_share, missing_ids, changes, folded, steered_at, *by_measure = fields
    shape, arms = _outline(experiment, outline), len(experiment.arms)
    with reading(experiment.name, "cells"):
        tables = list(map(records.read_cells, pages))
    with reading(experiment.name, "counts"):
        totals = _tallies(records.read_counts(counts).reshape(arms, 4)[:, 1:])
    cells = _cells(np.concatenate(tables), shape)
    with reading(experiment.name, "meta"):
        late, replaced = (tuple(int(each or 0) for each in by_measure[at::2]) for at in (0, 1))
        snapshot = Snapshot(
            **{each.name: getattr(shape, each.name) for each in dataclasses.fields(shape)},
            **cells,
            totals=totals,
            extras=records.read_extras(experiment, extras),
            folded=records.read_folded(experiment, folded),
            late_rewards=late[0],
            late_metrics=late[1:],
            replaced=replaced,
            unit_reports=UnitReports(int(known or 0), int(unknown or 0)),
            lowest_traffic_share=min(float(lowest_share or 1), experiment.traffic_share),
            missing_ids=int(missing_ids or 0),
            changes=records.read_changes(changes),
            steered_at=int(steered_at or 0),
        )
    return model.added_to(snapshot) if model else snapshot


def _outline(experiment: Experiment, reply: Any) -> Outline:
    now_ms, last_round, other_events, members, splits = reply
    folded_before, edits, metric_starts, reshared_at, era_ends = splits
    with reading(experiment.name, "buckets"):
        buckets = records.read_buckets(members)
    with reading(experiment.name, "meta"):
        return Outline(
            experiment=experiment,
            now_ms=now_ms,
            last_round=last_round,
            events=last_round + other_events,
            buckets=buckets,
            folded_before=int(folded_before or 0),
            edits=records.read_rounds(range(1, len(experiment.arms) + 1), edits),
            metric_starts=records.read_rounds(range(len(experiment.measures)), metric_starts),
            reshared_at=int(reshared_at or 0),
            era_ends=tuple(map(whole, (era_ends or "").split())),
        )


def _tallies(table: Table) -> Tallies:
    return Tallies(table[:, 0].astype(np.int64), table[:, 1].astype(np.int64), table[:, 2])


def _cells(table: Table, outline: Outline) -> dict[str, Any]:
    """The stored cells, placed in the outline's buckets, as the fields of a Snapshot."""
    experiment = outline.experiment
    arms, measures = len(experiment.arms), len(experiment.measures)
    # Not the placeholder, nor a bucket opened since the first page.
    table = table[(table[:, 0] >= 1) & (table[:, 0] <= outline.last_round)]
    first_round, arm, kind = table[:, :3].astype(np.int64).T
    starts = outline.first_rounds
    bucket = np.searchsorted(starts, first_round, side="right") - 1
    layers = [*range(measures), LATE_PART, TAKEN_BACK]
    if ((arm < 1) | (arm > arms) | (bucket < 0) | ~np.isin(kind // KINDS, layers)).any():
        raise damaged(experiment.name, "a cell has no arm, no bucket or no metric")

    # A scan may return a field twice. Half-way through a merge, two fields make one cell.
    place = np.unique(first_round, return_inverse=True)[1] * arms + arm
    _, rows = np.unique(place * KINDS * (TAKEN_BACK + 1) + kind, return_index=True)
    measure, kind = np.divmod(kind[rows], KINDS)
    keys, row = np.unique((bucket[rows] * arms + arm[rows] - 1) * KINDS + kind, return_inverse=True)
    sums = np.zeros((len(layers), len(keys), 4))
    np.add.at(sums, (np.searchsorted(layers, measure), row), table[rows, 3:])
    bucket, arm, kind = np.unravel_index(keys, (max(len(starts), 1), arms, KINDS))

    sums[measures, :, 0] = sums[0, :, 0]
    for number, metric in enumerate(experiment.metrics, 1):
        if not metric.per_reward:
            is_measured = starts[bucket] > outline.metric_starts.get(number, 0)
            sums[number, :, 0] = sums[0, :, 0] * is_measured

    def cells(layer: int, kept: Mask) -> Cells:
        own, (group, uniform) = sums[layer, kept], np.divmod(kind[kept], 2)
        return Cells(bucket[kept], arm[kept], uniform == 1, _tallies(own), own[:, 3], group)

    remain = np.asarray(sums[:-1, :, :2].any(axis=(0, 2)))  # not if all were cancelled
    return {
        "cells": cells(0, remain),
        "metric_cells": tuple(cells(number, remain) for number in range(1, measures)),
        "late_cells": cells(measures, remain) if sums[measures, :, 1:].any() else None,
        "cancelled_cells": cells(-1, sums[-1, :, 0] > 0) if sums[-1].any() else None,
    }


class _Note(NamedTuple):
    """A digest of an experiment's counts at one time. `find_twin` says what for."""

    began_ms: int  # the time of its first decision
    time_ms: int
    digest: int

    def agrees_with(self, other: "_Note") -> bool:
        earlier_ms, later_ms = sorted((self.time_ms, other.time_ms))
        both_ran = max(self.began_ms, other.began_ms) < earlier_ms
        return self.digest == other.digest and both_ran and later_ms - earlier_ms < _SAME_TIME_MS


# A search reads every experiment, so its result stands for as long as the notes do.
_found: WeakKeyDictionary[StoredExperiment, tuple[dict[str, _Note], str]] = WeakKeyDictionary()


async def find_twin(stored: StoredExperiment, rounds: int) -> str:
    """The name of an experiment that has been in step with this one, or "".

    Where no reward is outstanding and nothing is left to chance, a policy's choices follow from its
    counts. Two such experiments with the same counts give each shared visitor the same arm, so
    either one's effect shows in both. The serving script notes the counts of such an experiment
    each time that its rounds have doubled, and twins are those whose notes agree.
    """
    latest = (rounds - 1).bit_length()
    fields = [f"counts:{2**power}" for power in range(max(latest - _LATEST_NOTES, 0), latest)]
    if not (notes := await _read_notes(stored.scripts, stored.experiment.name, fields)):
        return ""
    if stored not in _found or _found[stored][0] != notes:
        _found[stored] = notes, await _search(stored, notes)
    return _found[stored][1]


async def _search(stored: StoredExperiment, notes: dict[str, _Note]) -> str:
    async for names in Registry(stored.scripts).pages(_NOTES_AT_ONCE):
        reads = (_read_notes(stored.scripts, name, list(notes)) for name in names)
        for name, theirs in zip(names, await asyncio.gather(*reads), strict=True):
            agrees = any(note.agrees_with(notes[field]) for field, note in theirs.items())
            if agrees and name != stored.experiment.name:
                return name
    return ""


async def _read_notes(scripts: Scripts, name: str, fields: list[str]) -> dict[str, _Note]:
    with suppress(errors.ExperimentNotFound, errors.FormatTooNew, errors.StateDamaged):
        began, *texts = await scripts.read_meta(name, "first_decision", *fields)
        with reading(name, "meta"):
            noted = zip(fields, texts, strict=True)
            return {at: _Note(int(began), *map(int, text.split())) for at, text in noted if text}
    return {}
