"""Cancelled decisions, on every kind of store."""

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused, responses
from tests.support.waiting import wait_for


def pulls_and_cancels(api, name):
    return [(arm.pulls, arm.cancelled) for arm in api.audit(name).arms]


def test_a_cancelled_decision_is_no_pull_and_its_round_is_not_used_again(api, name):
    api.create(name)
    first, _ = api.select_many(name, 2)
    assert [api.cancel(name, first), api.cancel(name, first)] == [True, True]
    assert (pulls_and_cancels(api, name), api.audit(name).rounds) == ([(0, 1), (1, 0)], 1)
    assert api.report(name, first, 1).outcome == pb.OUTCOME_IGNORED
    third = api.select(name)
    assert (third.arm, third.round) == ("a", 3)
    (logged,) = (event.cancel for event in api.export(name) if event.HasField("cancel"))
    assert (logged.round, logged.arm) == (1, "a")


@pytest.mark.parametrize("by", ["decision_id", "unit", "request_id"])
def test_its_unit_is_forgotten(api, name, by):
    api.create(name)
    first = api.select(name, unit="ann", request_id="r")
    target = {by: {"decision_id": first.decision_id, "unit": "ann", "request_id": "r"}[by]}
    assert [api.cancel(name, **target), api.cancel(name, **target)] == [True, True]
    receipt = api.call("ReportReward", experiment=name, unit="ann", reward=1)
    assert receipt.outcome == pb.OUTCOME_IGNORED
    second = api.select(name, unit="ann")
    assert (second.reason, second.round) == (pb.REASON_POLICY, 2)
    assert pulls_and_cancels(api, name) == [(1, 1), (0, 0)]


def test_what_has_a_report_or_was_no_pull_is_not_cancelled(api, name):
    api.create(name, metrics=[{"name": "refund"}])
    rewarded, measured = api.select_many(name, 2)
    api.report(name, rewarded, 0)
    api.report(name, measured, 0, metric="refund")
    kept = [rewarded, measured, api.select(name, force_arm="a")]
    assert not any(api.cancel(name, each) for each in kept)
    assert not api.cancel(name, unit="nobody")
    assert pulls_and_cancels(api, name) == [(1, 0), (1, 0)]
    with refused("NOT_FOUND", reason="DECISION_NOT_FOUND"):
        api.cancel(name, decision_id="made-up")
    with refused("INVALID_ARGUMENT", "all empty"):
        api.cancel(name)


def test_a_closed_window_ends_cancelling_but_undoes_none(api, name):
    api.create(name, reward_window={"seconds": 1})

    def one_cancelled_in_time():
        first, second = api.select_many(name, 2)
        return api.cancel(name, first) and (first, second)

    cancelled, kept = wait_for(one_cancelled_in_time)
    wait_for(lambda: not any(arm.pending for arm in api.audit(name).arms), "settling")
    assert [api.cancel(name, cancelled), api.cancel(name, kept)] == [True, False]
    assert api.report(name, cancelled, 1).outcome == pb.OUTCOME_IGNORED


def test_a_batch_cancels_after_its_rewards_and_before_its_selections(api, name):
    api.create(name)
    for unit in ("ann", "bob"):
        api.select(name, unit=unit)
    units = [{"experiment": name, "unit": unit} for unit in ("ann", "bob")]
    batch = {
        "rewards": [{**units[0], "reward": 1}],
        "cancels": [*units, {"experiment": "absent", "unit": "ann"}],
        "selects": units,
        "request_id": "b",
    }
    answer = api.call("Batch", **batch)
    assert [each.cancelled for each in responses(answer.cancels[:2])] == [False, True]
    assert answer.cancels[2].error.reason == "EXPERIMENT_NOT_FOUND"
    assert [each.round for each in responses(answer.selects)] == [1, 3]
    assert api.call("Batch", **batch) == answer
    assert pulls_and_cancels(api, name) == [(1, 0), (1, 1)]


def test_a_stream_takes_cancels(api, name):
    api.create(name)
    cancel = {"experiment": name, "decision_id": api.select(name).decision_id}
    (answer,) = api.stubs["Stream"](iter([pb.StreamRequest(batch={"cancels": [cancel]})]))
    assert answer.batch.cancels[0].response.cancelled


def test_a_selection_that_comes_after_its_cancel_is_cancelled_as_it_is_made(api, name):
    api.create(name)
    assert not api.cancel(name, request_id="r")
    late = api.select(name, unit="ann", request_id="r")
    assert api.select(name, unit="ann", request_id="r") == late
    assert api.cancel(name, request_id="r")
    assert pulls_and_cancels(api, name) == [(0, 1), (0, 0)]
    assert api.select(name, unit="ann").round == 2


@pytest.mark.parametrize("comes_late", [False, True])
def test_a_batchs_id_stands_for_its_selections_that_have_none_of_their_own(api, name, comes_late):
    api.create(name, "abc", uniform_share=0.5)
    item = {"experiment": name}
    batch = {
        "rewards": [{**item, "unit": "ann", "reward": 1, "request_id": "own reward"}],
        "selects": [
            *[{**item, "unit": "bob"}] * 2,
            {**item, "request_id": "own"},
            *[{**item, "exclude_arms": ["b"]}] * 195,
        ],
        "request_id": "batch",
    }
    if comes_late:
        assert not api.cancel(name, request_id="batch")
    own = responses(api.call("Batch", **batch).selects)[2]
    assert api.cancel(name, request_id="batch")
    assert api.report(name, own, 1).outcome == pb.OUTCOME_RECORDED
    audit = api.audit(name, include_timeline=True)
    assert (audit.rounds, sum(arm.cancelled for arm in audit.arms)) == (1, 196)


def test_a_decision_stays_until_every_selection_that_got_it_is_cancelled(api, name):
    api.create(name)
    for request_id in ("first", "second"):
        api.select(name, unit="ann", request_id=request_id)
    assert [api.cancel(name, request_id="first") for _ in range(2)] == [False, False]
    assert api.cancel(name, request_id="second")

    seen = api.select(name, unit="bob")
    api.select(name, unit="bob", request_id="again")
    api.select(name, unit="cy", request_id="unseen")
    assert api.select(name, unit="cy").reason == pb.REASON_STICKY
    assert not any(api.cancel(name, request_id=each) for each in ("again", "unseen"))
    assert (api.audit(name).rounds, api.select(name, unit="bob").round) == (2, seen.round)


def test_if_given_once_spares_a_decision_that_its_unit_got_again(api, name):
    api.create(name)
    once, twice = (api.select(name, unit=unit, request_id=unit) for unit in ("ann", "bob"))
    api.select(name, unit="bob")
    assert [api.cancel(name, each, if_given_once=True) for each in (once, twice)] == [True, False]
    assert not api.cancel(name, request_id="bob")
    assert not api.cancel(name, twice, if_given_once=True)
    assert api.cancel(name, twice)


def test_a_batch_that_is_too_large_to_cancel_whole_says_so(api, name):
    api.create(name)
    api.call("Batch", selects=[{"experiment": name}] * 300, request_id="batch")
    assert not api.cancel(name, request_id="batch")
    assert api.audit(name).rounds == 50
