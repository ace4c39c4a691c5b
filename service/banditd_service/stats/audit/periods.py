"""A snapshot's cells as periods, and the comparisons that those give each pair of arms.

Decisions are compared only within a *stratum*: those of one period that have the same exclusions.
Once folded buckets have merged, a group may mix two sets of exclusions; no winner rests on those.

Folded sums are kept in four sets: over all decisions or the uniform ones, in short or in long
periods. A long period is a bucket of over an hour, as a huge experiment has, or one of format 1.
A folded row holds its set's number, counting on through the measures, the pair's two arms, and
their sums.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np

from banditd_service.domain.audit import Standard
from banditd_service.domain.experiment import WinnerBasis
from banditd_service.domain.history import (
    FOLDED_SETS,
    LONGEST_PERIOD_MS,
    UNMATCHED,
    Cells,
    Snapshot,
    period_decisions,
)
from banditd_service.stats.arrays import Floats, Ints, Mask, Numbers, sum_by
from banditd_service.stats.audit import comparisons, evidence
from banditd_service.stats.audit.comparisons import SUMS, Comparisons, Moments, pair_sums

_UNIFORM, _LONG = 1, 2  # the bits of a set's number

_RECENT_SHARE = 0.1
_VALUES_AT_ONCE = 10_000  # strata × pairs


class Pending(Enum):
    """What becomes of decisions that are not ripe."""

    LEFT_OUT = auto()  # only nearly complete periods count, without their few pending decisions
    AT_DEFAULT = auto()  # the same periods count, and those decisions are worth the default
    ALL_AT_DEFAULT = auto()  # every period counts, and all pending decisions are worth the default


def fold(snapshot: Snapshot) -> Floats:
    """The rows of every measure, for all periods before the snapshot's `foldable_before`."""
    measures = range(len(snapshot.experiment.measures))
    return np.concatenate([Periods(snapshot, measure=number).fold() for number in measures])


@dataclass
class Periods:
    """One measure of the decisions on the experiment's basis."""

    snapshot: Snapshot
    standard: Standard = Standard()  # noqa: RUF009 (a tuple)
    measure: int = 0
    pending: Pending = Pending.LEFT_OUT
    drifts: bool = False
    other: Cells | None = None  # in place of the measure's: values that are 0 unless reported

    def __post_init__(self) -> None:
        snapshot, experiment = self.snapshot, self.snapshot.experiment
        self.is_randomized = experiment.basis is WinnerBasis.RANDOMIZED
        self._arms = len(experiment.arms)
        self._error = comparisons.pair_error(self.standard.confidence, self._arms)
        self._has_default = not experiment.measures[self.measure].ignore_missing
        self._first_buckets = [period.start for period in snapshot.periods]
        # For each arm, the round after which it has had its present payload.
        self._edits = np.zeros(self._arms, dtype=np.int64)
        self._edits[list(snapshot.edits)] = list(snapshot.edits.values())

    @cached_property
    def compared(self) -> Comparisons:
        """Every pair over all periods. If rates move, a long one gives only uniform decisions."""
        short = _UNIFORM * self.is_randomized
        long = _LONG + _UNIFORM * (self.is_randomized or self.drifts)
        compared = self._both_ways(self._set(short, np.inf) + self._set(long, np.inf))
        cells = self._cells
        lacks_reports = cells.tallies.pulls > cells.tallies.observations
        if self._has_default and (lacks_reports & self._is_left_out)[self._counts].any():
            other = replace(self, pending=Pending.AT_DEFAULT).compared
            return replace(compared, if_unreported=other)
        return compared

    def as_one(self) -> Comparisons | None:
        """As if each era were one period. Uniform decisions have no use for that."""
        if self.is_randomized:
            return None
        period, group, _ = self._strata
        era = self.snapshot.eras[self._first_buckets][period]
        groups = np.unique(era * (group.max(initial=0) + 1) + group, return_inverse=True)[1]
        merged = np.zeros((groups.max(initial=0) + 1, *np.shape(self.moments)[::2]))
        np.add.at(merged, groups, np.stack(self.moments, axis=1))
        return self._both_ways(self._add_up(merged.transpose(1, 0, 2)[:, merged.any(axis=(1, 2))]))

    def fold(self) -> Floats:
        before = self.snapshot.foldable_before
        sets = np.array([self._set(number, before) for number in range(FOLDED_SETS)])
        which, pair = np.nonzero(sets[:, 0])
        numbers = FOLDED_SETS * self.measure + which
        return np.column_stack([numbers, *self._pairs[:, pair], sets[which, :, pair]])

    def splits(self, arm: int, rivals: Ints) -> Iterator[tuple[Comparisons, Comparisons]]:
        """The arm against some rivals at a time: before each later period, and from it on."""
        starts = np.flatnonzero(self._strata[1] == 0)[1:]
        step = max(1, _VALUES_AT_ONCE // len(self._strata[1]))
        for first in range(0, len(rivals), step):
            some = rivals[first : first + step]
            moments = Moments(*(each[:, np.append(some, arm)] for each in self.moments))
            sums = pair_sums(moments, comparisons.pairs_with(len(some), np.arange(len(some))))
            sides = sums.cumsum(axis=1)[:, starts - 1], sums[:, ::-1].cumsum(axis=1)[:, -1 - starts]
            arms = np.full_like(some, arm), some
            before, after = (Comparisons(*arms, s, self._error, self.is_randomized) for s in sides)
            yield before, after

    @cached_property
    def moments(self) -> Moments:
        """Of the decisions that count, by stratum and arm."""
        return self._moments(only_uniform=self.is_randomized)

    def moments_in_usual_group(self, arm: int) -> Moments:
        """By period and arm, for the exclusions under which this arm was mostly given of late."""
        own, (period, group, _) = self.moments.n[:, arm], self._strata
        is_recent = own[::-1].cumsum()[::-1] - own <= _RECENT_SHARE * own.sum()
        is_usual = group == np.bincount(group, own * is_recent).argmax()
        table = np.zeros((3, len(self.snapshot.periods), self._arms))
        table[:, period[is_usual]] = np.array(self.moments)[:, is_usual]
        return Moments(*table)

    @property
    def is_long(self) -> Mask:
        """For each period."""
        starts, ends = self.snapshot.period_spans_ms
        is_long: Mask = ends - starts > LONGEST_PERIOD_MS
        return is_long

    @cached_property
    def uncounted(self) -> int:
        """How many decisions are in periods that do not count yet."""
        return int(self.snapshot.cells.tallies.pulls[~self._counts].sum())

    @cached_property
    def recent_pulls(self) -> Floats:
        """By stratum and arm, the latest tenth or so of the decisions, in this stretch and era."""
        snapshot = self.snapshot
        rounds, stretch = snapshot.last_round, len(snapshot.experiment.arm_changes)
        since = rounds - max(period_decisions(self._arms), _RECENT_SHARE * rounds)
        since = max([since, *snapshot.era_ends[-1:]])
        ends = np.append(snapshot.first_rounds[self._first_buckets], rounds + 1)[1:]
        is_recent = (ends > since + 1) & (snapshot.stretches[self._first_buckets] == stretch)
        pulls: Floats = self._table(snapshot.cells.tallies.pulls)[is_recent[self._strata[0]]]
        return pulls

    @cached_property
    def counted(self) -> Mask:
        """For each bucket, whether its decisions are compared."""
        if self.pending is Pending.ALL_AT_DEFAULT:
            return np.ones_like(self.snapshot.ripe)
        return evidence.nearly_complete(self.snapshot, self.measure, self.snapshot.ripe)

    @cached_property
    def _cells(self) -> Cells:
        if self.pending is Pending.ALL_AT_DEFAULT:
            return self.other or self.snapshot.cells_of(self.measure)
        return evidence.final_cells(self.snapshot, self.measure)

    @cached_property
    def _strata(self) -> tuple[Ints, Ints, Ints]:
        """Each stratum's period and group, and each cell's stratum.

        They are in order, and each period opens with one for no exclusions, even if it is empty.
        """
        snapshot, cells = self.snapshot, self._cells
        groups = int(cells.group.max(initial=0)) + 1
        of_cell = snapshot.period_of[cells.bucket] * groups + cells.group
        sizes = np.bincount(of_cell, minlength=len(snapshot.periods) * groups)
        sizes[::groups] += 1
        strata = np.flatnonzero(sizes)
        return strata // groups, strata % groups, strata.searchsorted(of_cell)

    def _set(self, number: int, before: float) -> Floats:
        """One set's sums, folded or not, for the periods before a round."""
        first = self.snapshot.first_rounds[self._first_buckets]
        only_uniform = bool(number & _UNIFORM)
        is_unfolded = (first >= self.snapshot.folded_before) | bool(self.other)
        wanted = is_unfolded & (first < before) & (self.is_long == bool(number & _LONG))
        has_folded = len(self.snapshot.folded) and not self.other
        sums = self._folded(number) if has_folded else np.zeros((SUMS, self._pairs.shape[1]))
        if wanted.any():
            is_usual = only_uniform == self.is_randomized
            moments = self.moments if is_usual else self._moments(only_uniform)
            sums += self._add_up(np.array(moments)[:, wanted[self._strata[0]]])
        return sums

    def _folded(self, number: int) -> Floats:
        """The stored sums, less the pairs that are no longer compared or have an edited arm."""
        rows, pairs, arms = self.snapshot.folded, self._pairs, self._arms
        rows = rows[rows[:, 0] == FOLDED_SETS * self.measure + number]
        first, second = rows[:, 1:3].astype(np.int64).T
        keys, compared = first * arms + second, pairs[0] * arms + pairs[1]
        last_edit = np.maximum(self._edits[first], self._edits[second])
        kept = np.isin(keys, compared) & (last_edit < self.snapshot.folded_before)
        sums = np.zeros((SUMS, len(compared)))
        sums[:, compared.searchsorted(keys[kept])] = rows[kept, 3:].T
        return sums

    def _add_up(self, moments: Floats) -> Floats:
        sums = np.zeros((SUMS, self._pairs.shape[1]))
        step = max(1, _VALUES_AT_ONCE // self._pairs.shape[1])
        for start in range(0, moments.shape[1], step):
            sums += pair_sums(Moments(*moments[:, start : start + step]), self._pairs).sum(axis=1)
        return sums

    def _both_ways(self, sums: Floats) -> Comparisons:
        return Comparisons.both_ways(
            self._pairs, sums, self._error, is_randomized=self.is_randomized
        )

    def _moments(self, only_uniform: bool) -> Moments:
        cells, (pulls, observations, sums) = self._cells, self._cells.tallies
        rows = self._counts & (self.snapshot.first_rounds[cells.bucket] > self._edits[cells.arm])
        rows &= ~self.snapshot.may_mix_eras[cells.bucket]
        rows &= (cells.group != UNMATCHED) & (cells.uniform | (not only_uniform))
        missing = np.maximum(pulls - observations, 0) * ~self._is_left_out * self._has_default
        rewards = self.snapshot.experiment.measures[self.measure].rewards
        reported = Moments(observations, sums, cells.squares)
        by_cell = reported.plus(missing, 0 if self.other else rewards.default)
        return Moments(*(self._table(rows * each) for each in by_cell))

    def _table(self, by_cell: Numbers) -> Floats:
        """Adds up the cells' values by stratum and arm."""
        place, strata = self._strata[2] * self._arms + self._cells.arm, len(self._strata[0])
        return sum_by(place, by_cell, strata * self._arms).reshape(strata, self._arms)

    @property
    def _counts(self) -> Mask:
        """For each cell, whether its period counts."""
        return self.counted[self._cells.bucket]

    @property
    def _is_left_out(self) -> Mask:
        """For each cell, whether its decisions that have no report are left out."""
        return ~self.snapshot.ripe[self._cells.bucket] & (self.pending is Pending.LEFT_OUT)

    @cached_property
    def _pairs(self) -> Ints:
        active = evidence.active_arms(self.snapshot)
        return comparisons.pairs_to_compare(active, self.snapshot.experiment.control_index)
