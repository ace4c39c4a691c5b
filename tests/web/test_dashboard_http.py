"""What the dashboard sends, and what that costs, without a browser."""

import gzip
import re
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer
from tests.support.server import Server
from tests.support.waiting import wait_for


def get(server, path, method="GET", **headers):
    request = Request(f"{server.http_url}/{path}", headers=headers, method=method)
    try:
        response = build_opener(ProxyHandler({})).open(request, timeout=60)
    except HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.headers, response.read()


def listed(server, query):
    status, _, body = get(server, f"?{query}")
    assert status == 200
    return re.findall(r'<tr id="row-([^"]+)"', body.decode())


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """A service with 60 experiments, all read. Those that need attention have the last names."""
    with RedisServer(tmp_path_factory.mktemp("crowded")) as redis, Server(redis.url) as server:
        api = server.api
        for number in range(60):
            api.create(f"test-{number:02}", uniform_share=float(number in (57, 58)))
        api.call("ConcludeExperiment", name="test-00", winner="a")
        api.report_many("test-55", [(each, 0.01) for each in api.select_many("test-55", 200)])
        api.call("PauseExperiment", name="test-56")
        won = api.select_many("test-57", 400)
        api.report_many("test-57", [(each, 0.5 + 0.4 * (each.arm == "b")) for each in won])
        half_silent = api.select_many("test-58", 400)
        api.report_many("test-58", [(each, 1) for each in half_silent if each.arm == "a"])
        assert redis.client.delete(*redis.client.keys("*{test-59}:counts"))
        wait_for(lambda: time.sleep(0.3) or b"Not read yet" not in get(server, "?q=59")[2])
        yield server


@pytest.mark.parametrize(
    ("query", "numbers"),
    [
        ("", [59, 58, 57, 56, 55, *range(1, 21)]),
        ("page=2", range(21, 46)),
        ("page=two", [59, 58, 57, 56, 55, *range(1, 21)]),
        ("q=test-&page=-1", [59, 58, 57, 56, 55, *range(1, 21)]),
        ("q=test-5&page=two", [59, 58, 57, 56, 55, *range(50, 55)]),
        ("page=99999", [*range(46, 55), 0]),
        ("q=TEST-1", range(10, 20)),
        ("q=%00%ff", ()),
    ],
)
def test_the_list_is_paged_and_searched_with_what_needs_attention_first(crowded, query, numbers):
    assert listed(crowded, query) == [f"test-{number:02}" for number in numbers]


@pytest.mark.parametrize(
    ("query", "numbers"),
    [
        ("state=concluded", [0]),
        ("state=PAUSED", [56]),
        ("state=unreadable", [59]),
        ("state=running&page=3", range(48, 55)),
        ("warning=any", [58, 55]),
        ("warning=silent_arm", [58]),
        ("warning=any&state=running&q=55", [55]),
        ("warning=any&state=paused", ()),
        ("state=%3Cb%3E&warning=%22%ff", ()),
    ],
)
def test_filters_cover_every_experiment(crowded, query, numbers):
    assert listed(crowded, query) == [f"test-{number:02}" for number in numbers]


def test_a_list_that_is_slow_to_read_answers_and_says_what_it_lacks(redis):
    with Proxy(redis.port) as proxy, Server(f"redis://{proxy.host_port}") as server:
        for number in range(40):
            server.api.create(f"test-{number:02}")
        server.api.call("PauseExperiment", name="test-39")
        proxy.fault, proxy.delay = "delay", 0.05
        page = get(server, "?state=paused")[2].decode()
        assert re.search(r"Not read yet: \d+ of 40", page)
        assert "No experiment read so far passes" in page
        proxy.fault = None
        wait_for(lambda: listed(server, "state=paused") == ["test-39"])


def test_a_damaged_experiment_spoils_only_its_own_row_and_page(crowded):
    _, _, body = get(crowded, "?q=test-5")
    assert (body.count(b">Unreadable<"), body.count(b">Running<")) == (1, 8)
    status, _, body = get(crowded, "experiment?name=test-59")
    assert status == 500
    assert b"This experiment is damaged" in body


def test_warnings_are_in_the_list_and_on_the_page(server, api, name):
    api.create(name)
    api.report_many(name, [(decision, 0.01) for decision in api.select_many(name, 200)])
    assert b"--policy bayes-ucb" in get(server, f"experiment?name={name}")[2]
    wait_for(lambda: b">Another policy may earn more<" in get(server, f"?q={name}")[2])


@pytest.mark.parametrize("query", ["", "?name=missing", "?name=%3Cb%3E", "?name=%ff%00"])
def test_a_wrong_name_is_not_found(server, query):
    status, _, body = get(server, f"experiment{query}")
    assert status == 404
    assert b"There is no such experiment" in body
    assert b"<b>" not in body


def test_pages_are_confined(server):
    _, headers, _ = get(server, "")
    policy = headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert headers["Cache-Control"] == "no-store"
    assert get(server, "", method="POST")[0] == 405


def test_plotly_is_served_compressed_and_kept_only_under_its_version(server):
    path = re.search(r'data-plotly="([^"]+)"', get(server, "")[2].decode())[1]
    _, headers, body = get(server, path, **{"Accept-Encoding": "gzip"})
    assert "immutable" in headers["Cache-Control"]
    assert b"plotly.js v" in gzip.decompress(body)[:100]
    _, headers, plain = get(server, "static/plotly.min.js?v=other")
    assert headers["Cache-Control"] == "no-store"
    assert plain == gzip.decompress(body)


@pytest.mark.parametrize("path", ["static/", "static/none.js", "static/..%2Fpages.py"])
def test_only_the_assets_are_served(server, path):
    assert get(server, path)[0] == 404
