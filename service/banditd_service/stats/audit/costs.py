"""Regret and gain for each stretch of a snapshot, in scaled rewards."""

from dataclasses import astuple

import numpy as np

from banditd_service.domain.audit import Estimate
from banditd_service.domain.history import Snapshot, Tallies
from banditd_service.stats import model
from banditd_service.stats.arrays import Floats, sum_by
from banditd_service.stats.audit import evidence, regret
from banditd_service.stats.audit.evidence import Stretch
from banditd_service.stats.audit.intervals import Evidence, arm_intervals
from banditd_service.stats.audit.regret import Means
from banditd_service.stats.model.plain import scaled


class Costs:
    """For an experiment in which a pull earns its arm's mean, whoever gets it."""

    def __init__(self, snapshot: Snapshot, means: Means) -> None:
        self.snapshot, self._means = snapshot, means

    def regret(self, stretch: Stretch) -> Estimate:
        return regret.regret(stretch.pulls, self._means.of(stretch.arms))

    def gain(self, stretch: Stretch) -> Estimate:
        return regret.gain(stretch.pulls, self._means.of(stretch.arms))

    def even_split_regret(self, stretch: Stretch) -> Estimate:
        return regret.even_split_regret(stretch.pulls, self._means.of(stretch.arms))

    def true_regret(self, stretch: Stretch, truth: Floats) -> float:
        return regret.pseudo_regret(stretch.pulls, truth[stretch.arms])


class PersonalisedCosts(Costs):
    """For an experiment in which a pull's worth depends on its context.

    It compares what was earned with what the uniform decisions show of the arms.
    """

    def __init__(self, snapshot: Snapshot, means: Means, error: float) -> None:
        super().__init__(snapshot, means)
        self._all = _pooled(snapshot, error)
        self._uniform = _pooled(evidence.of_arms(snapshot), error)
        cells, buckets = snapshot.cells, len(snapshot.buckets)
        self._by_bucket = np.array(
            [sum_by(cells.bucket, column, buckets) for column in cells.tallies.columns]
        )
        self._stretch_of = np.array([bucket.stretch for bucket in snapshot.buckets])

    def regret(self, stretch: Stretch) -> Estimate:
        means = self._means.of(stretch.arms)
        best = Estimate(*(float(each.max()) for each in (means.estimate, means.lower, means.upper)))
        return (best + -self._earned(stretch)) * float(stretch.pulls.sum())

    def gain(self, stretch: Stretch) -> Estimate:
        return (self._earned(stretch) + -self._uniform) * float(stretch.pulls.sum())

    def true_regret(self, stretch: Stretch, truth: Floats) -> float:
        gap = truth[stretch.arms].max() - self._earned(stretch).estimate
        return float(gap * stretch.pulls.sum())

    def _earned(self, stretch: Stretch) -> Estimate:
        """The stretch's mean reward, with an interval as wide as that of the overall mean."""
        first = self._stretch_of.searchsorted(self._stretch_of[stretch.bucket])
        own = _mean(self.snapshot, self._by_bucket[:, first : stretch.bucket + 1])
        shift = own - _mean(self.snapshot, self._by_bucket)
        return self._all + Estimate(shift, shift, shift)


def _pooled(snapshot: Snapshot, error: float) -> Estimate:
    """The mean of all its decisions, as if they were one arm's."""
    seen, totals = evidence.all_decisions(snapshot), snapshot.totals
    as_one = Evidence(*(np.sum(each, keepdims=True) for each in astuple(seen)))
    ends, _ = arm_intervals(as_one, error, snapshot.experiment.rewards)
    lower, upper = float(ends.lower[0]), float(ends.upper[0])
    mean = _mean(snapshot, np.array(totals.columns))
    return Estimate(min(max(mean, lower), upper), lower, upper)


def _mean(snapshot: Snapshot, tallies: Floats) -> float:
    """The scaled mean of a table whose three rows are pulls, observations and sums."""
    measure = snapshot.experiment.measures[0]
    mean = model.means(measure, Tallies(*tallies.sum(axis=1, keepdims=True)))
    return float(scaled(measure.rewards, mean)[0])
