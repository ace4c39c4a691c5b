"""banditd and the baselines on one Redis, and each measurement on them, with its check."""

import random
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import cached_property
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
    def __init__(self, folder, fsync="everysec", tree=ROOT, flags=()):
        """`tree` has the code of the service and of the client, and `flags` are the service's."""
        super().__init__()
        self._code, self._flags = code_from(tree), flags
        self._redis_options = (folder, {"appendonly": "yes", "appendfsync": fsync})
        self._numbers = count()
        self._with_arms = {}
        self.megabytes_while_ageing = []
        self.cpu = None  # the service's and Redis's microseconds a decision, in the last run

    def __enter__(self):
        with ExitStack() as stack:
            folder, options = self._redis_options
            self.redis = stack.enter_context(RedisServer(folder, **options))
            self.server = stack.enter_context(
                Server(self.redis.url, *self._flags, env=self._code, fresh=True)
            )
            self.push(stack.pop_all())
        self.api = self.server.api
        self.processes = [psutil.Process(each.process.pid) for each in (self.server, self.redis)]
        return self

    @cached_property
    def _empty(self):
        return self.enter_context(self._baseline("empty"))

    @cached_property
    def _textbook(self):
        return self.enter_context(self._baseline("textbook"))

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

    def with_arms(self, arms, policy=pb.POLICY_UCB1):
        """An experiment that is past its untried arms, which cost less."""
        if (arms, policy) not in self._with_arms:
            self._with_arms[arms, policy] = self.fresh(arms, policy=policy, default_reward=0.3)
            self.api.select_many(self._with_arms[arms, policy], arms)
        return self._with_arms[arms, policy]

    def partly_rewarded(self, arms):
        """A new experiment with 2,000 decisions or 5 an arm, of which a tenth have rewards. They
        are of any size, so that few arms have the same counts."""
        name, chance = self.fresh(arms), random.Random(1)
        for _ in range(max(2, arms // 200)):
            given = self.api.select_many(name, 1000)
            self.api.report_many(name, [(each, chance.random()) for each in given[::10]])
        return name

    @cached_property
    def thousand(self):
        return [self.fresh() for _ in range(1000)]

    @cached_property
    def aged(self):
        """An experiment with 10 million decisions."""
        name = self.fresh()
        for _ in range(10):
            self.batches(name, 10_000)
            self.megabytes_while_ageing.append(self.processes[0].memory_info().rss / 1e6)
        return name

    @contextmanager
    def _adding(self, names, pulls, rewards=0, decisions=None):
        """The block must add exactly these to the experiments. Not all decisions need be pulls."""

        def totals():
            counts = self.redis.client.mget(f"banditd:{{{name}}}:counts" for name in names)
            numbers = "".join(counts).split(",")
            return sum(map(int, numbers[1::4])), sum(map(int, numbers[2::4]))

        def seconds():
            families = ([process, *process.children()] for process in self.processes)
            return [sum(sum(each.cpu_times()[:2]) for each in family) for family in families]

        before, started = totals(), seconds()
        yield
        spent = zip(started, seconds(), strict=True)
        self.cpu = [(end - start) / (decisions or pulls) * 1e6 for start, end in spent]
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

        address, before = self._textbook, total()  # starting it makes a selection
        run = drivers.h2load(address, method, request, calls, in_flight)
        assert total() == before + calls
        return run

    def unary(self, name, calls, in_flight, connections=1):
        address, request = self.server.address, pb.SelectArmRequest(experiment=name)
        with self._adding([name], calls):
            return drivers.h2load(address, "SelectArm", request, calls, in_flight, connections)

    def json(self, name, calls, in_flight):
        address, request = self.server.http_address, {"experiment": name}
        with self._adding([name], calls):
            return drivers.h2load_json(address, "SelectArm", request, calls, in_flight).rate

    def unary_across(self, names, calls):
        request = pb.SelectArmRequest(experiment=names[0])
        with (
            self._adding(names, calls),
            drivers.renaming_relay(self.server.address, names) as relay,
        ):
            return drivers.h2load(relay, "SelectArm", request, calls, 64).rate

    def batches(self, name, calls, size=100, contexts=({},), in_flight=4):
        request = drivers.selections(name, size, contexts)
        with self._adding([name], calls * size):
            run = drivers.h2load(self.server.address, "Batch", request, calls, in_flight)
        return run.rate * size

    def pairs(self, name, batches, contexts=({},)):
        with self._adding([name], batches * 100, batches * 100):
            return drivers.select_then_reward(self.api, name, batches, contexts)

    def returning_units(self, name, calls):
        request = pb.BatchRequest(
            selects=[{"experiment": name, "unit": f"u{n}"} for n in range(100)]
        )
        with self._adding([name], 100, decisions=calls * 100):
            run = drivers.h2load(self.server.address, "Batch", request, calls, 4)
        assert run.answer_bytes > calls * self.api.stubs["Batch"](request).ByteSize() * 0.9
        return run.rate * 100

    def tasks(self, name, each):
        with self._adding([name], 1000 * each):
            return self._through_client("many_tasks", name, 1000, each)

    def threads(self, name, threads, each):
        with self._adding([name], threads * each):
            return self._through_client("many_threads", name, threads, each)

    def client_alone(self, name, calls):
        with self._adding([name], calls):
            return self._through_client("lone_calls", name, calls)

    def cache_hits(self, name, calls):
        return self._through_client("returning_unit", name, calls)

    def _through_client(self, driver, *arguments):
        """In a process of its own, with this stand's version of the client."""
        call = f"clients.{driver}{(self.server.address, *arguments)!r}"
        command = [sys.executable, "-c", f"from tests.load import clients; print({call})"]
        return float(subprocess.check_output(command, cwd=ROOT, env=environment(self._code)))
