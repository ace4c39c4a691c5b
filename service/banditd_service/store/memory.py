"""Reading a model's memory, from the key `model`. Each value is a list of numbers in JSON.

    paces               SINCE,HALF_LIFE,ELAPSED for each of the latest half-lives
    squares             the sum of the squares of all scaled rewards
    ARM                 PULLS,OBSERVATIONS,SUM,PRIOR_WEIGHT; only once there has been a half-life
    everyone, SEGMENT   PULLS,SUM and then EXPECTED,SUM for each arm; only with segments

All but the first end in how many half-lives had elapsed when they were written.
"""

import json
from collections.abc import Iterable, Mapping

import numpy as np

from banditd_service.domain.experiment import Experiment
from banditd_service.domain.memory import EVERYONE, Memory, Pace, segment_row
from banditd_service.store.values import read_segment_name


def fields_of(experiment: Experiment, segments: Iterable[str]) -> list[str]:
    """The fields of `model` that a view needs, for a context with any of these segments."""
    arms = range(1, len(experiment.arms) + 1) if experiment.fades else ()
    return ["paces", "squares", "everyone", *map(str, arms), *segments]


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
            place = EVERYONE if name == "everyone" else segment_row(*read_segment_name(name))
            memory.segments[0, place, :, : len(sums) // 2] = sums.reshape(-1, 2).T
    return memory
