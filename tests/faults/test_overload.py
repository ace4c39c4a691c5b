import threading
from collections import Counter

import grpc
import psutil
import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import Api, refused
from tests.support.http import scrape
from tests.support.proxy import Proxy
from tests.support.server import Server
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def limited(shared_redis):
    """A service that holds 20 calls, and the proxy that can keep Redis's replies from it."""
    flags = ("--max-calls", 20, "--key-prefix", "limited")
    with (
        Proxy(shared_redis.port) as proxy,
        Server(f"redis://{proxy.host_port}", *flags, fresh=True) as server,
    ):
        yield server, proxy


def wave(api, proxy, names, admitted):
    proxy.fault = "hold"
    calls = [api.start("SelectArm", experiment=name) for name in names]
    wait_for(lambda: sum(not call.done() for call in calls) <= admitted, "refusals")
    proxy.fault = None
    return Counter((name, call.code().name) for name, call in zip(names, calls, strict=True))


def test_every_wave_past_the_limit_is_limited(limited, name):
    server, proxy = limited
    names = [f"{name}-{index}" for index in range(4)]
    for each in names:
        server.api.create(each)
    for _ in range(4):
        codes = Counter(code for _, code in wave(server.api, proxy, names * 25, 20).elements())
        assert codes == {"OK": 20, "RESOURCE_EXHAUSTED": 80}


def test_a_busy_experiment_leaves_room_for_the_others(limited, name):
    server, proxy = limited
    busy, quiet = (server.api.create(f"{name}-{kind}").name for kind in ("busy", "quiet"))
    codes = wave(server.api, proxy, [busy] * 100 + [quiet] * 5, 15)
    assert codes == {(busy, "OK"): 10, (busy, "RESOURCE_EXHAUSTED"): 90, (quiet, "OK"): 5}


def test_work_whose_deadline_passed_in_the_queue_is_dropped(limited, name):
    server, proxy = limited
    api = server.api
    api.create(name)
    proxy.fault, proxy.trigger, held = "hold", b" 0,2 p1", proxy.faults
    first = api.start("SelectArm", experiment=name)
    wait_for(lambda: proxy.faults > held, "the first call to be in flight")
    late = [api.start("SelectArm", 0.2, experiment=name) for _ in range(8)]
    assert {call.code().name for call in late} == {"DEADLINE_EXCEEDED"}
    api.call("Batch")  # by its answer, the service has also seen those calls end
    proxy.fault, proxy.trigger = None, b""
    assert (first.result().round, api.select(name).round) == (1, 2)


def test_a_call_is_refused_at_once_if_the_queue_for_redis_would_outlast_it(shared_redis, name):
    with Proxy(shared_redis.port) as proxy, Server(f"redis://{proxy.host_port}") as server:
        api, selects = server.api, [{"experiment": name}] * 200  # a script call's fill
        api.create(name)
        api.create(f"{name}-quiet")
        proxy.fault, proxy.delay = "delay", 0.2
        queue = [api.start("Batch", 100, selects=selects) for _ in range(40)]
        wait_for(lambda: sum(call.done() for call in queue) >= 6, "a second of slow answers")
        with refused("RESOURCE_EXHAUSTED", "outlast the deadline"):
            api.call("SelectArm", 2, experiment=name)
        with refused("RESOURCE_EXHAUSTED", "outlast the deadline"):
            api.call("Batch", 2, selects=selects)
        queue.append(api.start("Batch", 100, selects=selects))
        assert api.call("SelectArm", 2, experiment=f"{name}-quiet").round == 1
        proxy.fault = None
        firsts = sorted(call.result().selects[0].response.round for call in queue)
        assert firsts == [*range(1, 8200, 200)]
        assert api.call("SelectArm", 2, experiment=name).round == 8201


def test_a_huge_batch_holds_up_neither_other_experiments_nor_its_own(replicas, name):
    api = replicas[0].api
    api.create(name)
    api.create(f"{name}-huge", map(str, range(5000)))
    api.select_many(f"{name}-huge", 5000)
    batch = api.start("Batch", 120, selects=[{"experiment": f"{name}-huge"}] * 10_000)
    wait_for(lambda: api.select(f"{name}-huge").round > 5020, "the batch to begin")
    assert [api.select(name).round for _ in range(10)] == list(range(1, 11))
    assert batch.cancel()
    api.call("DeleteExperiment", name=f"{name}-huge")


def test_a_stream_that_is_not_read_stops_being_served_and_costs_bounded_memory(limited, name):
    server, _ = limited
    server.api.create(name, [{"name": arm, "payload": "x" * 10_000} for arm in "ab"])
    message = pb.StreamRequest(batch={"selects": [{"experiment": name, "unit": "u" * 1000}] * 100})
    process, sent = psutil.Process(server.process.pid), []
    before = process.memory_info().rss
    with Api(server.address) as api:
        call = api.stubs["Stream"](sent.append(1) or message for _ in range(5000))
        seen = []
        wait_for(lambda: seen.append(len(sent)) or seen[-25:] == [len(sent)] * 25, "a standstill")
        assert 0 < len(sent) < 100
        assert process.memory_info().rss - before < 50_000_000
        assert len(next(call).batch.selects) == 100


def test_open_streams_are_limited_and_cancelled_ones_leave_nothing_behind(limited):
    server, _ = limited
    process, sizes = psutil.Process(server.process.pid), []
    for _ in range(4):
        done = threading.Event()

        def one_message_then_silence(done=done):
            yield pb.StreamRequest()
            done.wait(60)

        calls = [server.api.stubs["Stream"](one_message_then_silence()) for _ in range(260)]
        codes = Counter(map(first_answer, calls))
        for call in calls:
            call.cancel()
        done.set()
        assert codes == {"OK": 256, "RESOURCE_EXHAUSTED": 4}
        sizes.append(process.memory_info().rss)
        wait_for(lambda: ended_streams(server) >= 260 * len(sizes), "the streams to end")
    assert sizes[-1] - sizes[1] < 10_000_000


def first_answer(call):
    try:
        next(call)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def ended_streams(server):
    counts = scrape(server).items()
    return sum(n for key, n in counts if key[0] == "banditd_calls_total" and key[2] == "Stream")
