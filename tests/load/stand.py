"""banditd and the baselines on one Redis, and each measurement on them, with its check."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import count

import grpc
import psutil

from banditd.v1 import banditd_pb2 as pb
from tests.load import drivers
from tests.support.api import Api
from tests.support.redis_server import RedisServer
from tests.support.release import ROOT, code_from
from tests.support.server import Server, environment
from tests.support.waiting import free_port, wait_for


class Stand(ExitStack):
    def __init__(self, folder, fsync, tree=ROOT, flags=()):
        """`tree` has the code of the service and of the client, and `flags` are the service's."""
        super().__init__()
        self._code, self._flags = code_from(tree), flags
        self._redis_options = (folder, {"appendonly": "yes", "appendfsync": fsync})
        self._numbers = count()
        self.cpu = None  # the service's and Redis's microseconds a decision, in the last run

    def __enter__(self):
        with ExitStack() as stack:
            folder, options = self._redis_options
            self.redis = stack.enter_context(RedisServer(folder, **options))
            self.server = stack.enter_context(
                Server(self.redis.url, *self._flags, env=self._code, fresh=True)
            )
            self._empty = stack.enter_context(self._baseline("empty"))
            self._textbook = stack.enter_context(self._baseline("textbook"))
            self.push(stack.pop_all())
        self.api = self.server.api
        self.processes = [psutil.Process(each.process.pid) for each in (self.server, self.redis)]
        return self

    @contextmanager
    def _baseline(self, kind):
        address = f"127.0.0.1:{free_port()}"
        command = [sys.executable, "-m", "tests.load.baselines", kind, address, self.redis.url]
        with subprocess.Popen(command) as process, Api(address) as api:
            try:
                wait_for(lambda: api.select("any"), kind, ignoring=[grpc.RpcError])
                yield address
            finally:
                process.kill()

    def fresh(self, arms=10, **fields):
        name = f"bench-{next(self._numbers):05}"
        return self.api.create(name, map(str, range(arms)), **fields).name

    @contextmanager
    def _adding(self, names, pulls, rewards=0):
        """The block must add exactly these to the experiments."""

        def totals():
            counts = self.redis.client.mget(f"banditd:{{{name}}}:counts" for name in names)
            numbers = "".join(counts).split(",")
            return sum(map(int, numbers[1::4])), sum(map(int, numbers[2::4]))

        def seconds():
            return [sum(process.cpu_times()[:2]) for process in self.processes]

        before, started = totals(), seconds()
        yield
        self.cpu = [(b - a) / pulls * 1e6 for a, b in zip(started, seconds(), strict=True)]
        assert totals() == (before[0] + pulls, before[1] + rewards)

    def empty(self, calls, in_flight):
        request = pb.SelectArmRequest(experiment="bench-00000")
        run = drivers.h2load(self._empty, "SelectArm", request, calls, in_flight)
        assert run.answer_bytes == calls * (5 + pb.SelectArmResponse(arm="0").ByteSize())
        return run

    def textbook(self, method, calls, in_flight):
        selects = method == "SelectArm"
        request = pb.SelectArmRequest() if selects else pb.ReportRewardRequest(reward=1)
        request.experiment = "bench-00000"

        def total():
            counts = self.redis.client.hgetall("textbook:counts").items()
            return sum(int(n) for field, n in counts if field[0] == ("n" if selects else "o"))

        before = total()
        run = drivers.h2load(self._textbook, method, request, calls, in_flight)
        assert total() == before + calls
        return run

    def unary(self, name, calls, in_flight):
        request = pb.SelectArmRequest(experiment=name)
        with self._adding([name], calls):
            return drivers.h2load(self.server.address, "SelectArm", request, calls, in_flight)

    def unary_across(self, names, calls):
        request = pb.SelectArmRequest(experiment=names[0])
        with (
            self._adding(names, calls),
            drivers.renaming_relay(self.server.address, names) as relay,
        ):
            return drivers.h2load(relay, "SelectArm", request, calls, 64).rate

    def batches(self, name, calls, size=100, contexts=({},)):
        request = drivers.selections(name, size, contexts)
        with self._adding([name], calls * size):
            return drivers.h2load(self.server.address, "Batch", request, calls, 4).rate * size

    def pairs(self, name, batches, contexts=({},)):
        with self._adding([name], batches * 100, batches * 100):
            return drivers.select_then_reward(self.api, name, batches, contexts)

    def tasks(self, name, each):
        call = f"drivers.many_tasks({self.server.address!r}, {name!r}, 1000, {each})"
        code = f"import asyncio; from tests.load import drivers; print(asyncio.run({call}))"
        with self._adding([name], 1000 * each):
            command = [sys.executable, "-c", code]
            return float(subprocess.check_output(command, cwd=ROOT, env=environment(self._code)))
