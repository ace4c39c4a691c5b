import json
import signal
import subprocess

import grpc
import psutil
import pytest

from banditd.v1 import banditd_pb2 as pb
from banditd_service.cli.callers import LoadCaller, over_grpc
from banditd_service.cli.remote import Remote
from tests.support.certificates import write_certificates
from tests.support.server import BANDITD, Server, banditd, environment
from tests.support.waiting import free_port, wait_for


@pytest.fixture(scope="module")
def target(shared_redis):
    with Server(shared_redis.url, "--key-prefix", "load") as server:
        yield server


def scratch_names(server):
    return [each.name for each in server.api.call("ListExperiments").experiments]


def start(server, *flags):
    """Starts a load test and waits for its traffic. Returns it and its experiment's name."""
    command = [*BANDITD, "load", "--json", "--server", server.address, "--rate", "200", *flags]
    process = subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True)
    (name,) = wait_for(lambda: scratch_names(server), "the scratch experiment")
    wait_for(lambda: server.api.audit(name).rounds, "traffic")
    return process, name


@pytest.mark.parametrize("mode", ["unary", "batch", "stream"])
def test_each_mode_checks_its_totals_and_removes_its_experiment(target, mode):
    flags = ["--mode", mode, "--duration", "0.5s", "--reward-delay", "100ms", "--json"]
    report = json.loads(banditd("load", "--server", target.address, *flags).stdout)
    assert report["decisions"] == report["rewards"] > 0
    assert (report["errors"], report["mismatches"]) == ({}, [])
    assert sorted(latency := list(report["select_latency_ms"].values())) == latency
    assert scratch_names(target) == []


@pytest.mark.parametrize(
    ("mode", "is_http"), [("unary", True), ("batch", True), ("unary", False), ("stream", False)]
)
def test_units_that_return_are_pulled_and_rewarded_once(target, mode, is_http):
    flags = ["--mode", mode, "--units", 20, "--attributes", 2, "--duration", "0.4s", "--json"]
    flags += ["--http", target.http_address] * is_http
    report = json.loads(banditd("load", "--server", target.address, *flags).stdout)
    assert 0 < report["decisions"] - report["sticky"] == report["rewards"] <= 20
    assert report["sticky"] > 0
    assert (report["errors"], report["mismatches"]) == ({}, [])


def test_contexts_reach_the_experiment_over_several_connections(target):
    process, name = start(target, "--duration", "60s", "--attributes", "2")

    def connections():
        return len(psutil.Process(process.pid).net_connections())

    try:
        wait_for(lambda: len(target.api.audit(name).segments) == 10, "five values of each")
        wait_for(lambda: connections() >= 16, "connections")
    finally:
        process.terminate()
        process.communicate(timeout=60)


def test_http_takes_the_token_and_the_certificates(tmp_path):
    files, token = write_certificates(tmp_path), {"BANDITD_ADMIN_TOKEN": "a" * 32}
    tls = ["--tls-cert", files / "server.pem", "--tls-key", files / "server.key"]
    with Server("memory://", *tls, "--tls-client-ca", files / "ca.pem", env=token) as server:
        flags = ["--server", server.address, "--http", server.http_address, "--concurrency", 2]
        flags += ["--ca", files / "ca.pem", "--cert", files / "client.pem"]
        flags += ["--key", files / "client.key", "--duration", "0.2s", "--json"]
        report = json.loads(banditd("load", *flags, env=token).stdout)
    assert report["decisions"] == report["rewards"] > 0
    assert report["errors"] == {}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--http {unused}", "where a call failed"),
        ("--http {grpc}", "where a call failed"),
        ("--http http://{http}", "use HOST:PORT"),
        ("--http 127.0.0.1:99999", "give the address"),
        ("--http ,", "use HOST:PORT"),
        ("--http {http} --mode stream", "--http has no streams"),
        ("--attributes 1 --arms 101", "with --attributes give at most 100"),
    ],
)
def test_a_run_that_cannot_work_is_refused_and_leaves_nothing(target, flags, words):
    unused = f"127.0.0.1:{free_port()}"
    flags = flags.format(unused=unused, grpc=target.address, http=target.http_address)
    done = banditd("load", "--server", target.address, *flags.split(), check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert words in done.stderr
    assert "\\x" not in done.stderr
    assert scratch_names(target) == []


def test_a_fixed_rate_sends_no_more_than_its_schedule(target):
    flags = ["--mode", "batch", "--batch-size", 5, "--rate", 50, "--duration", "1s"]
    shown = banditd("load", "--server", target.address, *flags).stdout
    assert 0 < int(shown.split("sent")[1].split()[0]) <= 50
    assert all(word in shown for word in ("p99.9", "regret", "equal to what was acknowledged"))


def test_the_text_allows_for_returning_units_and_segments(target):
    flags = ["--units", 1, "--attributes", 1, "--duration", "0.2s"]
    shown = banditd("load", "--server", target.address, *flags).stdout
    assert "each new one with its reward" in shown
    assert "regret" not in shown


def test_totals_that_differ_from_the_ledger_fail_the_run(target):
    process, name = start(target, "--duration", "2s")
    stranger = target.api.select(name)
    report = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 1
    assert [line.split()[0] for line in report["mismatches"]] == [stranger.arm]


@pytest.mark.parametrize("flags", ["--mode unary", "--mode stream", "--units 300 --http {}"])
def test_a_restart_shows_as_errors_while_the_totals_still_agree(target, flags):
    flags = flags.format(target.http_address).split()
    process, _ = start(target, "--duration", "2s", "--batch-size", "5", *flags)
    target.kill()
    target.start()
    report = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, list(report["errors"])) == (0, ["UNAVAILABLE"])


async def test_a_write_to_a_stream_whose_service_has_just_died_is_unavailable():
    for _ in range(4):  # it races gRPC's own notice of the loss
        with Server() as server:
            async with over_grpc(Remote(), server.address) as transport:
                caller = LoadCaller(transport)
                await caller.stream(pb.BatchRequest())
                server.kill()
                with pytest.raises(grpc.RpcError) as failure:
                    await caller.stream(pb.BatchRequest())
        assert failure.value.code() is grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_run_removes_its_experiment(target, number):
    process, _ = start(target, "--duration", "60s")
    process.send_signal(number)
    process.communicate(timeout=60)
    assert scratch_names(target) == []


def test_those_who_are_not_enrolled_are_no_pulls(target):
    process, name = start(target, "--duration", "3s")
    target.api.update(name, traffic_share=0.3)
    report = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, report["mismatches"], report["sticky"]) == (0, [], 0)
