"""Selections that exclude arms, on every kind of store."""

from collections import Counter

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused, responses


def test_the_choice_is_among_the_rest_and_no_item_of_a_batch_affects_the_next(api, name):
    api.create(name, "abc")
    exclusions = ["a", "", "ab", "bc", "", "xyz"]
    selects = [{"experiment": name, "exclude_arms": list(each)} for each in exclusions]
    decisions = responses(api.call("Batch", selects=selects).selects)
    assert "".join(decision.arm for decision in decisions) in ("bacabc", "bacacb")
    logged = [event.decision for event in api.export(name) if event.HasField("decision")]
    assert ["".join(each.exclude_arms) for each in logged] == [*exclusions[:-1], ""]
    assert [each.decision_id for each in logged] == [each.decision_id for each in decisions]


def test_the_uniform_draw_and_the_propensity_are_among_the_rest(api, name):
    api.create(name, "abcde", uniform_share=0.5)
    api.call("RetireArm", name=name, arm="e")
    decisions = api.select_many(name, 200, exclude_arms=["b", "d", "d", "e"])
    drawn = Counter(each.arm for each in decisions if each.reason == pb.REASON_UNIFORM)
    assert {each.arm for each in decisions} == set(drawn) == {"a", "c"}
    assert min(drawn.values()) > 25
    assert {each.propensity for each in decisions} == {0.25, 0.5, 0.75}  # 0.5 while they are level


def test_a_unit_whose_arm_is_excluded_gets_a_stand_in_and_keeps_its_decision(api, name):
    api.create(name, "abc", control="b")
    first = api.select(name, unit="ann", exclude_arms=["a", "b"])
    stand_ins = [api.select(name, unit="ann", exclude_arms=list(each)) for each in ("c", "bc")]
    assert [(each.arm, each.reason, each.round) for each in stand_ins] == [
        ("b", pb.REASON_EXCLUDED, 0),
        ("a", pb.REASON_EXCLUDED, 0),
    ]
    assert api.report(name, stand_ins[0], 1).outcome == pb.OUTCOME_IGNORED
    again = api.select(name, unit="ann", exclude_arms=["a"])
    assert (again.reason, again.decision_id) == (pb.REASON_STICKY, first.decision_id)
    api.call("ReportReward", experiment=name, unit="ann", reward=1)
    assert api.totals(name) == {"a": (0, 0, 0), "b": (0, 0, 0), "c": (1, 1, 1)}


def test_a_halted_experiment_gives_a_stand_in_too(api, name):
    def answer(*excluded):
        decision = api.select(name, exclude_arms=excluded)
        return decision.arm, decision.reason

    api.create(name, "abc", control="b")
    api.call("PauseExperiment", name=name)
    assert [answer("a"), answer("b")] == [("b", pb.REASON_PAUSED), ("a", pb.REASON_EXCLUDED)]
    api.call("ConcludeExperiment", name=name, winner="c")
    assert [answer("b"), answer("c")] == [("c", pb.REASON_CONCLUDED), ("b", pb.REASON_EXCLUDED)]


def test_with_no_arm_left_it_is_refused_unless_one_is_forced(api, name):
    api.create(name)
    with refused("FAILED_PRECONDITION", "exclude_arms", reason="NO_ARM_LEFT"):
        api.select(name, exclude_arms=["b", "a"])
    assert api.select(name, exclude_arms=["a", "b"], force_arm="a").arm == "a"
    assert api.audit(name).rounds == 0


def test_a_request_id_stands_for_its_exclusions_in_any_order(api, name):
    api.create(name, "abc")
    first = api.select(name, request_id="r", exclude_arms=["a", "b"])
    assert api.select(name, request_id="r", exclude_arms=["b", "a"]) == first
    for others in (["a"], []):
        with refused("INVALID_ARGUMENT", reason="REQUEST_ID_REUSED"):
            api.select(name, request_id="r", exclude_arms=others)


@pytest.mark.parametrize("names", [["x"] * 1001, ["é" * 100] * 81], ids=["many", "long"])
def test_exclusions_have_limits(api, name, names):
    api.create(name)
    assert api.select(name, exclude_arms=names[1:]).round == 1
    with refused("INVALID_ARGUMENT", "exclude_arms", "at most"):
        api.select(name, exclude_arms=names)
