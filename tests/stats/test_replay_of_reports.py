"""A replay finds each way in which exclusions, cancels, sums and metrics could go wrong."""

from dataclasses import replace

import pytest

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.experiment import Aggregation, Metric
from banditd_service.stats.verification import Mismatch
from tests.stats.replaying import ArmCounts, counts, replayed
from tests.stats.snapshots import experiment

EXPERIMENT = experiment(3, reward_max=10, aggregation=Aggregation.SUM, metrics=(Metric("m"),))
TOTALS = [
    ArmCounts("a0", pulls=1, metrics=({"name": "m", "observations": 1, "sum": 0.5},)),
    ArmCounts("a1", pulls=1, observations=1, reward_sum=10, clipped=1),
    ArmCounts("a2", cancelled=1),
]


def decision(round, arm, excluded=()):
    return pb.LogEvent(decision={"round": round, "arm": arm, "exclude_arms": excluded})


def order(worth, sent, earlier, event):
    report = {"value": sent, "earlier_sum": earlier, "event_hash": event}
    return pb.LogEvent(reward={"round": 1, "arm": "a1", "reward": worth, "report": report})


def metric(round, arm, value, name):
    return pb.LogEvent(metric={"round": round, "arm": arm, "value": value, "metric": name})


def cancel(round, arm):
    return pb.LogEvent(cancel={"round": round, "arm": arm})


def replay(*further, totals=TOTALS):
    events = [counts("checkpoint", 0, [ArmCounts(arm.name) for arm in TOTALS])]
    events += decision(1, "a1", ["a0"]), decision(2, "a0"), decision(3, "a2")
    events += order(6, 6, None, "x"), order(10, 6, 6, "y"), metric(2, "a0", 0.5, "m")
    return replayed(EXPERIMENT, [*events, cancel(3, "a2"), *further, counts("totals", 3, totals)])


def test_a_sound_log_passes():
    assert replay().recomputed == 3


@pytest.mark.parametrize(
    ("report", "problem"),
    [
        (order(10, 1, 12, "x"), "an event counted twice"),
        (order(7, 1, 6, "z"), "added to 6.0, not to 12"),
        (order(1, 1, None, "z"), "added to None"),
        (order(13, 1, 12, "z"), "its reward is 13"),
        (order(10, 11, 12, "z"), "outside the range"),
        (metric(2, "a0", 0.5, "m"), "reported twice"),
        (metric(2, "a0", 0.5, "other"), "does not measure"),
        (metric(3, "a2", 0.5, "m"), "after it was cancelled"),
    ],
)
def test_a_wrong_report_is_found(report, problem):
    with pytest.raises(Mismatch, match=problem):
        replay(report)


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
def test_a_wrong_cancel_is_found(round, arm, problem):
    with pytest.raises(Mismatch, match=problem):
        replay(cancel(round, arm))


@pytest.mark.parametrize(
    ("arm", "excluded", "problem"),
    [("a2", ["a2"], "was excluded"), ("a1", [], "'a2', which is untried"), ("a0", ["a2"], "'a1'")],
)
def test_a_choice_must_be_the_best_of_the_eligible_arms(arm, excluded, problem):
    with pytest.raises(Mismatch, match=f"round 4: .*{problem}"):
        replay(decision(4, arm, excluded))


@pytest.mark.parametrize("wrong", [{"cancelled": 1}, {"clipped": 1}, {"metrics": ()}], ids=str)
def test_totals_that_differ_are_found(wrong):
    with pytest.raises(Mismatch, match=next(iter(wrong))):
        replay(totals=[replace(TOTALS[0], **wrong), *TOTALS[1:]])
