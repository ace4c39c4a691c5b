"""The one rule that names a winner, for audits and simulations. docs/audit.md states it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from banditd_service.domain.rewards import Rewards
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.audit.comparisons import OWN_ERROR, Comparisons
from banditd_service.stats.audit.intervals import Evidence, Intervals, arm_intervals, error_rate

NOBODY = -1


def own_intervals(seen: Evidence, confidence: float, rewards: Rewards) -> Intervals:
    """As the rule takes them: in reward units, and the whole line for an arm with no outcome."""
    error = OWN_ERROR * error_rate(confidence, seen.pulls.shape[-1])
    ends, is_seen = arm_intervals(seen, error, rewards)[0], seen.pulls > seen.pending
    return Intervals(
        np.where(is_seen, rewards.offset + rewards.scale * ends.lower, -np.inf),
        np.where(is_seen, rewards.offset + rewards.scale * ends.upper, np.inf),
    )


@dataclass(frozen=True)
class Standings:
    """Each pair's one interval, which is shown and which decides."""

    direct: Comparisons
    overall: Comparisons | None = None  # the same with all periods as one, if rates are level
    own: Intervals | None = None  # each arm's, where they may be set side by side

    @cached_property
    def intervals(self) -> Intervals:
        direct = self.direct
        lower, upper = direct.intervals.lower, direct.intervals.upper
        # A policy that gives an arm in long runs changes arms after bad luck. Periods that have
        # both arms are then unlucky ones, which shrinks a difference, though hardly a lift. So the
        # end that is further from zero also allows for what all periods as one show.
        if self.overall:
            ends, sign = self.overall.intervals, np.sign(direct.difference) * self.overall.is_known
            lower = np.where(sign < 0, np.minimum(lower, ends.lower), lower)
            upper = np.where(sign > 0, np.maximum(upper, ends.upper), upper)
        if self.own:
            low, high = self.own.lower, self.own.upper
            least = low[..., direct.arm] - high[..., direct.rival]
            most = high[..., direct.arm] - low[..., direct.rival]
            lower, upper = _overlap(lower, upper, least, most)
        return Intervals(lower, upper)

    def lifts(self) -> Floats:
        """Rows of estimates, lower and upper ends. They are NaN where there is no lift."""
        estimate, lower, upper = self.direct.lifts()
        if self.own:
            ends = np.array([self.own.lower, self.own.upper])
            with np.errstate(all="ignore"):  # a lift exists only where the rival is above zero
                ratios = ends[:, None, self.direct.arm] / np.maximum(ends[:, self.direct.rival], 0)
            least, most = np.fmin.reduce(ratios, (0, 1)), np.fmax.reduce(ratios, (0, 1))
            lower, upper = _overlap(lower, upper, least - 1, most - 1)
        return np.array([np.clip(estimate, lower, upper), lower, upper])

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


def _overlap(lower: Floats, upper: Floats, least: Floats, most: Floats) -> tuple[Floats, Floats]:
    """The first interval stands where the two do not meet."""
    do_meet = (least <= upper) & (lower <= most)
    return (
        np.where(do_meet, np.maximum(lower, least), lower),
        np.where(do_meet, np.minimum(upper, most), upper),
    )
