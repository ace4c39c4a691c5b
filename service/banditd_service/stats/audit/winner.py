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
