"""A snapshot's tallies, added up: over all decisions, the randomised ones, or each stretch."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from banditd_service.domain.history import Cells, Snapshot, Tallies
from banditd_service.domain.rewards import Rewards
from banditd_service.stats.arrays import Floats, Ints, Mask, Numbers, sum_by
from banditd_service.stats.audit.intervals import Evidence

# Unsettled decisions are compared, and tested for drift, once this share of them has a reward.
# Otherwise prompt rewards would wait for a whole window.
NEARLY_COMPLETE = 0.99
# Where only conversions are reported, a few decisions may all have a reward by luck, and counting
# those early would count only luck. So they wait, unless nearly all recent decisions have one.
_FEW_DECISIONS, _USUALLY_REPORTED = 100, 0.9

_ALL = slice(None)


def active_arms(snapshot: Snapshot) -> Mask:
    return np.array([not arm.retired for arm in snapshot.experiment.arms])


def fewest_to_count_early(unsettled: float, reported: float) -> int:
    """The fewest decisions that may count before they settle, given how many have a reward."""
    return 1 if reported >= _USUALLY_REPORTED * unsettled else _FEW_DECISIONS


def scaled_total(
    rewards: Rewards, reward_sum: Floats, reported: Numbers, expired: Numbers
) -> Floats:
    """The scaled sum of the reported rewards and of the defaults of the expired decisions."""
    total = reward_sum - reported * rewards.offset + expired * (rewards.default - rewards.offset)
    return total / rewards.scale


def final_cells(snapshot: Snapshot, number: int = 0) -> Cells:
    """A measure's cells, rewritten so that each decision is final, pending or worth the default.

    A sum is pending until it settles. A missing report that is to be ignored is no pull by then.
    """
    cells, measure = snapshot.cells_of(number), snapshot.experiment.measures[number]
    settled, tallies = snapshot.settled[cells.bucket], cells.tallies
    if measure.is_sum:
        tallies = Tallies(
            tallies.pulls, tallies.observations * settled, tallies.reward_sum * settled
        )
        cells = replace(cells, squares=cells.squares * settled)
    if measure.ignore_missing:
        tallies = replace(tallies, pulls=np.where(settled, tallies.observations, tallies.pulls))
    return replace(cells, tallies=tallies)


def costed(snapshot: Snapshot) -> Snapshot:
    """As if only the decisions that regret and gain cover had been made."""
    return _with_only(snapshot, snapshot.is_costed)


def of_arms(snapshot: Snapshot) -> Snapshot:
    """The decisions that say how good an arm is for everybody.

    A policy that personalises chooses who gets each arm, so under it only uniform decisions do.
    """
    return _with_only(snapshot, snapshot.cells.uniform) if snapshot.personalises else snapshot


def _with_only(snapshot: Snapshot, is_kept: Mask) -> Snapshot:
    cells = only(snapshot.cells, is_kept)
    return replace(snapshot, cells=cells, totals=by_arm(snapshot, cells))


def only(cells: Cells, is_kept: Mask) -> Cells:
    """The same rows, with those that are not kept set to zero."""
    kept = Tallies(*(column * is_kept for column in cells.tallies.columns))
    return replace(cells, tallies=kept, squares=cells.squares * is_kept)


def expired(snapshot: Snapshot) -> Ints:
    """How many of each arm's decisions have settled without a reward."""
    settled = by_arm(snapshot, snapshot.cells, snapshot.settled[snapshot.cells.bucket])
    missing: Ints = settled.pulls - settled.observations
    return missing


def all_decisions(snapshot: Snapshot) -> Evidence:
    cells, measure = final_cells(snapshot), snapshot.experiment.measures[0]
    every = by_arm(snapshot, cells) if measure.is_sum or measure.ignore_missing else snapshot.totals
    return _evidence(
        measure.rewards, every, by_arm(snapshot, cells, snapshot.settled[cells.bucket])
    )


def randomized_decisions(snapshot: Snapshot) -> Evidence:
    """The uniform decisions since an arm was last added: time has treated all arms alike there."""
    changes, cells = snapshot.experiment.arm_changes, final_cells(snapshot)
    since = max((place + 1 for place, change in enumerate(changes) if change.active), default=0)
    recent = np.array([bucket.stretch >= since for bucket in snapshot.buckets], dtype=bool)
    rows = cells.uniform & recent[cells.bucket]
    settled = rows & snapshot.settled[cells.bucket]
    return _evidence(
        snapshot.experiment.rewards, by_arm(snapshot, cells, rows), by_arm(snapshot, cells, settled)
    )


def by_arm(snapshot: Snapshot, cells: Cells, rows: Mask | slice = _ALL) -> Tallies:
    arm, tallies = cells.arm[rows], cells.tallies
    arms = len(snapshot.experiment.arms)
    return Tallies(
        sum_by(arm, tallies.pulls[rows], arms).astype(np.int64),
        sum_by(arm, tallies.observations[rows], arms).astype(np.int64),
        sum_by(arm, tallies.reward_sum[rows], arms),
    )


def _evidence(rewards: Rewards, every: Tallies, settled: Tallies) -> Evidence:
    missing = settled.pulls - settled.observations
    # Cells are read a moment apart, so a reward may be seen before its pull is.
    pulls = np.maximum(every.pulls, every.observations + missing).astype(np.float64)
    return Evidence(
        pulls=pulls,
        pending=pulls - every.observations - missing,
        total=scaled_total(rewards, every.reward_sum, every.observations, missing),
        settled_pulls=settled.pulls.astype(np.float64),
        settled_total=scaled_total(rewards, settled.reward_sum, settled.observations, missing),
    )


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
