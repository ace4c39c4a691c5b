"""Each Lua policy against its numpy twin, on counts that traffic would take too long to reach."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.history import Tallies
from banditd_service.domain.rewards import Bounded, Measure
from banditd_service.stats import policies
from banditd_service.stats.model import Spread, ledger_view
from banditd_service.stats.policies import POLICIES

_numbers = count()
ROUNDING = 1e-9
PULLS = st.one_of(st.integers(0, 20), st.integers(1, 10**5), st.just(10**9))
MEANS = st.one_of(st.sampled_from([0.0, 1.0, 0.5, 1e-9, 1 - 1e-9]), st.floats(0, 1))
ARMS = st.lists(st.tuples(PULLS, MEANS), min_size=2, max_size=6)


@pytest.fixture
def plant(redis_server, shared_redis, name):
    """Makes an experiment whose arms have these pulls and means."""

    def plant(policy, arms):
        experiment = f"{name}-{next(_numbers)}"
        wire_policy = pb.Policy.Value(f"POLICY_{policy.name.upper()}")
        redis_server.api.create(experiment, map(str, range(len(arms))), policy=wire_policy)
        records = (f"1,{n:15},{n:15},{n * mean:24.17g}," for n, mean in arms)
        shared_redis.client.set(f"suite:{{{experiment}}}:counts", "".join(records))
        shared_redis.client.hset(f"suite:{{{experiment}}}:meta", "rounds", sum(n for n, _ in arms))
        if policy.needs_spread:
            key = f"suite:{{{experiment}}}:model"
            shared_redis.client.hset(key, "squares", f"[{squares_of(arms)!r},0]")
        return experiment

    return plant


def views(arms, choices):
    """What the policy saw before each of these choices, which had no rewards yet."""
    reported = np.array([n for n, _ in arms])
    sums = np.array([n * mean for n, mean in arms])
    chosen = np.eye(len(arms), dtype=np.int64)[choices]
    pulls = reported + np.cumsum(chosen, axis=-2) - chosen
    ledger = Tallies(pulls, reported, sums)
    view = ledger_view(Measure(Bounded()), ledger, pulls.sum(-1) + 1, np.ones(len(arms), bool))
    return replace(view, dispersion=Spread.of(pulls, view.mean).dispersion(squares_of(arms)))


def squares_of(arms):
    return sum(n * mean * (1 + mean) / 2 for n, mean in arms)  # half as noisy as coins


def choices_of(api, name, count):
    return [int(decision.arm) for decision in api.select_many(name, count)]


@pytest.mark.parametrize(
    "policy", [each for each in POLICIES.values() if not each.is_random], ids=str
)
@settings(max_examples=100)
@given(arms=ARMS)
@example(arms=[(10**9, 0.5), (10**9, 0.5), (10**9, 0.500001)])
@example(arms=[(7, 1.0), (3, 1.0), (3, 1.0), (10**9, 1.0)])
@example(arms=[(10**9, 0.0), (10**9, 1e-9), (10**9, 0.0)])
def test_lua_chooses_numpys_best_arm_and_then_among_its_near_ties(
    redis_server, plant, policy, arms
):
    decisions = redis_server.api.select_many(plant(policy, arms), 8)
    met = views(arms, [int(each.arm) for each in decisions])
    parameters = {name: default(Bounded()) for name, default in policy.parameters.items()}
    all_scores = policies.score(policy, met, parameters)
    bars = policies.bars(policy, met, parameters, np.tile(np.arange(len(arms)), (8, 1))).score
    for place, (decision, scores) in enumerate(zip(decisions, all_scores, strict=True)):
        chosen, may_lead = int(decision.arm), scores >= scores.max() - ROUNDING
        if place == 0 or np.isinf(scores.max()):  # no reward is outstanding, or an arm is untried
            pulls, means = met.n[place], met.mean[place]
            alike = (pulls == pulls[chosen]) & (means == means[chosen])
            assert (may_lead[chosen], chosen, decision.propensity) == (True, alike.argmax(), 1)
            continue
        surely = scores > bars[place, may_lead].max() + ROUNDING
        maybe = may_lead | (scores > bars[place, may_lead].min() - ROUNDING)
        assert maybe[chosen]
        assert surely.sum() <= round(1 / decision.propensity) <= maybe.sum()


@settings(max_examples=8)
@given(arms=ARMS)
@example(arms=[(1, 1.0), (2, 0.5), (1, 0.0)])
@example(arms=[(3, 0.1), (40, 0.3), (5, 0.45)])
@example(arms=[(10**9, 0.03), (10**9, 0.030005), (10**6, 0.03)])
@example(arms=[(10**9, 1.0), (10**9, 1 - 1e-9)])
@example(arms=[(10**9, 0.0), (10**9, 1e-9), (10**9, 2.5e-9)])
def test_thompson_draws_as_numpy_does(redis_server, shared_redis, plant, arms):
    name, runs = plant(POLICIES["thompson"], arms), []
    counts = shared_redis.client.get(key := f"suite:{{{name}}}:counts")
    for _ in range(60):
        runs.append(choices_of(redis_server.api, name, 20))
        shared_redis.client.set(key, counts)

    # In each view that Lua met, numpy draws many times to give each arm's chance.
    met = views(arms, np.broadcast_to(runs, (50, 60, 20)))
    one_hot = np.eye(len(arms))
    chances = one_hot[
        policies.choose(POLICIES["thompson"], met, {}, np.random.default_rng(1))
    ].mean(axis=0)
    surplus = (one_hot[runs] - chances).sum(axis=(0, 1))
    deviation = np.sqrt((chances * (1 - chances)).sum(axis=(0, 1)))
    assert (np.abs(surplus) <= 4.5 * deviation + 2).all()
