"""Tracks, links and erasures across many experiments, when Redis or one of those is in trouble."""

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused
from tests.support.copies import copy_experiment
from tests.support.server import Server
from tests.support.waiting import wait_for

INDEX = "banditd:{@}:index"


@pytest.fixture
def api(own_server):
    for name in "ab":
        own_server.api.create(name, reward_event="buy", reward_max=99)
        own_server.api.select(name, unit="ann")
    return own_server.api


def scripts_for(redis, call):
    """The fewest of several tries, since upkeep runs scripts too."""

    def count():
        return redis.client.info("commandstats")["cmdstat_evalsha"]["calls"]

    return min(-count() + (call(), count())[1] for _ in range(30))


def test_a_new_listener_is_reached_at_once_from_another_replica(redis, api):
    with Server(redis.url) as other:
        for number in range(20):
            assert other.api.track("ann", f"event {number}") == {}
            api.create(name := f"new-{number}", reward_event=f"event {number}")
            api.select(name, unit="ann")
            assert list(other.api.track("ann", f"event {number}")) == [(name, "")]


def test_a_lost_index_is_rebuilt_before_any_call_goes_by_it(redis, api):
    redis.client.delete(INDEX)
    assert api.link("account", "ann") == 2
    redis.client.delete(INDEX)
    api.create("c", reward_event="other")
    assert list(api.track("account", "buy")) == [("a", ""), ("b", "")]


def test_the_index_lets_go_of_what_is_deleted_or_over_and_takes_back_what_is_reopened(redis, api):
    api.create("brief", reward_event="buy", reward_window={"seconds": 1})
    api.call("ConcludeExperiment", name="brief", winner="a")
    for name in "ab":
        api.call("DeleteExperiment", name=name)

    def is_empty():
        api.call("ConcludeExperiment", name="brief", winner="a")  # which hastens its upkeep
        return redis.client.zrange(INDEX, 0, -1) == ["!"]

    wait_for(is_empty, "the index to empty")
    api.call("ResumeExperiment", name="brief", reopen=True)
    api.select("brief", unit="ann")
    assert list(api.track("ann", "buy")) == [("brief", "")]


def test_a_track_costs_a_script_for_each_listener_and_none_for_the_rest(redis, api):
    for number in range(30):
        api.create(f"deaf-{number}", reward_event="other")
    assert scripts_for(redis, lambda: api.track("ann", "buy")) in (2, 3)


def test_fanning_out_has_limits_and_a_refusal_writes_nothing(redis, api):
    metrics = [{"name": f"m{number}", "event": "view"} for number in range(7)]
    api.create("wide", reward_event="view", metrics=metrics)
    api.select("wide", unit="ann")
    copy_experiment(redis.client, "wide", [f"wide-{number}" for number in range(124)])
    copy_experiment(redis.client, "a", [f"plain-{number}" for number in range(874)])
    redis.client.delete(INDEX)

    with refused("INVALID_ARGUMENT", "over 1,000 are not concluded"):
        api.link("account", "ann")
    with refused("INVALID_ARGUMENT", "over 1,000 rewards and metrics"):
        api.create("one-more", reward_event="view")
    api.create("wide", reward_event="view", metrics=metrics)
    for count in (7, 10):  # the answer might be too long; the items are too many
        with refused("INVALID_ARGUMENT", reason="BATCH_TOO_LARGE"):
            api.call("Batch", tracks=[{"unit": "ann", "event": "view"}] * count)
    assert api.totals("wide")["a"] == (1, 0, 0)

    assert len(api.track("ann", "view")) == 1000
    api.call("ConcludeExperiment", name="b", winner="a")
    wait_for(lambda: not redis.client.zrangebylex(INDEX, "[\n\nb", "[\n\nb"), "b to be unlisted")
    assert api.link("account", "ann") == 1000
    assert len(api.forget("ann")) == 1001


def test_a_damaged_experiment_spoils_no_other_and_is_not_passed_over_in_an_erasure(redis, api):
    redis.client.delete("banditd:{a}:counts")
    assert api.link("account", "ann") == 1
    reports = api.track("account", "buy")
    assert reports["a", ""].error.reason == "STATE_DAMAGED"
    assert reports["b", ""].outcome == pb.OUTCOME_RECORDED
    with refused("DATA_LOSS", "'a'"):
        api.forget("ann")
    assert api.rounds("b", "ann", "account") == [0, 0]


def test_a_full_redis_refuses_tracks_and_links_whole_but_serves_the_control_and_forgets(redis, api):
    api.update("b", traffic_share=0)
    redis.client.config_set("maxmemory", 1)
    for call in (lambda: api.track("ann", "buy"), lambda: api.link("account", "ann")):
        with refused("RESOURCE_EXHAUSTED", reason="STORE_FULL"):
            call()
    for unit in ("bob", "undefined"):
        assert api.select("b", unit=unit, request_id=unit).reason == pb.REASON_NOT_ENROLLED
    assert api.rounds("a", "ann", "account") == [1, 0]
    assert api.forget("ann") == ["a", "b"]
    assert api.totals("a")["a"] == (1, 0, 0)
