"""Two replicas on one Redis, and the faults that can befall them."""

import shutil
import time
from collections import Counter
from contextlib import ExitStack
from string import digits

import grpc

from tests.support.http import fetch
from tests.support.ledger import Ledger
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer, latest_aof, limit_files, need
from tests.support.server import Server
from tests.support.waiting import wait_for

DAY = 86_400


class Rig(ExitStack):
    """The first replica reaches Redis through a proxy."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def __enter__(self):
        with ExitStack() as stack:
            self.redis = RedisServer(self._folder, appendonly="yes", appendfsync="always")
            if shutil.which("faketime"):
                self.redis.with_own_clock()
            stack.enter_context(self.redis)
            self.proxy = stack.enter_context(Proxy(self.redis.port))
            urls = (f"redis://{self.proxy.host_port}", self.redis.url)
            self.servers = [
                stack.enter_context(Server(url, "--seed", seed)) for seed, url in enumerate(urls)
            ]
            self.push(stack.pop_all())
        return self

    def survive(self, fault, name, **options):
        """Runs one fault under load, checks that nothing was lost, and returns the ledger."""
        with Ledger(self.servers, name, **options) as ledger:
            ledger.wait_for_traffic()
            fault(self, ledger)
            ledger.wait_for_traffic()
        wait_until_answering(self.servers, name)
        assert ledger.losses() == (0, 0)
        for each in ledger.names:
            self._check_no_write_is_half_done(each)
            self.servers[0].api.call("DeleteExperiment", name=each)
        self._shrink_the_file()
        return ledger

    def _shrink_the_file(self):
        """So that the next restart of Redis does not replay every earlier run."""
        client = self.redis.client
        client.bgrewriteaof()
        wait_for(lambda: not client.info("persistence")["aof_rewrite_in_progress"], "the rewrite")

    def _check_no_write_is_half_done(self, name):
        """`verify` ties the log to the counts; this ties the other keys to them."""

        def fields(part):
            stored = self.redis.client.hgetall(f"banditd:{{{name}}}:{part}")
            return [(field, value.split()) for field, value in stored.items() if field != "-"]

        def cell_sums(measure):
            cells = (
                cell for field, cell in fields("cells") if int(field.split()[2]) >> 8 == measure
            )
            return [sum(map(float, column)) for column in zip([0] * 3, *cells, strict=False)]

        arms = self.servers[0].api.export(name)[-1].totals.arms
        refunds = [metric for arm in arms for metric in arm.metrics]
        rewards = [
            sum(getattr(arm, f) for arm in arms) for f in ("pulls", "observations", "reward_sum")
        ]
        assert cell_sums(0) == rewards
        assert cell_sums(1) == [
            0,
            sum(m.observations for m in refunds),
            sum(m.sum for m in refunds),
        ]
        bits = Counter()
        for field, words in fields("rewarded"):
            bits[field.rstrip(digits)] += int(words[-1]).bit_count()
        assert (bits[""], bits["c"]) == (rewards[1], sum(arm.cancelled for arm in arms))
        sums = (f";{words[2]}" for _, words in fields("reports"))
        assert sum(";0=" in each for each in sums) == rewards[1]


def wait_until_answering(servers, name):
    for server in servers:
        wait_for(lambda api=server.api: api.get(name), "recovery", ignoring=[grpc.RpcError])


def wait_for_health(server, status):
    """Gives the text that came with it."""

    def answer():
        its_status, text = fetch(f"{server.http_url}/healthz")
        return its_status == status and text

    return wait_for(answer, f"/healthz to answer {status}")


def kill_a_replica(rig, ledger):
    rig.servers.reverse()
    rig.servers[0].kill()
    ledger.wait_for_failures()
    rig.servers[0].start()


def kill_redis(rig, ledger):
    rig.redis.kill()
    ledger.wait_for_failures()
    rig.redis.start()


def _spoil_replies(rig, fault, count):
    """So many answers to selections, then to reports and tracks, and a third as many to links."""
    for trigger, own in (b"0.1,4 ", count), (b"r R", count), (b"r J", count // 3):
        goal, rig.proxy.trigger, rig.proxy.fault = rig.proxy.faults + own, trigger, fault
        wait_for(lambda goal=goal: rig.proxy.faults >= goal, "replies to be spoilt")
    rig.proxy.fault = None


def drop_replies(rig, _):
    _spoil_replies(rig, "drop", 10)


def cut_replies(rig, _):
    _spoil_replies(rig, "cut", 10)


def delay_replies(rig, _):
    rig.proxy.delay = 0.2
    _spoil_replies(rig, "delay", 3)


def delay_a_reply_past_the_timeout(rig, ledger):
    rig.proxy.fault, rig.proxy.trigger = "hold", b""
    ledger.wait_for_failures(1)
    rig.proxy.fault = None


def flush_scripts(rig, ledger):
    failures = ledger.failures.total()
    for _ in range(5):
        rig.redis.client.script_flush()
        ledger.wait_for_traffic(40)
    assert ledger.failures.total() == failures


def fill_redis(rig, ledger):
    rig.redis.set_full(True)
    ledger.wait_for_failures(10)
    rig.redis.set_full(False)


def fill_the_disk(rig, ledger):
    """Redis gets part of a write onto the disk, and ends."""
    limit_files(rig.redis.process.pid, latest_aof(rig.redis.folder).stat().st_size + 20_000)
    rig.redis.process.wait(30)
    ledger.wait_for_failures()
    rig.redis.start()


def put_the_clock_a_day_ahead(rig, ledger):
    need("faketime")
    rig.redis.set_clock(DAY)
    end = time.monotonic() + 3
    assert rig.redis.client.time()[0] > time.time() + DAY / 2
    while time.monotonic() < end:
        ledger.wait_for_traffic(40)
    rig.redis.set_clock(0)


def make_redis_read_only(rig, ledger):
    rig.redis.set_read_only(True)
    ledger.wait_for_failures(10)
    rig.redis.set_read_only(False)


def cancel_calls(_, ledger):
    ledger.cancelling = True
    ledger.wait_for_failures(30)
    ledger.cancelling = False


FAULTS = [
    kill_a_replica,
    kill_redis,
    drop_replies,
    cut_replies,
    delay_replies,
    delay_a_reply_past_the_timeout,
    flush_scripts,
    fill_redis,
    fill_the_disk,
    put_the_clock_a_day_ahead,
    make_redis_read_only,
    cancel_calls,
]
