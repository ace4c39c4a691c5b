"""Several replicas act as one bandit."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.server import verified
from tests.support.textbook import ucb1_choice


@pytest.fixture
def apis(replicas):
    return [replica.api for replica in replicas]


def at_once(apis, method, requests):
    """Sends every request before reading any answer, taking the replicas in turn."""
    calls = [apis[i % len(apis)].start(method, 120, **each) for i, each in enumerate(requests)]
    return [call.result() for call in calls]


def test_choices_through_three_replicas_equal_textbook_ucb1(apis, name):
    rates, chance = {"a": 0.3, "b": 0.6, "c": 0.5}, random.Random(2)
    pulls, sums = dict.fromkeys(rates, 0), dict.fromkeys(rates, 0.0)
    apis[0].create(name, rates)
    for _ in range(300):
        decision = chance.choice(apis).select(name)
        assert decision.arm == ucb1_choice(pulls, sums)
        reward = float(chance.random() < rates[decision.arm])
        chance.choice(apis).report(name, decision, reward)
        pulls[decision.arm] += 1
        sums[decision.arm] += reward


def test_one_reward_sent_a_hundred_times_is_recorded_once(apis, name):
    apis[0].create(name)
    request = {"experiment": name, "decision_id": apis[0].select(name).decision_id, "reward": 1}
    receipts = at_once(apis[:2], "ReportReward", [request] * 100)
    assert Counter(r.outcome for r in receipts) == {
        pb.OUTCOME_RECORDED: 1,
        pb.OUTCOME_DUPLICATE: 99,
    }


def test_ten_thousand_rewards_at_once_give_the_exact_count_and_sum(apis, name):
    apis[0].create(name, "abc")
    batches = at_once(apis, "Batch", [{"selects": [{"experiment": name}] * 50}] * 200)
    decisions = [result.response for batch in batches for result in batch.selects]
    assert sorted(decision.round for decision in decisions) == list(range(1, 10_001))

    rewards = [
        {"experiment": name, "decision_id": d.decision_id, "reward": d.round % 5 / 4}
        for d in decisions
    ]
    assert {r.outcome for r in at_once(apis, "ReportReward", rewards)} == {pb.OUTCOME_RECORDED}
    assert list(map(sum, zip(*apis[1].totals(name).values(), strict=True))) == [
        10_000,
        10_000,
        5000,
    ]


@pytest.mark.parametrize("same", [{"unit": "new"}, {"request_id": "once"}])
def test_simultaneous_selections_for_one_unit_or_request_make_one_pull(apis, name, same):
    apis[0].create(name)
    decisions = at_once(apis[:2], "SelectArm", [{"experiment": name, **same}] * 50)
    assert len({(decision.arm, decision.decision_id) for decision in decisions}) == 1
    assert apis[2].audit(name).rounds == 1


def test_every_replicas_next_call_sees_a_change(apis, name):
    one, other, _ = apis
    one.create(name)
    other.select(name)
    one.call("AddArm", name=name, arm={"name": "c", "payload": "new"})
    assert other.select(name, force_arm="c").payload == "new"
    one.call("PauseExperiment", name=name)
    assert other.select(name).reason == pb.REASON_PAUSED
    one.call("DeleteExperiment", name=name)
    one.create(name, "xy", reward_max=5)
    assert other.report(name, one.select(name), 5).mean == 5


def test_racing_changes_all_take_effect(apis, name):
    created = at_once(
        apis,
        "CreateExperiment",
        [{"experiment": pb.Experiment(name=name, arms=[{"name": "a"}, {"name": "b"}])}] * 9,
    )
    assert len({answer.experiment.etag for answer in created}) == 1
    at_once(apis, "AddArm", [{"name": name, "arm": {"name": str(i)}} for i in range(30)])
    assert {arm.name for arm in apis[0].get(name).arms} == {"a", "b", *map(str, range(30))}


@pytest.mark.parametrize("policy", [pb.POLICY_UCB1, pb.POLICY_KL_UCB, pb.POLICY_IMED])
def test_concurrent_traffic_through_three_replicas_verifies_while_it_flows(replicas, name, policy):
    replicas[0].api.create(name, "abcd", policy=policy, uniform_share=0.05)

    def visit(seed):
        api, chance = replicas[seed % 3].api, random.Random(seed)
        for step in range(40):
            decisions = [api.select(name, unit=f"{seed}-{step}"), *api.select_many(name, 10)]
            api.report_many(
                name, [(d, chance.random() < "dbca".find(d.arm) / 5) for d in decisions]
            )

    with ThreadPoolExecutor(6) as pool:
        visits = [pool.submit(visit, seed) for seed in range(6)]
        replicas[1].api.call("AddArm", name=name, arm={"name": "e"})
        assert verified(replicas[2], name)["ok"]
        for done in visits:
            done.result()
    result = verified(replicas[0], name)
    assert result["decisions"] == result["rewards"] == 2640
    assert result["recomputed"] > 2400
