"""One suite for every kind of store: the `server` of these tests runs on each in turn."""

import pytest

from tests.support.redis_server import RedisCluster, RedisServer
from tests.support.server import Server


@pytest.fixture(scope="session")
def valkey(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("valkey"), program="valkey-server") as valkey:
        yield valkey


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def fakeredis_server():
    with Server("memory://") as server:
        yield server


@pytest.fixture(scope="module")
def redis_server(shared_redis):
    with Server(shared_redis.url, "--key-prefix", "suite") as server:
        yield server


@pytest.fixture(scope="module")
def valkey_server(valkey):
    with Server(valkey.url) as server:
        yield server


@pytest.fixture(scope="module")
def cluster_server(cluster):
    with Server(cluster.url) as server:
        yield server


@pytest.fixture(params=["fakeredis", "redis", "valkey", "cluster"])
def store(request):
    """The service on one kind of store."""
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def api(store):
    return store.api
