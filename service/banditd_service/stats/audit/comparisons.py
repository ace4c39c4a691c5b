"""Each pair of arms' interval, and the one rule that names a winner. docs/formulas.md has both.

Pairs are compared by sums that add up over periods. Rewards are unscaled here. All is vectorised
over leading axes, for periods and for simulations.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from banditd_service.domain.rewards import Rewards
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.audit.intervals import Evidence, Intervals, arm_intervals, error_rate

MOST_ARMS_FOR_ALL_PAIRS = 32

# What periods add up to for a pair, by the names in docs/formulas.md. X, A and V have a row for
# each of its two arms; the last three are the sums of w², w²d and w²d², with d the means' gap.
SUMS = 11
_W, _P, _X, _A, _V, _WW, _WWD, _WWDD = 0, 1, [2, 3], [4, 5], [6, 7], 8, 9, 10

# An interval is the narrower of two. Each has the weight W near which it is tightest, and its share
# of the chance of error. The first suits conversions, and the second precise rewards like scores.
_SCALES = (300, 0.85), (5, 0.1)
_OWN_ERROR = 0.05  # the share that is left, for the arms' own intervals

_LEAST_WEIGHT = 10  # of W, for an interval
_GROWTH = np.geomspace(1, 1e5, 1000)  # of the weight, as a forecast tries it
_SCATTER_BY_CHANCE = 1.5  # times the variance that the rewards explain
_LEAST_FREEDOM = 0.1  # caps Bessel's correction where one period has nearly all the weight
_ROUNDING = 1e-12  # a scatter under this share of the sum of squares is only rounding

NOBODY = -1  # in place of a winner or a leader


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

    def plus(self, n: Floats, reward: float) -> "Moments":
        """With n more of this reward."""
        return Moments(self.n + n, self.total + n * reward, self.squares + n * reward**2)


def pairs_to_compare(active: Mask, control: int) -> Ints:
    """A column for each pair, with the earlier arm above the later one.

    Every arm is paired with the control. Others are paired with each other only if they are few.
    """
    arms = np.arange(len(active))
    if len(arms) <= MOST_ARMS_FOR_ALL_PAIRS:
        return np.array(np.nonzero(arms[:, None] < arms))
    field = arms[active] if active.sum() <= MOST_ARMS_FOR_ALL_PAIRS else arms[:0]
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


def clear_among(tests: int) -> float:
    """Four standard errors, or as many as chance reaches no more often in so many tests."""
    return math.sqrt(16 + 2 * math.log(tests))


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
    def means(self) -> Floats:
        """A row for the arm and one for the rival, over the periods in which both were given."""
        means: Floats = self.sums[_X] / self.weight
        return means

    @cached_property
    def difference(self) -> Floats:
        difference: Floats = self.means[0] - self.means[1]
        return difference

    @cached_property
    def intervals(self) -> Intervals:
        """The differences' intervals."""
        width = self.boundary * self.standard_error
        lower, upper = self.difference - width, self.difference + width
        if self.if_unreported:
            other = self.if_unreported.intervals
            return Intervals(np.minimum(lower, other.lower), np.maximum(upper, other.upper))
        return Intervals(lower, upper)

    @cached_property
    def standard_error(self) -> Floats:
        return np.where(self.is_known, np.sqrt(self._variances.sum(axis=0)) / self.weight, np.inf)

    @cached_property
    def boundary(self) -> Floats:
        """How many standard errors an interval reaches, to hold however often it is read."""
        return self._boundary(self.weight)

    def excess(self, share: Floats | float = 0.0) -> Floats:
        """In standard errors, how far the arm's mean is above the rival's plus this share of it."""
        own, other = self.sums[_X]
        ratio = 1 + share * np.sign(other)
        variance = self._variances[0] + ratio**2 * self._variances[1]
        with np.errstate(all="ignore"):
            return np.where(self.is_known, (own - ratio * other) / np.sqrt(variance), 0)

    def shift_to(self, later: "Comparisons") -> Floats:
        """In standard errors, how far the ratio of the two means differs in later periods.

        It is a score test. Where a mean is below zero, it is of their difference instead.
        """
        sides = np.array([self.sums[_X], later.sums[_X]])
        is_ratio = (sides >= 0).all(axis=(0, 1)) & (sides.sum(axis=1) > 0).all(axis=0)
        with np.errstate(all="ignore"):
            # Weights under which the two arms would cancel out on either side, if nothing changed.
            weights = np.where(is_ratio, sides.sum(axis=0)[::-1] / sides.sum(axis=(0, 1)), 0.5)
            size = np.where(is_ratio, sides.sum(axis=1), [self.weight, later.weight])
            gaps = (weights[0] * sides[:, 0] - weights[1] * sides[:, 1]) / size
            noise = (weights**2 * [self._variances, later._variances]).sum(axis=1) / size**2
            shift = np.abs(gaps[0] - gaps[1]) / np.sqrt(noise.sum(axis=0))
        return np.where(self.is_known & later.is_known & np.isfinite(shift), shift, 0)

    def lifts(self) -> Floats:
        """Rows of estimates, lower and upper ends, by Fieller's method. Ends may be NaN."""
        own, other = self.sums[_X]
        own_slack, other_slack = self.boundary**2 * self._variances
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
        weights = self.weight * _GROWTH[:, np.newaxis]
        reach = self._boundary(weights) * self.standard_error / np.sqrt(_GROWTH[:, np.newaxis])
        is_enough = self.difference - reach > -tolerance
        enough: Floats = weights.min(axis=0, where=is_enough, initial=np.inf)
        return enough - self.weight

    def least(self, values: Floats, active: Mask) -> Floats:
        """Each arm's least value against the active arms that it is paired with."""
        live = active[self.arm] & active[self.rival]
        least = np.full((*values.shape[:-1], len(active)), np.inf)
        np.minimum.at(least.T, self.arm[live], values[..., live].T)
        return least

    @cached_property
    def weight(self) -> Floats:
        """W, raised where it is too small for an interval, so that it can be divided by."""
        weight: Floats = np.maximum(self.sums[_W], _LEAST_WEIGHT)
        return weight

    @cached_property
    def _variances(self) -> Floats:
        """The variance of each arm's X. A pooled floor keeps a rare arm from seeming exact."""
        sums, mean = self.sums, self.difference
        variances: Floats = np.maximum(sums[_V], sums[_P] * sums[_A] / self.weight)
        if self.is_randomized:
            return variances
        # If the level jumps within a period, a policy may give one arm before the jump and the
        # other after it. That period then stands out, and the periods' own scatter takes over.
        scatter = sums[_WWDD] - 2 * mean * sums[_WWD] + mean**2 * sums[_WW]
        freedom = 1 - sums[_WW] / self.weight**2  # for Bessel's correction
        scatter /= np.maximum(freedom, _LEAST_FREEDOM)
        by_chance = _SCATTER_BY_CHANCE * np.where(self.is_known, variances.sum(axis=0), np.inf)
        variances *= np.maximum(scatter / by_chance, 1)
        return variances

    def _boundary(self, weight: Floats) -> Floats:
        """Each scale is a normal mixture (Robbins 1970)."""
        squares = [
            (1 + rho / weight) * (np.log1p(weight / rho) - 2 * np.log(part * self.error))
            for rho, part in _SCALES
        ]
        boundary: Floats = np.sqrt(np.min(squares, axis=0))
        return boundary


def own_intervals(seen: Evidence, confidence: float, rewards: Rewards) -> Intervals:
    """As the rule takes them: in reward units, and the whole line for an arm with no outcome."""
    error = _OWN_ERROR * error_rate(confidence, seen.pulls.shape[-1])
    ends, is_seen = arm_intervals(seen, error, rewards)[0], seen.pulls > seen.pending
    lower, upper = rewards.offset + rewards.scale * np.array(ends)
    return Intervals(np.where(is_seen, lower, -np.inf), np.where(is_seen, upper, np.inf))


@dataclass(frozen=True)
class Standings:
    """Each pair's one interval, which is shown and which decides."""

    direct: Comparisons
    overall: Comparisons | None = None  # the same with all periods as one, on the adaptive basis
    own: Intervals | None = None  # each arm's, where they may be set side by side

    @cached_property
    def intervals(self) -> Intervals:
        direct, (lower, upper) = self.direct, self.direct.intervals
        # A policy that gives an arm in long runs changes arms after bad luck. Periods that have
        # both arms are then unlucky ones, which shrinks a difference, though hardly a lift. So the
        # end that is further from zero also allows for what all periods as one show.
        if self.overall:
            ends, sign = self.overall.intervals, np.sign(direct.difference) * self.overall.is_known
            lower = np.where(sign < 0, np.minimum(lower, ends.lower), lower)
            upper = np.where(sign > 0, np.maximum(upper, ends.upper), upper)
        if not self.own:
            return Intervals(lower, upper)
        own, its = (np.array(self.own)[..., arms] for arms in (direct.arm, direct.rival))
        return Intervals(lower, upper).within(Intervals(*own - its[::-1]))

    def lifts(self) -> Floats:
        """Rows of estimates, lower and upper ends. They are NaN where there is no lift."""
        estimate, *ends = self.direct.lifts()
        if self.own:
            own = np.array(self.own)
            with np.errstate(all="ignore"):  # a lift exists only where the rival is above zero
                lifts = own[:, None, self.direct.arm] / np.maximum(own[:, self.direct.rival], 0) - 1
            implied = Intervals(np.fmin.reduce(lifts, (0, 1)), np.fmax.reduce(lifts, (0, 1)))
            ends = [*Intervals(*ends).within(implied)]
        return np.array([np.clip(estimate, *ends), *ends])

    def winner(self, active: Mask, tolerance: float) -> Ints:
        """The arm that no active rival can beat by the tolerance; of several, the safest."""
        direct = self.direct
        worst = direct.least(self.intervals.lower, active)
        # In a large field the arms are paired only with the control, and meet by their own ends.
        met = np.bincount(direct.arm[active[direct.rival]], minlength=len(active))
        if (is_unpaired := active & (met < active.sum() - 1)).any():
            worst = np.where(is_unpaired, np.minimum(worst, self._lead(is_unpaired)), worst)
        worst = np.where(active & (active.sum() > 1), worst, -np.inf)
        return np.where(worst.max(axis=-1) > -tolerance, worst.argmax(axis=-1), NOBODY)

    def _lead(self, among: Mask) -> Floats | float:
        """Each arm's own lower end, less the highest upper end of the others."""
        if not self.own:
            return -np.inf
        upper = np.where(among, self.own.upper, -np.inf)
        second, first = np.split(np.sort(upper)[..., -2:], 2, axis=-1)
        return self.own.lower - np.where(upper == first, second, first)
