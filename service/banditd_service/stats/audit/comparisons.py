"""Direct comparisons of two arms, from sums that add up over periods. docs/audit.md has the rule.

Rewards are unscaled here. All is vectorised over leading axes, for periods and for simulations.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.audit.intervals import NOBODY, Intervals

MOST_ARMS_FOR_ALL_PAIRS = 32

# What periods add up to for a pair, by the names in docs/audit.md. X, A and V have a row for each
# of its two arms; the last three are the sums of w², w²d and w²d², with d the difference of means.
SUMS = 11
_W, _P, _X, _A, _V, _WW, _WWD, _WWDD = 0, 1, [2, 3], [4, 5], [6, 7], 8, 9, 10

_PRIOR_WEIGHT = 300
_LEAST_WEIGHT = 10
_SCATTER_BY_CHANCE = 1.5  # times the variance that the rewards explain
_LEAST_FREEDOM = 0.1
_ROUNDING = 1e-12  # of a sum of squares


class Moments(NamedTuple):
    """The number, sum and sum of squares of each arm's rewards in one period."""

    n: Floats
    total: Floats
    squares: Floats

    @property
    def mean(self) -> Floats:
        return self.total / np.maximum(self.n, 1)

    @property
    def scatter(self) -> Floats:
        """The sum of squared deviations from the mean."""
        return np.maximum(self.squares - self.total * self.mean, 0)


def pairs_to_compare(active: Mask, control: int) -> Ints:
    """A column for each pair, with the earlier arm above the later one.

    Every arm is paired with the control. Others are paired with each other only if they are few.
    """
    arms = np.arange(len(active))
    field = arms if len(arms) <= MOST_ARMS_FOR_ALL_PAIRS else arms[active]
    if len(field) > MOST_ARMS_FOR_ALL_PAIRS:
        field = field[:0]
    among_field = field[np.array(np.triu_indices(len(field), 1))]
    with_control = np.sort(pairs_with(control, np.delete(arms, control)), axis=0)
    first, second = np.hstack([among_field, with_control])
    return np.array(np.divmod(np.unique(first * len(arms) + second), len(arms)))


def pairs_with(arm: int, rivals: Ints) -> Ints:
    return np.array([np.full_like(rivals, arm), rivals])


def pair_weight(n: Floats, other_n: Floats) -> Floats:
    return n * other_n / np.maximum(n + other_n, 1)


def pair_sums(moments: Moments, pairs: Ints) -> Floats:
    """What one period adds. The first axis runs over the sums, and the last over pairs."""
    by_arm = np.array([moments.n, moments.mean, moments.scatter, moments.squares])
    n, mean, scatter, squares = np.stack([by_arm[..., arms] for arms in pairs], axis=1)

    both, gap = n.sum(axis=0), mean[0] - mean[1]
    weight = pair_weight(*n)
    both_scatter = scatter.sum(axis=0) + weight * gap**2
    both_scatter *= both_scatter > _ROUNDING * squares.sum(axis=0)
    exposure = weight**2 / np.maximum(n, 1)
    return np.array(
        [
            weight,
            weight * both_scatter / np.maximum(both - 1, 1),
            *(weight * mean),
            *exposure,
            *(exposure * scatter / np.maximum(n - 1, 1)),
            *(weight**2 * gap**power for power in range(3)),
        ]
    )


def pair_error(confidence: float, arms: int) -> float:
    """The chance of ever missing that each of an arm's comparisons is allowed."""
    return (1 - confidence) / (arms - 1)


@dataclass(frozen=True)
class Comparisons:
    """Each `arm` against its `rival`. Without enough evidence, an interval is the whole line."""

    arm: Ints
    rival: Ints
    sums: Floats
    error: float
    is_randomized: bool
    # The sums if the rewards that are still pending never come. Intervals then allow for both.
    if_unreported: "Comparisons | None" = None

    @classmethod
    def both_ways(
        cls, pairs: Ints, sums: Floats, error: float, *, is_randomized: bool
    ) -> "Comparisons":
        swapped = sums[[_W, _P, *_X[::-1], *_A[::-1], *_V[::-1], _WW, _WWD, _WWDD]]
        swapped[_WWD] *= -1
        arm, rival = np.hstack([pairs, pairs[::-1]])
        return cls(arm, rival, np.concatenate([sums, swapped], axis=-1), error, is_randomized)

    def only(self, which: Mask) -> "Comparisons":
        return replace(
            self,
            arm=self.arm[which],
            rival=self.rival[which],
            sums=self.sums[..., which],
            if_unreported=self.if_unreported and self.if_unreported.only(which),
        )

    @cached_property
    def is_known(self) -> Mask:
        known: Mask = (self.sums[_W] >= _LEAST_WEIGHT) & (self.sums[_P] > 0)
        return known & self.if_unreported.is_known if self.if_unreported else known

    @cached_property
    def difference(self) -> Floats:
        own, other = self.sums[_X]
        difference: Floats = (own - other) / self._weight
        return difference

    @cached_property
    def intervals(self) -> Intervals:
        """The differences' intervals."""
        width = np.sqrt(self._z_squared * self._variances.sum(axis=0)) / self._weight
        width = np.where(self.is_known, width, np.inf)
        lower, upper = self.difference - width, self.difference + width
        if self.if_unreported:
            other = self.if_unreported.intervals
            return Intervals(np.minimum(lower, other.lower), np.maximum(upper, other.upper))
        return Intervals(lower, upper)

    @property
    def z_scores(self) -> Floats:
        """Each difference in standard errors, or 0. Unlike an interval, it allows for one look."""
        own, other = self.sums[_X]
        variance = np.where(self.is_known, self._variances.sum(axis=0), np.inf)
        scores: Floats = (own - other) / np.sqrt(variance)
        return scores

    def lifts(self) -> Floats:
        """Rows of estimates, lower and upper ends, by Fieller's method. Ends may be NaN."""
        own, other = self.sums[_X]
        own_slack, other_slack = self._z_squared * self._variances
        leading = other**2 - other_slack
        exists = self.is_known & (other > 0) & (leading > 0)
        other, leading = np.where(exists, [other, leading], np.nan)
        root = np.sqrt(own_slack * leading + other_slack * own**2)
        ratios = [own / other, (own * other - root) / leading, (own * other + root) / leading]
        lifts: Floats = np.array(ratios) - 1
        if self.if_unreported:
            _, lower, upper = self.if_unreported.lifts()
            lifts[1:] = np.minimum(lifts[1], lower), np.maximum(lifts[2], upper)
        return lifts

    def weight_missing(self, tolerance: float) -> Floats:
        """How much more W would lift each lower end above −tolerance, at the same estimates."""
        margin = self.difference + tolerance
        hopeful = self.is_known & (margin > 0)
        with np.errstate(all="ignore"):
            noise = self._variances.sum(axis=0) / self._weight / margin**2
            weight = self._weight
            for _ in range(6):  # W² = noise (W + 300) L, in which the logarithm L hardly moves
                half = noise * self._log_odds(weight) / 2
                weight = half + np.sqrt(half * (half + 2 * _PRIOR_WEIGHT))
            return np.where(hopeful, np.maximum(weight - self._weight, 0), np.inf)

    def worst(self, values: Floats, active: Mask) -> Floats:
        """Each arm's least value against an active rival, or −inf unless it has met them all."""
        rivals = int(active.sum()) - 1
        live = np.flatnonzero(active[self.arm] & active[self.rival])
        met_all = np.bincount(self.arm[live], minlength=len(active)) == rivals
        worst = np.full((*values.shape[:-1], len(active)), -np.inf)
        if rivals:
            live = live[met_all[self.arm[live]]]
            by_arm = live[np.argsort(self.arm[live], kind="stable")].reshape(-1, rivals)
            worst[..., met_all] = values[..., by_arm].min(axis=-1)
        return worst

    def winner(self, active: Mask, tolerance: float) -> Ints:
        """The arm that no active rival can beat by the tolerance; of several, the safest."""
        worst = self.worst(self.intervals.lower, active)
        return np.where(worst.max(axis=-1) > -tolerance, worst.argmax(axis=-1), NOBODY)

    @cached_property
    def _weight(self) -> Floats:
        weight: Floats = np.maximum(self.sums[_W], _LEAST_WEIGHT)
        return weight

    @cached_property
    def _variances(self) -> Floats:
        """The variance of each arm's X. A pooled floor keeps a rare arm from seeming exact."""
        sums, mean = self.sums, self.difference
        variances: Floats = np.maximum(sums[_V], sums[_P] * sums[_A] / self._weight)
        if self.is_randomized:
            return variances
        # If the level jumps within a period, a policy may give one arm before the jump and the
        # other after it. That period then stands out, and the periods' own scatter takes over.
        scatter = sums[_WWDD] - 2 * mean * sums[_WWD] + mean**2 * sums[_WW]
        freedom = 1 - sums[_WW] / self._weight**2  # for Bessel's correction
        scatter /= np.maximum(freedom, _LEAST_FREEDOM)
        by_chance = _SCATTER_BY_CHANCE * np.where(self.is_known, variances.sum(axis=0), np.inf)
        variances *= np.maximum(scatter / by_chance, 1)
        return variances

    @cached_property
    def _z_squared(self) -> Floats:
        """A normal mixture's boundary (Robbins 1970), which holds however often it is read."""
        return (1 + _PRIOR_WEIGHT / self._weight) * self._log_odds(self._weight)

    def _log_odds(self, weight: Floats) -> Floats:
        log_odds: Floats = np.log1p(weight / _PRIOR_WEIGHT) - 2 * np.log(self.error)
        return log_odds
