"""Steps in Redis's clock, which libfaketime makes for that one process."""

import logging
import time

import grpc
import pytest

from banditd.v1 import banditd_pb2 as pb
from banditd_service.store.scripts import Clock
from tests.faults.rig import DAY
from tests.support.redis_server import RedisServer
from tests.support.server import Server, verified
from tests.support.waiting import wait_for

BRIEF = {"reward_window": {"seconds": 1}, "log_retention": {}, "unit_ttl": {"seconds": 1}}


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path, appendonly="yes").with_own_clock() as redis:
        yield redis


def check_that_time_passes(api):
    """Windows close, units are forgotten, and upkeep trims the log."""
    decision = api.select("brief", unit="last")
    wait_for(lambda: len(api.export("brief")) == 2, "trimming", ignoring=[grpc.RpcError])
    assert api.report("brief", decision, 1).outcome == pb.OUTCOME_LATE
    assert api.select("brief", unit="last").round > decision.round


@pytest.mark.parametrize(("step", "way"), [(DAY, "ahead"), (-DAY, "back")])
def test_a_brief_step_is_logged_and_changes_nothing(redis, step, way):
    with Server(redis.url) as server:
        api = server.api
        api.create("brief", **BRIEF)
        api.create("shop", reward_window={"seconds": 600}, unit_ttl={"seconds": 600})
        before = api.select("shop", unit="ann")

        redis.set_clock(step)
        during = api.select("shop")
        assert api.select("shop", unit="ann").decision_id == before.decision_id
        assert api.report("shop", before, 1).outcome == pb.OUTCOME_RECORDED
        check_that_time_passes(api)
        wait_for(lambda: f"stepped {way} by " in server.log, "the warning")
        redis.set_clock(0)

        wait_for(lambda: "is right again" in server.log, "the all-clear")
        assert api.report("shop", during, 1).outcome == pb.OUTCOME_RECORDED
        check_that_time_passes(api)
        assert max(event.time.seconds for event in api.export("shop")) <= time.time()
        assert server.log.count("warning") == 1


def test_time_goes_on_for_an_experiment_that_a_believed_step_left_ahead(redis):
    redis.set_clock(DAY)
    with Server(redis.url) as server:
        server.api.create("brief", **BRIEF)
        server.api.create("shop")
        before = server.api.select("shop")
        check_that_time_passes(server.api)
        server.kill()

        redis.set_clock(0)
        server.start()
        wait_for(lambda: server.api.get("brief"), ignoring=[grpc.RpcError])
        check_that_time_passes(server.api)
        assert server.log.count("leaves the time of brief ahead by") == 1
        assert server.api.report("shop", before, 1).outcome == pb.OUTCOME_RECORDED
        server.api.select("shop")
        assert verified(server, "shop")["recomputed"] == 2


def test_a_step_is_believed_once_it_has_lasted_a_minute(caplog):
    elapsed = 0
    clock = Clock("there", lambda: elapsed)
    clock.take_reading(1_000_000, 0)
    expected = {}
    for elapsed in (1, 60, 61):
        clock.take_reading(9_000_000 + 1000 * elapsed, 1000 * elapsed)
        expected[elapsed] = clock.expected_ms()
    assert expected == {1: 1_001_000, 60: 1_060_000, 61: 9_061_000}
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2
    assert "now go by it" in caplog.text
