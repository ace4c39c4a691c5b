"""Checks the decisions that were drawn among near ties, and each decision's propensity."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from banditd_service.domain.experiment import Experiment
from banditd_service.stats import policies
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.model import View
from banditd_service.stats.policies import MOST_TIES

_SIZE_TOLERANCE = 1e-3  # a uniform share near 1 leaves a propensity few digits for the lot


@dataclass(frozen=True, slots=True)
class WrongChoice:
    round: int
    given: int
    due: tuple[int, ...]  # any of these
    why: str

    @classmethod
    def of(cls, round: int, given: int, arms: Ints, rankings: Floats) -> "WrongChoice":
        """Each ranking has the scores of these arms."""
        due, scores = dict.fromkeys(arms[rankings.argmax(axis=1)].tolist()), rankings[0]
        if len(due) > 1:
            why = ", the leader or the challenger"
        elif np.isinf(scores.max()):
            why = ", which is untried"
        else:
            why = f", whose score is better by {scores.max() - scores[arms == given][0]:.3g}"
        return cls(round, given, tuple(due), why)


class Decisions(NamedTuple):
    """Some of a policy's decisions. Each field but `arms` has a row for each."""

    arms: Ints  # which the last axis of `view` and `scores` runs over
    view: View
    scores: Floats
    rounds: Ints
    given: Ints
    outstanding: Mask  # whether any pull lacked its reward
    propensities: Floats  # NaN for one that is not to be checked
    eligible: Ints  # how many arms, with any that `arms` leaves out


class LotChecker:
    """A log of storage format 1 or 2 has the best arm, with certainty, where a lot is due. So such
    a decision passes until the log has shown its first lot.
    """

    def __init__(self) -> None:
        self._has_drawn = False

    def check(
        self, experiment: Experiment, made: Decisions, tolerance: float
    ) -> tuple[Mask, WrongChoice | None]:
        """Which decisions need not have given the best arm, and the first that is wrong otherwise.

        Scores that differ by less than the tolerance, relative to the best if that is over 1, may
        have been rounded either way.
        """
        if experiment.policy.is_random:
            return np.full(len(made.given), False), None
        share = experiment.uniform_share
        with np.errstate(divide="ignore", invalid="ignore"):
            size = (1 - share) / (made.propensities - share / made.eligible)
        is_certain, whole = np.abs(size - 1) < _SIZE_TOLERANCE, np.round(size)
        may_draw = made.outstanding & np.isfinite(made.scores.max(axis=1))
        has_drawn = np.logical_or.accumulate(may_draw & (whole > 1)) | self._has_drawn
        self._has_drawn = bool(has_drawn[-1])
        is_drawn = may_draw & ~is_certain

        least = most = np.ones(len(size), np.int64)
        is_stray = np.full(len(size), False)
        if (is_ranked := is_drawn | may_draw & has_drawn).any():
            least, most, place = _near_ties(experiment, made, tolerance)
            least, most = np.where(is_ranked, least, 1), np.where(is_ranked, most, 1)
            is_stray = is_drawn & (place >= np.fmin(most, np.maximum(whole, least)))
        is_misstated = np.abs(size - whole.clip(least, most)) > _SIZE_TOLERANCE
        if not (is_wrong := is_stray | is_misstated).any():
            return is_drawn, None

        first = int(is_wrong.argmax())
        count = int(least[first])
        order = np.lexsort((made.view.n[first], -made.scores[first]))
        due = tuple(made.arms[np.sort(order[:count])].tolist())
        why = ", the near ties" if count > 1 else ", which has no near tie"
        if not is_stray[first]:
            propensity = share / made.eligible[first] + (1 - share) / count
            why = f" with a propensity of {propensity:.6g}, not {made.propensities[first]:.6g}"
        return is_drawn, WrongChoice(int(made.rounds[first]), int(made.given[first]), due, why)


def earliest(*found: WrongChoice | None) -> WrongChoice | None:
    return min(filter(None, found), key=lambda wrong: wrong.round, default=None)


def _near_ties(
    experiment: Experiment, made: Decisions, tolerance: float
) -> tuple[Ints, Ints, Ints]:
    """The least and the most that there may have been, and how many were surely ahead of the arm
    that was given. That is MOST_TIES if it cannot have been one of them.
    """
    view, scores, columns = made.view, made.scores, np.arange(len(made.arms))
    best, given = policies.best_of(scores, view), made.arms.searchsorted(made.given)
    bars = policies.bars(
        experiment.policy, view, experiment.parameters, np.broadcast_to(columns, scores.shape)
    )

    def at(values: Floats, column: Ints) -> Floats:
        return np.take_along_axis(values, column[:, np.newaxis], 1)

    # Rounding cannot part two arms with the very same figures, where Redis has them to the bit.
    def same_as(n: Floats, mean: Floats, column: Ints) -> Mask:
        is_same: Mask = (view.n == at(n, column)) & (view.mean == at(mean, column))
        return is_same & view.eligible & (not experiment.weighs_origins)

    top = at(scores, best)
    doubt = tolerance * np.maximum(np.abs(np.nan_to_num(top, posinf=0)), 1)
    may_lead = scores >= top - doubt
    lowest = np.where(may_lead, bars.score, np.inf).min(axis=1, keepdims=True)
    highest = np.where(may_lead, bars.score, -np.inf).max(axis=1, keepdims=True)
    is_bar_known = (same_as(view.n, view.mean, best) | ~may_lead).all(axis=1, keepdims=True)
    is_at_bar = same_as(bars.n, bars.mean, best) & is_bar_known
    surely, maybe = scores > highest + doubt, (scores > lowest - doubt) & ~is_at_bar

    ahead = scores > at(scores, given) + doubt
    ahead |= same_as(view.n, view.mean, given) & (columns < given[:, np.newaxis])
    may_be_near = (maybe | may_lead)[np.arange(len(given)), given]
    least, most = (each.sum(axis=1).clip(1, MOST_TIES) for each in (surely, maybe))
    return least, most, np.where(may_be_near, ahead.sum(axis=1), MOST_TIES)
