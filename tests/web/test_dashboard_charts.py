"""The charts' arithmetic, on histories longer than a test can wait for."""

import math
from itertools import accumulate, pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from banditd_service.domain.audit import Bounds, Estimate, TimelinePoint
from banditd_service.domain.changes import Change, ChangeKind
from banditd_service.domain.experiment import Arm, ArmChange, Experiment
from banditd_service.domain.history import Bucket, Cells, Snapshot, Tallies, TimedChange
from banditd_service.domain.limits import HOUR_MS
from banditd_service.stats.policies import ucb1
from banditd_service.web.dashboard.charts import lift_plot, regret_chart, share_chart, short_names


def chart_of(traffic, now, changes=(), leader="", arm_changes=()):
    """`traffic` has (start, end, each arm's pulls) and perhaps a stretch. Times are in hours."""
    pulls = np.array([each[2] for each in traffic])
    firsts = accumulate(pulls.sum(axis=1)[:-1], initial=1)
    arms = tuple(Arm(str(arm)) for arm in range(pulls.shape[1]))
    bucket, arm = np.nonzero(pulls)
    none = np.zeros(len(arm))
    snapshot = Snapshot(
        experiment=Experiment(
            name="x", arms=arms, control="0", policy=ucb1.POLICY, arm_changes=arm_changes
        ),
        now_ms=now * HOUR_MS,
        buckets=tuple(
            Bucket(first, round(start * HOUR_MS), round(end * HOUR_MS), sum(stretch))
            for first, (start, end, _, *stretch) in zip(firsts, traffic, strict=True)
        ),
        totals=Tallies(pulls.sum(axis=0), none, none),
        cells=Cells(bucket, arm, none > 0, Tallies(pulls[bucket, arm], none, none), none, none),
        last_round=int(pulls.sum()),
        extras=None,
        changes=tuple(TimedChange(at * HOUR_MS, Change(kind)) for at, kind in changes),
    )
    return share_chart(snapshot, leader)


def drawn(chart):
    """Each step's kind, and the hour at which it starts."""
    steps = zip(chart["steps"], chart["edges_ms"], strict=False)
    return [(step["kind"], round(edge / HOUR_MS)) for step, edge in steps]


def test_shares_are_per_step_and_a_thin_step_joins_the_next():
    chart = chart_of([(0, 1, [75, 25]), (1, 2, [0, 2]), (2, 3, [10, 88])], now=3)
    assert drawn(chart) == [("traffic", 0), ("traffic", 1)]
    assert [arm["y"] for arm in chart["arms"]] == [[0.75, 0.1], [0.25, 0.9]]


def test_pauses_and_idle_days_are_told_apart_and_have_no_shares():
    traffic = [(0, 24, [500, 500]), (48, 72, [200, 800]), (96, 120, [100, 900])]
    changes = [(24, ChangeKind.PAUSED), (40, ChangeKind.RESUMED), (120, ChangeKind.CONCLUDED)]
    chart = chart_of(traffic, now=10_000, changes=changes)
    assert drawn(chart) == [
        *[("traffic", 0), ("paused", 24), ("idle", 40), ("traffic", 48)],
        *[("idle", 72), ("traffic", 96), ("concluded", 120)],
    ]
    assert chart["arms"][1]["y"] == [0.5, 0, 0, 0.8, 0, 0.9, 0]
    assert chart["edges_ms"][-1] < 150 * HOUR_MS, "the long conclusion squeezes the traffic"


def test_a_pause_inside_a_merged_bucket_shows():
    changes = [(3, ChangeKind.PAUSED), (6, ChangeKind.RESUMED)]
    chart = chart_of([(0, 10, [50, 50])], now=10, changes=changes)
    assert drawn(chart) == [("traffic", 0), ("paused", 3), ("traffic", 6)]


def test_no_step_reaches_back_before_an_arm_even_if_its_change_has_no_time():
    traffic = [(0, 5, [5, 5, 0]), (5, 10, [0, 0, 10], 1)]
    chart = chart_of(traffic, now=10, arm_changes=(ArmChange(2, active=True),))
    assert chart["arms"][2]["y"] == [0, 1]


def test_a_trickle_is_not_idle_time_and_a_burst_is_wide_enough_to_see():
    trickle = chart_of([(hour, hour + 0.01, [1, 0]) for hour in range(0, 120, 3)], now=117)
    assert drawn(trickle) == [("traffic", 0)]
    bursts = chart_of([(hour, hour + 0.001, [90, 90]) for hour in (0, 24, 48)], now=49)
    assert [kind for kind, _ in drawn(bursts)] == ["traffic", "idle"] * 3
    assert min(b - a for a, b in pairwise(bursts["edges_ms"])) > HOUR_MS / 4


def test_a_burst_is_not_widened_back_past_the_arrival_of_an_arm():
    changes = [(1, ChangeKind.PAUSED), (99.9, ChangeKind.ARM_ADDED), (99.99, ChangeKind.RESUMED)]
    chart = chart_of([(0, 1, [50, 0]), (99.99, 100, [50, 50])], now=100, changes=changes)
    assert chart["edges_ms"][-2] == 99.9 * HOUR_MS


def test_thousands_of_buckets_make_few_steps_that_name_the_control_and_the_leader():
    chart = chart_of([(at, at + 1, range(1, 31)) for at in range(2300)], now=2300, leader="5")
    assert len(chart["steps"]) <= 60
    names = [arm["name"] for arm in chart["arms"]]
    assert names == ["0", "5", *map(str, range(22, 30)), "All other arms"]
    assert sum(arm["y"][0] for arm in chart["arms"]) == pytest.approx(1, abs=0.001)


@pytest.mark.parametrize(
    "names",
    [
        [f"{'a' * 60}{x}{'b' * 60}{y}{'c' * 60}" for x in "12" for y in "12"],
        ["W" * 100, "W" * 101, "W" * 200, "W" * 40],
        ["x" * 13 + letter + "y" * 99 for letter in "ab"],
    ],
)
def test_short_names_differ(names):
    assert len(set(short_names(names).values())) == len(names)


def test_one_wide_interval_does_not_flatten_the_other_lifts():
    lifts = [Estimate(0.1, 0.05, 0.15), Estimate(0, -0.1, 0.1), Estimate(0.2, -0.9, math.inf)]
    lifts.append(Estimate(0.2, -0.9, 50))
    plot = lift_plot([SimpleNamespace(name=id(e), lift=e, difference=e) for e in lifts])
    assert [plot.position(value) for value in (-0.9, 0, 0.1, math.inf)] == [0, 50, 60, 100]


def test_a_bound_is_drawn_only_if_it_fits_the_scale():
    bounds = Bounds(problem_dependent=9000, problem_independent=150)
    point = TimelinePoint(1000, 100, {}, Estimate(5, 1, 20), Estimate(50, 10, 100), bounds)
    chart = regret_chart([point], is_fixed=False)
    assert [line["y"][-1] for line in chart["bounds"]] == [150]
    assert [value for _, value in chart["off_scale"]] == [9000]
