"""Requests that fail leave nothing behind, and large experiments meet no cliff."""

import json

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused, responses
from tests.support.http import post
from tests.support.proxy import Proxy
from tests.support.server import Server

HUGE = "x" * 4_000_000
BANDIT, EXPERIMENT = "/banditd.v1.BanditService/", "/banditd.v1.ExperimentService/"
TOO_MANY = pb.BatchRequest(selects=[{"experiment": "known", "unit": "u" * 390}] * 10_001)
ERRORS = {
    "too many items": (BANDIT + "Batch", TOO_MANY, "INVALID_ARGUMENT"),
    "a stream's batch": (BANDIT + "Stream", pb.StreamRequest(batch=TOO_MANY), "INVALID_ARGUMENT"),
    "an item": (
        BANDIT + "Batch",
        pb.BatchRequest(rewards=[{"experiment": "known", "decision_id": HUGE, "reward": 1}]),
        "OK",
    ),
    "a field": (
        BANDIT + "SelectArm",
        pb.SelectArmRequest(experiment="known", unit=HUGE),
        "INVALID_ARGUMENT",
    ),
    "a definition": (
        EXPERIMENT + "CreateExperiment",
        pb.CreateExperimentRequest(experiment={"name": "new", "arms": [{"name": HUGE}, {}]}),
        "INVALID_ARGUMENT",
    ),
    "an export": (EXPERIMENT + "ExportLog", pb.ExportLogRequest(name=HUGE), "INVALID_ARGUMENT"),
    "another message": (
        BANDIT + "Batch",
        pb.SelectArmRequest(experiment=HUGE, unit="\x0a\x7f"),
        "INVALID_ARGUMENT",
    ),
    "no method": (BANDIT + "Nothing", TOO_MANY, "UNIMPLEMENTED"),
    "health": (
        "/grpc.health.v1.Health/Check",
        health_pb2.HealthCheckRequest(service=HUGE),
        "NOT_FOUND",
    ),
}


@pytest.fixture(scope="module")
def own_server(shared_redis):
    with Server(shared_redis.url, "--key-prefix", "memory", fresh=True) as server:
        server.api.create("known")
        yield server


@pytest.mark.parametrize("error", ERRORS)
def test_memory_stays_level_under_large_requests_that_fail(own_server, error):
    """A leak would be 160 MB."""
    path, request, code = ERRORS[error]
    method, data = own_server.api.channel.unary_unary(path), request.SerializeToString()
    assert {method.future(data, timeout=60).code() for _ in range(40)} == {grpc.StatusCode[code]}
    assert psutil.Process(own_server.process.pid).memory_info().rss < 200_000_000


@pytest.mark.parametrize(
    ("path", "request_", "status"),
    [
        ("SelectArm", {"experiment": "known"}, 200),
        ("SelectArm", {"experiment": "absent"}, 404),
        ("SelectArm", {"typo": HUGE}, 400),
        ("/ofrep/v1/evaluate/flags/known", {"context": {"targetingKey": HUGE}}, 400),
    ],
    ids=["served", "not found", "another message", "a flag"],
)
def test_and_so_it_does_over_http(own_server, path, request_, status):
    body = json.dumps(request_).ljust(len(HUGE))
    assert {post(own_server, path, body).status for _ in range(25)} == {status}
    assert psutil.Process(own_server.process.pid).memory_info().rss < 200_000_000


def test_millions_of_arms_are_refused_by_their_number(api, name):
    with refused("INVALID_ARGUMENT", "arms has 2,000,000", "10,000"):
        api.create(name, [{}] * 2_000_000)


def test_a_batch_takes_about_as_many_round_trips_for_251_experiments_as_for_250(shared_redis):
    names = [f"wide-{index}" for index in range(251)]
    with Proxy(shared_redis.port) as proxy, Server(f"redis://{proxy.host_port}") as server:
        for each in names:
            server.api.create(each)

        def round_trips(some):
            selects, before = [{"experiment": each} for each in some], proxy.faults
            assert len(responses(server.api.call("Batch", selects=selects).selects)) == len(some)
            return proxy.faults - before

        round_trips(names)
        proxy.fault, proxy.delay = "delay", 0.02
        assert round_trips(names) < round_trips(names[:250]) + 100


def test_twenty_of_the_largest_experiments_are_read_once_unless_the_cache_is_set_smaller(redis):
    names = [f"large-{index}" for index in range(20)]

    def bytes_for_a_second_turn(server, some):
        for _ in range(2):
            before = redis.client.info("stats")["total_net_output_bytes"]
            for each in some:
                server.api.select(each)
        return redis.client.info("stats")["total_net_output_bytes"] - before

    with Server(redis.url) as server:
        for each in names:
            server.api.create(each, map(str, range(10_000)))
        ample = bytes_for_a_second_turn(server, names)
        assert "--cache-mb" not in server.log
    with Server(redis.url, "--cache-mb", 8) as server:
        assert bytes_for_a_second_turn(server, names[:3]) > ample
        assert 1 <= server.log.count("raise --cache-mb") <= 2
