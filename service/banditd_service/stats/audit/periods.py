"""A snapshot's cells as periods, and the sums that those give each pair of arms.

Sums are kept in four sets: over all decisions or the uniform ones, in short or in long periods. A
long period is a bucket of over an hour, as a huge experiment has, or one from an earlier release.
A folded row holds its set's number, counting on through the measures, the pair's two arms, and
their sums. With segments only the uniform decisions are in any set.

Decisions are compared only within a *stratum*: those of one period that have the same exclusions.
In folded buckets that have merged, a group may hold two sets, but no winner rests on those.
"""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cached_property

import numpy as np

from banditd_service.domain.history import (
    FOLDED_SETS,
    LONGEST_PERIOD_MS,
    UNMATCHED,
    Snapshot,
    period_decisions,
)
from banditd_service.pacing import paced
from banditd_service.stats.arrays import Floats, Ints, Mask, Numbers, sum_by
from banditd_service.stats.audit.comparisons import (
    SUMS,
    Moments,
    pair_sums,
    pairs_to_compare,
    pairs_with,
)
from banditd_service.stats.audit.evidence import (
    NEARLY_COMPLETE,
    active_arms,
    fewest_to_count_early,
    final_cells,
    only,
)

_SHORT, _SHORT_UNIFORM, _LONG, _LONG_UNIFORM = range(FOLDED_SETS)

_RECENT_SHARE = 0.1
_VALUES_AT_ONCE = 10_000  # strata × pairs


class Pending(Enum):
    """What becomes of decisions that have no reward yet."""

    LEFT_OUT = auto()  # only nearly complete periods count, without their few pending decisions
    AT_DEFAULT = auto()  # the same periods count, and those decisions are worth the default
    ALL_AT_DEFAULT = auto()  # every period counts, and all pending decisions are worth the default


def fold(snapshot: Snapshot) -> Floats:
    """The rows of every measure, for all periods before the snapshot's `foldable_before`."""
    measures = range(len(snapshot.experiment.measures))
    return np.concatenate([Periods(snapshot, measure=number).fold() for number in measures])


class Periods:
    def __init__(
        self, snapshot: Snapshot, pending: Pending = Pending.LEFT_OUT, measure: int = 0
    ) -> None:
        self._snapshot, self._pending = snapshot, pending
        self._first_set = FOLDED_SETS * measure
        self._measure = snapshot.experiment.measures[measure]
        is_early = pending is Pending.ALL_AT_DEFAULT
        self._cells = snapshot.cells_of(measure) if is_early else final_cells(snapshot, measure)
        if snapshot.personalises:
            self._cells = only(self._cells, self._cells.uniform)
        experiment, periods = snapshot.experiment, snapshot.periods
        self._arms = len(experiment.arms)
        self.pairs = pairs_to_compare(active_arms(snapshot), experiment.control_index)

        firsts = [snapshot.buckets[period.start] for period in periods]
        ends = np.array([snapshot.ends_ms[period[-1]] for period in periods])
        self._first_rounds = np.array([bucket.first_round for bucket in firsts])
        self._is_long = ends - [bucket.start_ms for bucket in firsts] > LONGEST_PERIOD_MS
        # Strata are in the order of their periods, and each period's first has no exclusions.
        period_of = np.repeat(np.arange(len(periods)), [len(each) for each in periods])
        groups = int(self._cells.group.max(initial=0)) + 1
        of_cell = period_of[self._cells.bucket] * groups + self._cells.group
        strata = np.union1d(np.arange(len(periods)) * groups, of_cell)
        self._stratum_of = strata.searchsorted(of_cell)
        self._period, self._group = np.divmod(strata, groups)
        self._edits = np.zeros(self._arms, dtype=np.int64)
        self._edits[list(snapshot.edits)] = list(snapshot.edits.values())

    def adaptive(self, *, steady: bool) -> Floats:
        """The sums over all decisions. If rates move, a long period gives only its uniform ones."""
        sums: Floats = self._sets[_SHORT] + self._sets[_LONG if steady else _LONG_UNIFORM]
        return sums

    def randomized(self) -> Floats:
        sums: Floats = self._sets[_SHORT_UNIFORM] + self._sets[_LONG_UNIFORM]
        return sums

    def as_one(self) -> Floats:
        """The sums if all periods were one."""
        merged = np.zeros((self._group.max(initial=0) + 1, 3, self._arms))
        np.add.at(merged, self._group, np.stack(self.moments, axis=1))
        return self._add_up(Moments(*merged.transpose(1, 0, 2)), merged[:, 0].sum(axis=1) > 0)

    def fold(self) -> Floats:
        sets = self._sets_before(self._snapshot.foldable_before)
        which, pair = np.nonzero(sets[:, 0])
        return np.column_stack(
            [self._first_set + which, *self.pairs[:, pair], sets[which, :, pair]]
        )

    def latest_sums(self, arm: int, rivals: Ints) -> Iterator[tuple[Ints, Floats]]:
        """For some rivals at a time, their sums against the arm over the last 1, 2, … periods."""
        step, ends_period = max(1, _VALUES_AT_ONCE // len(self._group)), self._group[::-1] == 0
        for start in paced(range(0, len(rivals), step)):
            some = rivals[start : start + step]
            moments = Moments(*(each[::-1, np.append(some, arm)] for each in self.moments))
            pairs = pairs_with(len(some), np.arange(len(some)))[::-1]
            yield some, pair_sums(moments, pairs).cumsum(axis=1)[:, ends_period]

    def decisions_since(self, periods_ago: int) -> int:
        return int(self._snapshot.last_round + 1 - self._first_rounds[-1 - periods_ago])

    @cached_property
    def moments(self) -> Moments:
        """Of all decisions that count, by stratum and arm."""
        return self._moments(np.full(len(self._cells.arm), True))

    def moments_in_usual_group(self, arm: int) -> Moments:
        """By period and arm, for the exclusions under which this arm was mostly given of late."""
        own = self.moments.n[:, arm]
        is_recent = own[::-1].cumsum()[::-1] - own <= _RECENT_SHARE * own.sum()
        is_usual = self._group == np.bincount(self._group, own * is_recent).argmax()
        table = np.zeros((3, len(self._first_rounds), self._arms))
        table[:, self._period[is_usual]] = np.array(self.moments)[:, is_usual]
        return Moments(*table)

    @cached_property
    def counts_pending(self) -> bool:
        """Whether a period that counts still lacks a reward that would have a default."""
        cells = self._cells
        rows = (self._counted & ~self._snapshot.settled)[cells.bucket] & self._has_default
        return bool((cells.tallies.pulls > cells.tallies.observations)[rows].any())

    @property
    def has_long(self) -> bool:
        return bool(self._sets[_LONG].any())

    @cached_property
    def uncounted(self) -> int:
        """How many decisions are in periods that do not count yet."""
        cells = self._snapshot.cells
        return int(cells.tallies.pulls[~self._counted[cells.bucket]].sum())

    @cached_property
    def recent_pulls(self) -> Floats:
        """By stratum and arm, for the latest tenth or so of the decisions with the present arms."""
        snapshot = self._snapshot
        rounds, stretch = snapshot.last_round, len(snapshot.experiment.arm_changes)
        since = rounds - max(period_decisions(self._arms), _RECENT_SHARE * rounds)
        stretches = np.array([snapshot.buckets[each.start].stretch for each in snapshot.periods])
        is_recent = (np.append(self._first_rounds, np.inf)[1:] > since + 1) & (stretches == stretch)
        pulls: Floats = self._table(snapshot.cells.tallies.pulls)[is_recent[self._period]]
        return pulls

    @property
    def _has_default(self) -> bool:
        return not self._measure.ignore_missing

    @cached_property
    def _sets(self) -> Floats:
        return self._sets_before(np.inf)

    def _sets_before(self, round_: float) -> Floats:
        sets, first = self._folded(), self._first_rounds
        wanted = (first >= self._snapshot.folded_before) & (first < round_)
        short = (wanted & ~self._is_long)[self._period]
        long = (wanted & self._is_long)[self._period]
        sets[_SHORT] += self._add_up(self.moments, short)
        sets[_LONG] += self._add_up(self.moments, long)
        if (is_uniform := self._cells.uniform).any():
            uniform = self._moments(is_uniform)
            sets[_SHORT_UNIFORM] += self._add_up(uniform, short)
            sets[_LONG_UNIFORM] += self._add_up(uniform, long)
        return sets

    def _folded(self) -> Floats:
        """The stored sums, less the pairs that are no longer compared or have an edited arm."""
        rows = self._snapshot.folded - np.eye(1, 3 + SUMS) * self._first_set
        rows = rows[(rows[:, 0] >= 0) & (rows[:, 0] < FOLDED_SETS)]
        which, first, second = rows[:, :3].astype(np.int64).T
        keys, compared = first * self._arms + second, self.pairs[0] * self._arms + self.pairs[1]
        last_edit = np.maximum(self._edits[first], self._edits[second])
        kept = np.isin(keys, compared) & (last_edit < self._snapshot.folded_before)
        sets = np.zeros((FOLDED_SETS, SUMS, len(compared)))
        sets[which[kept], :, compared.searchsorted(keys[kept])] = rows[kept, 3:]
        return sets

    def _add_up(self, moments: Moments, wanted: Mask) -> Floats:
        strata, sums = np.flatnonzero(wanted), np.zeros((SUMS, self.pairs.shape[1]))
        step = max(1, _VALUES_AT_ONCE // self.pairs.shape[1])
        for start in paced(range(0, len(strata), step)):
            some = Moments(*(each[strata[start : start + step]] for each in moments))
            sums += pair_sums(some, self.pairs).sum(axis=1)
        return sums

    def _moments(self, rows: Mask) -> Moments:
        snapshot, default = self._snapshot, self._measure.rewards.default
        cells, tallies = self._cells, self._cells.tallies
        first_rounds = np.array([bucket.first_round for bucket in snapshot.buckets])
        is_current = first_rounds[cells.bucket] > self._edits[cells.arm]
        rows = rows & is_current & (cells.group != UNMATCHED) & self._counted[cells.bucket]
        is_final = snapshot.settled[cells.bucket] | (self._pending is not Pending.LEFT_OUT)
        defaults = (
            np.maximum(tallies.pulls - tallies.observations, 0) * is_final * self._has_default
        )
        return Moments(
            self._table(rows * (tallies.observations + defaults)),
            self._table(rows * (tallies.reward_sum + defaults * default)),
            self._table(rows * (cells.squares + defaults * default**2)),
        )

    @cached_property
    def _counted(self) -> Mask:
        """Whether each bucket counts.

        A period counts from its start to the last bucket at which it is settled or nearly complete.
        """
        snapshot, cells = self._snapshot, self._cells
        counted = snapshot.settled | (self._pending is Pending.ALL_AT_DEFAULT)
        pulls, reported = (
            sum_by(cells.bucket, each, len(counted)) * ~counted
            for each in (cells.tallies.pulls, cells.tallies.observations)
        )
        fewest = fewest_to_count_early(pulls.sum(), reported.sum())
        for period in paced(snapshot.periods):
            made = rewarded = 0.0
            for place in period:
                made, rewarded = made + pulls[place], rewarded + reported[place]
                if made >= fewest and rewarded >= NEARLY_COMPLETE * made:
                    counted[period.start : place + 1] = True
        return counted

    def _table(self, by_cell: Numbers) -> Floats:
        """Adds up the cells' values by stratum and arm."""
        place, strata = self._stratum_of * self._arms + self._cells.arm, len(self._group)
        return sum_by(place, by_cell, strata * self._arms).reshape(strata, self._arms)
