import random

import grpc
import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused
from tests.support.server import verified
from tests.support.waiting import wait_for


def kinds(events):
    return [event.WhichOneof("event") for event in events]


def test_the_log_holds_what_happened_in_order(api, name):
    api.create(name, uniform_share=0.5)
    decisions = api.select_many(name, 2)
    api.report(name, decisions[1], 0.5)
    api.select(name, force_arm="a")
    api.call("AddArm", name=name, arm={"name": "c d"})
    events = api.export(name)

    assert kinds(events) == [
        *("checkpoint", "change", "decision", "decision", "reward", "change", "totals")
    ]
    for event, decision in zip(events[2:4], decisions, strict=True):
        for field in ("round", "arm", "reason", "propensity", "decision_id"):
            assert getattr(event.decision, field) == getattr(decision, field)
    assert events[4].reward == pb.LoggedReward(round=2, arm=decisions[1].arm, reward=0.5)
    assert events[5].change == pb.LoggedChange(kind=pb.CHANGE_KIND_ARM_ADDED, arm="c d")
    assert (len(events[0].checkpoint.arms), len(events[-1].totals.arms)) == (2, 3)
    times = [event.time.ToMilliseconds() for event in events]
    assert times == sorted(times)


def test_an_export_resumes_after_any_event(api, name):
    api.create(name)
    for _ in range(55):
        api.report_many(name, [(decision, 1) for decision in api.select_many(name, 3)])
    *events, totals = api.export(name)
    for at in (0, 1, 2, 3, 4, 5, 6, 200, len(events) - 1):
        *rest, totals_again = api.export(name, after=events[at].cursor)
        assert rest == events[at + 1 :]
        assert totals_again.totals == totals.totals


def in_events(columns):
    """Fills in each event's template, as the proto file says."""
    own = columns.cursors, columns.times_ms, columns.rounds, columns.values, columns.decision_ids
    for index, cursor, ms, round_, value, id_ in zip(columns.template_indexes, *own, strict=True):
        event = pb.LogEvent(cursor=cursor, time={"seconds": ms // 1000, "nanos": ms % 1000 * 10**6})
        event.MergeFrom(columns.templates[index])
        body = getattr(event, event.WhichOneof("event"))
        filled = {"round": round_, "reward": value, "value": value, "decision_id": id_}
        for field, item in filled.items():
            if hasattr(body, field):
                setattr(body, field, item)
        yield event


def export_in_columns(api, name, **fields):
    messages = api.call("ExportLog", name=name, in_columns=True, **fields)
    return [event for message in messages for event in in_events(message.columns)]


def test_columns_hold_the_same_events(api, name):
    settings = {"aggregation": "AGGREGATION_SUM", "reward_max": 9, "metrics": [{"name": "m"}]}
    api.create(name, "abc", segment_by=["device"], uniform_share=0.5, **settings)
    unseen, *seen = api.select_many(name, 9, context={"device": "tv"}, exclude_arms=["b"])
    api.report_many(name, [(decision, decision.round / 4) for decision in seen * 2])
    api.report(name, api.select(name), 0.5, metric="m")
    api.cancel(name, unseen)
    api.call("RetireArm", name=name, arm="c")
    events = api.export(name)[:-1]
    assert set(kinds(events)) == {"checkpoint", "change", "decision", "reward", "metric", "cancel"}
    assert export_in_columns(api, name)[:-1] == events
    assert export_in_columns(api, name, after=events[4].cursor)[:-1] == events[5:]


def test_a_long_log_comes_whole_and_resumes_within_any_batch(api, name):
    api.create(name, uniform_share=1)
    decisions = api.select_many(name, 3000)
    api.report_many(name, [(decision, 1 / decision.round) for decision in decisions])
    decisions += [api.select(name) for _ in range(110)]
    events = api.export(name)[:-1]
    ids = [event.decision.decision_id for event in events if event.HasField("decision")]
    assert ids == [decision.decision_id for decision in decisions]
    assert [e.reward.round for e in events if e.HasField("reward")] == list(range(1, 3001))
    for at in (1500, 4500):
        assert export_in_columns(api, name, after=events[at].cursor)[:-1] == events[at + 1 :]


def test_decisions_with_long_exclusions_fit_their_messages(api, name):
    arms, chance = [f"{arm:0250}" for arm in range(70)], random.Random(1)
    api.create(name, arms)
    excluded = [sorted(chance.sample(arms, 64)) for _ in range(400)]
    for start in range(0, 400, 100):
        selects = [{"experiment": name, "exclude_arms": each} for each in excluded[start:][:100]]
        api.call("Batch", selects=selects)
    for events in api.export(name), export_in_columns(api, name):
        assert [event.decision.exclude_arms for event in events[2:-1]] == excluded


def test_a_cursor_that_is_not_this_logs_is_refused(api, name):
    api.create(name)
    cursor = api.export(name)[-1].cursor
    with refused("INVALID_ARGUMENT", "after"):
        api.export(name, after="12")
    with refused("OUT_OF_RANGE", "failover"):
        api.export(name, after=cursor + "0")
    api.call("DeleteExperiment", name=name)
    api.create(name)
    with refused("OUT_OF_RANGE", "another experiment", reason="CURSOR_EXPIRED"):
        api.export(name, after=cursor)


def test_an_idle_log_is_trimmed_to_a_checkpoint_and_the_totals_stay(store, api, name):
    api.create(name, "abc", reward_window={"seconds": 1}, log_retention={})
    decisions = api.select_many(name, 300)
    api.report_many(name, [(decision, decision.arm == "b") for decision in decisions[:200]])
    api.call("RetireArm", name=name, arm="c")
    cursor, totals = api.export(name)[0].cursor, api.totals(name)
    wait_for(lambda: len(api.export(name)) == 2, "trimming", ignoring=[grpc.RpcError])

    checkpoint, end = api.export(name)
    assert checkpoint.checkpoint == end.totals
    assert api.totals(name) == totals
    assert api.report(name, decisions[0], 1).outcome == pb.OUTCOME_LATE
    with refused("OUT_OF_RANGE", reason="CURSOR_EXPIRED"):
        api.export(name, after=cursor)
    api.update(name, log_retention={"seconds": 600})
    api.select_many(name, 50)
    result = verified(store, name)
    assert (result["first_round"], result["recomputed"]) == (301, 50)


@pytest.mark.parametrize("policy", [value for value in pb.Policy.values() if value])
def test_every_policy_leaves_a_log_that_verifies_and_finds_the_best_arm(store, api, name, policy):
    rates, chance = {"a": 0.2, "b": 0.8, "c": 0.5, "d": 0.3}, random.Random(policy)
    api.create(name, "abc", policy=policy, reward_min=-1, reward_max=3, uniform_share=0.1)
    for step in range(30):
        if step == 10:
            api.call("AddArm", name=name, arm={"name": "d"})
        if step == 20:
            api.call("RetireArm", name=name, arm="c")
        decisions = api.select_many(name, 40)
        rewards = [(d, 4 * rates[d.arm] - 1 + chance.uniform(-0.5, 0.5)) for d in decisions[2:]]
        api.report_many(name, rewards)
    assert verified(store, name)["decisions"] == 1200
    assert api.totals(name)["b"][0] > (500 if policy == pb.POLICY_TOP_TWO else 700)
