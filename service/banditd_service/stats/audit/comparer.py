"""The comparisons of a snapshot's arms on one measure: the reward, or a metric."""

from dataclasses import dataclass, replace
from functools import cached_property

from banditd_service.domain.experiment import WinnerBasis
from banditd_service.domain.history import Snapshot
from banditd_service.stats.audit.comparisons import Comparisons, pair_error
from banditd_service.stats.audit.periods import Pending, Periods


@dataclass(frozen=True)
class Comparer:
    snapshot: Snapshot
    measure: int
    confidence: float
    steady: bool

    @cached_property
    def periods(self) -> Periods:
        return Periods(self.snapshot, measure=self.measure)

    @cached_property
    def is_even_split(self) -> bool:
        """Whether every decision was uniform."""
        return bool(self.snapshot.cells.uniform.all())

    @property
    def is_randomized(self) -> bool:
        """Whether every decision that is compared was uniform."""
        return self.is_even_split or self.snapshot.personalises

    @cached_property
    def adaptive(self) -> Comparisons:
        return self.on(WinnerBasis.ADAPTIVE)

    @cached_property
    def early_look(self) -> Comparisons:
        periods = Periods(self.snapshot, Pending.ALL_AT_DEFAULT, self.measure)
        return self._compare(periods, WinnerBasis.ADAPTIVE, 1)

    @cached_property
    def overall(self) -> Comparisons | None:
        """With all periods merged. None if that is unfair, or would add nothing to `adaptive`."""
        if self.is_randomized or not self.steady:
            return None
        pairs, sums = self.periods.pairs, self.periods.as_one()
        return Comparisons.both_ways(pairs, sums, self.adaptive.error, is_randomized=False)

    def on(self, basis: WinnerBasis, error_share: float = 1) -> Comparisons:
        comparisons = self._compare(self.periods, basis, error_share)
        if not self.periods.counts_pending:
            return comparisons
        other = self._compare(self._at_default, basis, error_share)
        return replace(comparisons, if_unreported=other)

    @cached_property
    def _at_default(self) -> Periods:
        return Periods(self.snapshot, Pending.AT_DEFAULT, self.measure)

    def _compare(self, periods: Periods, basis: WinnerBasis, error_share: float) -> Comparisons:
        is_adaptive = basis is WinnerBasis.ADAPTIVE
        sums = periods.adaptive(steady=self.steady) if is_adaptive else periods.randomized()
        error = error_share * pair_error(self.confidence, len(self.snapshot.experiment.arms))
        return Comparisons.both_ways(
            periods.pairs, sums, error, is_randomized=self.is_randomized or not is_adaptive
        )
