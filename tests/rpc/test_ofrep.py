"""OFREP, through the providers that OpenFeature publishes."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from types import SimpleNamespace

import pytest
from openfeature import api as sdk
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext

from banditd import Client
from tests.support.flags import DEFAULTS, OFREP, check_case, every_case, use
from tests.support.http import post
from tests.support.node import installed_copy
from tests.support.server import Server

FLAGS = "/ofrep/v1/evaluate/flags"


@pytest.fixture(scope="module")
def node(server, tmp_path_factory):
    folder = installed_copy("tests/rpc/ofrep_node", tmp_path_factory.mktemp("node"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(["node", "evaluate.js", server.http_url], cwd=folder, **pipes) as process:

        def details_of(kind, flag, context):
            type_ = "Number" if kind in ("integer", "float") else kind.title()
            key = {} if context.targeting_key is None else {"targetingKey": context.targeting_key}
            line = [type_, flag, DEFAULTS[kind], key | context.attributes]
            print(json.dumps(line), file=process.stdin, flush=True)
            details = json.loads(process.stdout.readline())
            code, metadata = details.get("errorCode"), details["flagMetadata"]
            return SimpleNamespace(**details, error_code=code, flag_metadata=metadata)

        yield details_of


@pytest.fixture
def python(server):
    flags = use(OFREPProvider(server.http_url, timeout=30))
    yield lambda kind, flag, context: getattr(flags, f"get_{kind}_details")(
        flag, DEFAULTS[kind], context
    )
    sdk.clear_providers()


@every_case
@pytest.mark.parametrize("provider", OFREP)
def test_flags_map_to_experiments(request, server, name, provider, case):
    details = request.getfixturevalue(provider.removeprefix("ofrep-"))
    case = replace(case, reason=case.reason.replace("DISABLED", "STATIC"))
    with Client(server.address) as bandit:
        check_case(case, provider, details, bandit, name)


def evaluate(server, name, **headers):
    return post(server, f"{FLAGS}/{name}", {"context": {"targetingKey": "ann"}}, **headers)


def values_of(server, name, *payloads):
    """What each arm's users get."""
    server.api.create(name, [{"name": f"arm{n}", "payload": p} for n, p in enumerate(payloads)])
    bodies = [{"context": {"targetingKey": f"user{n}"}} for n in range(len(payloads))]
    answers = [post(server, f"{FLAGS}/{name}", body).json for body in bodies]
    return [each["value"] for each in sorted(answers, key=lambda each: each["variant"])]


TEXTS = [
    *["1.10", "1e3", "1E+16", "-0", "007", "1.", "1_000", " 12", "12\n", "1٢", "-inf", "Infinity"],
    *["9007199254740993", "10000000000000000", "1" * 5000, "0.10000000000000001", "1e-999"],
    *['{"a": 1, "a": 2}', "[NaN]", "[1e999]", '{"id": 9007199254740993}', '["\\ud800"]'],
]
JSON_VALUES = [
    *["0", "-7", "9007199254740991", "3.0", "-0.0", "0.1", "0.00001", "1e-05", "true\n"],
    '{\n  "price": 9.90, "most": 1e3\n}\n',
]


@pytest.mark.parametrize("text", TEXTS + JSON_VALUES, ids=lambda text: ascii(text[:30]))
def test_text_that_would_not_survive_as_json_stays_text(server, name, text):
    expected = text if text in TEXTS else json.loads(text)
    assert repr(values_of(server, name, text, "")[0]) == repr(expected)


@pytest.mark.parametrize(
    "values",
    [["1.9", "1.10"], ["2", "2.0.1"], [1.0, 1.5], [10, "off", 20], [True, 2]],
    ids=str,
)
def test_an_experiments_numbers_share_one_type(server, name, values):
    payloads = [str(each).lower().removesuffix(".0") for each in values]
    assert repr(values_of(server, name, *payloads)) == repr(values)


def test_the_type_follows_a_new_arm_and_stays_when_that_is_retired(server, name):
    server.api.create(name, ["1.8", "1.9"])
    assert evaluate(server, name).json["value"] == 1.8
    server.api.call("AddArm", name=name, arm={"name": "1.10"})
    server.api.call("RetireArm", name=name, arm="1.10")
    assert evaluate(server, name).json["value"] == "1.8"


def test_a_pause_is_not_disabled_since_gos_provider_would_drop_the_controls_value(server, name):
    server.api.create(name, control="b")
    assert evaluate(server, name).json["metadata"]["paused"] is False
    server.api.call("PauseExperiment", name=name)
    answer = evaluate(server, name).json
    assert (answer["value"], answer["reason"], answer["metadata"]["paused"]) == (
        "b",
        "STATIC",
        True,
    )


def test_one_who_is_not_enrolled_gets_the_controls_value(server, name):
    server.api.create(name, control="b", traffic_share=0)
    answer = evaluate(server, name).json
    assert (answer["value"], answer["reason"], answer["metadata"]["round"]) == ("b", "DEFAULT", 0)


def test_gos_request_without_a_type_and_javas_offer_of_http_2_are_served(server, name):
    server.api.create(name)
    assert evaluate(server, name, content_type=None, origin="https://other.example").status == 403
    assert evaluate(server, name, content_type="text/plain").status == 400
    assert server.api.audit(name).rounds == 0
    assert evaluate(server, name, content_type=None).json["value"] == "a"
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2_settings": ""}
    assert evaluate(server, name, **offer).json["value"] == "a"


def test_overload_tells_providers_to_go_on_asking(redis):
    with Server(redis.url, "--max-calls", 1) as server, ThreadPoolExecutor(2) as threads:
        server.api.create("shop")
        redis.client.client_pause(60_000, all=False)
        refused = next(
            as_completed(threads.submit(evaluate, server, "shop") for _ in "12")
        ).result()
        redis.client.client_unpause()
        assert (refused.status, refused.headers["Retry-After"]) == (429, "0")


def test_bulk_evaluation_says_why_it_is_refused_and_enrols_nobody(server, name):
    server.api.create(name)
    reply = post(server, FLAGS, {"context": {"targetingKey": "ann"}})
    assert (reply.status, reply.json["errorCode"]) == (400, "GENERAL")
    assert "every experiment at once" in reply.json["errorDetails"]
    assert server.api.audit(name).rounds == 0


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", "TARGETING_KEY_MISSING"),
        (b"{", "PARSE_ERROR"),
        (b"[]", "PARSE_ERROR"),
        (b'{"context": "ann"}', "INVALID_CONTEXT"),
        (b'{"context": {"targetingKey": true}}', "INVALID_CONTEXT"),
        (b'{"context": {"targetingKey": "\\ud800"}}', "INVALID_CONTEXT"),
    ],
)
def test_a_malformed_evaluation_gets_its_code(server, name, body, code):
    server.api.create(name)
    reply = post(server, f"{FLAGS}/{name}", body)
    assert (reply.status, reply.json["key"], reply.json["errorCode"]) == (400, name, code)
    assert reply.json["metadata"] == {}  # without which Java's provider throws


def test_a_provider_needs_the_client_token_and_gives_the_default_in_an_outage(redis):
    def details(token):
        headers = {"authorization": f"Bearer {token}"}
        flags = use(OFREPProvider(server.http_url, headers_factory=lambda: headers, timeout=30))
        found = flags.get_string_details("shop", "default", EvaluationContext("ann"))
        return found.value, found.error_code

    tokens = {"BANDITD_ADMIN_TOKEN": "a", "BANDITD_CLIENT_TOKEN": "c", "BANDITD_VIEWER_TOKEN": "v"}
    with Server(redis.url, env=tokens) as server, Client(server.address, token="a") as admin:
        admin.create("shop", ["blue", "green"])
        assert [details(token) for token in "xvc"] == [
            *[("default", "GENERAL")] * 2,
            ("blue", None),
        ]
        redis.kill()
        assert details("c") == ("default", "GENERAL")
    sdk.clear_providers()
