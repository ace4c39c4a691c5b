"""Reading what a model remembers, and what was counted for the values of contexts.

    values        ATTRIBUTE VALUE → its number, where VALUE is as in a CONTEXT
                  ATTRIBUTE, which counts from 1 → how many values it has
    value_pulls   SEGMENT → each arm's pulls
    value_cells   SEGMENT ARM → END,PULLS,OBSERVATIONS,SUM,SQUARES for each slot of time
                  SEGMENT ARM ERA → the same for each era after the first, from 1
    model         paces → SINCE,HALF_LIFE,ELAPSED for each of the latest half-lives
                  squares → the sum of the squares of all scaled rewards
                  ARM → PULLS,OBSERVATIONS,SUM,PRIOR_WEIGHT; only once there has been a half-life
                  everyone, SEGMENT → PULLS,SUM, then EXPECTED,SUM for each arm; only with segments

A SEGMENT is ATTRIBUTE/NUMBER, the number in two hex digits. But for `values`, each field holds a
list of numbers in JSON. In `model`, all but `paces` end in how many half-lives had elapsed when
they were written.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from banditd_service import heavy
from banditd_service.domain import limits
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Segment, Snapshot
from banditd_service.domain.memory import (
    EVERYONE,
    NUMBERS,
    OTHER,
    RESERVED,
    Memory,
    Pace,
    segment_row,
)
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.damage import reading
from banditd_service.store.lua import script

_FIELDS_PER_PAGE = 1000

_Counted = tuple[int, int, str, NDArray[np.int64]]  # a Segment without its cells


class Values:
    def __init__(self, experiment: Experiment, stored: Sequence[str]) -> None:
        """From the hash's fields and values. To be called while `reading`."""
        self._attributes = experiment.segment_by
        self.by_number = [{n: text for text, n in RESERVED.items()} for _ in self._attributes]
        for field, number in zip(stored[::2], stored[1::2], strict=True):
            attribute, _, value = field.partition(" ")
            if value:
                self.by_number[int(attribute) - 1][int(number)] = unquote(value)

    def context(self, numbers: bytes) -> dict[str, str]:
        parts = zip(self._attributes, self.by_number, numbers, strict=True)
        return {attribute: texts[number] for attribute, texts, number in parts}


class _Commonest(NamedTuple):
    """Each attribute's commonest values. Snapshot describes the other two."""

    shown: Sequence[_Counted] = ()
    crowded: tuple[str, ...] = ()
    left_out: tuple[int, ...] = ()


class StoredModel(NamedTuple):
    """The model's part of a snapshot, as Redis holds it."""

    rows: Mapping[str, str | None]
    commonest: _Commonest
    cells: Sequence[str | None]  # for each of those, each era and each arm

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        experiment, (shown, crowded, left_out) = snapshot.experiment, self.commonest
        with reading(experiment.name, "value_cells"):
            segments = _with_cells(shown, self.cells)
        with reading(experiment.name, "model"):
            memory = read_memory(experiment, self.rows, snapshot.now_ms)
        return replace(
            snapshot, memory=memory, segments=segments, crowded=crowded, values_left_out=left_out
        )


async def read_model(stored: StoredExperiment) -> StoredModel:
    """Of the segments, it reads only each attribute's commonest."""
    experiment = stored.experiment
    commonest = await _read_commonest(stored) if experiment.segment_by else _Commonest()
    segments = [_segment_name(*each[:2]) for each in commonest.shown]
    arms = range(1, len(experiment.arms) + 1)
    (starts,) = await _read_fields(stored, "meta", ["cells_since"]) if segments else [None]
    eras = ["", *(f" {era}" for era in range(1, len((starts or "").split())))]
    names = [f"{segment} {arm}{era}" for segment in segments for era in eras for arm in arms]
    cells = await _read_fields(stored, "value_cells", names)
    names = ["paces", "squares", "everyone", *map(str, arms if experiment.fades else ()), *segments]
    rows = dict(zip(names, await _read_fields(stored, "model", names), strict=True))
    return StoredModel(rows, commonest, cells)


def read_memory(experiment: Experiment, stored: Mapping[str, str | None], at_ms: int) -> Memory:
    """The stored memory, faded to that time. To be called while `reading`."""
    memory = Memory.empty(experiment, (1, len(experiment.arms)))
    rows = {
        name: np.array(json.loads(text), dtype=np.float64)
        for name, text in stored.items()
        if text and name != "-"
    }
    if "paces" in rows:
        paces = rows.pop("paces").reshape(-1, 3).tolist()
        memory.paces = [Pace(int(since), int(life), before) for since, life, before in paces]
    memory.rebase(at_ms)
    for name, row in rows.items():
        if not np.isfinite(row).all():
            raise ValueError(name)
        sums = row[:-1] * 2 ** min(row[-1] - memory.unit_at, 0)
        if name == "squares":
            memory.squares[0] = sums
        elif name.isdigit():
            memory.arms[0, :, int(name) - 1] = sums
        else:
            place = EVERYONE if name == "everyone" else segment_row(*_read_segment_name(name))
            memory.segments[0, place, :, : len(sums) // 2] = sums.reshape(-1, 2).T
    return memory


async def _read_fields(
    stored: StoredExperiment, part: str, names: Sequence[str]
) -> list[str | None]:
    """Reads fields of one of the hashes, in pages, so that no script call is long."""
    found: list[str | None] = []
    for first in range(0, len(names), _FIELDS_PER_PAGE):
        page = names[first : first + _FIELDS_PER_PAGE]
        found += await stored.run(script("read"), ("fields", part, *page))
    return found


async def _read_commonest(stored: StoredExperiment) -> _Commonest:
    numbered = await stored.run(script("read"), ("values",))
    with stored.reading("values"):
        by_number = Values(stored.experiment, numbered).by_number
    known = [(at, n, value) for at, texts in enumerate(by_number) for n, value in texts.items()]
    pulls = await _read_fields(stored, "value_pulls", [_segment_name(*each[:2]) for each in known])
    return await heavy.run(_commonest, stored.experiment, known, pulls)


def _commonest(
    experiment: Experiment, known: Sequence[tuple[int, int, str]], texts: Sequence[str | None]
) -> _Commonest:
    table = np.zeros((len(known), len(experiment.arms)), dtype=np.int64)
    with reading(experiment.name, "value_pulls"):
        for row, text in zip(table, texts, strict=True):
            pulls = json.loads(text or "[]")
            row[: len(pulls)] = pulls
    cells_per_value = len(experiment.segment_by) * len(experiment.arms)
    most = min(limits.MAX_VALUES_SHOWN, limits.MAX_SEGMENT_ARMS_SHOWN // cells_per_value)
    shown, crowded, left_out = [], [], []
    for at, attribute in enumerate(experiment.segment_by):
        own = [(*each, row) for each, row in zip(known, table, strict=True) if each[0] == at]
        counted = [each for each in own if each[3].any()]
        shown += sorted(counted, key=lambda each: (-each[3].sum(), each[2]))[:most]
        left_out.append(max(len(counted) - most, 0))
        if len(own) == NUMBERS and any(each[1] == OTHER for each in counted):
            crowded.append(attribute)
    return _Commonest(shown, tuple(crowded), tuple(left_out))


def _with_cells(shown: Sequence[_Counted], texts: Sequence[str | None]) -> tuple[Segment, ...]:
    segments, cells = [], iter(texts)
    for attribute, number, value, pulls in shown:
        stored = islice(cells, len(texts) // len(shown))
        own = [np.reshape(json.loads(text or "[]"), (-1, 5)) for text in stored]
        slots = np.concatenate(own).astype(np.float64)
        if not np.isfinite(slots).all():
            raise ValueError(value)
        era, arm = np.divmod(np.repeat(np.arange(len(own)), list(map(len, own))), len(pulls))
        keys, slot = np.unique(slots[:, 0].astype(np.int64) * len(own) + era, return_inverse=True)
        uniform = np.zeros((len(keys), len(pulls), 4))
        uniform[slot, arm] = slots[:, 1:]
        ends, eras = np.divmod(keys, len(own))
        segments.append(Segment(attribute, number, value, pulls, ends, eras, uniform))
    return tuple(segments)


def _segment_name(attribute: int, number: int) -> str:
    return f"{attribute + 1}/{number:02x}"


def _read_segment_name(name: str) -> tuple[int, int]:
    attribute, number = name.split("/")
    return int(attribute) - 1, int(number, 16)
