"""The audit's rule for a winner, on simulated runs.

It is read only while rates are steady, so neither drift nor a reversal is tested, and periods end
by their number of decisions alone, as they do under heavy traffic.
"""

import numpy as np

from banditd_service.domain.audit import Standard
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import SHARE_OF_AGE, period_decisions
from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.audit import comparisons
from banditd_service.stats.audit.comparisons import Comparisons, Moments
from banditd_service.stats.audit.contest import UNCONFIRMED_ERROR, winner_on_one_basis
from banditd_service.stats.audit.intervals import NOBODY, arm_intervals, error_rate
from banditd_service.stats.simulation.runs import Runs


class Judge:
    def __init__(self, experiment: Experiment, standard: Standard, runs: Runs) -> None:
        self._rewards, self._standard, self._runs = experiment.rewards, standard, runs
        self._pairs = comparisons.pairs_to_compare(runs.active, control=0)
        # Whether each basis is randomized, in the audit's order. Under a share of 1 they are one.
        self._bases = {0.0: [False], 1.0: [True]}.get(experiment.uniform_share, [True, False])
        if experiment.segment_by:  # the policy's own decisions say more of who got an arm
            self._bases = [True]
        count = len(runs.earned)
        self._folded = np.zeros((len(self._bases), comparisons.SUMS, count, self._pairs.shape[1]))
        self._at_period_start = np.zeros((len(self._bases), 3, count, len(runs.active)))
        self.period_end = runs.delay + period_decisions(len(runs.active))  # a round

    def end_period(self, undecided: Ints) -> None:
        for basis in range(len(self._bases)):
            self._folded[basis][:, undecided] = self._sums(basis, undecided)
            self._at_period_start[basis][:, undecided] = self._moments(basis, undecided)
        fewest = period_decisions(len(self._runs.active))
        self.period_end += max(fewest, int(SHARE_OF_AGE * self.period_end))

    def winners(self, undecided: Ints) -> Ints:
        (confidence, tolerance), active = self._standard, self._runs.active
        error, best = comparisons.pair_error(confidence, len(active)), np.array(NOBODY)
        for basis, randomized in enumerate(self._bases):
            sums = self._sums(basis, undecided)
            share = 1 if randomized == self._bases[-1] else UNCONFIRMED_ERROR
            direct = Comparisons.both_ways(
                self._pairs, sums, share * error, is_randomized=randomized
            )
            evidence = self._runs.evidence(undecided, randomized=randomized)
            by_arm, _ = arm_intervals(evidence, error_rate(confidence, len(active)), self._rewards)
            found = winner_on_one_basis(direct, by_arm, active, tolerance, self._rewards.scale)
            best = np.where(best == NOBODY, found, best)
        return best

    def _sums(self, basis: int, runs: Ints) -> Floats:
        """The sums of the ended periods, and of the rewards that the current one has so far."""
        period = self._moments(basis, runs) - self._at_period_start[basis][:, runs]
        sums: Floats = self._folded[basis][:, runs]
        return sums + comparisons.pair_sums(Moments(*period), self._pairs)

    def _moments(self, basis: int, runs: Ints) -> Floats:
        return self._runs.moments(runs, randomized=self._bases[basis])
