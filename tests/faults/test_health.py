"""Health fails when writes would, and the log gives each cause once."""

import re
from itertools import count

import pytest
from redis.crc import key_slot

from tests.faults.rig import wait_for_health
from tests.support.api import refused
from tests.support.http import scrape
from tests.support.redis_server import RedisCluster, RedisServer, limit_files
from tests.support.server import Server
from tests.support.waiting import wait_for


def wait_for_probes(redis):
    """Until it has had two more, going by the scripts that it is asked to run."""

    def scripts():
        calls = redis.client.info("commandstats")["cmdstat_evalsha"]
        return calls["calls"] + calls["rejected_calls"]

    goal = scripts() + 7  # upkeep asks twice a second
    wait_for(lambda: scripts() >= goal, "more probes")


def test_a_disk_that_redis_outlives_fails_health_until_there_is_room(tmp_path):
    redis = RedisServer(tmp_path, appendonly="yes", appendfsync="everysec")
    with redis, Server(redis.url) as server:
        server.api.create("shop")
        limit_files(redis.process.pid, 1)
        wait_for(lambda: server.api.start("SelectArm", experiment="shop").exception(), "a refusal")
        assert wait_for_health(server, 503) == "not serving: Redis does not take writes\n"
        assert scrape(server)["banditd_redis_up",] == 0
        wait_for_probes(redis)
        limit_files(redis.process.pid)
        wait_for_health(server, 200)
        assert server.log.count("Errors writing to the AOF file") == 1
        assert server.log.count("Redis is back") == 1


def test_a_replica_that_waits_for_redis_replicas_is_healthy_only_with_them(redis, tmp_path):
    with Server(redis.url, "--wait-replicas", 1) as server:
        assert "fewer than 1 replicas confirmed" in server.log
        wait_for_health(server, 503)
        with RedisServer(tmp_path / "replica") as replica:
            replica.follow(redis)
            wait_for_health(server, 200)


@pytest.fixture
def cluster(tmp_path):
    with RedisCluster(tmp_path, cluster_require_full_coverage="no") as cluster:
        yield cluster


def test_a_shard_fails_health_only_if_it_holds_experiments_and_is_named(cluster):
    lister = cluster.primary_of(key_slot(b"@"))
    holder, empty = (node for node in cluster.nodes if node is not lister)
    names = (f"shop-{n}" for n in count())
    name = next(each for each in names if cluster.primary_of(key_slot(each.encode())) is holder)
    slots = re.search(r"myself.* (\d+-\d+)", cluster.command(holder, "NODES"))[1]

    with Server(cluster.url) as server:
        server.api.create(name)
        server.api.call("ListExperiments")  # the first listing scans every shard
        empty.kill()
        holder.client.config_set("min-replicas-to-write", 1)
        with refused("UNAVAILABLE"):
            server.api.select(name)
        assert wait_for_health(server, 503).endswith(f"does not take writes for slots {slots}\n")
        holder.client.config_set("min-replicas-to-write", 0)
        wait_for_health(server, 200)
        (cause,) = re.findall("error: .*", server.log)
        assert f"the shard at {holder.host_port}, with slots {slots}" in cause
        assert "NOREPLICAS" in cause
