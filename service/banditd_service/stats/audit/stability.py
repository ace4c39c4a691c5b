"""Whether rates change over time: for all arms (drift), or for one alone (a reversal).

docs/formulas.md describes both tests.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from banditd_service.domain.history import UNMATCHED, Snapshot
from banditd_service.domain.rewards import SubGaussian
from banditd_service.stats.arrays import Floats, Ints, Numbers, sum_by
from banditd_service.stats.audit import evidence
from banditd_service.stats.audit.comparisons import NOBODY, Moments, clear_among
from banditd_service.stats.audit.periods import Periods

_MAX_SPANS = 48  # that the drift test cuts the history into
_MIN_EXPECTED = 5  # successes, and failures, in a span that it uses
_SIGNIFICANT = 3.719  # standard errors, which chance exceeds once in 10,000

# In standard errors.
_CLEAR_FALL = 5
_LIKELY = 2

_CENTRAL = 1 / 4  # of the weight, on each side of a split
_ENOUGH_IN_FIRST_HOUR = 1 / 3  # of the rewards


def rates_drift(snapshot: Snapshot) -> bool:
    """A chi-square test of whether each arm's rate has been steady, pooled over the arms."""
    cells, rewards = evidence.final_cells(snapshot), snapshot.experiment.rewards
    tallies, ripe = cells.tallies, snapshot.ripe
    usable = evidence.nearly_complete(snapshot, 0, ripe)
    spans = min(int(usable.sum()), _MAX_SPANS)
    if spans < 2:
        return False
    span = (np.cumsum(usable) - 1) * spans // usable.sum()
    active = evidence.active_arms(snapshot)
    rows = usable[cells.bucket] & active[cells.arm] & (cells.group != UNMATCHED)
    # An arm's rate may differ with the exclusions, so it has a column for each group.
    columns, column = np.unique((cells.group * len(active) + cells.arm)[rows], return_inverse=True)
    place = span[cells.bucket[rows]] * len(columns) + column

    def table(values: Numbers) -> Floats:
        return sum_by(place, values[rows], spans * len(columns)).reshape(spans, len(columns))

    reported, sums = table(tallies.observations), table(tallies.reward_sum)
    if isinstance(rewards, SubGaussian):
        mean = sums.sum(axis=0) / np.maximum(reported.sum(axis=0), 1)
        return _is_significant((sums - reported * mean) / rewards.scale, reported)
    missing = table((tallies.pulls - tallies.observations) * ripe[cells.bucket])
    pulls = np.maximum(table(tallies.pulls), reported + missing)
    total = evidence.scaled_total(rewards, sums, reported, missing)
    return _is_significant(*_excess_and_variance(pulls, total, pulls - reported - missing))


def _excess_and_variance(pulls: Floats, total: Floats, pending: Floats) -> tuple[Floats, Floats]:
    """On tables of spans by arms. Only an excess that no pending reward can undo counts."""
    rate = (total + pending / 2).sum(axis=0) / np.maximum(pulls.sum(axis=0), 1)
    kept = pulls * np.minimum(rate, 1 - rate) >= _MIN_EXPECTED
    # Centring on the kept spans alone, and n/(n − 1), make each arm's expected statistic its
    # degrees of freedom. Pooled over thousands of arms, even a slight bias would pass for drift.
    pulls, total, pending = pulls * kept, total * kept, pending * kept
    n = np.maximum(pulls.sum(axis=0), 2)
    low = np.clip(total.sum(axis=0) / n, 0, 1)
    high = np.clip(low + pending.sum(axis=0) / n, 0, 1)
    excess = np.maximum(np.maximum(total - pulls * high, pulls * low - total - pending), 0)
    mean = np.clip(0.5, low, high)  # of the possible means, the one with the most variance
    return excess, pulls * mean * (1 - mean) * n / (n - 1)


def _is_significant(excess: Floats, variance: Floats) -> bool:
    """The cube root of a χ² statistic is nearly normal (Wilson and Hilferty 1931)."""
    spans = (variance > 0).sum(axis=0)
    kept, freedom = (variance > 0) & (spans > 1), np.maximum(spans - 1, 0).sum()
    statistic, spread = (excess[kept] ** 2 / variance[kept]).sum(), 2 / (9 * max(freedom, 1))
    return bool(statistic > freedom * (1 - spread + _SIGNIFICANT * spread**0.5) ** 3)


class Reversal(NamedTuple):
    moved: int  # the arm
    other: int
    period: int  # the first after the change
    has_fallen: bool
    is_direct: bool  # whether the other arm was given after the change, too


def find_reversal(
    counted: Periods, first_hour: Snapshot, leader: int, *, is_winner: bool
) -> Reversal | None:
    """A sign that the leader's standing has changed, as it does when an arm's tracking breaks."""
    snapshot = counted.snapshot
    rivals = np.array([arm for arm in snapshot.experiment.active_arms if arm != leader])
    if leader == NOBODY or len(rivals) == 0 or len(snapshot.periods) < 2:
        return None
    # Older decisions have had longer to earn, so times are fairly compared by first hours alone.
    prompt = counted if first_hour is snapshot else replace(counted, snapshot=first_hour)
    early, every = (_above_default(each) for each in (first_hour, snapshot))
    fairest = prompt if early >= _ENOUGH_IN_FIRST_HOUR * every else counted
    shifted = _shifted(fairest, counted, leader, rivals, is_winner=is_winner)
    return shifted or _fallen_alone(prompt, leader, rivals, is_winner=is_winner)


def _above_default(snapshot: Snapshot) -> float:
    _, observations, sums = (column.sum() for column in snapshot.cells.tallies)
    return abs(float(sums - observations * snapshot.experiment.rewards.default))


def _shifted(
    periods: Periods, counted: Periods, leader: int, rivals: Ints, *, is_winner: bool
) -> Reversal | None:
    """The clearest change in the leader's ratio to a rival, unless it leads before and after.

    Lost reports can make a winner before the change is clear. So for a winner, one standard error
    less will do near the middle of the evidence, where a fluke does not stay for long.
    """
    found, clear = [], clear_among(len(rivals))
    for before, after in periods.splits(leader, rivals):
        shifts, weights = before.shift_to(after), np.array([before.weight, after.weight])
        is_central = weights.min(axis=0) >= _CENTRAL * weights.sum(axis=0)
        shifts *= shifts > clear - (is_winner & is_central)
        for column in np.flatnonzero(shifts.any(axis=0)):
            at, rival = int(shifts[:, column].argmax()), int(before.rival[column])
            was, now = before.means[:, at, column], after.means[:, at, column]
            moves = (now - was) / np.maximum(np.abs(now) + np.abs(was), np.finfo(float).tiny)
            side = int(np.abs(moves).argmax())
            arms = (rival, leader) if side else (leader, rival)
            reversal = Reversal(*arms, at + 1, has_fallen=moves[side] < 0, is_direct=True)
            found.append((shifts[at, column], rival, reversal))
    for _, rival, reversal in sorted(found, reverse=True):
        sides = next(counted.splits(leader, np.array([rival])))
        leads = [
            (each.difference + counted.standard.tolerance) / each.standard_error for each in sides
        ]
        if min(lead[reversal.period - 1, 0] for lead in leads) <= _LIKELY:
            return reversal
    return None


def _fallen_alone(
    periods: Periods, leader: int, rivals: Ints, *, is_winner: bool
) -> Reversal | None:
    """A fall of the leader below what a rival had, unless the rival is seen to have fallen too.

    A policy may long have stopped giving the rivals, and then no comparison shows that it broke.
    Where no winner is at stake its mean must have halved, or the nightly dip in sales would warn.
    """
    table = np.array(periods.moments_in_usual_group(leader))[:, ::-1]  # the latest period first
    own = table[..., leader].cumsum(axis=1)
    after = Moments(*own[:, :-1])
    fall, error = _fall(Moments(*own[:, -1:] - own[:, :-1]), after)
    at = int((fall / error).argmax())
    if fall[at] < max(_CLEAR_FALL * error[at], 0 if is_winner else abs(after.mean[at])):
        return None

    before = Moments(*table[:, at + 1 :, rivals].sum(axis=1))
    their_fall, their_error = _fall(before, Moments(*table[:, : at + 1, rivals].sum(axis=1)))
    is_unmoved = (before.n > 0) & (their_fall < _LIKELY * their_error)
    experiment = periods.snapshot.experiment
    if experiment.uniform_share and (experiment.has_weights or periods.snapshot.era_ends):
        # A rival with a small weight is still given, so a fall of both shows in it before it could
        # lose. There is no need to warn until the fall is clear by the rival's standard error too.
        is_unmoved &= fall[at] >= _CLEAR_FALL * their_error
    gaps = np.where(is_unmoved, before.mean - after.mean[at], -np.inf)
    if gaps.max() - _LIKELY * error[at] <= periods.standard.tolerance:
        return None
    return Reversal(leader, int(rivals[gaps.argmax()]), table.shape[1] - 1 - at, True, False)


def _fall(before: Moments, after: Moments) -> tuple[Floats, Floats]:
    """How far the mean fell, and its standard error, which is infinite without evidence."""
    both = Moments(*np.add(before, after))
    variance = both.scatter / np.maximum(both.n - 1, 1)
    with np.errstate(all="ignore"):
        error = np.sqrt(variance * (1 / before.n + 1 / after.n))
    return before.mean - after.mean, np.where(error > 0, error, np.inf)
