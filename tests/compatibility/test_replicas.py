"""Replicas of the release and of the working tree, on one Redis."""

import json
import random

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.faults.record_format import dump
from tests.support.api import refused, responses
from tests.support.ledger import Ledger
from tests.support.release import code_from
from tests.support.server import Server, banditd, verified
from tests.support.textbook import ucb1_choice

DEFINITIONS = {
    "plain": {},
    "sigma": {"sigma": 2, "default_reward": 0.5, "alpha": 7, "log_retention": {"seconds": 600}},
    "kl-ucb": {"policy": pb.POLICY_KL_UCB, "reward_min": -1, "reward_max": 3, "control": "b"},
    "imed": {"policy": pb.POLICY_IMED, "reward_window": {"seconds": 3600}, "uniform_share": 0.3},
    "thompson": {
        "policy": pb.POLICY_THOMPSON,
        "uniform_share": 0.2,
        "auto_conclude": {"tolerance": 0.01, "min_duration": {"seconds": 86_400}},
    },
}


@pytest.fixture(params=["old to new", "new to old"])
def pair(request, old, server):
    """Two replicas' APIs: the one that writes, and the one that must understand it."""
    return (old.api, server.api) if request.param == "old to new" else (server.api, old.api)


def run_for_a_while(api, name, definition):
    """Leaves units, rewarded and open decisions, and every kind of change. Gives the decisions."""
    api.create(name, ["a", {"name": "b", "payload": "größer\n"}, "c"], **definition)
    selects = [{"experiment": name, "unit": f"user-{index}"} for index in range(60)]
    decisions = responses(api.call("Batch", selects=selects).selects)
    api.call("AddArm", name=name, arm={"name": "d"})
    api.call("RetireArm", name=name, arm="c")
    api.update(name, arms=[{"name": "a", "payload": "new"}])
    api.call("PauseExperiment", name=name)
    api.call("ResumeExperiment", name=name)
    decisions += api.select_many(name, 60)
    api.report_many(name, [(decision, decision.round % 7 / 7) for decision in decisions[::2]])
    return decisions


def check_it_opens_whole(api, name, decisions):
    rewarded, still_open = decisions[::2], decisions[1::2]
    for index, decision in enumerate(decisions[:60]):
        again = api.select(name, unit=f"user-{index}")
        assert (again.decision_id == decision.decision_id) == (decision.arm != "c")
    for some, outcome in (rewarded, pb.OUTCOME_DUPLICATE), (still_open, pb.OUTCOME_RECORDED):
        receipts = api.report_many(name, [(decision, 1) for decision in some])
        assert {receipt.outcome for receipt in receipts} == {outcome}


def test_what_the_release_stored_opens_whole_after_it_has_gone(release, redis):
    with Server(redis.url, env=code_from(release)) as old:
        decisions = {name: run_for_a_while(old.api, name, d) for name, d in DEFINITIONS.items()}
        before = {name: (old.api.get(name), old.api.export(name)) for name in DEFINITIONS}
    with Server(redis.url) as new:
        listed = new.api.call("ListExperiments").experiments
        assert [each.name for each in listed] == sorted(DEFINITIONS)
        for name, (experiment, log) in before.items():
            *events, totals = new.api.export(name)
            assert (new.api.get(name), events) == (experiment, log[:-1])
            assert totals.totals == log[-1].totals
            check_it_opens_whole(new.api, name, decisions[name])
            assert verified(new, name)["rewards"] == 120


@pytest.mark.parametrize("definition", DEFINITIONS.values(), ids=DEFINITIONS)
def test_each_reads_what_the_other_writes(pair, name, definition):
    writer, reader = pair
    decisions = run_for_a_while(writer, name, definition)
    arms = ["a", {"name": "b", "payload": "größer\n"}, "c"]
    assert reader.create(name, arms, **definition) == writer.get(name)
    assert reader.export(name)[:-1] == writer.export(name)[:-1]
    for ours, theirs in zip(reader.audit(name).arms, writer.audit(name).arms, strict=True):
        for field in ("pulls", "observations", "pending", "mean", "lower", "upper", "index"):
            assert getattr(ours, field) == getattr(theirs, field)
    check_it_opens_whole(reader, name, decisions)


def test_each_rewards_the_others_decisions_and_together_they_are_textbook_ucb1(old, server, name):
    rates, chance = {"a": 0.3, "b": 0.6, "c": 0.5}, random.Random(2)
    pulls, sums = dict.fromkeys(rates, 0), dict.fromkeys(rates, 0.0)
    old.api.create(name, rates)
    for _ in range(200):
        selecting, rewarding = chance.sample([old.api, server.api], 2)
        decision = selecting.select(name)
        assert decision.arm == ucb1_choice(pulls, sums)
        reward = float(chance.random() < rates[decision.arm])
        assert rewarding.report(name, decision, reward).outcome == pb.OUTCOME_RECORDED
        pulls[decision.arm] += 1
        sums[decision.arm] += reward


def test_concurrent_traffic_through_both_adds_up_and_the_release_verifies_it(
    release, old, server, name
):
    with Ledger([server, old], name, is_plain=True) as ledger:
        ledger.wait_for_traffic(2000)
    assert ledger.losses() == (0, 0)
    done = banditd("verify", name, "--server", server.address, "--json", env=code_from(release))
    assert json.loads(done.stdout)["decisions"] == len(ledger.decisions)


def test_a_request_sent_again_to_the_other_gets_its_first_answer(pair, name):
    first, second = pair
    first.create(name, uniform_share=0.5)
    earlier = first.select(name, unit="known")
    item = {"experiment": name}
    selects = [item] * 300 + [item | {"unit": "known"}, item | {"force_arm": "nobody"}]
    selects += [item | {"force_arm": "b"}, item | {"unit": "new", "request_id": "its own"}]
    rewards = [
        item | {"decision_id": earlier.decision_id, "reward": 1},
        item | {"unit": "stranger", "reward": 0.5, "request_id": "by unit"},
    ]
    batch = {"rewards": rewards, "selects": selects, "request_id": "batch"}
    assert first.call("Batch", **batch) == second.call("Batch", **batch)
    assert second.audit(name).rounds == 302


def test_what_one_created_the_other_deletes_whole(pair, shared_redis, name):
    creator, deleter = pair
    run_for_a_while(creator, name, {})
    deleter.call("DeleteExperiment", name=name)
    assert dump(shared_redis.client, f"banditd:{{{name}}}:*") == {}


def test_what_the_release_served_has_a_lift_and_an_edit_leaves_it_the_releases(old, api, name):
    old.api.create(name, uniform_share=1)
    decisions = old.api.select_many(name, 3000)
    old.api.report_many(name, [(d, d.round % 10 < (3 if d.arm == "a" else 6)) for d in decisions])
    lift = api.audit(name).arms[1].lift
    assert 0 < lift.lower < 1 < lift.upper
    api.update(name, arms=[{"name": "b", "payload": "new"}])
    assert old.api.select(name).round == 3001
    assert not api.audit(name).arms[1].HasField("lift")


@pytest.mark.parametrize(
    "later",
    [
        {"policy": pb.POLICY_TOP_TWO},
        {"auto_conclude": {}},
        {"aggregation": pb.AGGREGATION_SUM},
        {"clip": True},
        {"description": "Why"},
        {"ignore_missing": True},
        {"metrics": [{"name": "refund"}]},
        {"policy": pb.POLICY_BAYES_UCB},
        {"segment_by": ["device"]},
        {"half_life": {"seconds": 60}},
        {"arms": [{"name": "a", "prior": {"pulls": 9}}, "b"]},
    ],
    ids=lambda later: next(iter(later)),
)
def test_the_release_refuses_what_it_would_mishandle(old, api, name, later):
    api.create(name, **later)
    with refused("FAILED_PRECONDITION", reason="FORMAT_TOO_NEW"):
        old.api.select(name)


@pytest.mark.parametrize("use", ["an exclusion", "a cancel", "another policy"])
def test_an_experiment_is_the_releases_until_something_new_befalls_it(old, api, name, use):
    old.api.create(name)
    decision = old.api.select(name, unit="ann")
    api.select(name, exclude_arms=["unknown"])
    assert not api.cancel(name, request_id="never sent")
    assert old.api.select(name).round == 3

    if use == "a cancel":
        assert api.cancel(name, decision)
    elif use == "another policy":
        api.update(name, policy=pb.POLICY_IMED)
    else:
        api.select(name, exclude_arms=["a"])
    with refused("FAILED_PRECONDITION", reason="FORMAT_TOO_NEW"):
        old.api.select(name, unit="ann")


def test_a_plain_experiment_stores_as_many_fields_as_in_the_release(old, api, shared_redis, name):
    def fields(api, name):
        api.create(name)
        selects = [{"experiment": name, "unit": str(n % 50)} for n in range(100)]
        decisions = responses(api.call("Batch", selects=selects).selects)
        api.report_many(name, [(each, 1) for each in decisions], event_id="order")
        keys = dump(shared_redis.client, f"banditd:{{{name}}}:*")
        stored = {key.rpartition(":")[2]: each for key, each in keys.items()}
        assert stored.pop("meta")["hash"]["format"] == "1"
        log = [
            entry["e"].split()[3:]
            for _, entry in shared_redis.client.xrange(f"banditd:{{{name}}}:log")
        ]
        return {part: len(each.get("hash", ())) for part, each in stored.items()}, log[1:]

    assert fields(api, f"{name}-new") == fields(old.api, f"{name}-old")


def test_the_history_begins_with_this_release_and_leaves_an_experiment_the_releases(old, api, name):
    old.api.create(name)
    assert not api.call("ListChanges", name=name).changes
    api.call("PauseExperiment", name=name)
    old.api.call("ResumeExperiment", name=name)
    api.call("AddArm", name=name, arm={"name": "c"})
    kinds = [each.kind for each in api.call("ListChanges", name=name).changes]
    assert kinds == [pb.CHANGE_KIND_PAUSED, pb.CHANGE_KIND_ARM_ADDED]
    assert old.api.select(name).round == 1
