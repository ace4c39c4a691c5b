"""Sums, clipping, missing rewards and metrics, on every kind of store."""

import math
import random

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused, responses
from tests.support.server import verified

SUM = pb.AGGREGATION_SUM
RECORDED, DUPLICATE = pb.OUTCOME_RECORDED, pb.OUTCOME_DUPLICATE


def test_two_orders_that_are_each_sent_twice_come_to_their_sum(api, name):
    api.create(name, reward_max=499, aggregation=SUM)
    decision = api.select(name, unit="ann")
    orders = [("1", 29.99), ("1", 29.99), ("2", 120), ("2", 120)]
    receipts = [api.report(name, decision, price, event_id=order) for order, price in orders]
    assert [each.outcome for each in receipts] == [RECORDED, DUPLICATE] * 2
    assert (receipts[-1].observations, receipts[-1].mean) == (1, 149.99)
    first, second = (event.reward for event in api.export(name) if event.HasField("reward"))
    assert (first.reward, first.report.HasField("earlier_sum")) == (29.99, False)
    assert (second.reward, second.report.value, second.report.earlier_sum) == (149.99, 120, 29.99)


def test_a_sum_is_held_inside_the_range_whatever_the_order_of_its_reports(api, name):
    api.create(name, reward_min=-100, reward_max=100, default_reward=5, aggregation=SUM)
    decision = api.select(name)
    assert [api.report(name, decision, each).mean for each in (80, 80, -80)] == [80, 100, 80]
    assert api.audit(name).arms[0].clipped == 1
    with refused("INVALID_ARGUMENT", "reward is 101"):
        api.report(name, decision, 101)


def test_the_sum_of_no_reports_is_zero(api, name):
    assert api.create(name, reward_min=-100, reward_max=499, aggregation=SUM).default_reward == 0


def test_an_event_counts_once_for_each_decision_and_metric(api, name):
    api.create(name, aggregation=SUM, metrics=[{"name": "refund", "aggregation": SUM}])
    reports = [
        api.report(name, decision, 0.5, metric=metric, event_id="order")
        for decision in api.select_many(name, 2)
        for metric in ("", "refund", "refund")
    ]
    assert [each.outcome for each in reports] == [RECORDED, RECORDED, DUPLICATE] * 2


def test_a_decision_takes_a_thousand_reports(api, name):
    api.create(name, reward_max=5000, aggregation=SUM)
    report = {"experiment": name, "decision_id": api.select(name).decision_id, "reward": 1}
    rewards = [report | {"event_id": str(event)} for event in (*range(1001), 0)]
    *taken, extra, repeat = api.call("Batch", rewards=rewards).rewards
    assert responses(taken)[-1].mean == 1000
    assert (extra.error.reason, repeat.response.outcome) == ("TOO_MANY_REPORTS", DUPLICATE)


def test_clip_counts_a_report_as_the_nearest_end_and_the_audit_says_how_many(api, name):
    api.create(name, reward_max=499, clip=True)
    large, negative = api.select_many(name, 2)
    plain = api.select(name, exclude_arms=["b"])
    for unfit in (math.inf, math.nan):
        with refused("INVALID_ARGUMENT", "finite"):
            api.report(name, large, unfit)
    assert api.report(name, large, 620).mean == 499 / 2
    assert api.report(name, large, 1e300).outcome == DUPLICATE
    api.report_many(name, [(negative, -1e300), (plain, 499)])
    assert api.totals(name) == {"a": (2, 2, 998), "b": (1, 1, 0)}
    assert [arm.clipped for arm in api.audit(name).arms] == [1, 1]


def test_a_metric_is_measured_but_steers_nothing(api, name):
    latency = {"name": "latency", "min": 10, "max": 100, "clip": True, "ignore_missing": True}
    api.create(name, metrics=[{"name": "refund"}, latency, {"name": "price", "min": 2, "max": 4}])
    first, *_ = api.select_many(name, 4)
    receipts = [
        api.report(name, first, value, metric=metric)
        for metric, value in [("refund", 1), ("refund", 0), ("latency", 900), ("price", 3)]
    ]
    assert [(each.outcome, each.observations, each.mean) for each in receipts] == [
        (RECORDED, 1, 0.5),
        (DUPLICATE, 1, 0.5),
        (RECORDED, 1, 100),
        (RECORDED, 1, 2.5),
    ]
    audited = api.audit(name).arms[0]
    assert [(m.name, m.mean, m.clipped) for m in audited.metrics] == [
        ("refund", 0.5, 0),
        ("latency", 100, 1),
        ("price", 2.5, 0),
    ]
    assert (audited.observations, audited.mean) == (0, 0)
    with refused("INVALID_ARGUMENT", "'refunds'", "refund, latency, price"):
        api.report(name, first, 1, metric="refunds")
    with refused("INVALID_ARGUMENT", "metric price is 5"):
        api.report(name, first, 5, metric="price")


def test_a_metric_that_is_added_is_measured_on_the_decisions_from_then_on(api, name):
    api.create(name, metrics=[{"name": "cost"}])
    before, unseen = api.select_many(name, 2, exclude_arms=["b"])
    updated = api.update(name, metrics=[{"name": "refund"}, {"name": "cost", "guardrail": True}])
    assert [(m.name, m.guardrail) for m in updated.metrics] == [("cost", True), ("refund", False)]
    after = api.select(name, exclude_arms=["b"])
    assert api.cancel(name, unseen)
    receipts = [api.report(name, each, 1, metric="refund") for each in (before, after)]
    assert [each.outcome for each in receipts] == [pb.OUTCOME_IGNORED, RECORDED]
    assert api.audit(name).arms[0].metrics[1].mean == receipts[1].mean == 1
    assert api.update(name, metrics=[]).metrics == updated.metrics
    with refused("INVALID_ARGUMENT", "'cost'", "max was 1"):
        api.update(name, metrics=[{"name": "cost", "max": 2}])


@pytest.mark.parametrize("ignore_missing", [False, True])
@pytest.mark.parametrize("policy", pb.Policy.keys()[1:])
def test_verify_replays_all_of_it(store, api, name, policy, ignore_missing):
    chance = random.Random(1)
    api.create(
        name,
        "abcde",
        policy=policy,
        uniform_share=0.1,
        reward_min=-1,
        reward_max=2,
        default_reward=0.25,
        aggregation=SUM,
        clip=True,
        ignore_missing=ignore_missing,
        metrics=[{"name": "cost", "clip": True}],
    )
    item, ids, by_policy = {"experiment": name}, [], 0
    for _ in range(12):
        reports = [
            item
            | {"decision_id": each, "reward": chance.uniform(-1.5, 2.5)}
            | {"metric": chance.choice(["", "", "cost"]), "event_id": chance.choice("xyz")}
            for each in ids[-30:]
            if chance.random() < 0.4
        ]
        answer = api.call(
            "Batch",
            rewards=reports,
            cancels=[item | {"decision_id": each} for each in ids[-15:] if chance.random() < 0.4],
            selects=[
                item | {"exclude_arms": chance.sample("abcde", chance.choice([0, 0, 1, 4]))}
                for _ in range(15)
            ],
        )
        responses([*answer.rewards, *answer.cancels])
        ids += [each.decision_id for each in responses(answer.selects)]
        by_policy += sum(each.response.reason == pb.REASON_POLICY for each in answer.selects)
    result = verified(store, name)
    assert result["cancelled"] > 20
    assert result["recomputed"] == by_policy or policy == "POLICY_THOMPSON"
