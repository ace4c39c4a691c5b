"""The top-two policy, against its definition."""

import math
import random
import statistics
from collections import Counter

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.server import banditd, verified
from tests.support.waiting import wait_for


def top_two(worths):
    """The leader and the challenger, from what each arm's pulls are worth so far."""
    n = {arm: len(each) for arm, each in worths.items()}
    mean = {arm: statistics.fmean(each) for arm, each in worths.items()}
    variance = statistics.pvariance([worth for each in worths.values() for worth in each])
    leader = max(worths, key=mean.get)

    def cost(arm):
        noise = 2 * variance * (1 / n[leader] + 1 / n[arm])
        return (mean[leader] - mean[arm]) ** 2 / noise + math.log(n[arm])

    return leader, min(set(worths) - {leader}, key=cost)


@pytest.mark.parametrize("share", [0, 0.4])
def test_a_coin_decides_between_leader_and_challenger_with_exact_propensities(
    store, api, name, share
):
    means, chance = {"a": 2.0, "b": 4.0, "c": 4.5, "d": 5.0}, random.Random(3)
    settings = {"reward_min": -2, "reward_max": 10, "default_reward": 1, "uniform_share": share}
    api.create(name, means, policy=pb.POLICY_TOP_TWO, **settings)
    worths, sides = {arm: [] for arm in means}, Counter()
    for round_ in range(200):
        decision = api.select(name)
        if all(worths.values()):
            two = top_two(worths)
            by_coin = (1 - share) / 2 * (decision.arm in two)
            assert decision.propensity == pytest.approx(share / 4 + by_coin)
            if decision.reason == pb.REASON_POLICY:
                sides[two.index(decision.arm)] += 1
        if round_ > 20 and chance.random() < 0.2:
            worths[decision.arm].append(1)
        else:
            worths[decision.arm].append(means[decision.arm] + chance.uniform(-4, 4))
            api.report(name, decision, worths[decision.arm][-1])
    assert min(sides[0], sides[1]) > 0.35 * sides.total()
    assert verified(store, name)["recomputed"] >= sides.total()


def test_a_lone_arm_is_certain(api, name):
    api.create(name, ["a", {"name": "b", "retired": True}], policy=pb.POLICY_TOP_TWO)
    assert {(each.arm, each.propensity) for each in api.select_many(name, 10)} == {("a", 1)}


def test_a_trimmed_log_is_verified_from_its_checkpoint(redis_server, name):
    api, chance = redis_server.api, random.Random(1)

    def play():
        for _ in range(10):
            api.report_many(name, [(d, chance.random() ** 3) for d in api.select_many(name, 20)])

    short = {"reward_window": {"seconds": 1}, "log_retention": {}}
    api.create(name, "abcde", policy=pb.POLICY_TOP_TWO, default_reward=0.1, **short)
    play()

    wait_for(lambda: api.checkpoint(name).rounds == 200, "trimming")
    api.update(name, log_retention={"seconds": 3600})
    play()
    printed = banditd("verify", name, "--server", redis_server.address).stdout
    assert "rounds 201 to 400" in printed
    assert "200 decisions of the policy gave the leader or the challenger" in printed
