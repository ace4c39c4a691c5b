"""Calls that wait together share script calls, and each keeps its own answer."""

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import reason_of, responses
from tests.support.http import scrape
from tests.support.proxy import Proxy
from tests.support.server import Server, verified
from tests.support.waiting import wait_for

SCRIPT_CALLS = ("banditd_redis_seconds_count",)


@pytest.fixture(scope="module")
def rig(shared_redis):
    with (
        Proxy(shared_redis.port) as proxy,
        Server(f"redis://{proxy.host_port}", "--key-prefix", "dispatching") as server,
    ):
        yield server, proxy


def together(rig, name, calls, fault=None):
    """Starts the calls while Redis's answer to the experiment's first selection is held back.
    Gives each one's response, or the reason for its refusal."""
    server, proxy = rig
    proxy.fault, proxy.trigger, held = "hold", b" p1", proxy.faults
    first = server.api.start("SelectArm", experiment=name)
    wait_for(lambda: proxy.faults > held, "the first call to be in flight")
    started = [server.api.start(method, **fields) for method, fields in calls]
    server.api.call("Batch")  # by its answer, the service has taken up those calls
    proxy.fault, proxy.trigger = fault, b" p2"
    assert first.result().round == 1
    outcomes = [
        reason_of(each.exception()) if each.exception() else each.result() for each in started
    ]
    proxy.fault = None
    return outcomes


def test_calls_that_wait_together_share_a_few_script_calls(rig, name):
    server, _ = rig
    server.api.create(name)
    before = scrape(server)[SCRIPT_CALLS]
    decisions = together(rig, name, [("SelectArm", {"experiment": name})] * 250)
    assert sorted(each.round for each in decisions) == list(range(2, 252))
    assert scrape(server)[SCRIPT_CALLS] - before < 125


def test_each_caller_in_a_shared_script_call_gets_its_own_answer_or_refusal(rig, name):
    server, _ = rig
    server.api.create(name, "abc")

    def select(**fields):
        return "SelectArm", {"experiment": name, **fields}

    batch = [select(force_arm=arm)[1] for arm in ("b", "none", "c")]
    forced, missing, once, reused, batched, bad_reward, after = together(
        rig,
        name,
        [
            select(force_arm="c"),
            select(force_arm="none"),
            select(unit="ann", request_id="r"),
            select(unit="bob", request_id="r"),
            ("Batch", {"selects": batch, "request_id": "batch"}),
            ("ReportReward", {"experiment": name, "unit": "ann", "reward": 7}),
            select(force_arm="a"),
        ],
    )
    assert (forced.arm, missing, bad_reward, after.arm) == (
        "c",
        "INVALID_FIELD",
        "INVALID_FIELD",
        "a",
    )
    assert {getattr(each, "round", each) for each in (once, reused)} == {2, "REQUEST_ID_REUSED"}
    answers = [each.response.arm or each.error.reason for each in batched.selects]
    assert answers == ["b", "INVALID_FIELD", "c"]


def test_callers_whom_a_script_call_had_no_time_for_are_served_by_the_next(rig, name):
    server, _ = rig
    server.api.create(name, map(str, range(1000)), policy=pb.POLICY_THOMPSON)
    server.api.select_many(name, 1000)
    lists = [server.api.start("Batch", 100, selects=[{"experiment": name}] * 30) for _ in range(6)]
    rounds = [[each.round for each in responses(call.result().selects)] for call in lists]
    assert all(own == sorted(own) for own in rounds)
    assert sorted(each for own in rounds for each in own) == list(range(1001, 1181))
    assert verified(server, name)["decisions"] == 1180


def test_a_lost_reply_fails_the_calls_that_shared_it_and_no_later_one(rig, name):
    server, _ = rig
    server.api.create(name)
    calls = [("SelectArm", {"experiment": name, "request_id": str(each)}) for each in range(5)]
    assert "STORE_UNAVAILABLE" in together(rig, name, calls, fault="drop")
    again = [server.api.call(method, **fields).round for method, fields in calls]
    assert sorted(again) == [2, 3, 4, 5, 6]


def test_calls_to_many_experiments_are_all_answered_and_so_is_a_lone_one_after_them(api, name):
    names = [api.create(f"{name}-{number}").name for number in range(40)]
    calls = [api.start("SelectArm", experiment=each) for each in names * 5]
    assert sorted(call.result().round for call in calls) == sorted([1, 2, 3, 4, 5] * 40)
    assert api.select(names[0]).round == 6
