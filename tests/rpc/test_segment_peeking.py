"""Equal arms in contexts whose levels differ, through a real service that is often audited.

One run can only catch a gross failure. `make peeking` holds many to the promised 5%.
"""

import os
from collections import Counter
from itertools import product

import pytest

from tests.support.server import Server
from tests.support.visitors import Visitors

RUNS = int(os.environ.get("PEEKING_RUNS", "1"))
LOOKS = 30 if RUNS > 1 else 5
DEVICES, COUNTRIES = {"phone": 0.3, "tablet": 1, "desktop": 3}, {"de": 0.5, "fr": 1, "uk": 2}
CONTEXTS = [{"device": one, "country": other} for one, other in product(DEVICES, COUNTRIES)]


def clicks(context, arm, rng):
    return rng.random() < 0.05 * DEVICES[context["device"]] * COUNTRIES[context["country"]]


def revenue(context, arm, rng):
    return clicks(context, arm, rng) * min(rng.lognormvariate(4.4, 0.8), 499)


SITES = {
    "clicks, personalised": (clicks, 2000, {}),
    "clicks, an A/B test": (clicks, 600, {"uniform_share": 1}),
    "revenue, a share of 0.2": (revenue, 1000, {"uniform_share": 0.2, "reward_max": 499}),
}


@pytest.fixture(scope="module")
def own_api(shared_redis):
    with Server(shared_redis.url, "--key-prefix", "peeking") as server:  # for draws that repeat
        yield server.api


@pytest.mark.parametrize("site", SITES)
def test_neither_a_winner_nor_a_segments_lift_is_claimed(own_api, name, site):
    (reward, between_looks, settings), found = SITES[site], Counter()
    for run in range(RUNS):
        own_api.create(
            name, "abc", policy="POLICY_BAYES_UCB", segment_by=list(CONTEXTS[0]), **settings
        )
        visitors, seen = Visitors(own_api, name, CONTEXTS, reward, seed=run), set()
        for _ in range(LOOKS):
            visitors.come(between_looks)
            seen.update(claims(own_api.audit(name)))
        found.update(seen | {"any"} if seen & {"winner", "segment"} else seen)
        own_api.call("DeleteExperiment", name=name)
    print(f"\n{site}, in {RUNS} runs: {dict(sorted(found.items()))}")
    assert found["compared"] == RUNS
    assert max(found["any"], found["gain"], found["warning"]) <= 0.05 * RUNS


def claims(audit):
    lifts = [arm.difference for each in audit.segments for arm in each.arms[1:]]
    happened = {
        "compared": any(each.ByteSize() for each in lifts),
        "segment": any(each.lower * each.upper > 0 for each in lifts),
        "winner": audit.winner,
        "gain": audit.gain.lower > 0 or audit.regret.upper < 0,
        "warning": audit.warnings,
    }
    return [event for event, has in happened.items() if has]
