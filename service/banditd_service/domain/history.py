"""What an audit reads: an experiment's totals, and the same totals split by time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from banditd_service.domain.experiment import Experiment


@dataclass(frozen=True, slots=True)
class Bucket:
    """Consecutive decisions, all made in [start_ms, end_ms) and in one stretch.

    A reward adds to its decision's bucket, so a bucket is final once its window has closed.
    """

    first_round: int
    start_ms: int
    end_ms: int
    stretch: int

    def is_settled(self, now_ms: int, window_ms: int) -> bool:
        return self.end_ms + window_ms <= now_ms


@dataclass(frozen=True, slots=True)
class Tallies:
    """Columns of equal length. `reward_sum` adds up the reported rewards, unscaled."""

    pulls: NDArray[np.int64]
    observations: NDArray[np.int64]
    reward_sum: NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Cells:
    """Sparse tallies, in no order. Rows with the same bucket, arm and `uniform` add up."""

    bucket: NDArray[np.int64]  # index into Snapshot.buckets
    arm: NDArray[np.int64]
    uniform: NDArray[np.bool_]
    tallies: Tallies


@dataclass(frozen=True, slots=True)
class Snapshot:
    """An experiment at `now_ms`.

    `totals` has one row for each arm and is exact. A long history is read in pages, so unsettled
    cells may be a moment ahead of it: in rewards anywhere, and in pulls in the last bucket.
    """

    experiment: Experiment
    now_ms: int
    totals: Tallies
    late_rewards: int
    buckets: tuple[Bucket, ...]  # oldest first; none is empty
    cells: Cells
