"""Real Redis processes on loopback: one server, a Cluster, and a primary under Sentinel."""

import os
import resource
import shutil
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS
from redis.retry import Retry

from tests.support.proxy import Proxy
from tests.support.waiting import free_port, wait_for

_BUS_SENDER = slice(40, 80)  # in the header of a message between a Cluster's nodes


def need(program):
    """The program's path; without it the test is skipped."""
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH")


def limit_files(pid, size=resource.RLIM_INFINITY):
    """To this process, and those that it starts, the disk is full when a file reaches `size`."""
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def latest_aof(folder):
    """The file to which the Redis in this folder appends."""
    files = folder.glob("appendonlydir/*.incr.aof")
    return max(files, key=lambda path: int(path.name.split(".")[2]))


class RedisServer:
    """Takes redis.conf directives as keywords. `tls` is a folder from certificates.py."""

    def __init__(self, folder, *, program="redis-server", tls=None, lines=(), **config):
        self.program = need(program)
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.host_port = f"127.0.0.1:{self.port}"
        self.url = f"redis://{self.host_port}"
        self.arguments = []
        settings = {"port": self.port, "bind": "127.0.0.1", "dir": self.folder, "save": '""'}
        connection = {"password": config.get("requirepass")}
        if tls:
            settings |= {
                "port": 0,
                "tls_port": self.port,
                "tls_cert_file": tls / "server.pem",
                "tls_key_file": tls / "server.key",
                "tls_ca_cert_file": tls / "ca.pem",
                "tls_auth_clients": "no",
                "tls_replication": "yes",
                "tls_cluster": "yes",
            }
            # Some tests' certificates are meant to fail a check.
            connection |= {"ssl": True, "ssl_cert_reqs": "none", "ssl_check_hostname": False}
        directives = [f"{k.replace('_', '-')} {v}" for k, v in (settings | config).items()]
        (self.folder / "redis.conf").write_text("\n".join([*directives, *lines, ""]))
        self.client = redis.Redis(
            "127.0.0.1",
            self.port,
            decode_responses=True,
            encoding_errors="replace",
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            **connection,
        )
        self.process = None
        self._env = None

    def with_own_clock(self):
        """Before it starts: lets `set_clock` move the time of day of this process alone."""
        library = subprocess.check_output([need("faketime"), "-f", "+0", "printenv", "LD_PRELOAD"])
        self._env = os.environ | {
            # With libc's malloc, as jemalloc and libfaketime each need the other to start first.
            "LD_PRELOAD": f"{library.decode().strip()} libc.so.6",
            "FAKETIME_TIMESTAMP_FILE": str(self.folder / "clock"),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }
        self.set_clock(0)
        return self

    def set_clock(self, seconds_ahead):
        draft = self.folder / "clock.new"
        draft.write_text(f"{seconds_ahead:+d}")
        draft.replace(self.folder / "clock")

    def start(self):
        with (self.folder / "redis.log").open("a") as log:
            command = [self.program, self.folder / "redis.conf", *self.arguments]
            # Like Python, it is to ignore SIGXFSZ, so that `limit_files` only fails its writes.
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=self._env, restore_signals=False
            )
        wait_for(self.client.ping, "Redis to start", ignoring=[redis.RedisError])
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
        if self._env:  # libfaketime leaves these, and `faketime` fails if it gets the same pid
            for left in Path("/dev/shm").glob(f"*faketime_*_{self.process.pid}"):
                left.unlink(missing_ok=True)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def set_full(self, full):
        self.client.config_set("maxmemory", 1 if full else 0)

    def set_read_only(self, read_only):
        """Makes it the replica of a port on which nothing listens."""
        primary = ("127.0.0.1", free_port()) if read_only else ("NO", "ONE")
        self.client.execute_command("REPLICAOF", *primary)

    def is_primary(self):
        return self.client.info("replication")["role"] == "master"

    def follow(self, primary):
        primary.client.config_set("repl-diskless-sync-delay", 0)
        self.client.execute_command("REPLICAOF", "127.0.0.1", primary.port)
        self.wait_until_replicating()

    def lose_touch_with(self, primary):
        """This replica gets no more of its primary's writes."""
        self.client.config_set("masterauth", "wrong")
        primary.client.client_kill_filter(_type="replica")

    def wait_until_replicating(self):
        def linked():
            return self.client.info("replication").get("master_link_status") == "up"

        wait_for(linked, "the replica to catch up")

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()
        self.client.close()


class RedisCluster(ExitStack):
    """Three shards, each with a replica if asked. If `divisible`, a node can be cut off."""

    def __init__(self, folder, *, replicas=False, divisible=False, **config):
        super().__init__()
        bus_ports = [free_port() for _ in range(6 if replicas else 3)]
        self._buses = [Proxy(port) for port in bus_ports if divisible]
        self._announced = [bus.port for bus in self._buses] or bus_ports
        self.nodes = [
            RedisServer(
                Path(folder) / str(index),
                cluster_enabled="yes",
                cluster_port=bus_port,
                cluster_announce_bus_port=self._announced[index],
                cluster_node_timeout=1500,
                cluster_replica_validity_factor=0,
                repl_diskless_sync_delay=0,
                **config,
            )
            for index, bus_port in enumerate(bus_ports)
        ]
        self.hosts = ",".join(node.host_port for node in self.nodes[:3])
        self.url = f"redis+cluster://{self.hosts}"

    def __enter__(self):
        with ExitStack() as stack:
            for part in (*self._buses, *self.nodes):
                stack.enter_context(part)
            self._form()
            self.push(stack.pop_all())
        return self

    def _form(self):
        for index, node in enumerate(self.nodes[:3]):
            first, end = (REDIS_CLUSTER_HASH_SLOTS * i // 3 for i in (index, index + 1))
            self.command(node, "ADDSLOTSRANGE", first, end - 1)
            self.command(node, "SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(self.nodes):
            for other in self.nodes[:index]:
                self.command(other, "MEET", "127.0.0.1", node.port, self._announced[index])
        for primary, replica in zip(self.nodes, self.nodes[3:], strict=False):
            follow = ("REPLICATE", self.command(primary, "MYID"))
            wait_for(lambda r=replica, f=follow: self.command(r, *f), ignoring=[redis.RedisError])
            replica.wait_until_replicating()
        self.wait_until_whole()

    def wait_until_whole(self):
        def whole(node):
            replicas = self.command(node, "NODES").count("slave")
            is_up = "cluster_state:ok" in self.command(node, "INFO")
            return is_up and replicas == len(self.nodes) - 3

        wait_for(lambda: all(map(whole, self.nodes)), "the cluster to form")

    def cut_off(self, node):
        """It and the other nodes hear nothing of each other, but clients still reach it."""
        sender = self.command(node, "MYID").encode()
        for each, bus in zip(self.nodes, self._buses, strict=True):
            bus.bars = lambda data, is_its=each is node: is_its or data[_BUS_SENDER] == sender

    def heal(self):
        for bus in self._buses:
            bus.bars = lambda _: False

    @staticmethod
    def command(node, *words):
        return node.client.execute_command("CLUSTER", *words)

    def primaries(self):
        return [node for node in self.nodes if node.is_primary()]

    def primary_of(self, slot):
        ranges = self.command(next(n for n in self.nodes if n.process.poll() is None), "SLOTS")
        port = next(owner[1] for first, last, owner, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)


class RedisSentinel(ExitStack):
    """A primary, a replica and three sentinels.

    With `cut_off`, the first sentinel answers clients, but hears nothing of the other two.
    """

    def __init__(
        self, folder, *, tls=None, password=None, sentinel_password=None, lines=(), cut_off=False
    ):
        super().__init__()
        login = {"requirepass": password, "masterauth": password} if password else {}
        self.servers = [
            RedisServer(
                Path(folder) / name, tls=tls, lines=lines, repl_diskless_sync_delay=0, **login
            )
            for name in ("primary", "replica")
        ]
        watch = [
            f"sentinel monitor main 127.0.0.1 {self.servers[0].port} 2",
            "sentinel down-after-milliseconds main 1000",
            "sentinel failover-timeout main 2000",
            *([f"sentinel auth-pass main {password}"] if password else []),
        ]
        guard = {"requirepass": sentinel_password} if sentinel_password else {}
        muted = ("PUBLISH", "SUBSCRIBE", "SLAVEOF") if cut_off else ()
        first = [*watch, *(f"sentinel rename-command main {each} NO{each}" for each in muted)]
        self.sentinels = [
            RedisServer(Path(folder) / f"sentinel-{index}", tls=tls, lines=its_lines, **guard)
            for index, its_lines in enumerate((first, watch, watch))
        ]
        self.in_touch = self.sentinels[cut_off:]
        self.hosts = ",".join(sentinel.host_port for sentinel in self.sentinels)
        self.url = f"redis+sentinel://{self.hosts}/main"

    def __enter__(self):
        with ExitStack() as stack:
            primary, replica = (stack.enter_context(server) for server in self.servers)
            replica.follow(primary)
            for sentinel in self.sentinels:
                sentinel.arguments = ["--sentinel"]
                stack.enter_context(sentinel)
            self.push(stack.pop_all())
        return self

    def wait_until_watched(self):
        def informed(sentinel):
            state = sentinel.client.sentinel_master("main")
            others = len(self.in_touch) - 1
            return (state["num-other-sentinels"], state["num-slaves"]) == (others, 1)

        wait_for(lambda: all(map(informed, self.in_touch)), "the sentinels to meet")
