"""An experiment's totals split into buckets of time, and how their number stays bounded.

    stretch   a time with a fixed set of active arms
    era       a time in which the arms' weights keep their proportions
    period    a run of buckets that is too short for the level of rewards to move much
    ripe      old enough to count with its rewards so far: settled, or a day old
    settled   past its reward window, and so final
    folded    added to the stored sums for each pair of arms, as a period is once it has settled

Arms are compared within periods, so only folded buckets may merge into longer ones.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditd_service.domain.changes import Change
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.limits import DAY_MS, HOUR_MS, MAX_CHANGES_KEPT, SECOND_MS
from banditd_service.domain.memory import Memory

# A new bucket spans this share of the traffic's age, so a timeline reads well at any age. In a
# burst it closes sooner, at this share of the decisions so far, or at PERIOD_DECISIONS if more.
SHARE_OF_AGE = 1 / 48
NARROWEST_MS = 250

FIRST_HOUR_MS = HOUR_MS  # what a decision earns after this is its late part

LONGEST_PERIOD_MS = HOUR_MS
# Each period costs a pair of arms about one decision's worth of evidence, so a period is not ended
# for its size before it has this many.
PERIOD_DECISIONS = 1000
_PERIOD_DECISIONS_PER_ARM = 25

FOLDED_SETS = 4  # of sums, for each measure; see stats/audit/periods.py
FOLDED_COLUMNS = 14  # of a folded row: its set, its two arms and their sums

# Decisions with the same exclusions make a group, and are compared only with each other. Group 0
# has no exclusions. This group takes the decisions for whose exclusions no group was free, and they
# are left out of comparisons.
UNMATCHED = 1
_MOST_GROUPS = 126
_FEWEST_GROUPS = 4

MOST_SEGMENT_ERAS = 10  # each has cells of its own, and one more starts them all afresh
_SLOTS_UNTIL_RIPE = 4  # see `slot_ms`
_MOST_BUCKETS = 96
_FEWEST_BUCKETS = 32
_CELLS_TO_AIM_FOR = 200_000
_MOST_UNSETTLED_CELLS = 320_000


@dataclass(frozen=True)
class Bucket:
    """Consecutive decisions, all made in [start_ms, end_ms) and in one stretch.

    A reward adds to its decision's bucket, so a bucket is final once its window has closed.
    """

    first_round: int
    start_ms: int
    end_ms: int
    stretch: int


class Tallies(NamedTuple):
    """Arrays of one shape. `reward_sum` adds up the reported rewards, unscaled."""

    pulls: NDArray[Any]
    observations: NDArray[Any]
    reward_sum: NDArray[np.float64]


@dataclass(frozen=True)
class Cells:
    """Sparse tallies of one measure, with a row for each bucket, arm, group and `uniform`."""

    bucket: NDArray[np.int64]  # index into Snapshot.buckets
    arm: NDArray[np.int64]
    uniform: NDArray[np.bool_]
    tallies: Tallies
    squares: NDArray[np.float64]  # of the reported rewards, unscaled
    group: NDArray[np.int64]


@dataclass(frozen=True)
class Extras:
    """Totals beyond the reward's tallies. The last axis runs over arms."""

    cancelled: NDArray[np.int64]
    clipped: NDArray[np.int64]  # by measure
    observations: NDArray[np.float64]  # by metric, like the sums
    sums: NDArray[np.float64]


@dataclass(frozen=True)
class Segment:
    """The decisions whose context had one value of one attribute."""

    attribute: int  # index into Experiment.segment_by
    number: int
    value: str
    pulls: NDArray[np.int64]  # by arm
    # Its uniform decisions without exclusions are also counted in slots of time.
    slot_ends_ms: NDArray[np.int64]
    slot_eras: NDArray[np.int64]
    # By slot and arm: the pulls, the observations, and the reported rewards' sum and squares.
    uniform: NDArray[np.float64]


class TimedChange(NamedTuple):
    time_ms: int
    change: Change


class UnitReports(NamedTuple):
    """Reports by unit to the running experiment, by whether the unit had a decision."""

    known: int = 0
    unknown: int = 0


@dataclass(frozen=True, kw_only=True)
class Outline:
    """The shape of an experiment's history at `now_ms`, without its counts."""

    experiment: Experiment
    now_ms: int
    buckets: tuple[Bucket, ...]  # oldest first; each had a decision, which may be cancelled
    last_round: int
    events: int = 0  # of every kind, so far
    folded_before: int = 0  # the periods before this round are folded
    # For each arm whose payload changed after it had traffic, the last round before it last did.
    edits: Mapping[int, int] = field(default_factory=dict)
    # For each measure that was added later, the last round before that.
    metric_starts: Mapping[int, int] = field(default_factory=dict)
    reshared_at: int = 0  # with segments, the last round before the uniform share last changed
    era_ends: tuple[int, ...] = ()  # the last round of each of the latest MAX_CHANGES_KEPT eras

    @cached_property
    def ends_ms(self) -> list[int]:
        """When each bucket ended: as planned, or sooner if the next one opened. Never after now."""
        starts = [*(bucket.start_ms for bucket in self.buckets), self.now_ms]
        return [min(each.end_ms, end) for each, end in zip(self.buckets, starts[1:], strict=True)]

    @cached_property
    def settled(self) -> NDArray[np.bool_]:
        """For each bucket, whether its window has closed."""
        return np.array(list(map(self.is_settled, self.buckets)), dtype=bool)

    @cached_property
    def ripe(self) -> NDArray[np.bool_]:
        """For each bucket, whether it counts with the rewards that it has so far."""
        ends_ms = np.array([bucket.end_ms for bucket in self.buckets], dtype=np.int64)
        return ends_ms + ripe_ms(self.experiment) <= self.now_ms

    @cached_property
    def period_spans_ms(self) -> NDArray[np.int64]:
        """A row of the periods' starts, and one of their ends."""
        spans = [
            (self.buckets[each.start].start_ms, self.ends_ms[each[-1]]) for each in self.periods
        ]
        return np.array(spans, dtype=np.int64).reshape(-1, 2).T

    @cached_property
    def periods(self) -> list[range]:
        """The indexes of each period's buckets. A bucket that is too long is a period by itself."""
        enough, starts = period_decisions(len(self.experiment.arms)), [0]
        for place, bucket in enumerate(self.buckets[1:], 1):
            first = self.buckets[starts[-1]]
            if (
                bucket.first_round - first.first_round >= enough
                or self.ends_ms[place] - first.start_ms > LONGEST_PERIOD_MS
                or not self.are_alike(first, bucket)
            ):
                starts.append(place)
        return [range(*ends) for ends in pairwise([*starts, len(self.buckets)]) if self.buckets]

    @cached_property
    def period_of(self) -> NDArray[np.int64]:
        """For each bucket, the index of its period."""
        return np.repeat(np.arange(len(self.periods)), list(map(len, self.periods)))

    @cached_property
    def first_rounds(self) -> NDArray[np.int64]:
        """For each bucket."""
        return np.array([bucket.first_round for bucket in self.buckets], dtype=np.int64)

    @cached_property
    def stretches(self) -> NDArray[np.int64]:
        """For each bucket."""
        return np.array([bucket.stretch for bucket in self.buckets], dtype=np.int64)

    @cached_property
    def eras(self) -> NDArray[np.int64]:
        """For each bucket. The present era is `len(era_ends)`."""
        return np.searchsorted(self.era_ends, self.first_rounds)

    @property
    def may_mix_eras(self) -> NDArray[np.bool_]:
        """For each bucket, whether it is older than the ends that are kept."""
        first_known = 1 if len(self.era_ends) >= MAX_CHANGES_KEPT else 0
        return self.eras < first_known

    @cached_property
    def foldable_before(self) -> int:
        """The round before which every period is complete and settled."""
        before = self.folded_before
        for period, following in pairwise(self.periods):
            if not self.settled[period].all():
                break
            before = max(before, self.buckets[following.start].first_round)
        return before

    def is_settled(self, bucket: Bucket) -> bool:
        return bucket.end_ms + self.experiment.reward_window_ms <= self.now_ms

    def is_folded(self, bucket: Bucket) -> bool:
        return bucket.first_round < self.folded_before

    def may_be_joined(self, earlier: Bucket, later: Bucket) -> bool:
        """Whether they had the same arms, weights, metrics and, with segments, uniform share."""
        return earlier.stretch == later.stretch and not _between(self._fixed_ends, earlier, later)

    def are_alike(self, earlier: Bucket, later: Bucket) -> bool:
        """Whether they may be joined, had the same payloads, and both or neither are folded."""
        return (
            self.may_be_joined(earlier, later)
            and self.is_folded(earlier) == self.is_folded(later)
            and not _between(self._edit_rounds, earlier, later)
        )

    @cached_property
    def _edit_rounds(self) -> list[int]:
        return sorted(self.edits.values())

    @cached_property
    def _fixed_ends(self) -> list[int]:
        return sorted([*self.era_ends, *self.metric_starts.values(), self.reshared_at])


def _between(last_rounds: list[int], earlier: Bucket, later: Bucket) -> bool:
    """Whether one of these rounds, which are in order, lies between the two buckets' starts."""
    start, end = earlier.first_round, later.first_round
    return bisect_left(last_rounds, start) < bisect_left(last_rounds, end)


@dataclass(frozen=True, kw_only=True)
class Snapshot(Outline):
    """An experiment at `now_ms`.

    `totals` has one row for each arm and is exact. A long history is read in pages, so unsettled
    cells may be a moment ahead of it: in rewards anywhere, and in pulls in the last bucket.
    """

    totals: Tallies
    cells: Cells
    extras: Extras
    # Each has the same rows as `cells`, but no pulls from before its metric was added.
    # With `per_reward` the pulls are those that earned a reward.
    metric_cells: tuple[Cells, ...] = ()
    # The same rows and pulls again. A decision's value here is by how much its reward has changed
    # since FIRST_HOUR_MS after it; the observations are those whose first report came that late.
    late_cells: Cells | None = None
    cancelled_cells: Cells | None = None  # in rows of their own, the pulls that were taken back
    replaced: tuple[int, ...] = ()  # by measure, the reports that took the place of a default
    # What the folded periods showed. stats/audit/periods.py makes these rows, and describes them.
    folded: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, FOLDED_COLUMNS)))
    late_rewards: int = 0
    late_metrics: tuple[int, ...] = ()
    unit_reports: UnitReports = field(default_factory=UnitReports)
    lowest_traffic_share: float = 1.0  # so far
    missing_ids: int = 0  # selections whose unit meant "no id"
    changes: tuple[TimedChange, ...] = ()  # the latest, oldest first
    steered_at: int = 0  # the last round before the policy, a parameter or the half-life changed
    memory: Memory | None = None  # the model's, with only the segments below
    segments: tuple[Segment, ...] = ()  # each attribute's commonest
    crowded: tuple[str, ...] = ()  # the attributes with more values than are told apart
    values_left_out: tuple[int, ...] = ()  # of `segments`, by attribute
    twin: str = ""  # an experiment that has been in step with it; see store/history.py

    @cached_property
    def has_exclusions(self) -> bool:
        return bool(self.cells.group.any())

    @cached_property
    def personalises(self) -> bool:
        """Whether a context has had a part in any decision."""
        return bool(self.experiment.segment_by) and not self.cells.uniform.all()

    @cached_property
    def is_costed(self) -> NDArray[np.bool_]:
        """For each cell, whether regret and gain cover it.

        They leave out decisions with exclusions: an excluded arm could not have been given, and
        its mean comes from other visitors. They leave out earlier eras and, with segments, all
        before the last change of the uniform share, since uniform decisions are a fair sample only
        at one share.
        """
        after = max([self.reshared_at if self.personalises else 0, *self.era_ends])
        is_recent = self.first_rounds[self.cells.bucket] > after
        is_costed: NDArray[np.bool_] = (self.cells.group == 0) & is_recent
        return is_costed

    def is_binary(self, measure: int = 0) -> bool:
        """Whether every report of it so far has been 0 or 1, so that its mean is a percentage."""
        cells, rewards = self.cells_of(measure), self.experiment.measures[measure].rewards
        has_only_ends = np.array_equal(cells.squares, cells.tallies.reward_sum)
        return rewards.support == (0, 1) and rewards.default in (0, 1) and has_only_ends

    def cells_of(self, measure: int) -> Cells:
        return (self.cells, *self.metric_cells)[measure]


def period_decisions(arms: int) -> int:
    return max(PERIOD_DECISIONS, _PERIOD_DECISIONS_PER_ARM * arms)


def widest_unsettled_ms(experiment: Experiment) -> int:
    """The most time that an unsettled bucket may span, and so how late a decision may settle.

    That is longer than a period only where a long window times many arms would make too many cells.
    """
    window = experiment.reward_window_ms
    affordable = window * len(experiment.arms) // _MOST_UNSETTLED_CELLS
    return min(max(window // 10, SECOND_MS), max(LONGEST_PERIOD_MS, affordable))


def ripe_ms(experiment: Experiment) -> int:
    """The age from which a decision counts, with the rewards that it has so far."""
    return min(experiment.reward_window_ms, DAY_MS)


def slot_ms(experiment: Experiment) -> int:
    """The time that one of a segment's cells spans. A decision there ripens with its slot."""
    return ripe_ms(experiment) // _SLOTS_UNTIL_RIPE


def bucket_budget(experiment: Experiment) -> int:
    affordable = _CELLS_TO_AIM_FOR // len(experiment.arms)
    return min(_MOST_BUCKETS, max(_FEWEST_BUCKETS, affordable))


def group_budget(experiment: Experiment) -> int:
    """How many sets of exclusions are told apart within one period, while the cells are few."""
    cells = bucket_budget(experiment) * len(experiment.arms)
    affordable = _CELLS_TO_AIM_FOR // (cells * len(experiment.measures))
    return min(_MOST_GROUPS, max(_FEWEST_GROUPS, affordable))


def plan_merges(outline: Outline) -> Iterator[tuple[Bucket, Bucket]]:
    """Pairs of neighbours to merge, in order. Taking the narrowest pair evens out the widths.

    A long window may need more unsettled buckets than the budget. The settled ones keep half of it.
    """
    budget, widest = bucket_budget(outline.experiment), widest_unsettled_ms(outline.experiment)
    parts = len(set(zip(outline.stretches, outline.eras, strict=True)))
    if (excess := len(outline.buckets) - budget - (parts - 1)) <= 0:
        return
    closed = list(outline.buckets[:-1])  # the last may still be taking decisions
    settled = sum(map(outline.is_settled, closed))

    def may_merge(earlier: Bucket, later: Bucket) -> bool:
        span = later.end_ms - earlier.start_ms
        if not outline.is_settled(earlier):
            return span <= widest and outline.are_alike(earlier, later)
        if settled <= budget // 2 or not outline.is_settled(later):
            return False
        if outline.is_folded(later):
            return outline.may_be_joined(earlier, later)
        return span <= LONGEST_PERIOD_MS and outline.are_alike(earlier, later)

    def span_at(at: int) -> float:
        earlier, later = closed[at : at + 2]
        return later.end_ms - earlier.start_ms if may_merge(earlier, later) else inf

    spans = [span_at(at) for at in range(len(closed) - 1)]
    for _ in range(excess):
        if (narrowest := min(spans, default=inf)) == inf:
            return
        at = spans.index(narrowest)
        yield closed[at], closed[at + 1]
        settled -= outline.is_settled(closed[at])
        closed[at : at + 2] = [replace(closed[at], end_ms=closed[at + 1].end_ms)]
        del spans[at]
        # A merge changes only its neighbours' spans, unless it leaves the settled buckets at half
        # the budget, which ends all merges among those.
        stale = slice(None) if settled == budget // 2 else slice(max(at - 1, 0), at + 1)
        spans[stale] = map(span_at, range(len(spans))[stale])
