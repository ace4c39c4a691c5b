"""OFREP, through the providers that OpenFeature publishes."""

import json
import subprocess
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

        def evaluate(kind, flag, context):
            type_ = "Number" if kind in ("integer", "float") else kind.title()
            key = {} if context.targeting_key is None else {"targetingKey": context.targeting_key}
            line = [type_, flag, DEFAULTS[kind], key | context.attributes]
            print(json.dumps(line), file=process.stdin, flush=True)
            details = json.loads(process.stdout.readline())
            code, metadata = details.get("errorCode"), details["flagMetadata"]
            return SimpleNamespace(**details, error_code=code, flag_metadata=metadata)

        yield evaluate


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
    evaluate = request.getfixturevalue(provider.removeprefix("ofrep-"))
    with Client(server.address) as bandit:
        check_case(case, provider, evaluate, bandit, name)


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
