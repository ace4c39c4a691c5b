"""Fixtures for all tests. Servers are shared where a test needs only its own experiment."""

import os
import re
import shutil
import tempfile
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.calendar import Calendar
from tests.support.redis_server import RedisServer
from tests.support.server import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_numbers = count()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs all that the tests need, so a skip there is a test that went missing."""
    report = yield
    if report.skipped and os.environ.get("BANDITD_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped where skips are not allowed: {report.longrepr}"
    return report


@pytest.fixture
def name(request):
    """An experiment name that no other test uses."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', request.node.name)[5:60]}-{next(_numbers)}"


@pytest.fixture
def scratch():
    """For a TMPDIR. Unlike `tmp_path`, it is short enough to hold the private Redis's socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


@pytest.fixture(scope="module")
def server(request):
    """A shared service: on real Redis if there is one, and on fakeredis if not.

    Each file has a new one, so that its seeded draws do not depend on which files ran before.
    """
    has_redis = shutil.which("redis-server")
    with Server(
        request.getfixturevalue("shared_redis").url if has_redis else "memory://"
    ) as server:
        yield server


@pytest.fixture(scope="module")
def replicas(shared_redis, server):
    """Three shared replicas on one real Redis, of which `server` is the first."""
    second, third = (Server(shared_redis.url, "--seed", seed) for seed in (2, 3))
    with second, third:
        yield [server, second, third]


@pytest.fixture
def api(server):
    return server.api


@pytest.fixture
def redis(tmp_path):
    """A Redis for one test to mistreat."""
    with RedisServer(tmp_path / "redis", appendonly="yes", appendfsync="always") as redis:
        yield redis


@pytest.fixture
def own_server(redis):
    """A service on that Redis, with no other test's experiments."""
    with Server(redis.url) as server:
        yield server


@pytest.fixture
def site(tmp_path):
    """A service and a Redis of the test's own, on a calendar that the test moves."""
    with RedisServer(tmp_path / "site") as redis, Server(redis.url) as server:
        yield Calendar(server, redis.client)
