"""The Lua model against the numpy one: mixed traffic and changes are served, and then verified."""

import random
import time

import pytest

from tests.support.server import verified

POLICIES = ["UCB1", "KL_UCB", "IMED", "THOMPSON", "TOP_TWO", "BAYES_UCB"]
PRIORS = [{"name": "a", "prior": {"pulls": 30, "mean": 0.4}}, "b", "c", "d"]
HALF_LIFE, SEGMENTS = {"half_life": {"seconds": 1}}, {"segment_by": ["device", "country"]}
SCORES = {"reward_min": -1, "reward_max": 3, "default_reward": 0.5}

SETTINGS = {
    "plain": {},
    "priors": {"arms": PRIORS},
    "half-life": HALF_LIFE,
    "segments": SEGMENTS,
    "missing": {"arms": PRIORS, "ignore_missing": True, **HALF_LIFE, **SEGMENTS, **SCORES},
    "sums": {"arms": PRIORS, "aggregation": "AGGREGATION_SUM", **HALF_LIFE, **SEGMENTS, **SCORES},
}


class Traffic:
    def __init__(self, api, name, seed):
        self.api, self.name, self.rng, self.open = api, name, random.Random(seed), []

    def play(self, steps):
        for _ in range(steps):
            selects = [self.selection() for _ in range(self.rng.randint(1, 12))]
            self.rng.shuffle(self.open)
            due, self.open = self.open[:5], self.open[4:]  # one of them may come again
            rewards = [{**each, "reward": self.rng.choice([0, 0, 1, 0.25])} for each in due[1:]]
            answer = self.api.call("Batch", rewards=rewards, cancels=due[:1], selects=selects)
            for result in [*answer.rewards, *answer.cancels, *answer.selects]:
                assert not result.HasField("error"), result.error
            ids = (each.response.decision_id for each in answer.selects)
            self.open += [{"experiment": self.name, "decision_id": each} for each in ids]

    def selection(self):
        rng = self.rng
        context = {"device": rng.choice(["phone", "desk top", "", "(other)"]), "ignored": "x"}
        context |= rng.choice([{}, {"country": f"ç,=/{rng.randrange(6)}"}])
        how = rng.choice([{}, {}, {"unit": f"u{rng.randrange(40)}"}, {"exclude_arms": ["b"]}])
        return {"experiment": self.name, "context": context, **how}


def test_every_setting_at_once_gives_the_same_choices_on_every_store(store, name):
    play_and_verify(store, name, "sums")


@pytest.mark.parametrize("kind", [kind for kind in SETTINGS if kind != "sums"])
def test_every_choice_is_the_numpy_models_under_every_policy_in_turn(server, name, kind):
    play_and_verify(server, name, kind)


def play_and_verify(server, name, kind):
    api, settings = server.api, {"arms": "abcd"} | SETTINGS[kind]
    api.create(name, policy="POLICY_BAYES_UCB", **settings)
    traffic = Traffic(api, name, kind)
    traffic.play(20)
    api.call("AddArm", name=name, arm={"name": "new", "prior": {"pulls": 5, "mean": 0.9}})
    for policy in POLICIES:
        api.update(name, policy=f"POLICY_{policy}")
        traffic.play(12)
    api.call("RetireArm", name=name, arm="c")
    for half_life in {"seconds": 2}, None, {"seconds": 1}:
        api.update(name, half_life=half_life)
        traffic.play(12)
        time.sleep(0.02)

    result = verified(server, name)
    assert result["cancelled"] > 20
    assert result["rewards"] > 200
    assert result["recomputed"] > 0.7 * result["decisions"]


@pytest.mark.parametrize("policy", ["UCB1", "TOP_TWO"])
def test_a_model_starts_from_the_ledger_when_a_change_first_needs_it(server, name, policy):
    api = server.api
    api.create(name, "abcd", policy=f"POLICY_{policy}", **SCORES)
    traffic = Traffic(api, name, policy)
    for change in [
        {"policy": "POLICY_BAYES_UCB"},
        {"policy": "POLICY_UCB1", "alpha": 0.5},
        {"policy": "POLICY_TOP_TWO", **HALF_LIFE},
        {"policy": "POLICY_IMED"},
        {"policy": "POLICY_BAYES_UCB", "half_life": None},
    ]:
        traffic.play(15)
        api.update(name, **change)
    traffic.play(15)

    result = verified(server, name)
    assert result["recomputed"] == result["decisions"] > 300
