"""One version of banditd on a Redis of its own, with the traffic that it can be sent."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import grpc
import psutil

from banditd.v1 import banditd_pb2 as pb
from tests.load import drivers
from tests.support.api import Api, responses
from tests.support.redis_server import RedisServer
from tests.support.release import ROOT, check_out_release, code_from
from tests.support.server import BANDITD, Server, environment
from tests.support.waiting import free_port, wait_for


class Turn(NamedTuple):
    """Items a second, and the microseconds of CPU that each item took."""

    rate: float
    service: float
    redis: float
    client: float


def _family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def _cpu_seconds(*processes):
    """With their children, both those that run and those that have ended."""
    return sum(sum(each.cpu_times()[:4]) for process in processes for each in _family(process))


class Stand(ExitStack):
    """On leaving, it checks that its experiments hold exactly `pulls` and `rewards` in all."""

    def __init__(self, scratch, release=False, fsync="everysec", flags=(), timeout=0.25):
        """`flags` are the service's, and `timeout` is the deadline of a page's calls."""
        super().__init__()
        self.scratch, self.timeout = scratch, timeout
        self._code = code_from(check_out_release(scratch / "release") if release else ROOT)
        self._fsync, self._flags = fsync, flags
        self._baselines, self._kept = [], {}
        self.names, self.pulls, self.rewards = [], 0, 0

    def __enter__(self):
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=self.scratch))
            redis = RedisServer(folder, appendonly="yes", appendfsync=self._fsync)
            self.redis = stack.enter_context(redis)
            server = Server(redis.url, *self._flags, env=self._code, fresh=True)
            self.server, self.api = stack.enter_context(server), server.api
            self._clients = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", "tests.load.clients"],
                    cwd=ROOT,
                    env=environment(self._code),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            self.push(stack.pop_all())
        self.push(self._check_totals)
        return self

    def _check_totals(self, error, *_):
        if not error:
            stored, sent = self.totals(self.names), (self.pulls, self.rewards)
            assert stored == sent, f"pulls and rewards: {stored} are stored, but {sent} were sent"

    def totals(self, names):
        arms = [arm for name in names for arm in self.api.audit(name, timeout=300).arms]
        return sum(arm.pulls for arm in arms), sum(arm.observations for arm in arms)

    def megabytes(self):
        """What the service and its child processes hold."""
        return sum(each.memory_info().rss for each in _family(self.server.process)) / 1e6

    def once(self, make, *arguments):
        """`make(self, *arguments)`, kept for the later turns."""
        if (make, arguments) not in self._kept:
            self._kept[make, arguments] = make(self, *arguments)
        return self._kept[make, arguments]

    def fresh(self, arms=10, **fields):
        name = f"bench-{len(self.names):05}"
        self.names.append(name)
        return self.api.create(name, map(str, range(arms)), **fields).name

    def timed(self, items, run):
        """`run` handles this many items, and gives their rate."""

        def seconds():
            redis = self.redis.client.info("cpu")
            return (
                _cpu_seconds(self.server.process, *self._baselines),
                redis["used_cpu_sys"] + redis["used_cpu_user"],
                _cpu_seconds(self._clients) + sum(os.times()[:4]),
            )

        before, rate, after = seconds(), run(), seconds()
        return Turn(rate, *((b - a) / items * 1e6 for a, b in zip(before, after, strict=True)))

    # Traffic that sets an experiment up

    def select(self, name, count, **fields):
        self.pulls += count
        return self.api.select_many(name, count, **fields)

    def enrol(self, name, units):
        self.pulls += len(units)
        for start in range(0, len(units), 1000):
            selects = [{"experiment": name, "unit": unit} for unit in units[start : start + 1000]]
            responses(self.api.call("Batch", selects=selects).selects)

    def reward(self, name, pairs):
        self.rewards += len(self.api.report_many(name, pairs))

    # Traffic that is timed

    def unary(self, name, calls, in_flight=64, connections=1, address=None):
        self.pulls += calls
        return self._unary(address or self.server.address, name, calls, in_flight, connections)

    def _unary(self, address, name, calls, in_flight, connections=1):
        request = pb.SelectArmRequest(experiment=name)

        def run():
            done = drivers.h2load(address, "SelectArm", request, calls, in_flight, connections)
            assert done.answer_bytes > 5 * calls, "some calls brought no message"
            return done.median_rate if in_flight == 1 else done.rate

        return self.timed(calls, run)

    def unary_across(self, names, calls):
        with drivers.renaming_relay(self.server.address, names) as relay:
            return self.unary(names[0], calls, address=relay)

    def json(self, method, request, calls):
        self.pulls += calls * len(request.get("selects", [request]))
        address = self.server.http_address
        return self.timed(
            calls, lambda: drivers.h2load_json(address, method, request, calls, 64).rate
        )

    def batches(self, name, calls, size=100, contexts=({},), in_flight=4):
        self.pulls += calls * size
        load = self.server.address, "Batch", drivers.selections(name, size, contexts)
        return self.timed(calls * size, lambda: drivers.h2load(*load, calls, in_flight).rate * size)

    def pairs(self, name, batches, **options):
        """Batches of selections, each followed by a batch of their rewards."""
        self.pulls += batches * 100
        self.rewards += batches * 100
        return self.timed(
            batches * 100, lambda: drivers.select_then_reward(self.api, name, batches, **options)
        )

    def client(self, items, function, *arguments):
        """Runs a function of clients.py, with this stand's version of the client."""
        address = self.server.http_address if function.endswith("http") else self.server.address
        line = json.dumps([function, address, *arguments])

        def run():
            print(line, file=self._clients.stdin, flush=True)
            rate = self._clients.stdout.readline()
            assert rate, f"{function} failed, as shown above"
            return float(rate)

        return self.timed(items, run)

    def start_command(self, *arguments, stdout):
        line = [*BANDITD, *arguments, "--server", self.server.address]
        return subprocess.Popen(line, env=environment(self._code), stdout=stdout)

    def command(self, command, name, decisions):
        """`export` or `verify`, from the start of its process to the end."""

        def run():
            started = time.perf_counter()
            assert self.start_command(command, name, stdout=output).wait() == 0
            return decisions / (time.perf_counter() - started)

        with tempfile.TemporaryFile(dir=self.scratch) as output:
            turn = self.timed(decisions, run)
            output.seek(0)
            assert command != "export" or sum(1 for _ in output) == decisions
        return turn

    # The baselines

    def _start_baseline(self, kind):
        address = f"127.0.0.1:{free_port()}"
        command = [sys.executable, "-m", "tests.load.baselines", kind, address, self.redis.url]
        self._baselines.append(self.enter_context(subprocess.Popen(command, cwd=ROOT)))
        self.callback(self._baselines[-1].kill)
        with Api(address) as api:
            wait_for(lambda: api.select("any"), kind, ignoring=[grpc.RpcError])
        return address

    @cached_property
    def _empty(self):
        return self._start_baseline("empty")

    @cached_property
    def _textbook(self):
        return self._start_baseline("textbook")

    def empty(self, calls):
        return self._unary(self._empty, "bench-00000", calls, 64)

    def textbook(self, calls, in_flight=64, with_rewards=False):
        def stored(prefix):
            counts = self.redis.client.hgetall("textbook:counts")
            return sum(int(n) for field, n in counts.items() if field.startswith(prefix))

        address, pulls, rewards = self._textbook, stored("n"), stored("o")
        turn = self._unary(address, "bench-00000", calls, in_flight)
        assert stored("n") == pulls + calls
        if not with_rewards:
            return turn
        load = address, "ReportReward", pb.ReportRewardRequest(experiment="bench-00000", reward=1)
        more = self.timed(calls, lambda: drivers.h2load(*load, calls, in_flight).rate)
        assert stored("o") == rewards + calls
        costs = (a + b for a, b in zip(turn[1:], more[1:], strict=True))
        return Turn(1 / (1 / turn.rate + 1 / more.rate), *costs)
