"""More calls than a replica has the CPU for, and other work that competes with them."""

import signal
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support import frames
from tests.support.api import Api, refused
from tests.support.http import scrape
from tests.support.proxy import Proxy
from tests.support.server import Server, banditd
from tests.support.waiting import wait_for

SHED = ("banditd_calls_shed_total",)


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def burst(server, name, clients=12):
    """250 calls from each client, which all arrive at once. Gives how many were answered."""
    head, body = frames.headers("SelectArm"), frames.message(pb.SelectArmRequest(experiment=name))
    with ExitStack() as stack:
        connections = [
            stack.enter_context(frames.Connection(server.address)) for _ in range(clients)
        ]
        with frozen(server):
            waiting = {each: {each.start(head, body) for _ in range(250)} for each in connections}
            for each in connections:
                each.flush()
        answered = 0
        for each, streams in waiting.items():
            while streams:
                for kind, flags, stream, _ in each.read():
                    answered += kind == frames.DATA
                    if kind == frames.RESET or flags & frames.END_STREAM:
                        streams.discard(stream)
        return answered


def test_a_burst_from_many_connections_is_shed_and_counted_and_then_all_is_well(shared_redis, name):
    with Server(shared_redis.url) as server:
        server.api.create(name)
        assert scrape(server)[SHED] == 0
        answered = burst(server, name)
        assert 277 <= answered < 3000
        assert server.api.select(name).round == answered + 1  # what was shed was not applied
        wait_for(lambda: scrape(server)[SHED] == 3000 - answered, "the count of shed calls")


def test_a_setting_moves_the_point_where_bursts_are_shed(shared_redis, name):
    with Server(shared_redis.url, "--max-waiting-calls", 3000, "--max-calls", 6000) as server:
        server.api.create(name)
        assert burst(server, name) == 3000
        lost = 12_000 - burst(server, name, clients=48)
        assert lost > 0
        wait_for(lambda: scrape(server)[SHED] == lost, "the count of only the second burst's calls")


def test_a_burst_on_one_new_connection_is_served_whole(replicas, name):
    replicas[0].api.create(name)
    with Api(replicas[0].address) as api:
        calls = [api.start("SelectArm", 120, experiment=name) for _ in range(3000)]
        assert Counter(call.code().name for call in calls) == {"OK": 3000}


def test_an_answer_that_came_too_late_is_not_counted_as_a_success(shared_redis, name):
    with Proxy(shared_redis.port) as proxy, Server(f"redis://{proxy.host_port}") as server:
        server.api.create(name)
        proxy.fault, proxy.delay = "delay", 0.5
        with refused("DEADLINE_EXCEEDED"):
            server.api.call("SelectArm", 0.25, experiment=name)
        proxy.fault = None

        def codes():
            counts = scrape(server).items()
            return {k[1] for k, n in counts if n and k[::2] == ("banditd_calls_total", "SelectArm")}

        assert wait_for(codes, "the call to be counted") in ({"DEADLINE_EXCEEDED"}, {"CANCELLED"})


def test_a_stall_shows_as_loop_lag(shared_redis):
    def stalls():
        found, bucket = scrape(server), "banditd_loop_lag_seconds_bucket"
        return found[bucket, "+Inf"] - found[bucket, "0.25"]

    with Server(shared_redis.url) as server:
        before = stalls()
        with frozen(server):
            time.sleep(0.5)
        wait_for(lambda: stalls() > before, "the stall to be counted")


def test_an_export_ends_whole_though_selections_never_let_up(replicas, name):
    api, old = replicas[0].api, f"{name}-old"
    api.create(name)
    api.create(old)
    api.select_many(old, 10_000)
    with ThreadPoolExecutor(1) as pool, Api(replicas[0].address) as reader:
        export, calls = pool.submit(reader.export, old), deque()
        while not export.done():
            calls.append(api.start("SelectArm", experiment=name))
            if len(calls) == 64:
                calls.popleft().result()
        assert sum(event.HasField("decision") for event in export.result()) == 10_000
    assert {call.code().name for call in calls} == {"OK"}


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--max-connection-age", "500ms"), ("--max-connection-age", "8d"), ("--max-waiting-calls", 1)],
)
def test_a_setting_out_of_range_is_refused_by_name(flag, value):
    done = banditd("serve", "--redis", "memory://", flag, value, check=False)
    assert done.returncode
    assert flag in done.stderr
