"""Among many arms UCB1 scores only a shortlist, and must choose as if it had scored them all."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import responses
from tests.support.server import verified
from tests.support.textbook import ucb1_near_ties

ARMS = [str(number) for number in range(120)]


# Tenths add up to means that differ only by rounding.
@pytest.mark.parametrize(
    ("rewards", "share"), [((0,), 0), ((0, 0, 1), 0), ((0.1, 0.2, 0.3), 0), ((0, 1), 0.3)]
)
def test_each_choice_is_among_the_textbooks_near_ties(redis_server, name, rewards, share):
    api, chance = redis_server.api, random.Random(1)
    api.create(name, ARMS, uniform_share=share)
    pulls, sums, active, waiting = dict.fromkeys(ARMS, 0), dict.fromkeys(ARMS, 0.0), ARMS[:], []
    for turn in range(14):
        if turn == 8:
            api.call("RetireArm", name=name, arm=active.pop(5))
        chance.shuffle(waiting)
        reported = [(each, chance.choice(rewards)) for each in waiting[:90]]
        cancelled, waiting = waiting[90:95], waiting[95:]
        excluded = [chance.choice([[]] * 9 + [ARMS[1:60]]) for _ in range(150)]
        answer = api.call(
            "Batch",
            rewards=[{**_of(name, each), "reward": reward} for each, reward in reported],
            cancels=[_of(name, each) for each in cancelled],
            selects=[{"experiment": name, "exclude_arms": each} for each in excluded],
        )
        for decision, reward in reported:
            sums[decision.arm] += reward
        for decision in cancelled:
            pulls[decision.arm] -= 1
        for decision, left_out in zip(responses(answer.selects), excluded, strict=True):
            if decision.reason == pb.REASON_POLICY:
                eligible = [arm for arm in active if arm not in left_out] if left_out else active
                ties = ucb1_near_ties(pulls, sums, arms=eligible)
                assert decision.arm in ties
                expected = share / len(eligible) + (1 - share) / len(ties)
                assert decision.propensity == pytest.approx(expected)
            pulls[decision.arm] += 1
            waiting.append(decision)
    assert verified(redis_server, name)["decisions"] == 2100


def _of(name, decision):
    return {"experiment": name, "decision_id": decision.decision_id}


def test_rewards_between_the_selections_of_one_script_call_are_heeded(redis_server, name):
    api = redis_server.api
    api.create(name, ARMS)

    def play(seed):
        chance = random.Random(seed)
        for _ in range(25):
            given = api.select_many(name, 8)
            api.report_many(name, [(each, chance.random() < 0.4) for each in given])

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(play, range(12)))
    assert verified(redis_server, name)["decisions"] == 2400
