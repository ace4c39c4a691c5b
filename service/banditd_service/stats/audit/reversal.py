"""Signs that the leader's standing has changed, as it does when an arm's tracking breaks."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from banditd_service.domain.history import Snapshot
from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.audit.comparisons import Moments, clear_among
from banditd_service.stats.audit.contest import Contest
from banditd_service.stats.audit.periods import Periods
from banditd_service.stats.audit.winner import NOBODY

# In standard errors.
_CLEAR_FALL = 5
_LIKELY = 2

_CENTRAL = 1 / 4  # of the weight, on each side of a split
_ENOUGH_IN_FIRST_HOUR = 1 / 3  # of the reports


class Reversal(NamedTuple):
    moved: int  # the arm
    other: int
    period: int  # the first after the change
    has_fallen: bool
    is_direct: bool  # whether the other arm was given after the change, too


def find_reversal(contest: Contest) -> Reversal | None:
    snapshot, first_hour, leader = contest.snapshot, contest.first_hour, contest.leader
    rivals = np.setdiff1d(np.flatnonzero(contest.active), [leader])
    if leader == NOBODY or len(rivals) == 0 or len(snapshot.periods) < 2:
        return None
    counted = prompt = contest.periods[0]
    if first_hour is not snapshot:
        prompt = replace(counted, snapshot=first_hour)
    early, every = (_above_default(each) for each in (first_hour, snapshot))
    fairest = prompt if early >= _ENOUGH_IN_FIRST_HOUR * every else counted
    is_winner = contest.proven != NOBODY
    shifted = _shifted(fairest, counted, leader, rivals, is_winner=is_winner)
    return shifted or _fallen_alone(prompt, leader, rivals, is_winner=is_winner)


def _above_default(snapshot: Snapshot) -> float:
    _, observations, sums = (column.sum() for column in snapshot.cells.tallies.columns)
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
            found.append(
                (shifts[at, column], rival, Reversal(*arms, at + 1, moves[side] < 0, True))
            )
    for _, rival, reversal in sorted(found, reverse=True):
        sides, tolerance = (
            next(counted.splits(leader, np.array([rival]))),
            counted.standard.tolerance,
        )
        leads = [(each.difference + tolerance) / each.standard_error for each in sides]
        if min(lead[reversal.period - 1, 0] for lead in leads) <= _LIKELY:
            return reversal
    return None


def _fallen_alone(
    periods: Periods, leader: int, rivals: Ints, *, is_winner: bool
) -> Reversal | None:
    """A fall of the leader below what a rival had, unless the rival is seen to have fallen too.

    A policy may long have stopped giving the rivals, and then no comparison shows that it broke.
    Where no winner is at stake its mean must have halved, or every night would warn.
    """
    table = np.array(periods.moments_in_usual_group(leader))[:, ::-1]
    own = table[..., leader].cumsum(axis=1)
    after = Moments(*own[:, :-1])
    fall, error = _fall(Moments(*own[:, -1:] - own[:, :-1]), after)
    at = int((fall / error).argmax())
    if fall[at] < max(_CLEAR_FALL * error[at], 0 if is_winner else abs(after.mean[at])):
        return None

    before = Moments(*table[:, at + 1 :, rivals].sum(axis=1))
    their_fall, their_error = _fall(before, Moments(*table[:, : at + 1, rivals].sum(axis=1)))
    is_unmoved = (before.n > 0) & (their_fall < _LIKELY * their_error)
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
