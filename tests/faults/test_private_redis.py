"""The private Redis: killed, out of disk, and with its files or its socket spoilt."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import grpc
import psutil
import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.faults.rig import wait_for_health
from tests.support.http import fetch
from tests.support.ledger import Ledger
from tests.support.redis_server import latest_aof, limit_files, need
from tests.support.server import Server, banditd, refusal
from tests.support.waiting import wait_for


@pytest.fixture
def data(tmp_path):
    need("redis-server")
    return tmp_path / "data"


def rounds_of(server):
    return wait_for(lambda: server.api.audit("shop"), "recovery", ignoring=[grpc.RpcError]).rounds


def decide(server, rounds):
    server.api.create("shop")
    for unit in range(rounds):
        server.api.select("shop", unit=f"{unit:0100}")


def cut_in_half(path):
    os.truncate(path, path.stat().st_size // 2)


def redis_of(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return next((child for child in children if child.name().endswith("-server")), None)


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_the_private_redis_ends_with_a_killed_service_and_loses_nothing(tmp_path):
    need("redis-server")
    data = tmp_path / ("a folder with a long name " * 5)
    with Server(None, "--data-dir", data, fresh=True) as server:
        api = server.api
        api.create("shop")
        rewarded, pending = api.select_many("shop", 2)
        api.report("shop", rewarded, 1)
        before, child = api.audit("shop"), redis_of(server)
        assert "another banditd" in refusal("--data-dir", data)
        server.kill()
        wait_for(lambda: has_ended(child), "Redis to end")

        server.start()
        assert wait_for(lambda: api.audit("shop"), ignoring=[grpc.RpcError]) == before
        redis_of(server).kill()
        receipt = wait_for(lambda: api.report("shop", pending, 1), ignoring=[grpc.RpcError])
        assert (receipt.outcome, api.audit("shop").rounds) == (pb.OUTCOME_RECORDED, 2)
        child = redis_of(server)
        assert server.stop() == 0
        assert has_ended(child)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_frozen_redis_ends_with_the_service_and_loses_nothing(data, scratch, number):
    with Server(None, "--data-dir", data, "--drain-seconds", 0, env={"TMPDIR": scratch}) as server:
        decide(server, 3)
        (frozen := redis_of(server)).suspend()
        server.process.send_signal(number)
        assert server.process.wait(60) == (0 if number is signal.SIGTERM else -number)
        wait_for(lambda: has_ended(frozen) and not any(scratch.iterdir()), "Redis to end")
        server.start()
        assert rounds_of(server) == 3
        server.stop()


def redis_that(does, data):
    """An environment in which redis-server is a script, and there is no other server."""
    (folder := data.with_name("bin")).mkdir()
    (folder / "redis-server").write_text(f"#!/bin/sh\n{does}\n")
    (folder / "redis-server").chmod(0o755)
    return {"PATH": folder}


def test_a_redis_that_hangs_as_it_stops_is_killed(data, scratch):
    env = redis_that(f"trap '' TERM; {need('redis-server')} \"$@\"; exit", data)
    with Server(None, "--data-dir", data, env=env | {"TMPDIR": scratch}) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert server.stop() == 0
    wait_for(lambda: all(map(has_ended, family)), "all to end")
    assert list(scratch.iterdir()) == []


def test_sigterm_ends_it_as_process_1_while_redis_loads(data):
    """Where the machine gives no PID namespace, it runs as any other process."""
    under = ["unshare", "--map-root-user", "--pid", "--kill-child"]
    can = shutil.which("unshare") and not subprocess.run([*under, "true"], check=False).returncode
    with Server(None, "--data-dir", data) as server:
        decide(server, 300)
        server.stop()
    slowly = "--key-load-delay 1000000 --loading-process-events-interval-bytes 1024"
    env = redis_that(f'exec {need("redis-server")} "$@" {slowly}', data)
    server = Server(None, "--data-dir", data, env=env, under=[need("unshare"), *under[1:]] * can)
    server.launch()
    try:
        wait_for(lambda: "DB loaded from base" in (data / "redis.log").read_text(), "the load")
        launched = psutil.Process(server.process.pid)
        (launched.children()[0] if can else launched).terminate()
        assert server.process.wait(60) == (128 + signal.SIGTERM if can else -signal.SIGTERM)
        assert server.log == ""
    finally:
        server.kill()


def test_a_redis_that_cannot_start_is_quoted(data):
    env = redis_that("echo; echo '7:M 02 Jan 2027 10:00:00.000 # Out of luck' >&2; exit 3", data)
    for command in (["serve", "--data-dir", data], ["demo"]):
        (line,) = banditd(*command, env=env, check=False).stderr.splitlines()
        assert line.endswith("redis-server ended with status 3 after saying: Out of luck")


def test_the_files_are_private_in_a_folder_that_is_not(data):
    def open_to_others():
        return [path for path in data.rglob("*") if path.stat().st_mode & 0o077]

    data.mkdir()
    data.chmod(0o755)
    with Server(None, "--data-dir", data) as server:
        decide(server, 3)
        server.stop()
        assert open_to_others() == []
        for path in data.rglob("*"):  # as an earlier release left them
            path.chmod(0o755 if path.is_dir() else 0o644)
        server.start()
        assert rounds_of(server) == 3
        server.stop()
    assert open_to_others() == []


def test_a_full_disk_fails_health_is_named_once_and_loses_nothing(data):
    with Server(None, "--data-dir", data) as server:
        with Ledger([server], "shop") as ledger:
            ledger.wait_for_traffic()
            size = latest_aof(data).stat().st_size + 20_000
            for pid in (server.process.pid, redis_of(server).pid):
                limit_files(pid, size)
            wait_for_health(server, 503)

            def has_started_twice_more():
                assert fetch(f"{server.http_url}/healthz")[0] == 503
                return (data / "redis.log").read_text().count("DB loaded from append") >= 2

            wait_for(has_started_twice_more)
            assert server.log.count("AOF write error") == server.log.count("is down") == 1
            limit_files(server.process.pid)
            wait_for_health(server, 200)
            ledger.wait_for_traffic()
        assert ledger.losses() == (0, 0)


def test_a_file_cut_in_half_stops_the_start_until_the_loss_is_accepted(data):
    with Server(None, "--data-dir", data) as server:
        decide(server, 300)
        server.stop()
        cut_in_half(latest_aof(data))
        line = refusal("--data-dir", data)
        assert f"{latest_aof(data)} has been cut short" in line

        Path(re.search(r"delete (\S+) to keep what is left", line)[1]).unlink()
        server.start()
        assert 0 < rounds_of(server) < 300


@pytest.mark.parametrize(
    ("spoil", "words"), [(cut_in_half, "has been cut short"), (Path.unlink, "is gone")]
)
def test_a_file_spoilt_while_redis_runs_is_written_again(data, spoil, words):
    with Server(None, "--data-dir", data) as server:
        decide(server, 300)
        spoilt, record = latest_aof(data), data / "appendonlydir/banditd-sizes.json"
        size = spoilt.stat().st_size
        wait_for(lambda: max(json.loads(record.read_text()).values()) >= size, ignoring=[OSError])
        spoil(spoilt)
        manifest = spoilt.with_name("appendonly.aof.manifest")
        wait_for(lambda: spoilt.name not in manifest.read_text(), "the rewrite")
        assert server.log.count(words) == 1
        server.stop()
        server.start()
        assert rounds_of(server) == 300


@pytest.mark.parametrize("remove", [Path.unlink, lambda socket: shutil.rmtree(socket.parent)])
def test_a_removed_socket_is_made_again(data, scratch, remove):
    with Server(None, "--data-dir", data, env={"TMPDIR": scratch}) as server:
        decide(server, 3)
        (socket,) = scratch.glob("*/redis.sock")
        remove(socket)
        wait_for(socket.exists, "a new socket")
        assert rounds_of(server) == 3
        assert server.log.count(f"its socket, {socket}, was removed") == 1
        wait_for_health(server, 200)
        server.stop()


@pytest.mark.parametrize("name", ["x" * 63, "x" * 200, "時" * 30], ids=["long", "huge", "in-bytes"])
def test_a_temporary_folder_too_long_for_a_socket_does_not_stop_it(data, scratch, name):
    (temporary := scratch / name).mkdir()
    with Server(None, "--data-dir", data, env={"TMPDIR": temporary}) as server:
        decide(server, 3)
        assert rounds_of(server) == 3
        (socket,) = {Path(each.laddr) for each in redis_of(server).net_connections("unix")}
        assert socket.parent.stat().st_mode & 0o777 == 0o700
        assert server.stop() == 0
    assert not socket.parent.exists()
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize(
    ("newer", "words"), [("redis-server-8", "Redis 8"), ("valkey-server", "Valkey")]
)
def test_files_from_another_server_name_it_and_are_opened_once_it_is_there(data, newer, words):
    def path_with(**programs):
        folder = Path(tempfile.mkdtemp(dir=data.parent))
        for name, program in programs.items():
            (folder / name.replace("_", "-")).symlink_to(need(program))
        return {"PATH": folder}

    with Server(None, "--data-dir", data, env=path_with(redis_server=newer)) as server:
        decide(server, 3)
        server.stop()
    line = refusal("--data-dir", data, env=path_with(redis_server="redis-server"))
    assert f"are from {words}" in line
    both = path_with(redis_server="redis-server", valkey_server=newer)
    with Server(None, "--data-dir", data, env=both) as server:
        assert rounds_of(server) == 3


def test_a_redis_that_dies_just_after_loading_is_not_replaced_by_valkey(data, tmp_path):
    """As on a full disk, where a caller's write may come before the service's first ping."""
    (programs := tmp_path / "bin").mkdir()
    deaths, tried = tmp_path / "deaths", tmp_path / "tried"
    scripts = {
        "redis-server": f'[ -e {deaths} ] || exec {need("redis-server")} "$@"\n'
        f"echo >> {deaths}; echo Ready to accept connections; exit 1",
        "valkey-server": f"echo > {tried}; exit 1",
    }
    for name, script in scripts.items():
        (programs / name).write_text(f'#!/bin/sh\n[ "$1" = --version ] && exit\n{script}\n')
        (programs / name).chmod(0o755)
    with Server(None, "--data-dir", data, env={"PATH": programs}) as server:
        decide(server, 3)
        deaths.touch()
        redis_of(server).kill()
        wait_for(lambda: len(deaths.read_text()) >= 2, "two restarts")
        assert not tried.exists()
