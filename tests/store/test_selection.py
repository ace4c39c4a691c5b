import random
import re
from collections import Counter

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused, responses
from tests.support.textbook import ucb1_choice, ucb1_near_ties


@pytest.mark.parametrize(
    ("alpha", "rates"), [(2.0, (0.3, 0.6, 0.5)), (0.5, (0.3, 0.6, 0.5)), (2.0, (0, 0, 0))]
)
def test_with_every_reward_in_choices_equal_textbook_ucb1_round_for_round(api, name, alpha, rates):
    rates, chance = dict(zip("abc", rates, strict=True)), random.Random(1)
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


def test_the_draws_end_once_the_last_pending_pull_is_rewarded_or_cancelled(api, name):
    api.create(name, "abc")
    first, *others = api.select_many(name, 3)
    api.report_many(name, [(each, 0) for each in others])
    drawn = api.select(name)
    api.cancel(name, drawn)
    api.report(name, first, 0)
    certain = api.select(name)
    api.cancel(name, certain)
    assert drawn.propensity == pytest.approx(1 / 3)
    assert [(each.arm, each.propensity) for each in (certain, api.select(name))] == [("a", 1)] * 2


@pytest.mark.parametrize("policy", ["UCB1", "KL_UCB", "IMED", "BAYES_UCB"])
def test_while_a_reward_is_outstanding_near_ties_are_equally_likely(redis_server, name, policy):
    api, means = redis_server.api, {"a": 0.5, "b": 0.598, "c": 0.6, "d": 0.599, "e": 0.1}
    api.create(name, means, policy=f"POLICY_{policy}")
    for arm, mean in means.items():
        given = api.select_many(name, 40, exclude_arms=means.keys() - {arm})
        api.report_many(name, [(each, mean) for each in given])
    api.select(name, exclude_arms="abcd")

    drawn = Counter()
    for _ in range(600):
        decision = api.select(name)
        assert api.cancel(name, decision), "so that each draw meets the same counts"
        assert (decision.reason, decision.propensity) == (pb.REASON_POLICY, pytest.approx(1 / 3))
        drawn[decision.arm] += 1
    assert drawn == pytest.approx(dict.fromkeys("bcd", 200), abs=50)  # over 4 standard errors


def test_two_experiments_on_the_same_visitors_assign_them_independently(api, name):
    names = [api.create(f"{name}-{number}").name for number in range(2)]
    selects = [{"experiment": each} for _ in range(2000) for each in names]
    arms = [each.arm for each in responses(api.call("Batch", selects=selects).selects)]
    both = Counter(zip(arms[::2], arms[1::2], strict=True))
    assert list(both.values()) == pytest.approx([500] * 4, abs=70)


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
        ties = ucb1_near_ties(pulls, dict.fromkeys(pulls, 0))
        assert decision.propensity == pytest.approx(0.1 + 0.6 * (decision.arm in ties) / len(ties))
        assert decision.arm in ties or decision.reason == pb.REASON_UNIFORM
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
