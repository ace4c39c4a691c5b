import pytest
from redis.crc import key_slot

from tests.faults.rig import wait_until_answering
from tests.support.ledger import Ledger
from tests.support.redis_server import RedisCluster
from tests.support.server import Server
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster"), replicas=True) as cluster:
        yield cluster


def test_experiments_spread_over_shards_and_no_caller_notices_a_script_flush(cluster, name):
    with Server(cluster.url) as server:
        with Ledger([server], name) as ledger:
            for index in range(9):
                server.api.create(f"spread-{index}")
                for node in cluster.nodes:
                    node.client.script_flush()
                ledger.wait_for_traffic(40)
        assert (ledger.failures, ledger.losses()) == ({}, (0, 0))
    assert all(node.client.keys("banditd:{spread-*") for node in cluster.nodes[:3])


def test_no_caller_notices_a_slot_migration(cluster, name):
    slot = key_slot(name.encode())
    source = cluster.primary_of(slot)
    target = next(node for node in cluster.primaries() if node is not source)
    source_id, target_id = (cluster.command(node, "MYID") for node in (source, target))
    with Server(cluster.url) as server:
        with Ledger([server], name) as ledger:
            cluster.command(target, "SETSLOT", slot, "IMPORTING", source_id)
            cluster.command(source, "SETSLOT", slot, "MIGRATING", target_id)
            ledger.wait_for_traffic()
            while keys := cluster.command(source, "GETKEYSINSLOT", slot, 2):
                source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
            ledger.wait_for_traffic()  # by ASK redirections
            for node in (target, source):
                cluster.command(node, "SETSLOT", slot, "NODE", target_id)
            ledger.wait_for_traffic()
        assert (ledger.failures, ledger.losses()) == ({}, (0, 0))
    assert target.client.exists(f"banditd:{{{name}}}:log")


def test_a_shards_failover_loses_nothing_that_its_replica_confirmed(cluster, name):
    slot = key_slot(name.encode())
    primary = cluster.primary_of(slot)
    with Server(cluster.url, "--wait-replicas", 1) as server:
        with Ledger([server], name) as ledger:
            ledger.wait_for_traffic()
            primary.kill()
            ledger.wait_for_failures()
            wait_for(lambda: cluster.primary_of(slot) is not primary, "promotion")
            primary.start()
            ledger.wait_for_traffic()
        wait_until_answering([server], name)
        assert ledger.losses() == (0, 0)
    cluster.wait_until_whole()
