"""Each arm's own interval: confidence sequences for scaled means.

Both kinds are Robbins's method of mixtures, which holds at all times at once, so an audit may be
read as often as anyone likes. All is vectorised over leading axes, for simulations.
"""

import math
from typing import NamedTuple

import numpy as np

from banditd_service.domain.rewards import Bounded, Rewards
from banditd_service.stats.arrays import Floats, Mask, kl_lower, kl_upper

_NORMAL_PRIOR_PULLS = 100

_lgamma = np.vectorize(math.lgamma, otypes=[np.float64])


class Intervals(NamedTuple):
    lower: Floats
    upper: Floats

    def within(self, other: "Intervals") -> "Intervals":
        """Their overlap. These stand where the two do not meet."""
        lower, upper = np.maximum(self.lower, other.lower), np.minimum(self.upper, other.upper)
        return Intervals(*np.where(lower <= upper, [lower, upper], self))


class Evidence(NamedTuple):
    """What some decisions have shown of each arm, in scaled rewards."""

    pulls: Floats
    pending: Floats  # pulls that have no reward and are not yet ripe
    total: Floats  # over the other pulls, with the default for those that have no reward
    ripe_pulls: Floats
    ripe_total: Floats


def error_rate(confidence: float, arms: int) -> float:
    """The chance of ever missing that each arm's interval is allowed."""
    return (1 - confidence) / arms


def arm_intervals(evidence: Evidence, error: float, rewards: Rewards) -> tuple[Intervals, Mask]:
    """Each arm's interval, and whether its ripe and bracket intervals contradict each other.

    The policy's own mean is biased while rewards are pending, so the interval is the overlap of
    two that are not: that of the ripe decisions, and a bracket over all decisions that allows
    for every value of the pending ones. Where the two do not meet, it is the bracket.
    """
    # Each has a row for the ripe interval, and one for the bracket.
    pulls = np.array([evidence.ripe_pulls, evidence.pulls])
    total = np.array([evidence.ripe_total, evidence.total])
    pending = np.array([np.zeros_like(evidence.pending), evidence.pending])
    if isinstance(rewards, Bounded):
        ends = _bounded_interval(pulls, total, pending, error)
    else:
        ends = _sub_gaussian_interval(np.where(pending > 0, 0, pulls), total, error)
    ripe, bracket = map(Intervals, *ends)
    return bracket.within(ripe), (ripe.lower > bracket.upper) | (bracket.lower > ripe.upper)


def _bounded_interval(pulls: Floats, total: Floats, pending: Floats, error: float) -> Intervals:
    """For rewards in [0, 1]: the means at which a Beta(½, ½) mixture's odds stay below 1/error."""
    mean, radius = _mean_and_radius(pulls, np.array([total, total + pending]), error)
    return Intervals(kl_lower(mean[0], radius[0]), kl_upper(mean[1], radius[1]))


def _sub_gaussian_interval(pulls: Floats, total: Floats, error: float) -> Intervals:
    """For rewards with 1-sub-Gaussian noise: a normal mixture. Infinite without pulls."""
    n = np.maximum(pulls, 1)
    log_odds = np.log1p(n / _NORMAL_PRIOR_PULLS) - 2 * math.log(error)
    width = np.where(pulls > 0, np.sqrt((n + _NORMAL_PRIOR_PULLS) * log_odds) / n, np.inf)
    return Intervals(total / n - width, total / n + width)


def _mean_and_radius(pulls: Floats, total: Floats, error: float) -> tuple[Floats, Floats]:
    """The mixture's interval as a ball: all m with kl(mean, m) < radius."""
    n = np.maximum(pulls, 1)
    ones = np.clip(total, 0, n)
    zeros = n - ones
    log_mixture = _lgamma(ones + 0.5) + _lgamma(zeros + 0.5) - _lgamma(n + 1) - math.log(math.pi)
    log_best_fit = _x_log_x(ones) + _x_log_x(zeros) - _x_log_x(n)
    radius = (log_best_fit - log_mixture - math.log(error)) / n
    # A ball of radius 1,000 around ½ is all of [0, 1], to the last bit.
    return np.where(pulls > 0, ones / n, 0.5), np.where(pulls > 0, radius, 1000.0)


def _x_log_x(x: Floats) -> Floats:
    return x * np.log(np.where(x > 0, x, 1))
