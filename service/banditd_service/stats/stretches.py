"""A history bucket by bucket, with the arms that were active, in memory linear in the arms."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from banditd_service.domain.history import Snapshot
from banditd_service.stats.arrays import Floats, Ints, sum_by
from banditd_service.stats.evidence import active_arms


@dataclass(frozen=True, slots=True)
class Stretch:
    """A time with a fixed set of active arms, from its start to the end of one bucket."""

    bucket: int
    complete: bool  # no later bucket belongs to this stretch
    arms: Ints  # the active ones
    pulls: Floats  # of each of `arms`


def stretches(snapshot: Snapshot, also_after: Collection[int] = ()) -> Iterator[Stretch]:
    """Each stretch that had decisions, oldest first, and part-way after the buckets named."""
    buckets, cells = snapshot.buckets, snapshot.cells
    changes = snapshot.experiment.arm_changes
    active = active_arms(snapshot)
    for change in reversed(changes):
        active[change.arm] = not change.active

    order = np.argsort(cells.bucket, kind="stable")
    arm, pulls = cells.arm[order], cells.tallies.pulls[order]
    ends = np.searchsorted(cells.bucket[order], np.arange(len(buckets)), side="right")

    applied = start = 0
    for place, bucket in enumerate(buckets):
        last = place + 1 == len(buckets)
        complete = last or buckets[place + 1].stretch != bucket.stretch
        if not complete and place not in also_after:
            continue
        for change in changes[applied : bucket.stretch]:
            active[change.arm] = change.active
        applied = bucket.stretch
        if last:  # its cells may be ahead of the totals, which are exact
            so_far = snapshot.totals.pulls - sum_by(arm[:start], pulls[:start], len(active))
        else:
            rows = slice(start, ends[place])
            so_far = sum_by(arm[rows], pulls[rows], len(active))
        arms = np.flatnonzero(active)
        yield Stretch(place, complete, arms, so_far[arms])
        if complete:
            start = ends[place]
