"""Which arm has won, which leads, and how much more it would take."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from banditd_service.domain.audit import Standard
from banditd_service.domain.experiment import WinnerBasis
from banditd_service.domain.history import Snapshot
from banditd_service.stats.arrays import Ints, Mask
from banditd_service.stats.audit import evidence, intervals
from banditd_service.stats.audit.comparer import Comparer
from banditd_service.stats.audit.comparisons import Comparisons, pair_weight
from banditd_service.stats.audit.guardrails import Harm, harms
from banditd_service.stats.audit.intervals import NOBODY, Intervals
from banditd_service.stats.audit.periods import Periods
from banditd_service.stats.audit.reversal import Reversal, fallen_alone, lately_beaten

# Two bases are two chances of a false winner. So unless all decisions together show a winner too,
# the uniform ones alone must show one with only this share of the allowed error.
UNCONFIRMED_ERROR = 0.1

_LONGEST_FORECAST = 1e15


def winner_on_one_basis(
    direct: Comparisons, by_arm: Intervals | None, active: Mask, tolerance: float, scale: float
) -> Ints:
    """By direct comparison or else by the arms' own intervals, which are in scaled rewards."""
    best = direct.winner(active, tolerance)
    if by_arm is None:
        return best
    return np.where(best == NOBODY, intervals.winner(by_arm, active, tolerance / scale), best)


@dataclass(frozen=True)
class Contest:
    snapshot: Snapshot
    standard: Standard
    by_arm: Intervals | None  # over all decisions; None if no arm can have one
    steady: bool

    @cached_property
    def comparers(self) -> list[Comparer]:
        """One for the reward, and then one for each metric."""
        measures = range(len(self.snapshot.experiment.measures))
        return [Comparer(self.snapshot, n, self.standard.confidence, self.steady) for n in measures]

    @property
    def reward(self) -> Comparer:
        return self.comparers[0]

    @property
    def periods(self) -> Periods:
        return self.reward.periods

    @cached_property
    def harms(self) -> list[Harm]:
        return list(harms(self.comparers[1:]))

    @property
    def can_win_by_own_interval(self) -> bool:
        """Not if an arm's totals mix two payloads, or exclusions gave the arms other visitors."""
        is_edited = evidence.active_arms(self.snapshot)[list(self.snapshot.edits)].any()
        return self.by_arm is not None and not is_edited and not self.snapshot.has_exclusions

    @property
    def winner(self) -> tuple[int, WinnerBasis | None]:
        return (NOBODY, None) if self.reversal else self._proven

    @cached_property
    def leader(self) -> int:
        """Among the arms that no rival clearly beats, the one with the highest lower end."""
        best, _ = self._proven
        if best != NOBODY or not self.snapshot.buckets:
            return best
        if self.by_arm is None or not self.can_win_by_own_interval:
            return self._front_runner
        among = self._unbeaten if self._unbeaten.any() else self._contenders()
        return int(intervals.leader(self.by_arm, among))

    @cached_property
    def reversal(self) -> Reversal | None:
        rivals = np.setdiff1d(np.flatnonzero(self._contenders()), [self.leader])
        if self.leader == NOBODY or len(rivals) == 0:
            return None
        case = self.periods, self.leader, rivals, self.standard.tolerance
        beaten = lately_beaten(*case, is_randomized=self.reward.is_randomized)
        return beaten or fallen_alone(*case, is_winner=self._proven[0] != NOBODY)

    def decisions_needed(self, basis: WinnerBasis) -> int | None:
        """How many more would give a winner on this basis, if estimates and allocation hold."""
        basis = WinnerBasis.RANDOMIZED if self.snapshot.personalises else basis
        best, recent = self._front_runner, self.periods.recent_pulls
        if best == NOBODY or self.reversal or not recent.any():
            return None
        direct = self.reward.adaptive if basis is WinnerBasis.ADAPTIVE else self.reward.on(basis)
        direct = direct.only((direct.arm == best) & self._contenders(basis)[direct.rival])
        missing = direct.weight_missing(self.standard.tolerance)
        if basis is WinnerBasis.ADAPTIVE:
            weights = pair_weight(recent[:, direct.arm], recent[:, direct.rival])
            growth = weights.sum(axis=0) / recent.sum()
        else:
            experiment = self.snapshot.experiment
            growth = experiment.uniform_share / len(experiment.active_arms) / 2
        with np.errstate(all="ignore"):
            needed = np.where(missing == 0, 0, missing / growth).max() - self.periods.uncounted
        return max(math.ceil(needed), 0) if needed < _LONGEST_FORECAST else None

    @cached_property
    def _proven(self) -> tuple[int, WinnerBasis | None]:
        tolerance, scale = self.standard.tolerance, self.snapshot.experiment.rewards.scale
        for basis, direct, by_arm in self._bases():
            contenders = self._contenders(basis)
            best = int(winner_on_one_basis(direct, by_arm, contenders, tolerance, scale))
            if self.harms and contenders.sum() == 1:  # the control
                best = int(contenders.argmax())
            is_harmless = all(harm.arm != best for harm in self.harms)
            # A tolerance may admit worse arms too.
            if best != NOBODY and is_harmless and self._unbeaten[best]:
                return best, basis
        return NOBODY, None

    def _bases(self) -> Iterator[tuple[WinnerBasis, Comparisons, Intervals | None]]:
        """The bases on which an arm may win, each with its evidence. The stronger comes first."""
        snapshot, arms = self.snapshot, len(self.snapshot.experiment.arms)
        is_usable, adaptive = self.can_win_by_own_interval, self.reward.adaptive
        if snapshot.cells.uniform.any():
            uniform = evidence.randomized_decisions(snapshot)
            error = intervals.error_rate(self.standard.confidence, arms)
            by_arm, _ = intervals.arm_intervals(uniform, error, snapshot.experiment.rewards)
            is_given = is_usable and bool(uniform.pulls.any())
            is_confirmed = adaptive.winner(self._contenders(), self.standard.tolerance) != NOBODY
            direct = self.reward.on(
                WinnerBasis.RANDOMIZED, 1 if is_confirmed else UNCONFIRMED_ERROR
            )
            yield WinnerBasis.RANDOMIZED, direct, by_arm if is_given else None
        if snapshot.buckets and not snapshot.personalises:
            is_given = is_usable and self.steady
            yield WinnerBasis.ADAPTIVE, adaptive, self.by_arm if is_given else None

    @cached_property
    def _unbeaten(self) -> Mask:
        """The contenders that no other clearly beats."""
        direct, unbeaten = self.reward.adaptive, self._contenders()
        unbeaten[direct.arm[(direct.intervals.upper < 0) & unbeaten[direct.rival]]] = False
        return unbeaten

    @cached_property
    def _front_runner(self) -> int:
        """The arm whose worst comparison looks best, once all of them have evidence."""
        direct, contenders = self.reward.adaptive, self._contenders()
        worst = direct.worst(np.where(direct.is_known, direct.difference, -np.inf), contenders)
        return int(worst.argmax()) if worst.max() > -np.inf else NOBODY

    def _contenders(self, basis: WinnerBasis = WinnerBasis.ADAPTIVE) -> Mask:
        """The active arms, less those that this basis shows to harm a guardrail."""
        contenders, bases = evidence.active_arms(self.snapshot), (basis, WinnerBasis.RANDOMIZED)
        contenders[[harm.arm for harm in self.harms if harm.basis in bases]] = False
        return contenders
