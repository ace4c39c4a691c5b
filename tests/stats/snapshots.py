"""Snapshots for tests, written as one table of tallies for each bucket."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from banditd_service.domain.definition import define
from banditd_service.domain.experiment import Arm, Experiment, Metric
from banditd_service.domain.history import Bucket, Cells, Extras, Snapshot, Tallies
from banditd_service.stats.policies import DEFAULT_POLICY

HOUR_MS = 3_600_000


def experiment(arms: int, **settings: Any) -> Experiment:
    """Arms are named a0, a1 and so on."""
    return define(
        name="test",
        arms=tuple(Arm(f"a{arm}") for arm in range(arms)),
        **({"policy": DEFAULT_POLICY} | settings),
    )


@dataclass(frozen=True)
class Hour:
    """One bucket's tallies for every arm. All pulls are reported unless `reported` is given."""

    pulls: ArrayLike
    sums: ArrayLike
    reported: ArrayLike | None = None
    uniform: bool = False
    stretch: int = 0
    squares: ArrayLike | None = None  # by default, of rewards as noisy as their kind allows


def snapshot(
    of: Experiment,
    hours: Sequence[Hour],
    *,
    settled: bool = False,
    idle_hours: int = 0,
    late: int = 0,
    **more: Any,
) -> Snapshot:
    """Taken as the last hour ends, or `idle_hours` later or, if `settled`, a whole window later."""
    shape = len(hours), len(of.arms)
    pulls = np.array([hour.pulls for hour in hours], np.int64).reshape(shape)
    sums = np.array([hour.sums for hour in hours], np.float64).reshape(shape)
    reported = np.array(
        [hour.pulls if hour.reported is None else hour.reported for hour in hours], np.int64
    ).reshape(shape)
    first_rounds = 1 + np.cumsum(pulls.sum(axis=1)) - pulls.sum(axis=1)
    bucket, arm = np.nonzero(pulls)
    squares = _noisiest_squares(of, reported, sums)
    for place, hour in enumerate(hours):
        if hour.squares is not None:
            squares[place] = hour.squares
    return Snapshot(
        experiment=of,
        now_ms=(len(hours) + idle_hours) * HOUR_MS + settled * of.reward_window_ms,
        totals=Tallies(pulls.sum(axis=0), reported.sum(axis=0), sums.sum(axis=0)),
        last_round=int(pulls.sum()),
        extras=no_extras(of),
        late_rewards=late,
        buckets=tuple(
            Bucket(int(first_rounds[i]), i * HOUR_MS, (i + 1) * HOUR_MS, hour.stretch)
            for i, hour in enumerate(hours)
        ),
        cells=Cells(
            bucket,
            arm,
            np.array([hour.uniform for hour in hours], bool)[bucket],
            Tallies(pulls[bucket, arm], reported[bucket, arm], sums[bucket, arm]),
            squares[bucket, arm],
            np.zeros_like(arm),
        ),
        **more,
    )


def cells_beside(state: Snapshot, sums: ArrayLike, reported: ArrayLike | None = None) -> Cells:
    """The same rows and pulls with other 0/1 values, which are given by arm, or by hour and arm."""
    cells, shape = state.cells, (len(state.buckets), len(state.experiment.arms))
    ones, reports = (
        np.broadcast_to(each, shape)[cells.bucket, cells.arm]
        for each in (sums, sums if reported is None else reported)
    )
    return replace(
        cells, tallies=Tallies(cells.tallies.pulls, reports, 1.0 * ones), squares=1.0 * ones
    )


def with_refunded_sales(latest: Sequence[int], refunds: int) -> Snapshot:
    """a1 sells 40% more, and has so many refunds to a0's 400. The second hour has these pulls."""
    of = experiment(2, metrics=(Metric("refund", lower_is_better=True, guardrail=True),))
    pulls = np.array([[5000, 5000], latest])
    sales, refunded = (
        [Hour(each, each * rates) for each in pulls]
        for rates in ([0.1, 0.14], [400 / 5000, refunds / 5000])
    )
    return snapshot(of, sales, settled=True, metric_cells=(snapshot(of, refunded).cells,))


def no_extras(of: Experiment) -> Extras:
    zeros = np.zeros((len(of.measures), len(of.arms)), np.int64)
    return Extras(zeros[0], zeros, zeros[1:], zeros[1:])


def _noisiest_squares(of: Experiment, reported: Any, sums: Any) -> Any:
    if of.sigma is not None:
        return sums**2 / np.maximum(reported, 1) + np.maximum(reported - 1, 0) * of.sigma**2
    return (of.reward_min + of.reward_max) * sums - of.reward_min * of.reward_max * reported
