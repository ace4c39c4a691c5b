"""HTTP has gRPC's protection from overload, and shares its budget of bytes."""

import gzip
import json
import select
import socket
from collections import Counter
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import psutil
import pytest

from tests.faults.test_shedding import frozen
from tests.support.api import reason_of
from tests.support.http import path_of, post
from tests.support.server import Server
from tests.support.waiting import wait_for


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def to(server):
            host, port = server.http_address.split(":")
            return stack.enter_context(socket.create_connection((host, int(port)), 60))

        yield to


def head(length, *more):
    lines = f"POST {path_of('Batch')} HTTP/1.1", "host: localhost", "content-type: application/json"
    return "\r\n".join([*lines, f"content-length: {length}", *more, "", ""]).encode()


def status_from(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status


def test_calls_in_a_burst_that_would_be_late_are_refused_and_are_no_pulls(
    shared_redis, name, connect
):
    """The burst is a third of a second's work on a fast machine."""
    body = json.dumps({"selects": [{"experiment": name}] * 100}).encode()
    with Server(shared_redis.url) as server:
        server.api.create(name)
        callers = [connect(server) for _ in range(600)]
        for each in callers:  # so that all are accepted
            each.sendall(head(0))
            assert status_from(each) == 200
        with frozen(server):
            for place, each in enumerate(callers):
                milliseconds = 200 if place % 100 else 100_000
                each.sendall(head(len(body), f"connect-timeout-ms: {milliseconds}") + body)
        answers = list(map(status_from, callers))
        assert answers[::100] == [200] * 6
        statuses = Counter(answers)
        assert statuses[429] > 0
        assert statuses.keys() <= {200, 429, 504}
        pulls = server.api.select(name).round - 1
        assert 100 * statuses[200] <= pulls <= 100 * (statuses[200] + statuses[504])


def test_half_sent_bodies_share_one_budget_with_grpc_and_leave_room_for_small_calls(name, connect):
    large = {"experiment": name, "context": {"unused": "x" * 3_000_000}}
    with Server(fresh=True) as server:
        server.api.create(name)
        process = psutil.Process(server.process.pid)
        before, callers = process.memory_info().rss, [connect(server) for _ in range(400)]
        for each in callers:
            with suppress(ConnectionError):
                each.sendall(head(4_000_000) + b" " * 2_000_000)
        # 64 MiB hold 33 of them, and then too little is left for one more.
        wait_for(lambda: len(select.select(callers, [], [], 0)[0]) >= 400 - 33, "refusals")
        assert {status_from(each) for each in select.select(callers, [], [], 0)[0]} == {429}
        # With no budget it would hold 800 MB. Each connection also has a buffer, of under 1 MB.
        assert process.memory_info().rss - before < 500_000_000

        def is_refused():
            callers.append(connect(server))
            callers[-1].sendall(head(4_000_000) + b" " * 2_000_000)
            error = server.api.start("SelectArm", **large).exception()
            return error and reason_of(error) == "OVERLOADED"

        wait_for(is_refused, "the budget to be full")
        assert server.api.select(name).round
        assert post(server, "SelectArm", {"experiment": name}).status == 200
        for each in callers:
            each.close()
        wait_for(lambda: post(server, "SelectArm", large).status == 200, "the budget to be free")


def test_a_small_body_that_unpacks_into_a_huge_batch_is_refused(server):
    body = gzip.compress(json.dumps({"selects": [{}] * 99_000}).encode())
    assert post(server, "Batch", body, content_encoding="gzip").error[2] == "BATCH_TOO_LARGE"
