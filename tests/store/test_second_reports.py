"""A report that follows one of the default, and metrics that are taken over the buyers."""

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.server import in_process, verified

RECORDED, DUPLICATE = pb.OUTCOME_RECORDED, pb.OUTCOME_DUPLICATE
PER_BUYER = {"name": "refunds", "per_reward": True}


def outcomes(api, name, decision, values, **fields):
    receipts = api.report_many(name, [(decision, value) for value in values], **fields)
    return [receipt.outcome for receipt in receipts]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ignore_missing": True},
        {"metrics": [PER_BUYER]},
        {"policy": pb.POLICY_BAYES_UCB, "half_life": {"seconds": 600}, "segment_by": ["device"]},
    ],
)
def test_a_purchase_after_a_zero_counts_as_one_observation(store, api, name, settings):
    api.create(name, **settings)
    decision = api.select(name)
    assert api.report(name, decision, 0).outcome == RECORDED
    assert api.report(name, decision, 0).outcome == DUPLICATE
    assert api.report(name, decision, 1) == pb.ReportRewardResponse(
        outcome=RECORDED, arm=decision.arm, observations=1, mean=1
    )
    assert outcomes(api, name, decision, [0, 1, 0.5]) == [DUPLICATE] * 3
    api.select_many(name, 20)
    assert api.totals(name)[decision.arm][1:] == (1, 1)
    assert verified(store, name)["rewards"] == 2
    assert '"reward": 1.0' in in_process(store, "export", name).splitlines()[0]


def test_only_a_report_that_is_worth_the_default_gives_way(store, api, name):
    api.create(name, reward_min=-1, reward_max=3, default_reward=-1, clip=True)
    zero, clipped, default = api.select_many(name, 3)
    assert outcomes(api, name, zero, [0, 1, -1]) == [RECORDED, DUPLICATE, DUPLICATE]
    assert outcomes(api, name, clipped, [-5, -1, 9, 2]) == [RECORDED, DUPLICATE] * 2
    assert outcomes(api, name, default, [-1, -7, 0, -1]) == [RECORDED, DUPLICATE] * 2
    assert sum(total for _, _, total in api.totals(name).values()) == 3
    assert verified(store, name)["rewards"] == 5


def test_a_metrics_zero_gives_way_too(store, api, name):
    api.create(name, metrics=[{"name": "refunds"}])
    decision = api.select(name)
    assert (
        outcomes(api, name, decision, [0, 0, 1, 0], metric="refunds") == [RECORDED, DUPLICATE] * 2
    )
    metric = api.audit(name).arms[0].metrics[0]
    assert (metric.observations, metric.mean) == (1, 1)
    assert verified(store, name)["rewards"] == 2


@pytest.mark.parametrize("aggregation", [pb.AGGREGATION_FIRST, pb.AGGREGATION_SUM])
def test_a_per_reward_metric_is_a_mean_over_the_buyers(store, api, name, aggregation):
    api.create(name, metrics=[PER_BUYER], aggregation=aggregation)
    kept, returned, early, second_try, browsed, _ = api.select_many(name, 6, exclude_arms=["b"])
    api.report_many(name, [(early, 1), (browsed, 1)], metric="refunds")
    api.report_many(name, [(browsed, 0), (second_try, 0)])
    api.report_many(name, [(each, 1) for each in (kept, returned, early, second_try, kept)])
    receipt = api.report(name, returned, 1, metric="refunds")
    metric = api.audit(name).arms[0].metrics[0]
    assert (receipt.observations, receipt.mean) == (metric.observations, metric.mean) == (2, 0.5)
    assert verified(store, name)["decisions"] == 6


def test_a_buyer_whose_sum_falls_back_to_nothing_stays_a_buyer(api, name):
    api.create(
        name, metrics=[PER_BUYER], aggregation=pb.AGGREGATION_SUM, reward_min=-1, default_reward=0
    )
    kept, returned = api.select_many(name, 2, exclude_arms=["b"])
    api.report_many(name, [(kept, 1), (returned, 1), (returned, -1), (returned, 0.5)])
    assert api.report(name, returned, 1, metric="refunds").mean == 0.5


def test_a_per_reward_metric_that_is_added_leaves_out_earlier_decisions(api, name):
    api.create(name)
    before = api.select(name)
    api.update(name, metrics=[PER_BUYER])
    after = api.select(name, exclude_arms=["b"])
    api.report_many(name, [(before, 1), (after, 1)])
    assert api.report(name, after, 1, metric="refunds").mean == 1
    assert api.audit(name).arms[0].metrics[0].mean == 1
