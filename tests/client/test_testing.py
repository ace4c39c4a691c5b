"""`banditd.testing.service()`, as an application's tests use it."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

import banditd
from banditd.testing import service
from tests.support.release import ROOT
from tests.support.samples import samples
from tests.support.waiting import free_port, wait_for

# It leaves a fork behind, which holds all its descriptors until the test closes its input.
TO_BE_KILLED = """
import os, sys, banditd
with banditd.testing.service() as client:
    if os.fork():
        client.create("e", ["a", "b"])
        client.audit("e")
        print(client.target, flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def processes_of(target, parent=None):
    """The child of `parent` that serves there, and its own children."""
    port = int(target.rpartition(":")[2])
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            listening = [c.laddr for c in child.net_connections() if c.status == "LISTEN"]
            if port in (address.port for address in listening):
                (address,) = listening
                assert address.ip.endswith("127.0.0.1")
                return [child, *child.children()]
    raise AssertionError(f"no child serves {target}")


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_the_manuals_tests_pass(tmp_path):
    (sample,) = (text for _, text in samples(ROOT / "docs/client.md") if "pytest" in text)
    (tmp_path / "test_shop.py").write_text(sample)
    command = [sys.executable, "-m", "pytest"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout


def test_an_applications_own_client_gets_the_pinned_arm_and_its_tracks_count(connect):
    with service() as bandit:
        application = connect(bandit.target)
        bandit.create("e", ["a", "b", "c"], reward_event="sale")
        assert application.select("e", unit=0).arm == "a"
        bandit.update("e", control="c")
        for arm in "ab":
            bandit.retire_arm("e", arm)
        assert {application.select("e", unit=n).arm for n in range(20)} == {"c"}
        (report,) = application.track(0, "sale")
        assert (report.arm, report.outcome) == ("c", "recorded")


def test_services_are_apart_and_repeat_their_draws():
    with service() as first, service() as second, service(seed=2) as third:
        draws = []
        for bandit in (first, second, third):
            assert bandit.list() == []
            bandit.create("e", ["a", "b", "c"], policy="thompson", uniform_share=0.2)
            draws.append([bandit.select("e", unit=n).arm for n in range(50)])
    assert draws[0] == draws[1] != draws[2]


def test_it_takes_nothing_from_the_developers_machine_and_leaves_nothing(tmp_path, monkeypatch):
    nowhere = f"127.0.0.1:{free_port()}"
    settings = {
        "BANDITD_REDIS": f"redis://{nowhere}",
        "BANDITD_ADMIN_TOKEN": "a-token-of-more-than-enough-length",
        "BANDITD_WEBHOOK": f"http://{nowhere}",
        "BANDITD_WORKERS": "2",
        "PROMETHEUS_MULTIPROC_DIR": str(tmp_path),
        "XDG_DATA_HOME": str(tmp_path),
    } | dict.fromkeys(("http_proxy", "HTTPS_PROXY", "grpc_proxy"), f"http://{nowhere}")
    for variable, value in (settings | dict.fromkeys(("PATH", "HOME", "TMPDIR"), tmp_path)).items():
        monkeypatch.setenv(variable, str(value))
    (own_module := tmp_path / "typer.py").write_text("raise ImportError('the application')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with service() as bandit:
        bandit.create("e", ["a", "b"])
        assert bandit.select("e").reason == "policy"
        assert not processes_of(bandit.target)[0].environ().keys() & settings.keys()
    assert list(tmp_path.iterdir()) == [own_module]


def test_it_ends_with_its_block_after_an_exception():
    with suppress(banditd.NotFound), service() as bandit:
        bandit.create("e", ["a", "b"])
        bandit.audit("e")  # which starts a process of the service's own
        server, helper = processes_of(bandit.target)
        bandit.get("typo")
        pytest.fail("nothing was raised")
    assert not server.is_running()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(bandit.target.split(":"))
    wait_for(lambda: has_ended(helper))


def test_it_ends_when_the_tests_are_killed():
    command = [sys.executable, "-c", TO_BE_KILLED]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tests:
        processes = processes_of(tests.stdout.readline().decode(), tests.pid)
        tests.kill()
        wait_for(lambda: all(map(has_ended, processes)), "the service to end")


def test_a_failure_to_start_raises_with_the_services_output(tmp_path, monkeypatch):
    (tmp_path / "fakeredis.py").write_text("raise ImportError('a damaged installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(RuntimeError, match=r"(?s)status 1.*a damaged installation"), service():
        pass


def test_a_service_that_writes_much_is_not_held_up(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\n"
        "def write(*_):\n"
        "    os.write(2, b'x' * 2**20)\n"
        f"    os.mkdir({str(tmp_path / 'written')!r})\n"
        "signal.signal(signal.SIGUSR1, write)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with service() as bandit:
        processes_of(bandit.target)[0].send_signal(signal.SIGUSR1)
        wait_for((tmp_path / "written").exists)
        assert bandit.list() == []
