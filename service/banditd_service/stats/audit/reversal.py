"""Signs that the arm which leads overall is no longer the best."""

from dataclasses import dataclass

import numpy as np

from banditd_service.domain.audit import Estimate
from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.audit.comparisons import Comparisons, Moments
from banditd_service.stats.audit.periods import Periods

# A reversal may begin in any period, and each beginning is tested, so each must be held to far
# less than the 1% of steady experiments that may ever get the warning.
_ERROR = 5e-4
# In standard errors.
_CLEAR_FALL = 5
_SHARED_FALL = 2


@dataclass(frozen=True, slots=True)
class Reversal:
    rival: int
    decisions: int  # the latest so many show it
    shortfall: Estimate  # the leader's, in reward units
    is_direct: bool  # whether the rival's mean is from the same periods, or from earlier ones


def lately_beaten(
    periods: Periods, leader: int, rivals: Ints, tolerance: float, *, is_randomized: bool
) -> Reversal | None:
    """The clearest case of a rival that beats the leader on the latest periods alone."""
    error, clearest, to_beat = _ERROR / len(rivals), None, tolerance
    for some, sums in periods.latest_sums(leader, rivals):
        latest = Comparisons(some, np.full_like(some, leader), sums, error, is_randomized)
        lower, upper = latest.intervals.lower, latest.intervals.upper
        at = np.unravel_index(lower.argmax(), lower.shape)
        if lower[at] > to_beat:
            to_beat, decisions = float(lower[at]), periods.decisions_since(int(at[0]))
            shortfall = Estimate(float(latest.difference[at]), to_beat, float(upper[at]))
            clearest = Reversal(int(some[at[1]]), decisions, shortfall, is_direct=True)
    return clearest


def fallen_alone(
    periods: Periods, leader: int, rivals: Ints, tolerance: float, *, is_winner: bool
) -> Reversal | None:
    """A fall of the leader below what a rival had, unless the rival is seen to have fallen too.

    A policy may long have stopped giving the rivals, and then no comparison shows that it broke.
    Where no winner is at stake its mean must have halved, or every night would warn.
    """
    table = np.array(periods.moments_in_usual_group(leader))[:, ::-1]
    if table.shape[1] < 2:
        return None
    own = table[..., leader].cumsum(axis=1)
    after = Moments(*own[:, :-1])
    fall, error = _fall(Moments(*own[:, -1:] - own[:, :-1]), after)
    at = int((fall / error).argmax())
    if fall[at] < max(_CLEAR_FALL * error[at], 0 if is_winner else abs(after.mean[at])):
        return None

    before = Moments(*table[:, at + 1 :, rivals].sum(axis=1))
    their_fall, their_error = _fall(before, Moments(*table[:, : at + 1, rivals].sum(axis=1)))
    is_unmoved = (before.n > 0) & (their_fall < _SHARED_FALL * their_error)
    gaps = np.where(is_unmoved, before.mean - after.mean[at], -np.inf)
    gap, margin = float(gaps.max()), _SHARED_FALL * float(error[at])
    if gap - margin <= tolerance:
        return None
    shortfall = Estimate(gap, gap - margin, gap + margin)
    return Reversal(int(rivals[gaps.argmax()]), periods.decisions_since(at), shortfall, False)


def _fall(before: Moments, after: Moments) -> tuple[Floats, Floats]:
    """How far the mean fell, and its standard error, which is infinite without evidence."""
    both = Moments(*np.add(before, after))
    variance = both.scatter / np.maximum(both.n - 1, 1)
    with np.errstate(all="ignore"):
        error = np.sqrt(variance * (1 / before.n + 1 / after.n))
    return before.mean - after.mean, np.where(error > 0, error, np.inf)
