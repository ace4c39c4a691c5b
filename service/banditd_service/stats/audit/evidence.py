"""Which of a snapshot's decisions count, with what worth, and their totals for each arm.

A decision is *ripe* once it has settled or is a day old. It then counts with its rewards so far.
"""

from dataclasses import replace

import numpy as np

from banditd_service.domain.experiment import WinnerBasis
from banditd_service.domain.history import FIRST_HOUR_MS, Cells, Snapshot, Tallies, ripe_ms
from banditd_service.domain.rewards import Rewards
from banditd_service.stats.arrays import Floats, Ints, Mask, Numbers, sum_by
from banditd_service.stats.audit.intervals import Evidence

# Decisions count before they are ripe once this share of them has a reward. Otherwise prompt
# rewards would wait for a day.
_NEARLY_COMPLETE = 0.99
# Where only conversions are reported, a few decisions may all have a reward by luck, and counting
# those early would count only luck. So they wait, unless nearly all recent decisions have one.
_FEW_DECISIONS, _USUALLY_REPORTED = 100, 0.9

_ALL = slice(None)


def active_arms(snapshot: Snapshot, stretch: int | None = None) -> Mask:
    """Now, or in an earlier stretch."""
    active = np.zeros(len(snapshot.experiment.arms), dtype=bool)
    active[list(snapshot.experiment.active_arms)] = True
    for change in reversed(() if stretch is None else snapshot.experiment.arm_changes[stretch:]):
        active[change.arm] = not change.active
    return active


def is_boundless(snapshot: Snapshot) -> bool:
    """Whether the arms have no intervals of their own.

    With sigma, a default in place of a reward is not sub-Gaussian noise around the mean.
    """
    has_defaults = snapshot.experiment.sigma and not snapshot.experiment.ignore_missing
    return bool(has_defaults and unrewarded(snapshot, snapshot.ripe).any())


def may_count_early(made: Numbers, reported: Numbers, overall: tuple[float, float]) -> Mask:
    """Whether runs of decisions have nearly all their reports. `overall` is the same two counts."""
    fewest = 1 if overall[1] >= _USUALLY_REPORTED * overall[0] else _FEW_DECISIONS
    return (made >= fewest) & (reported >= _NEARLY_COMPLETE * made)


def nearly_complete(snapshot: Snapshot, number: int, is_done: Mask) -> Mask:
    """For each bucket, whether it is done, or its period has nearly all reports up to there."""
    cells, is_done = snapshot.cells_of(number), is_done.copy()
    if may_grow(snapshot, number):
        return is_done
    columns = cells.tallies.pulls, cells.tallies.observations
    counts = np.array([sum_by(cells.bucket, each, len(is_done)) * ~is_done for each in columns])
    first = np.array([each.start for each in snapshot.periods], np.int64)[snapshot.period_of]
    running = counts.cumsum(axis=1)
    made, reported = running - (running - counts)[:, first]  # since the period began
    for last in np.flatnonzero(may_count_early(made, reported, counts.sum(axis=1))):
        is_done[first[last] : last + 1] = True
    return is_done


def may_grow(snapshot: Snapshot, number: int = 0) -> bool:
    """Whether a decision that has a report of this measure may well get another that counts."""
    measure = snapshot.experiment.measures[number]
    return measure.is_sum or measure.per_reward or any(snapshot.replaced[number : number + 1])


def clipped(snapshot: Snapshot, number: int) -> Ints:
    """By arm, the reports that the range cut. Whether an event happened loses nothing by that."""
    measure, counts = snapshot.experiment.measures[number], snapshot.extras.clipped[number]
    is_yes_or_no = measure.event and measure.rewards.support == (0, 1)
    return np.zeros_like(counts) if is_yes_or_no else np.asarray(counts)


def scaled_total(
    rewards: Rewards, reward_sum: Floats, reported: Numbers, missing: Numbers
) -> Floats:
    """The scaled sum of the reported rewards, and of the default for those that are missing."""
    total = reward_sum - reported * rewards.offset + missing * (rewards.default - rewards.offset)
    return total / rewards.scale


def final_cells(snapshot: Snapshot, number: int = 0) -> Cells:
    """A measure's cells, rewritten so that each decision is final, pending or worth the default.

    One that may grow is pending until it is ripe. One that is to be ignored is no pull by then.
    """
    cells, measure = snapshot.cells_of(number), snapshot.experiment.measures[number]
    ripe, tallies = snapshot.ripe[cells.bucket], cells.tallies
    if may_grow(snapshot, number):
        tallies = Tallies(tallies.pulls, tallies.observations * ripe, tallies.reward_sum * ripe)
        cells = replace(cells, squares=cells.squares * ripe)
    if measure.ignore_missing:
        tallies = tallies._replace(pulls=np.where(ripe, tallies.observations, tallies.pulls))
    return replace(cells, tallies=tallies)


def first_hour(snapshot: Snapshot) -> Snapshot:
    """For comparing one time with another, where older decisions have had longer to earn.

    Its cells are as if the window had been an hour.
    """
    experiment, cells, late = snapshot.experiment, snapshot.cells, snapshot.late_cells
    is_timeless = experiment.ignore_missing and not may_grow(snapshot)
    if is_timeless or ripe_ms(experiment) == experiment.reward_window_ms:
        return snapshot
    if late:
        (pulls, observations, sums), (_, firsts, parts) = cells.tallies, late.tallies
        default = experiment.rewards.default
        # A decision whose first report came late goes back to being unreported.
        reported = np.maximum(observations - firsts, 0)
        early = Tallies(pulls, reported, sums - parts - firsts * default)
        squares = cells.squares - late.squares - 2 * default * parts - firsts * default**2
        cells = replace(cells, tallies=early, squares=squares)
    experiment = replace(experiment, reward_window_ms=FIRST_HOUR_MS)
    early_snapshot = replace(snapshot, experiment=experiment, cells=cells)
    # It has the same periods, which are slow to find, so it shares that cached property.
    vars(early_snapshot)["periods"] = snapshot.periods
    return early_snapshot


def of_everybody(snapshot: Snapshot) -> Snapshot:
    """The decisions that say how good an arm is for everybody.

    A policy that personalises chooses who gets each arm, so under it only uniform decisions do.
    """
    return with_only(snapshot, snapshot.cells.uniform) if snapshot.personalises else snapshot


def of_arms(snapshot: Snapshot) -> Snapshot:
    """Those of the latest era that has any, so that the arms' means may be compared."""
    eras = snapshot.eras[snapshot.cells.bucket]
    return with_only(of_everybody(snapshot), eras == eras.max(initial=0))


def on_basis(snapshot: Snapshot) -> Snapshot:
    """The decisions whose totals may name a winner, which are all of the present era.

    Uniform ones count since an arm was last added: time has treated all arms alike there.
    """
    changes, cells = snapshot.experiment.arm_changes, snapshot.cells
    is_kept = snapshot.eras[cells.bucket] == len(snapshot.era_ends)
    if snapshot.experiment.basis is WinnerBasis.RANDOMIZED:
        since = max((at + 1 for at, change in enumerate(changes) if change.active), default=0)
        is_kept &= cells.uniform & (snapshot.stretches[cells.bucket] >= since)
    return with_only(snapshot, is_kept)


def with_only(snapshot: Snapshot, is_kept: Mask) -> Snapshot:
    """As if only the decisions in these rows of its cells had been made."""

    def kept(cells: Cells) -> Cells:
        tallies = Tallies(*(column * is_kept for column in cells.tallies))
        return replace(cells, tallies=tallies, squares=cells.squares * is_kept)

    if is_kept.all():
        return snapshot
    cells, late = kept(snapshot.cells), snapshot.late_cells and kept(snapshot.late_cells)
    return replace(snapshot, cells=cells, late_cells=late, totals=by_arm(snapshot, cells))


def unrewarded(snapshot: Snapshot, buckets: Mask) -> Ints:
    """How many of each arm's decisions in these buckets have no reward."""
    tallies = by_arm(snapshot, snapshot.cells, buckets[snapshot.cells.bucket])
    missing: Ints = tallies.pulls - tallies.observations
    return missing


def all_decisions(snapshot: Snapshot) -> Evidence:
    """What each arm's own interval is made from."""
    cells, measure = final_cells(snapshot), snapshot.experiment.measures[0]
    is_rewritten = may_grow(snapshot) or measure.ignore_missing
    every = by_arm(snapshot, cells) if is_rewritten else snapshot.totals
    ripe = by_arm(snapshot, cells, snapshot.ripe[cells.bucket])
    missing = ripe.pulls - ripe.observations
    # Cells are read a moment apart, so a reward may be seen before its pull is.
    pulls = np.maximum(every.pulls, every.observations + missing).astype(np.float64)
    return Evidence(
        pulls=pulls,
        pending=pulls - every.observations - missing,
        total=scaled_total(measure.rewards, every.reward_sum, every.observations, missing),
        ripe_pulls=ripe.pulls.astype(np.float64),
        ripe_total=scaled_total(measure.rewards, ripe.reward_sum, ripe.observations, missing),
    )


def by_arm(snapshot: Snapshot, cells: Cells, rows: Mask | slice = _ALL) -> Tallies:
    arm, arms = cells.arm[rows], len(snapshot.experiment.arms)
    pulls, observations, sums = (sum_by(arm, each[rows], arms) for each in cells.tallies)
    return Tallies(pulls.astype(np.int64), observations.astype(np.int64), sums)
