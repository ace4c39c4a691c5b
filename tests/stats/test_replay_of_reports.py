"""A replay finds each way in which exclusions, cancels, sums and metrics could go wrong."""

from dataclasses import replace

import pytest

from banditd_service.domain.events import (
    ArmCounts,
    Cancelled,
    MetricCounts,
    Origin,
    Reward,
    Workings,
)
from banditd_service.domain.experiment import Aggregation, Metric
from banditd_service.stats.verification.replay import Mismatch, Replay
from tests.stats.snapshots import experiment

EXPERIMENT = experiment(3, reward_max=10, aggregation=Aggregation.SUM, metrics=(Metric("m"),))
TOTALS = [
    ArmCounts("a0", pulls=1, metrics=(MetricCounts("m", 1, 0.5),)),
    ArmCounts("a1", pulls=1, observations=1, reward_sum=10, clipped=1),
    ArmCounts("a2", cancelled=1),
]


def order(worth, sent, earlier, event):
    return Reward(1, "a1", worth, "", Workings(sent, earlier, event))


@pytest.fixture
def replay():
    replay = Replay(EXPERIMENT, 0, [ArmCounts(arm.name) for arm in TOTALS])
    for round, arm, excluded in (1, "a1", ["a0"]), (2, "a0", []), (3, "a2", []):
        replay.decision(round, arm, Origin(0, {}), uniform=False, excluded=excluded)
    for report in order(6, 6, None, "x"), order(10, 6, 6, "y"), Reward(2, "a0", 0.5, "m"):
        replay.reward(report, time_ms=0)
    replay.cancel(Cancelled(3, "a2"), 0)
    return replay


def test_a_sound_log_passes(replay):
    assert replay.finish(3, TOTALS).recomputed == 3


@pytest.mark.parametrize(
    ("report", "problem"),
    [
        (order(10, 1, 12, "x"), "an event counted twice"),
        (order(7, 1, 6, "z"), "added to 6, not to 12"),
        (order(1, 1, None, "z"), "added to None"),
        (order(13, 1, 12, "z"), "its reward is 13"),
        (order(10, 11, 12, "z"), "outside the range"),
        (Reward(2, "a0", 0.5, "m"), "reported twice"),
        (Reward(2, "a0", 0.5, "other"), "does not measure"),
        (Reward(3, "a2", 0.5, "m"), "after it was cancelled"),
    ],
)
def test_a_wrong_report_is_found(replay, report, problem):
    with pytest.raises(Mismatch, match=problem):
        replay.reward(report, time_ms=0)


@pytest.mark.parametrize(
    ("round", "arm", "problem"),
    [
        (1, "a1", "though it had a report"),
        (2, "a0", "though it had a report"),
        (3, "a2", "after it was cancelled"),
        (4, "a2", "no decision"),
        (2, "a1", "its cancel went to 'a1'"),
    ],
)
def test_a_wrong_cancel_is_found(replay, round, arm, problem):
    with pytest.raises(Mismatch, match=problem):
        replay.cancel(Cancelled(round, arm), 0)


@pytest.mark.parametrize(
    ("arm", "excluded", "problem"),
    [("a2", ["a2"], "was excluded"), ("a1", [], "'a2', which is untried"), ("a0", ["a2"], "'a1'")],
)
def test_a_choice_must_be_the_best_of_the_eligible_arms(replay, arm, excluded, problem):
    def decide():
        replay.decision(4, arm, Origin(0, {}), uniform=False, excluded=excluded)
        replay.finish(4, TOTALS)

    with pytest.raises(Mismatch, match=f"round 4: .*{problem}"):
        decide()


@pytest.mark.parametrize("wrong", [{"cancelled": 1}, {"clipped": 1}, {"metrics": ()}], ids=str)
def test_totals_that_differ_are_found(replay, wrong):
    with pytest.raises(Mismatch, match=next(iter(wrong))):
        replay.finish(3, [replace(TOTALS[0], **wrong), *TOTALS[1:]])
