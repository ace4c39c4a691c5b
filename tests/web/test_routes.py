"""Who may use each route of the HTTP port."""

import asyncio
import re
import ssl
from base64 import b64encode
from http.client import HTTPSConnection
from pathlib import Path

import pytest

from banditd_service.app.access import Access
from banditd_service.app.config import Config, Endpoint
from banditd_service.app.service import open_service
from banditd_service.cli.hosting import http_application
from tests.rpc.test_access import ALLOWED, TOKENS
from tests.support.api import METHODS
from tests.support.certificates import write_certificates
from tests.support.http import path_of, post
from tests.support.server import Server, refusal

SHOP = "https://shop.example"
OPEN = {"/livez", "/readyz", "/healthz", "/banditd.v1.x"}  # the last is only ever UNIMPLEMENTED
ACTION = "/action"  # which needs a header that these tests do not send; see its own tests


@pytest.fixture(scope="module")
def routes():
    """Each route's verb, and a path that it serves."""

    async def read():
        config = Config(Endpoint("127.0.0.1", 0), None, "memory://", Path())
        async with open_service(config, Access({})) as service:
            return list(http_application(service, config).router.routes())

    return {
        (route.method.replace("*", "POST"), re.sub("{.*}", "x", route.resource.canonical))
        for route in asyncio.run(read())
    }


@pytest.fixture(scope="module")
def calls(routes):
    return {path for verb, path in routes if verb == "POST"} - OPEN - {ACTION}


@pytest.fixture(scope="module")
def guarded():
    env = {f"BANDITD_{role.upper()}_TOKEN": token for role, token in TOKENS.items()}
    with Server("memory://", "--cors-origin", SHOP, env=env) as server:
        yield server
        assert "s3cret" not in server.log


@pytest.fixture(scope="module")
def named():
    with Server("memory://", "--allow-host", "AB.example.com:8080,bücher.example.") as server:
        yield server


def admitted(server, routes, authorization):
    return {
        path
        for verb, path in routes
        if post(server, path, verb=verb, authorization=authorization).status not in (401, 403)
    }


def test_every_unary_method_has_a_route(calls):
    assert {path_of(name) for name, each in METHODS.items() if not each.server_streaming} < calls


@pytest.mark.parametrize("authorization", [None, "Bearer wrong", TOKENS["admin"]])
def test_only_health_is_open(guarded, routes, authorization):
    assert admitted(guarded, routes, authorization) == OPEN


@pytest.mark.parametrize("role", ALLOWED)
def test_every_route_admits_exactly_its_roles(guarded, routes, calls, role):
    pages = {path for _, path in routes} - calls - {ACTION}
    expected = OPEN | (calls & set(map(path_of, ALLOWED[role])))
    expected |= {path for path in calls if "ofrep" in path and role != "viewer"}
    expected |= pages if role != "client" else set()
    assert admitted(guarded, routes, f"Bearer {TOKENS[role]}") == expected


def test_the_dashboards_sign_in_opens_pages_but_no_call(guarded, routes, calls):
    basic = "Basic " + b64encode(f"ann:{TOKENS['admin']}".encode()).decode()
    assert admitted(guarded, routes, basic) == {path for _, path in routes} - calls - {ACTION}
    assert {verb for verb, path in routes if path not in calls | OPEN | {ACTION}} == {"GET", "HEAD"}
    assert post(guarded, "PauseExperiment").headers["WWW-Authenticate"].startswith("Bearer")


@pytest.mark.parametrize("origin", ["https://other.example", "null", "", "its own"])
def test_with_no_token_no_call_takes_an_origin_that_was_not_named(server, calls, origin):
    origin = server.http_url if origin == "its own" else origin
    for path in calls:
        for verb in ("POST", "OPTIONS"):
            reply = post(server, path, verb=verb, origin=origin)
            assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (403, None)
    assert post(server, "Batch", origin=origin).error[2] == "ORIGIN_FORBIDDEN"


def answering(server, routes, host):
    return {path for verb, path in routes if post(server, path, verb=verb, host=host).status != 403}


@pytest.mark.parametrize(
    "host",
    [
        *("rebind.example", "rebind.example:8080", "REBIND.example.", "ai.", "1.2.3.4.example"),
        *("localhost.rebind.example", "ab.example.com.rebind.example", "x.ab.example.com"),
    ],
)
def test_with_no_token_only_health_answers_to_a_name_that_a_site_can_own(named, routes, host):
    assert answering(named, routes, host) == OPEN
    assert post(named, "Batch", host=host).error[2] == "HOST_FORBIDDEN"
    assert b"--allow-host" in post(named, "/metrics", verb="GET", host=host).body


@pytest.mark.parametrize(
    "host",
    [
        *("localhost", "LocalHost.:80", "banditd:8080", "10.1.2.3:80", "[::ffff:10.1.2.3]:8080"),
        *("ab.example.com", "AB.example.com.:443", "xn--bcher-kva.example"),
    ],
)
def test_addresses_plain_names_and_allowed_names_are_answered(named, routes, host):
    assert answering(named, routes, host) == {path for _, path in routes} - {ACTION}


def test_with_a_token_any_name_is_answered(guarded):
    headers = {"host": "ab.example.com", "authorization": f"Bearer {TOKENS['viewer']}"}
    assert post(guarded, "/metrics", verb="GET", **headers).status == 200
    assert post(guarded, "ListExperiments", **headers).status == 200


@pytest.mark.parametrize("name", ["*", "*.example.com", "https://ab.example.com", "a:b", ":80"])
def test_an_allowed_host_must_be_a_name(name):
    assert "--allow-host is" in refusal("--redis", "memory://", "--allow-host", name)


def test_a_named_origin_still_needs_a_token_and_may_read_no_page(guarded):
    refused = post(guarded, "Batch", origin=SHOP)
    assert (refused.status, refused.headers["Access-Control-Allow-Origin"]) == (401, SHOP)
    assert "Access-Control-Allow-Credentials" not in refused.headers
    admin = {"authorization": f"Bearer {TOKENS['admin']}"}
    assert (
        "Access-Control-Allow-Origin"
        not in post(guarded, "/", verb="GET", origin=SHOP, **admin).headers
    )
    for other in ("http://shop.example", f"{SHOP}:8443", f"{SHOP}.other.example"):
        assert post(guarded, "Batch", origin=other, **admin).status == 403


def test_origins_are_read_as_people_type_them():
    typed = "HTTPS://Shop.Example:443/, http://localhost:3000 https://größe.example,http://[::1]:80"
    sent = [SHOP, "http://localhost:3000", "https://xn--gre-6ka8i.example", "http://[::1]"]
    with Server(env={"BANDITD_CORS_ORIGIN": typed}) as server:
        assert [post(server, "Batch", origin=each).status for each in sent] == [200] * 4


@pytest.mark.parametrize(
    "origin", ["*", "null", "shop.example", f"{SHOP}/cart", "https://*.example"]
)
def test_what_names_no_one_origin_is_refused_at_start(origin):
    assert "such as https://shop.example" in refusal("--cors-origin", origin)


def test_under_mutual_tls_a_call_needs_a_certificate_and_a_probe_does_not(tmp_path):
    def status(verb, path):
        connection = HTTPSConnection(server.http_address, context=context, timeout=30)
        connection.request(verb, path, "{}", {"content-type": "application/json"})
        with connection.getresponse() as response:
            connection.close()
            return response.status

    folder = write_certificates(tmp_path)
    flags = ["--tls-cert", folder / "server.pem", "--tls-key", folder / "server.key"]
    context = ssl.create_default_context(cafile=folder / "ca.pem")
    with Server("memory://", *flags, "--tls-client-ca", folder / "ca.pem") as server:
        assert (status("GET", "/readyz"), status("POST", path_of("Batch"))) == (200, 401)
        context.load_cert_chain(folder / "client.pem", folder / "client.key")
        assert status("POST", path_of("Batch")) == 200
