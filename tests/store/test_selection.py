import random
import re
from collections import Counter

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused, responses
from tests.support.textbook import ucb1_choice


@pytest.mark.parametrize("alpha", [2.0, 0.5])
def test_choices_equal_textbook_ucb1_round_for_round(api, name, alpha):
    rates, chance = {"a": 0.3, "b": 0.6, "c": 0.5}, random.Random(1)
    pulls, sums = dict.fromkeys(rates, 0), dict.fromkeys(rates, 0.0)
    api.create(name, rates, alpha=alpha)
    for round_ in range(1, 101):
        decision = api.select(name)
        assert (decision.arm, decision.round) == (ucb1_choice(pulls, sums, alpha), round_)
        assert (decision.reason, decision.propensity) == (pb.REASON_POLICY, 1)
        reward = float(chance.random() < rates[decision.arm])
        api.report(name, decision, reward)
        pulls[decision.arm] += 1
        sums[decision.arm] += reward


def test_with_no_rewards_ucb1_splits_exactly_evenly(api, name):
    api.create(name, "abcdefghij")
    decisions = api.select_many(name, 10_000)
    assert Counter(d.arm for d in decisions) == dict.fromkeys("abcdefghij", 1000)
    assert [d.round for d in decisions] == list(range(1, 10_001))
    assert len({d.decision_id for d in decisions}) == 10_000
    assert all(re.fullmatch(r"[A-Za-z0-9_-]+", d.decision_id) for d in decisions)


def test_a_barely_tried_arm_beats_a_well_known_one(api, name):
    api.create(name, ["A", {"name": "B", "retired": True}])
    known = api.select_many(name, 1000)
    api.report_many(name, [(decision, index < 600) for index, decision in enumerate(known)])
    api.call("AddArm", name=name, arm={"name": "B"})
    api.report_many(name, zip(api.select_many(name, 2), (1, 0), strict=True))

    assert [round(arm.index, 2) for arm in api.audit(name).arms] == [0.72, 3.13]
    assert api.select(name).arm == "B"


def test_rewards_are_scaled_by_the_range_or_by_sigma(api, name):
    scales = {
        "unit": ({}, lambda r: r),
        "range": ({"reward_min": -2, "reward_max": 6}, lambda r: 8 * r - 2),
        "sigma": ({"sigma": 4, "default_reward": 0, "alpha": 2}, lambda r: 4 * r),
    }
    choices = []
    for kind, (fields, scaled) in scales.items():
        api.create(f"{name}-{kind}", "abc", **fields)
        choices.append("")
        for _ in range(40):
            decision = api.select(f"{name}-{kind}")
            api.report(f"{name}-{kind}", decision, scaled("acb".index(decision.arm) / 2))
            choices[-1] += decision.arm
    assert choices[0].count("b") > 20
    assert choices == [choices[0]] * 3


def test_a_repeated_request_id_gets_the_first_answer_even_after_a_change(api, name):
    api.create(name, uniform_share=0.5)
    first = api.select(name, request_id="r 1", unit="u")
    api.update(name, uniform_share=0.1)
    api.call("PauseExperiment", name=name)
    assert api.select(name, request_id="r 1", unit="u") == first
    assert api.audit(name).rounds == 1


@pytest.mark.parametrize("other", [{}, {"unit": "v"}, {"unit": "u", "force_arm": "a"}])
def test_a_request_id_with_other_arguments_is_refused(api, name, other):
    api.create(name)
    api.select(name, request_id="r", unit="u")
    with refused("INVALID_ARGUMENT", "request_id", reason="REQUEST_ID_REUSED"):
        api.select(name, request_id="r", **other)
    assert api.audit(name).rounds == 1


def test_a_refused_selection_does_not_use_up_its_request_id(api, name):
    api.create(name)
    with refused("INVALID_ARGUMENT", "force_arm", "'z'", "'a'"):
        api.select(name, request_id="r", force_arm="z")
    assert api.select(name, request_id="r").round == 1


def test_forced_answers_and_their_rewards_change_nothing(api, name):
    api.create(name, ["a", {"name": "b", "payload": "<b>"}])
    selects = [{"experiment": name, "force_arm": "b", "unit": "u"}] * 100
    forced = responses(api.call("Batch", selects=selects).selects)
    assert {(d.arm, d.payload, d.reason) for d in forced} == {("b", "<b>", pb.REASON_FORCED)}
    assert not forced[0].HasField("propensity")
    receipts = api.report_many(name, [(decision, 1) for decision in forced])
    assert {receipt.outcome for receipt in receipts} == {pb.OUTCOME_IGNORED}
    assert api.totals(name) == {"a": (0, 0, 0), "b": (0, 0, 0)}
    assert api.select(name, unit="u").reason == pb.REASON_POLICY


def test_propensities_count_both_the_policy_and_the_uniform_share(api, name):
    api.create(name, [*"abcd", {"name": "e", "retired": True}], uniform_share=0.4)
    pulls, uniform = dict.fromkeys("abcd", 0), Counter()
    for decision in api.select_many(name, 4000):
        preferred = ucb1_choice(pulls, dict.fromkeys(pulls, 0))
        assert decision.propensity == pytest.approx(0.1 + 0.6 * (decision.arm == preferred))
        assert decision.arm == preferred or decision.reason == pb.REASON_UNIFORM
        pulls[decision.arm] += 1
        uniform[decision.arm] += decision.reason == pb.REASON_UNIFORM
    assert all(300 < count < 500 for count in uniform.values())


def test_thompson_has_a_propensity_only_where_its_draws_play_no_part(api, name):
    api.create(name, policy=pb.POLICY_THOMPSON)
    assert [d.HasField("propensity") for d in api.select_many(name, 3)] == [True, True, False]
    api.update(name, uniform_share=0.5)
    assert not any(d.HasField("propensity") for d in api.select_many(name, 50))
    api.update(name, uniform_share=1)
    assert {d.propensity for d in api.select_many(name, 50)} == {0.5}
