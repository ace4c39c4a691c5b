from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused, responses


def select_units(api, name, units):
    selects = [{"experiment": name, "unit": unit} for unit in units]
    return responses(api.call("Batch", selects=selects).selects)


def test_a_unit_keeps_its_decision(api, name):
    api.create(name)
    first, again, other = select_units(api, name, ["Zoë {1}", "Zoë {1}", "zoë {1}"])
    for repeat in (again, api.select(name, unit="Zoë {1}")):
        assert (repeat.arm, repeat.decision_id, repeat.round) == ("a", first.decision_id, 1)
        assert repeat.reason == pb.REASON_STICKY
    assert (other.arm, other.round, api.audit(name).rounds) == ("b", 2, 2)


def test_a_reward_by_unit_and_by_id_reach_the_same_decision(api, name):
    api.create(name)
    nobody = api.call("ReportReward", experiment=name, unit="u", reward=1)
    assert nobody == pb.ReportRewardResponse(outcome=pb.OUTCOME_IGNORED)
    decision = api.select(name, unit="u")
    receipt = api.call("ReportReward", experiment=name, unit="u", reward=1)
    assert (receipt.outcome, receipt.arm) == (pb.OUTCOME_RECORDED, "a")
    assert api.report(name, decision, 0).outcome == pb.OUTCOME_DUPLICATE


def test_retiring_arms_moves_only_their_units_and_rewards_in_flight_still_count(api, name):
    api.create(name, "abcd")
    units = [f"user-{index}" for index in range(40)]
    before = select_units(api, name, units)
    for arm in "cd":
        api.call("RetireArm", name=name, arm=arm)

    for old, new in zip(before, select_units(api, name, units), strict=True):
        assert new.arm in "ab"
        assert (new.decision_id == old.decision_id) == (old.arm in "ab")
    assert {decision.arm for decision in api.select_many(name, 200)} == {"a", "b"}
    receipts = api.report_many(name, [(decision, 1) for decision in before])
    assert {receipt.outcome for receipt in receipts} == {pb.OUTCOME_RECORDED}
    assert api.totals(name)["d"] == (10, 10, 10)


def test_a_pause_a_conclusion_and_a_preview_leave_the_units_decision_as_it_was(api, name):
    api.create(name, "abc", control="b")
    first = api.select(name, unit="u")
    api.call("PauseExperiment", name=name)
    paused = api.select(name, unit="u")
    forced = api.select(name, unit="u", force_arm="c")
    api.call("ConcludeExperiment", name=name, winner="c")
    concluded = api.select(name, unit="u")

    assert [(d.arm, d.reason, d.round) for d in (paused, forced, concluded)] == [
        ("b", pb.REASON_PAUSED, 0),
        ("c", pb.REASON_FORCED, 0),
        ("c", pb.REASON_CONCLUDED, 0),
    ]
    assert {api.report(name, d, 1).outcome for d in (paused, concluded)} == {pb.OUTCOME_IGNORED}
    assert api.call("ReportReward", experiment=name, unit="u", reward=1).arm == "a"
    api.call("ResumeExperiment", name=name, reopen=True)
    assert api.select(name, unit="u").decision_id == first.decision_id


def test_a_resent_reward_by_unit_does_not_reach_the_units_next_decision(api, name):
    api.create(name, control="b")
    api.select(name, unit="u")
    reward = {"experiment": name, "unit": "u", "request_id": "purchase"}
    first = api.call("ReportReward", reward=1, **reward)
    api.call("RetireArm", name=name, arm="a")
    api.select(name, unit="u")
    assert api.call("ReportReward", reward=1, **reward) == first
    with refused("INVALID_ARGUMENT", reason="REQUEST_ID_REUSED"):
        api.call("ReportReward", reward=0, **reward)
    assert api.totals(name) == {"a": (1, 1, 1), "b": (1, 0, 0)}
