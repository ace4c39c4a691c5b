import math
from collections import Counter

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused, responses
from tests.support.waiting import wait_for


def test_zero_and_a_fraction_are_both_recorded_with_the_mean_exact(api, name):
    api.create(name)
    first, second = api.select_many(name, 2, exclude_arms=["b"])
    assert api.report(name, first, 0).outcome == pb.OUTCOME_RECORDED
    assert api.report(name, second, 0.9) == pb.ReportRewardResponse(
        outcome=pb.OUTCOME_RECORDED, arm="a", observations=2, mean=0.45
    )


def test_no_digit_of_a_reward_is_lost(api, name):
    api.create(name, sigma=1, default_reward=0)
    rewards = [0.1 + 0.2, -123456789.12345679]
    receipts = api.report_many(name, zip(api.select_many(name, 2), rewards, strict=True))
    assert [receipt.mean for receipt in receipts] == rewards
    assert [e.reward.reward for e in api.export(name) if e.HasField("reward")] == rewards


def test_a_pending_pull_is_worth_the_default(api, name):
    api.create(name, reward_max=10, default_reward=4)
    first, *_ = api.select_many(name, 4)
    assert api.report(name, first, 10).mean == 7
    assert [(arm.mean, arm.pending) for arm in api.audit(name).arms] == [(7, 1), (4, 2)]


def test_a_bad_reward_changes_nothing_and_a_valid_retry_is_recorded(api, name):
    api.create(name)
    decision = api.select(name)
    for bad in (math.nan, math.inf, -math.inf, 1.5, -1e-9, None):
        with refused("INVALID_ARGUMENT", "reward is", reason="INVALID_FIELD"):
            api.report(name, decision, bad)
    with refused("INVALID_ARGUMENT", "decision_id", "unit"):
        api.call("ReportReward", experiment=name, reward=1)
    assert api.totals(name)["a"] == (1, 0, 0)
    assert api.report(name, decision, 1).outcome == pb.OUTCOME_RECORDED


def test_every_decision_takes_exactly_one_reward(api, name):
    api.create(name)
    decisions = api.select_many(name, 200)
    api.report_many(name, [(decision, 1) for decision in decisions[::3]])
    receipts = api.report_many(name, [(decision, 0) for decision in decisions * 2])
    recorded = [i for i, receipt in enumerate(receipts) if receipt.outcome == pb.OUTCOME_RECORDED]
    assert recorded == [i for i in range(200) if i % 3]
    sales = Counter(decision.arm for decision in decisions[::3])
    assert api.totals(name) == {arm: (100, 100, sales[arm]) for arm in "ab"}


def test_an_id_that_the_experiment_did_not_issue_is_not_found(api, name):
    api.create(name)
    deleted = api.select(name).decision_id
    api.call("DeleteExperiment", name=name)
    api.create(name)
    api.create(f"{name}-other")
    real = api.select(name).decision_id
    altered = [real[:i] + "AB"[real[i] == "A"] + real[i + 1 :] for i in range(len(real))]
    foreign = [deleted, api.select(f"{name}-other").decision_id, f"other~{real}", f"~{real}"]
    wrong = ["1", real[:-1], real + "A", "é" * len(real), "=" * len(real), *altered, *foreign]

    rewards = [{"experiment": name, "decision_id": each, "reward": 1} for each in wrong]
    results = api.call("Batch", rewards=rewards).rewards
    assert {result.error.reason for result in results} == {"DECISION_NOT_FOUND"}
    assert api.totals(name)["a"] == (1, 0, 0)
    receipt = api.call("ReportReward", experiment=name, decision_id=f"{name}~{real}", reward=1)
    assert receipt.outcome == pb.OUTCOME_RECORDED


def test_after_the_window_rewards_are_late_decisions_settle_and_units_are_forgotten(api, name):
    api.create(name, reward_window={"seconds": 1}, unit_ttl={"seconds": 1}, default_reward=0.25)
    answer = api.call(
        "Batch", selects=[{"experiment": name, "unit": "u"}, *[{"experiment": name}] * 29]
    )
    first, *others = responses(answer.selects)
    wait_for(lambda: not any(arm.pending for arm in api.audit(name).arms), "settling")

    receipts = api.report_many(name, [(decision, 1) for decision in (first, *others)])
    assert {(r.outcome, r.observations, r.mean) for r in receipts} == {(pb.OUTCOME_LATE, 0, 0.25)}
    assert not any(event.HasField("reward") for event in api.export(name))
    assert pb.WARNING_KIND_LATE_REWARDS in [warning.kind for warning in api.audit(name).warnings]
    assert api.select(name, unit="u").round == 31
