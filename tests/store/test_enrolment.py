"""Who gets a decision: `traffic_share`, `lookup_only`, and units that mean "no id". And weights.

An experiment's secret is random, so bounds on a share are six standard errors wide.
"""

from collections import Counter

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.store.test_units import select_units
from tests.support.api import refused

NOT_ENROLLED = pb.REASON_NOT_ENROLLED
UNITS = [f"user-{number}" for number in range(4000)]


def enrolled(api, name, units=UNITS):
    return {u for u, each in zip(units, select_units(api, name, units), strict=True) if each.round}


def test_a_share_enters_raising_it_only_adds_and_those_who_have_entered_stay(api, name):
    api.create(name, traffic_share=0.05)
    few = enrolled(api, name)
    assert len(few) == pytest.approx(200, abs=83)
    assert enrolled(api, name) == few
    api.update(name, traffic_share=0.5)
    half = enrolled(api, name)
    assert len(half) == pytest.approx(2000, abs=190)
    api.update(name, traffic_share=0)
    assert enrolled(api, name) == half > few
    assert api.audit(name).rounds == len(half)
    assert api.update(name, traffic_share=None).traffic_share == 1


def test_experiments_enrol_independently(redis_server, name):
    api, names = redis_server.api, [f"{name}-a", f"{name}-b"]
    one, other = (enrolled(api, api.create(each, traffic_share=0.5).name) for each in names)
    assert len(one & other) == pytest.approx(1000, abs=165)


def test_the_rest_get_the_control_and_earn_nothing(api, name):
    api.create(name, ["a", {"name": "b", "payload": "old"}, "c"], control="b", traffic_share=0)
    for fields in ({}, {"unit": "ann"}, {"unit": "ann", "exclude_arms": ["a"]}):
        left = api.select(name, **fields)
        assert (left.arm, left.payload, left.reason, left.round) == ("b", "old", NOT_ENROLLED, 0)
        assert not left.HasField("propensity")
        assert api.report(name, left, 1).outcome == pb.OUTCOME_IGNORED
        assert not api.cancel(name, left)
    for unit in ("", "ann"):
        assert api.select(name, unit=unit, exclude_arms=["b"]).arm == "a"
    assert api.select(name, unit="ann", force_arm="c").reason == pb.REASON_FORCED
    api.call("ConcludeExperiment", name=name, winner="c")
    assert api.select(name, unit="ann").arm == "c"
    assert api.audit(name).rounds == 0


def test_without_a_unit_the_share_is_drawn_and_a_repeated_request_fares_the_same(api, name):
    api.create(name, traffic_share=0.3, segment_by=["device"])
    batch = api.select_many(name, 2000, context={"device": "phone"})
    assert sum(each.round > 0 for each in batch) == pytest.approx(600, abs=125)
    alone = [api.select(name).round > 0 for _ in range(150)]
    assert sum(alone) == pytest.approx(45, abs=34)
    first, again = ([api.select(name, request_id=str(n)).round for n in range(60)] for _ in "12")
    assert first == again
    assert 0 < first.count(0) < 60


def test_one_whose_arm_is_retired_has_entered_and_one_who_was_cancelled_has_not(api, name):
    api.create(name, control="b")
    select_units(api, name, ["moved", "cancelled"])
    api.cancel(name, unit="cancelled")
    api.call("RetireArm", name=name, arm="a")
    api.update(name, traffic_share=0)
    assert api.select(name, unit="moved", lookup_only=True).reason == NOT_ENROLLED
    assert enrolled(api, name, ["moved", "cancelled"]) == {"moved"}


def test_logging_in_is_no_second_chance_to_enter(api, name):
    api.create(name, traffic_share=0.5)
    cookies = UNITS[:60]
    entered = enrolled(api, name, cookies)
    for cookie in cookies:
        api.link(f"account of {cookie}", cookie, name)
    accounts = enrolled(api, name, [f"account of {cookie}" for cookie in cookies])
    assert accounts == {f"account of {cookie}" for cookie in entered}


def test_a_lookup_gives_the_units_decision_and_never_makes_one(api, name):
    api.create(name, "abc", control="c", segment_by=["device"])
    nobody = api.select(name, unit="ann", lookup_only=True, request_id="r")
    assert (nobody.arm, nobody.reason) == ("c", NOT_ENROLLED)
    decision = api.select(name, unit="ann")
    found = api.select(name, unit="ann", lookup_only=True, context={"device": "phone"})
    assert (found.decision_id, found.reason) == (decision.decision_id, pb.REASON_STICKY)
    for unit, reason in ("ann", pb.REASON_EXCLUDED), ("bob", NOT_ENROLLED):
        other = api.select(name, unit=unit, lookup_only=True, exclude_arms=[decision.arm])
        assert other.reason == reason
    with refused("INVALID_ARGUMENT", "lookup_only", "unit is empty"):
        api.select(name, lookup_only=True)

    api.call("PauseExperiment", name=name)
    assert api.select(name, unit="ann", lookup_only=True).reason == pb.REASON_PAUSED
    assert api.rounds(name, "bob", "ann") == [0, 1]


def test_a_unit_that_means_no_id_is_not_enrolled(api, name):
    api.create(name, control="b")
    missing = ["undefined", "null", "NULL", "None", "nil", "<nil>", "(null)", "NaN", " ", '""']
    missing += ['"undefined"', "[object Object]", "00000000-0000-0000-0000-000000000000"]
    assert {(d.arm, d.reason) for d in select_units(api, name, missing)} == {("b", NOT_ENROLLED)}
    assert api.select(name, unit="null", exclude_arms=["b"]).reason == NOT_ENROLLED
    assert api.call("ReportReward", experiment=name, unit="null", reward=1).arm == ""
    assert not api.cancel(name, unit="null")
    real = ["0", "-", "?", "nullable", "undefined-7", "nan@example.com"]
    assert enrolled(api, name, real) == set(real)


def test_a_uniform_draw_goes_by_weight_and_the_propensity_says_so(api, name):
    arms = [{"name": "a", "weight": 6}, {"name": "b", "weight": 3}, {"name": "c"}]
    api.create(name, arms, uniform_share=1)
    for excluded, chances in ([], {"a": 0.6, "b": 0.3, "c": 0.1}), (["a"], {"b": 0.75, "c": 0.25}):
        decisions = api.select_many(name, 2000, exclude_arms=excluded)
        assert {each.arm: each.propensity for each in decisions} == chances
        shares = {arm: count / 2000 for arm, count in Counter(d.arm for d in decisions).items()}
        assert shares == pytest.approx(chances, abs=0.066)
    last = api.select(name, request_id="unseen", exclude_arms=["c"])
    assert api.cancel(name, request_id="unseen")
    assert api.report(name, last, 1).outcome == pb.OUTCOME_IGNORED

    api.update(name, uniform_share=0.5, policy=pb.POLICY_TOP_TWO)
    api.update(name, policy=pb.POLICY_UCB1)  # which chooses c, the least tried
    given = {each.arm: each.propensity for each in api.select_many(name, 100)}
    assert given == pytest.approx({"a": 0.3, "b": 0.15, "c": 0.55})


def test_weights_and_payloads_change_apart_and_a_returning_arm_keeps_both(api, name):
    def update(path, **arm):
        experiment, mask = {"name": name, "arms": [{"name": "b", **arm}]}, {"paths": [path]}
        changed = api.call("UpdateExperiment", experiment=experiment, update_mask=mask)
        return changed.experiment.arms[1]

    api.create(name, ["a", {"name": "b", "payload": "old", "weight": 2}])
    assert update("arms", payload="new") == pb.Arm(name="b", payload="new", weight=2)
    assert update("arms.weight", weight=3) == (kept := pb.Arm(name="b", payload="new", weight=3))
    api.call("RetireArm", name=name, arm="b")
    assert api.call("AddArm", name=name, arm={"name": "b"}).experiment.arms[1] == kept
    assert update("arms.weight").weight == 1
    for weight in (0, -1, 1e7, float("nan")):
        with refused("INVALID_ARGUMENT", "weight is"):
            update("arms.weight", weight=weight)
    for share in (-0.1, 5, float("nan")):
        with refused("INVALID_ARGUMENT", "traffic_share is"):
            api.update(name, traffic_share=share)
