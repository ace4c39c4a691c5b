"""Both distributions at the ends of what they declare: the lowest versions, the newest Python."""

import re
import sys

import pytest
from uv import find_uv_bin

from tests.packaging.commands import run
from tests.support import server as servers
from tests.support.http import fetch, scrape
from tests.support.redis_server import need
from tests.support.release import ROOT
from tests.support.samples import run_samples

NEWEST_PYTHON = "python3.15"
TEST_TOOLS = "grpcio-status hypothesis psutil pytest pytest-asyncio pytest-timeout redis trustme"
# Those that use most of gRPC, protobuf and OpenFeature in the least time.
CLIENT_TESTS = [
    *(f"tests/client/test_{part}.py" for part in ("calls", "forks", "openfeature")),
    "tests/client/test_outages.py::test_a_killed_service_is_used_again_after_its_restart",
    "tests/client/test_without_threads.py::test_with_no_thread_a_replica_that_is_back_is_used_again",
]
TRACING_TESTS = "tests/client/test_tracing.py"
OLDEST_TRACING = ["opentelemetry-sdk==1.12.0", "setuptools<80"]  # it imports pkg_resources
NEWEST_TRACING = ["opentelemetry-sdk", "opentelemetry-instrumentation-grpc"]
THROWAWAY = """
import banditd
try:
    with banditd.testing.service() as client:
        print(client.create("e", ["a", "b"]).state)
except ImportError as error:
    print(error)
"""
SIMULATION = ["--means", "0.1,0.3", "--horizon", 100, "--runs", 2]
# The service under those tests is this environment's own.
PYTEST = """
import sys, pytest, tests.support.server
tests.support.server.BANDITD[0] = sys.argv[1]
sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[2:]]))
"""

pytestmark = pytest.mark.timeout(600)


class Installation:
    def __init__(self, folder, python=sys.executable):
        run(find_uv_bin(), "venv", "--python", python, folder, cwd=ROOT)
        self.folder, self.python = folder, folder / "bin" / "python"

    def pip(self, *arguments):
        return run(find_uv_bin(), "pip", *arguments, "--python", self.python, cwd=ROOT)

    def check_client(self, tracing):
        """Runs its tests here without OpenTelemetry, and then those of tracing with it."""
        self._run_tests(CLIENT_TESTS, TEST_TOOLS.split())
        self._run_tests([TRACING_TESTS], ["gevent", *tracing])

    def _run_tests(self, tests, tools):
        """The tools change the version of nothing installed."""
        held = self.folder / "held.txt"
        held.write_text(self.pip("freeze"))
        self.pip("install", "--constraints", held, *tools)
        assert " passed" in run(self.python, "-c", PYTEST, sys.executable, *tests, cwd=ROOT)

    def check_service(self, redis_url, monkeypatch):
        """Runs it here: every call of the client's manual, its pages, and the command line."""
        monkeypatch.setattr(servers, "BANDITD", [str(self.python), *servers.BANDITD[1:]])
        with servers.Server(redis_url) as server:
            run_samples(ROOT / "docs/client.md", server, self.folder)
            for page in ("/", "/experiment?name=checkout", "/healthz"):
                assert fetch(server.http_url + page)[0] == 200
            assert scrape(server)
            assert (
                "green" in servers.banditd("audit", "checkout", "--server", server.address).stdout
            )
        assert "ucb1" in servers.banditd("simulate", *SIMULATION).stdout


def test_the_client_alone_works_on_its_lowest_versions(tmp_path):
    client = Installation(tmp_path / "venv")
    client.pip("install", "--resolution", "lowest-direct", "./client[openfeature]")
    versions = dict(re.findall(r"^(\S+?)(?:==| @ )(.*)", client.pip("freeze"), re.MULTILINE))
    assert versions["protobuf"].startswith("5.29.")
    assert versions.keys() & {"banditd-client", "banditd", "numpy", "redis"} == {"banditd-client"}
    assert "install `banditd`" in run(client.python, "-c", THROWAWAY, cwd=tmp_path)
    client.check_client(OLDEST_TRACING)


def test_the_service_works_on_its_lowest_versions(tmp_path, monkeypatch):
    service = Installation(tmp_path / "venv")
    service.pip("install", "--resolution", "lowest-direct", ".")
    service.check_service("memory://", monkeypatch)
    assert run(service.python, "-c", THROWAWAY, cwd=tmp_path) == "running\n"


def test_both_work_on_the_newest_python(tmp_path, redis, monkeypatch):
    both = Installation(tmp_path / "venv", need(NEWEST_PYTHON))
    # It has no wheel for this Python yet, and serves only memory://.
    (tmp_path / "left-out.txt").write_text("lupa")
    both.pip("install", "--excludes", tmp_path / "left-out.txt", ".[openfeature]")
    both.check_service(redis.url, monkeypatch)
    both.check_client(NEWEST_TRACING)
