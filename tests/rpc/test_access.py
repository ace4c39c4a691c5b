import ssl
from queue import SimpleQueue

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc

from banditd.v1 import banditd_pb2 as pb
from banditd.v1 import banditd_pb2_grpc as stubs
from tests.support.api import METHODS, Api, refused
from tests.support.certificates import write_certificates
from tests.support.http import fetch
from tests.support.server import Server, banditd
from tests.support.waiting import wait_for

TOKENS = {role: f"{role}-s3cret" for role in ("admin", "client", "viewer")}
ALLOWED = {
    "client": {
        "SelectArm",
        "ReportReward",
        "Track",
        "LinkUnits",
        "CancelDecision",
        "Batch",
        "Stream",
    },
    "viewer": {"GetExperiment", "ListExperiments", "ListChanges", "ExportLog", "AuditRegret"},
    "admin": set(METHODS),
}


@pytest.fixture(scope="module")
def guarded():
    env = {f"BANDITD_{role.upper()}_TOKEN": token for role, token in TOKENS.items()}
    with Server(env=env) as server:
        yield server
        assert "s3cret" not in server.log


def status_of(api, method):
    descriptor = METHODS[method]
    request = GetMessageClass(descriptor.input_type)()
    try:
        sent = iter([request]) if descriptor.client_streaming else request
        answer = api.stubs[method](sent, metadata=api.metadata, timeout=30)
        if descriptor.server_streaming:
            list(answer)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""


@pytest.mark.parametrize("token", [None, "wrong-s3cret", "admin-s3cre", "admin-s3cret2"])
def test_every_call_needs_a_valid_token(guarded, token):
    with Api(guarded.address, token) as api:
        statuses = {status_of(api, method) for method in METHODS}
    assert {code for code, _ in statuses} == {"UNAUTHENTICATED"}
    assert "s3cre" not in str(statuses)


@pytest.mark.parametrize("role", ALLOWED)
def test_every_call_admits_exactly_its_roles(guarded, role):
    with Api(guarded.address, TOKENS[role]) as api:
        codes = {method: status_of(api, method)[0] for method in METHODS}
    assert "UNAUTHENTICATED" not in codes.values()
    assert {m for m, code in codes.items() if code != "PERMISSION_DENIED"} == ALLOWED[role]


def test_health_needs_no_token(guarded):
    answer = health_pb2_grpc.HealthStub(guarded.api.channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == answer.SERVING


def test_commands_take_their_token_from_the_environment(guarded):
    command = ("list", "--server", guarded.address)
    assert "token" in banditd(*command, check=False).stderr
    assert banditd(*command, env={"BANDITD_TOKEN": TOKENS["viewer"]}).returncode == 0


def test_a_token_rotates_through_its_file_without_a_restart(tmp_path):
    file = tmp_path / "tokens"
    file.write_text("old\n")
    server = Server(env={"BANDITD_ADMIN_TOKEN_FILE": file})
    with server, Api(server.address, "old") as old, Api(server.address, "new") as new:

        def admitted():
            return [status_of(api, "ListExperiments")[0] == "OK" for api in (old, new, server.api)]

        assert admitted() == [True, False, False]
        for text, expected in [
            ("old\r\nnew\r\n", [True, True, False]),
            ("new", [False, True, False]),
            ("", [False, False, False]),
        ]:
            file.write_text(text)
            wait_for(lambda expected=expected: admitted() == expected, f"tokens {text!r}")


def test_a_stream_and_an_export_end_once_their_token_is_gone(tmp_path):
    (file := tmp_path / "tokens").write_text("old new")
    server, requests = Server(env={"BANDITD_ADMIN_TOKEN_FILE": file}), SimpleQueue()
    # With a fixed window, the service can get no further ahead of the reader than 64 KiB.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
    with (
        server,
        Api(server.address, "old") as old,
        Api(server.address, "new") as new,
        grpc.insecure_channel(server.address, options) as channel,
    ):
        new.create("shop")
        new.select_many("shop", 5000)
        export = stubs.ExperimentServiceStub(channel).ExportLog(
            pb.ExportLogRequest(name="shop"), metadata=old.metadata, timeout=60
        )
        stream = old.stubs["Stream"](iter(requests.get, None), metadata=old.metadata, timeout=60)
        requests.put(request := pb.StreamRequest(batch={"selects": [{"experiment": "shop"}]}))
        assert next(stream).batch.selects[0].response.round == 5001
        assert next(export).events

        file.write_text("new")
        wait_for(lambda: status_of(old, "ListExperiments")[0] != "OK")
        requests.put(request)
        requests.put(None)
        for answers in (stream, export):
            with refused("UNAUTHENTICATED", reason="TOKEN_INVALID"):
                list(answers)
        assert new.select("shop").round == 5002


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_admits_only_clients_that_speak_it(tmp_path, mutual):
    folder = write_certificates(tmp_path)
    flags = ["--tls-cert", folder / "server.pem", "--tls-key", folder / "server.key"]
    flags += ["--tls-client-ca", folder / "ca.pem"] * mutual
    trusting = grpc.ssl_channel_credentials((folder / "ca.pem").read_bytes())
    with Server("memory://", *flags) as server, Api(server.address, None, trusting) as anonymous:
        with refused("UNAVAILABLE"):
            server.api.call("ListExperiments")
        assert status_of(anonymous, "ListExperiments")[0] == ("UNAVAILABLE" if mutual else "OK")
        files = ["--ca", folder / "ca.pem", "--cert", folder / "client.pem"]
        files += ["--key", folder / "client.key"]
        assert banditd("list", "--json", "--server", server.address, *files).stdout == "[]\n"
        context = ssl.create_default_context(cafile=folder / "ca.pem")
        assert fetch(f"https://{server.http_address}/healthz", context=context) == (
            200,
            "serving\n",
        )
