"""The API over HTTP, by the Connect protocol."""

import gzip
import json
import socket
import subprocess
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf.json_format import Parse
from google.rpc.error_details_pb2 import ErrorInfo

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.errors import BanditError
from banditd_service.rpc.connect import _STATUSES
from tests.rpc.test_access import ALLOWED
from tests.support.api import METHODS
from tests.support.http import fetch, path_of, post, scrape
from tests.support.redis_server import need
from tests.support.release import ROOT
from tests.support.server import Server, verified
from tests.support.waiting import wait_for

UNARY = {name for name, method in METHODS.items() if not method.server_streaming}
INVALID = (400, "invalid_argument", "INVALID_FIELD")
TOO_LARGE = (429, "resource_exhausted", "REQUEST_TOO_LARGE")
UNSUPPORTED = (501, "unimplemented", "UNSUPPORTED")


def test_every_unary_call_works_in_json_and_shares_its_state_with_grpc(server, name):
    called = set()

    def call(method, **fields):
        called.add(method)
        reply = post(server, method, fields, banditd_actor="J%C3%BCrgen")
        assert (reply.status, reply.headers["content-type"]) == (200, "application/json"), reply
        return reply.json

    arms = [{"name": "a", "payload": "größer"}, {"name": "b"}]
    settings = {"rewardWindow": "3600s", "metrics": [{"name": "m", "event": name}]}
    call("CreateExperiment", experiment={"name": name, "arms": arms, **settings})
    decision = call("SelectArm", experiment=name, unit="ann")
    assert decision == {
        "arm": "a",
        "payload": "größer",
        "decisionId": server.api.select(name, unit="ann").decision_id,
        "round": "1",
        "reason": "REASON_POLICY",
        "propensity": 1,
    }
    target = {"experiment": name, "decision_id": decision["decisionId"]}
    assert call("ReportReward", **target, reward=0)["outcome"] == "OUTCOME_RECORDED"
    assert call("CancelDecision", **target) == {"cancelled": False}
    assert call("LinkUnits", unit=name, alias="ann", experiments=[name]) == {"experimentCount": 1}
    (report,) = call("Track", unit=name, event=name, eventId="1")["reports"]
    assert report == {"experiment": name, "metric": "m", "outcome": "OUTCOME_RECORDED", "arm": "a"}
    assert call("LookUpUnits", name=name, units=[name, "bob"]) == {"rounds": ["1", "0"]}
    assert call("ForgetUnit", unit=name) == {"experiments": [name]}
    batch = {"selects": [{"experiment": name}, {"experiment": "absent"}], "request_id": "once"}
    answer = Parse(json.dumps(call("Batch", **batch)), pb.BatchResponse())
    assert answer == server.api.call("Batch", **batch)
    assert answer.selects[1].error.reason == "EXPERIMENT_NOT_FOUND"

    changed = {"name": name, "control": "b", "uniformShare": 0.5}
    call("UpdateExperiment", experiment=changed, updateMask="control,uniformShare")
    call("AddArm", name=name, arm={"name": "c"})
    call("RetireArm", name=name, arm="a")
    for method in ("PauseExperiment", "ResumeExperiment"):
        call(method, name=name)
    call("ConcludeExperiment", name=name, winner="c")
    experiment = call("GetExperiment", name=name)["experiment"]
    assert Parse(json.dumps(experiment), pb.Experiment()) == server.api.get(name)
    assert (experiment["control"], experiment["winner"]) == ("b", "c")
    assert call("ListExperiments", pageToken=name[:-1])["experiments"]
    assert [each["actor"] for each in call("ListChanges", name=name)["changes"]] == [
        "admin Jürgen"
    ] * 7
    assert call("AuditRegret", name=name)["rounds"] == "2"
    assert verified(server, name)["decisions"] == 2
    assert call("DeleteExperiment", name=name) == {}
    assert called == UNARY


def test_binary_gzip_a_charset_and_a_byte_order_mark_all_work(server, name):
    server.api.create(name)
    binary = pb.SelectArmRequest(experiment=name).SerializeToString()
    text = json.dumps({"experiment": name}).encode()
    reply = post(server, "SelectArm", binary, content_type="application/proto")
    assert pb.SelectArmResponse.FromString(reply.body).round == 1
    assert reply.headers["content-type"] == "application/proto"
    replies = [
        post(server, "SelectArm", gzip.compress(text), content_encoding="gzip"),
        post(server, "SelectArm", text, content_type="Application/JSON; charset=utf-8"),
        post(server, "SelectArm", b"\xef\xbb\xbf" + text),
        post(server, "SelectArm", iter([text[:5], text[5:]])),
        post(server, "SelectArm", text, content_type="application/json; a*" + "(;" * 3000),
        post(server, "SelectArm", {"experiment": name, "context": {"x": '",[{' * 100_000}}),
    ]
    assert [each.json["round"] for each in replies] == ["2", "3", "4", "5", "6", "7"]


def test_long_messages_come_whole(server, name):
    arms = [{"name": f"arm {n}", "payload": "é" * 50, "prior": {"pulls": 1}} for n in range(500)]
    created = post(server, "CreateExperiment", {"experiment": {"name": name, "arms": arms}})
    assert Parse(created.body, pb.CreateExperimentResponse()).experiment == server.api.get(name)
    audit = post(server, "AuditRegret", {"name": name})
    assert Parse(audit.body, pb.AuditRegretResponse()) == server.api.audit(name)

    server.api.create(f"{name}-2")
    selects = [{"experiment": f"{name}-2", "context": {"plan": "pro"}}] * 10_000
    results = post(server, "Batch", {"selects": selects}).json["selects"]
    assert [int(each["response"]["round"]) for each in results] == list(range(1, 10_001))


def test_an_error_keeps_its_code_reason_and_sentence(server, name):
    server.api.create(name)
    reply = post(server, "SelectArm", {"experiment": "absent"})
    assert reply.error == (404, "not_found", "EXPERIMENT_NOT_FOUND")
    assert reply.headers["content-type"] == "application/json"
    assert reply.json["message"].startswith("there is no experiment 'absent'")
    (detail,) = reply.json["details"]
    assert detail["type"] == "google.rpc.ErrorInfo"
    info = ErrorInfo.FromString(b64decode(detail["value"] + "=="))
    assert (info.reason, info.domain) == ("EXPERIMENT_NOT_FOUND", "banditd")

    stale = post(server, "RetireArm", {"name": name, "arm": "b", "etag": "old"})
    assert stale.error == (409, "aborted", "CONCURRENT_CHANGE")
    control = post(server, "RetireArm", {"name": name, "arm": "a"})
    assert control.error == (400, "failed_precondition", "WRONG_STATE")
    assert {error.code for error in BanditError.__subclasses__()} == _STATUSES.keys()


REFUSALS = {
    "broken JSON": ({"body": b'{"experiment": '}, INVALID, "not valid JSON"),
    "no object": ({"body": b"[1]"}, INVALID, "JSON object"),
    "Latin-1": ({"body": b'{"unit": "\xe9"}'}, INVALID, "utf-8"),
    "too deep": ({"body": b"[" * 100_000}, INVALID, "not valid JSON"),
    "a key twice": ({"body": b'{"unit": "a", "unit": "b"}'}, INVALID, "twice"),
    "a typo": ({"body": {"units": "ann"}}, INVALID, '"units"'),
    "a long typo": ({"body": {"\ud800" * 9000: 1}}, INVALID, "SelectArmRequest"),
    "a wrong type": ({"body": {"unit": 42}}, INVALID, "unit"),
    "half a character": ({"body": {"unit": "\ud800"}}, INVALID, "unit"),
    "no message": ({"body": b"\xff", "content_type": "application/proto"}, INVALID, "SelectArm"),
    "a bad timeout": ({"connect_timeout_ms": "1s"}, INVALID, "connect-timeout-ms"),
    "no gzip": ({"content_encoding": "gzip"}, INVALID, "gzip"),
    "long": ({"body": b" " * 2**22 + b"{}"}, TOO_LARGE, "4 MiB"),
    "long in chunks": ({"body": [b" " * 2**20] * 5}, TOO_LARGE, "4 MiB"),
    "long in gzip": (
        {"body": gzip.compress(bytes(2**24)), "content_encoding": "gzip"},
        TOO_LARGE,
        "4 MiB",
    ),
    "many values": ({"body": {"excludeArms": [""] * 200_000}}, TOO_LARGE, "200,000"),
    "nested lists": ({"body": {"x": [[[[[]]]]] * 60_000}}, TOO_LARGE, "200,000"),
    "an open string": ({"body": b'"' + b'\\"' * 2**20}, INVALID, "not valid JSON"),
    "another coding": ({"content_encoding": "br"}, UNSUPPORTED, "gzip"),
    "a GET": ({"verb": "GET"}, UNSUPPORTED, "POST"),
    "a form": ({"content_type": "text/plain"}, (415, *UNSUPPORTED[1:]), "application/json"),
    "no type": ({"content_type": None}, (415, *UNSUPPORTED[1:]), "application/json"),
}


@pytest.mark.parametrize(("request_", "error", "words"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_request_is_refused_with_its_cause(server, request_, error, words):
    reply = post(server, "SelectArm", **request_)
    assert reply.error == error
    assert words in reply.json["message"]
    assert len(reply.body) < 4000


@pytest.mark.parametrize(
    "fields",
    [
        {"autoConclude": []},
        {"autoConclude": ""},
        {"policy": 2.9},
        {"uniformShare": True},
        {"uniformShare": 0.1, "uniform_share": 0.9},
        {"metrics": [{"name": "m", "max": True}]},
        {"metrics": {"name": "m"}},
        {"rewardWindow": 3600},
    ],
)
def test_a_value_of_the_wrong_type_is_never_guessed_at(server, name, fields):
    experiment = {"name": name, "arms": [{"name": "a"}, {"name": "b"}], **fields}
    assert post(server, "CreateExperiment", {"experiment": experiment}).error == INVALID


def test_a_path_counts_only_as_it_is_spelt(server):
    assert post(server, path_of("SelectArm").replace("e/", "e%2F")).status == 404


def test_a_change_is_logged_though_its_caller_gave_up(own_server, redis):
    own_server.api.create("shop")
    redis.client.client_pause(1000)
    assert (
        post(own_server, "DeleteExperiment", {"name": "shop"}, connect_timeout_ms="300").status
        == 504
    )
    wait_for(lambda: "experiment shop: deleted by 'admin'" in own_server.log)


@pytest.mark.parametrize("path", ["ExportLog", "Stream", "/banditd.v1.BanditService/Select"])
def test_streams_and_unknown_methods_are_unimplemented(server, path):
    """The client of a stream reads no error's body, and takes only a 404 as unimplemented."""
    assert post(server, path).error == (404, *UNSUPPORTED[1:])


def test_connects_own_client_is_told_that_a_stream_is_unimplemented(server):
    command = [need("buf"), "curl", "--schema", ROOT / "proto", "--data", "{}"]
    done = subprocess.run([*command, server.http_url + path_of("ExportLog")], capture_output=True)
    assert json.loads(done.stderr)["code"] == "unimplemented"


def test_a_call_with_no_time_left_is_not_made(server, name):
    server.api.create(name)
    server.api.select(name)
    late = post(server, "SelectArm", {"experiment": name}, connect_timeout_ms="0")
    assert late.error == (504, "deadline_exceeded", "DEADLINE_EXCEEDED")
    assert server.api.select(name).round == 2


def test_with_no_token_a_page_may_make_only_a_clients_calls():
    with Server("memory://", "--cors-origin", (shop := "https://shop.example")) as server:
        allowed = {method for method in UNARY if post(server, method, origin=shop).status != 403}
        assert allowed == ALLOWED["client"] & UNARY
        assert post(server, "ListExperiments", origin=shop).error[2] == "ROLE_FORBIDDEN"


def test_a_deadline_and_a_caller_who_hangs_up_end_the_call_and_are_counted(own_server, redis):
    own_server.api.create("shop")
    post(own_server, "SelectArm", {"experiment": "shop"})
    redis.client.client_pause(2000)
    late = post(own_server, "SelectArm", {"experiment": "shop"}, connect_timeout_ms="50")
    assert late.error == (504, "deadline_exceeded", "DEADLINE_EXCEEDED")
    with start_call(own_server, b'{"experiment": "shop"}'):
        fetch(f"{own_server.http_url}/livez")

    def counts():
        codes = "OK", "DEADLINE_EXCEEDED", "CANCELLED"
        return [
            scrape(own_server).get(("banditd_calls_total", code, "SelectArm")) for code in codes
        ]

    wait_for(lambda: counts() == [1, 1, 1])


def start_call(server, body, length=None):
    host, port = server.http_address.split(":")
    connection = socket.create_connection((host, int(port)), 60)
    head = f"POST {path_of('SelectArm')} HTTP/1.1\r\nhost: {host}\r\ncontent-type: application/json"
    connection.sendall(f"{head}\r\ncontent-length: {length or len(body)}\r\n\r\n".encode() + body)
    return connection


def test_concurrent_callers_over_both_protocols_act_as_one_bandit(server, name):
    def select(number):
        if number % 2:
            return server.api.select(name).round
        return int(post(server, "SelectArm", {"experiment": name}).json["round"])

    server.api.create(name)
    with ThreadPoolExecutor(16) as threads:
        assert sorted(threads.map(select, range(200))) == list(range(1, 201))
    assert verified(server, name)["recomputed"] == 200


def test_a_stopping_replica_sends_callers_elsewhere_and_finishes_their_calls():
    body = b'{"experiment": "shop"}'
    with Server("memory://", "--drain-seconds", 1) as server:
        server.api.create("shop")
        with start_call(server, body[:5], len(body)) as slow:
            server.process.terminate()
            wait_for(lambda: fetch(f"{server.http_url}/readyz")[0] == 503)
            slow.sendall(body[5:])
            answer = slow.recv(4096)
        assert answer.startswith(b"HTTP/1.1 200")
        assert b"Connection: close" in answer
        assert server.process.wait(30) == 0
