"""The audit's rule for a winner, on simulated runs.

It is read only while rates are steady, so no warning holds a winner back, and periods end by their
number of decisions alone, as they do under heavy traffic.
"""

import numpy as np

from banditd_service.domain.audit import Standard
from banditd_service.domain.experiment import Experiment, WinnerBasis
from banditd_service.domain.history import SHARE_OF_AGE, period_decisions
from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.audit import comparisons
from banditd_service.stats.audit.comparisons import Comparisons, Moments
from banditd_service.stats.audit.winner import Standings, own_intervals
from banditd_service.stats.simulation.runs import Runs


class Judge:
    def __init__(self, experiment: Experiment, standard: Standard, runs: Runs) -> None:
        self._rewards, self._standard, self._runs = experiment.rewards, standard, runs
        self._pairs = comparisons.pairs_to_compare(runs.active, control=0)
        self._is_randomized = experiment.basis is WinnerBasis.RANDOMIZED
        count = len(runs.earned)
        self._folded = np.zeros((comparisons.SUMS, count, self._pairs.shape[1]))
        self._at_period_start = np.zeros((3, count, len(runs.active)))
        self.period_end = runs.delay + period_decisions(len(runs.active))  # a round

    def end_period(self, undecided: Ints) -> None:
        self._folded[:, undecided] = self._sums(undecided)
        self._at_period_start[:, undecided] = self._moments(undecided)
        fewest = period_decisions(len(self._runs.active))
        self.period_end += max(fewest, int(SHARE_OF_AGE * self.period_end))

    def winners(self, undecided: Ints) -> Ints:
        (confidence, tolerance), active = self._standard, self._runs.active
        error, is_randomized = comparisons.pair_error(confidence, len(active)), self._is_randomized
        as_one = comparisons.pair_sums(Moments(*self._moments(undecided)), self._pairs)
        direct, overall = (
            Comparisons.both_ways(self._pairs, sums, error, is_randomized=is_randomized)
            for sums in (self._sums(undecided), as_one)
        )
        seen = self._runs.evidence(undecided, randomized=is_randomized)
        own = own_intervals(seen, confidence, self._rewards)
        return Standings(direct, None if is_randomized else overall, own).winner(active, tolerance)

    def _sums(self, runs: Ints) -> Floats:
        """The sums of the ended periods, and of the rewards that the current one has so far."""
        period = Moments(*(self._moments(runs) - self._at_period_start[:, runs]))
        sums: Floats = self._folded[:, runs] + comparisons.pair_sums(period, self._pairs)
        return sums

    def _moments(self, runs: Ints) -> Floats:
        return self._runs.moments(runs, randomized=self._is_randomized)
