"""Reading what was counted for the values of contexts. Each value is a list of numbers in JSON.

value_pulls   SEGMENT → each arm's pulls
value_cells   SEGMENT ARM → END,PULLS,OBSERVATIONS,SUM,SQUARES for each slot of time
"""

import json
from collections.abc import Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from banditd_service import heavy
from banditd_service.domain import limits
from banditd_service.domain.segments import NUMBERS, OTHER, Segment
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.lua import script
from banditd_service.store.values import Values, segment_name

_FIELDS_PER_PAGE = 1000


_Counted = tuple[int, int, str, NDArray[np.int64]]  # a Segment without its cells


async def read_fields(
    stored: StoredExperiment, part: str, names: Sequence[str]
) -> list[str | None]:
    """Reads fields of one of the hashes, in pages, so that no script call is long."""
    found: list[str | None] = []
    for first in range(0, len(names), _FIELDS_PER_PAGE):
        page = names[first : first + _FIELDS_PER_PAGE]
        found += await stored.run(script("read"), ("fields", part, *page))
    return found


async def read_segments(stored: StoredExperiment) -> tuple[tuple[Segment, ...], tuple[str, ...]]:
    """Each attribute's commonest values, and the attributes with more than are told apart."""
    experiment = stored.experiment
    numbered = await stored.run(script("read"), ("values",))
    with stored.reading("values"):
        by_number = (await heavy.run(Values, experiment, numbered)).by_number
    known = [(at, n, value) for at, texts in enumerate(by_number) for n, value in texts.items()]
    pulls = await read_fields(stored, "value_pulls", [segment_name(*each[:2]) for each in known])
    with stored.reading("value_pulls"):
        counted = await heavy.run(_counted, known, pulls, len(experiment.arms))
    crowded = tuple(
        experiment.segment_by[at]
        for at, number, *_ in counted
        if number == OTHER and len(by_number[at]) == NUMBERS
    )

    cells_per_value = len(by_number) * len(experiment.arms)
    most = min(limits.MAX_VALUES_SHOWN, limits.MAX_SEGMENT_ARMS_SHOWN // cells_per_value)
    shown = [
        each
        for at in range(len(by_number))
        for each in islice((each for each in counted if each[0] == at), most)
    ]
    arms = range(1, len(experiment.arms) + 1)
    names = [f"{segment_name(*each[:2])} {arm}" for each in shown for arm in arms]
    cells = await read_fields(stored, "value_cells", names)
    with stored.reading("value_cells"):
        return await heavy.run(_with_cells, shown, cells), crowded


def _counted(
    known: Sequence[tuple[int, int, str]], texts: Sequence[str | None], arms: int
) -> list[_Counted]:
    """The known values that have any pulls, the commonest first."""
    table = np.zeros((len(known), arms), dtype=np.int64)
    for row, text in zip(table, texts, strict=True):
        pulls = json.loads(text or "[]")
        row[: len(pulls)] = pulls
    counted = [(*each, row) for each, row in zip(known, table, strict=True) if row.any()]
    return sorted(counted, key=lambda each: (-each[3].sum(), each[2]))


def _with_cells(shown: Sequence[_Counted], texts: Sequence[str | None]) -> tuple[Segment, ...]:
    segments, cells = [], iter(texts)
    for attribute, number, value, pulls in shown:
        own = [np.reshape(json.loads(text or "[]"), (-1, 5)) for text in islice(cells, len(pulls))]
        slots = np.concatenate(own).astype(np.float64)
        if not np.isfinite(slots).all():
            raise ValueError(value)
        ends, slot = np.unique(slots[:, 0].astype(np.int64), return_inverse=True)
        uniform = np.zeros((len(ends), len(pulls), 4))
        uniform[slot, np.repeat(np.arange(len(pulls)), list(map(len, own)))] = slots[:, 1:]
        segments.append(Segment(attribute, number, value, pulls, ends, uniform))
    return tuple(segments)
