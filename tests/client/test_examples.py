import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

from banditd import Client
from tests.support.node import installed_copy
from tests.support.redis_server import RedisServer
from tests.support.server import Server, environment
from tests.support.waiting import free_port, wait_for

ROOT = Path(__file__).parents[2]
SHOP = ROOT / "examples/shop"


class Shop:
    def __init__(self, port):
        self.port = port

    def ask(self, method, path, body=None, **headers):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            headers["Content-Type"] = "application/x-www-form-urlencoded"
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            assert response.status == 200
            return response.read().decode()

    def view(self, visitor):
        """The decision's reason, and the page's teapot and order number."""
        page = self.ask("GET", "/", Cookie=f"visitor={visitor}")
        return re.findall(r'(?:reason|value)="(.*?)"', page)

    def log_in(self, visitor, account):
        return self.ask("POST", "/login", f"account={account}", Cookie=f"visitor={visitor}")

    def buy(self, visitor, teapot, order):
        return self.ask(
            "POST", "/buy", f"teapot={teapot}&order={order}", Cookie=f"visitor={visitor}"
        )


@contextmanager
def shop_under_gunicorn(address, folder, *arguments):
    env = environment(
        {"BANDITD_SERVER": address, "PYTHONPATH": SHOP, "HOME": folder, "SOLD_OUT": "clay"}
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--workers", "2"]
        command += ["--bind", f"fd://{listener.fileno()}", *arguments]
        gunicorn = subprocess.Popen(command, cwd=folder, env=env, pass_fds=[listener.fileno()])
        try:
            yield Shop(listener.getsockname()[1])
        finally:
            gunicorn.terminate()
            assert gunicorn.wait(60) == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """On a Redis of its own, since the shop's link reaches every experiment."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as redis, Server(redis.url) as server:
        yield server


@pytest.fixture
def bandit(server):
    setup = [sys.executable, "-m", "flask", "--app", "shop", "setup"]
    subprocess.run(setup, cwd=SHOP, env=environment({"BANDITD_SERVER": server.address}), check=True)
    with Client(server.address) as client:
        yield client
        client.delete("teapot")


@pytest.mark.parametrize(
    "arguments",
    [["shop:app"], ["--preload", "shop:app"], ["--preload", "--threads", "4", "warmed:app"]],
    ids=["plain", "preloaded", "used-before-the-fork"],
)
def test_the_shop_sums_each_order_once_skips_what_is_sold_out_and_follows_a_login(
    server, bandit, tmp_path, arguments
):
    warm_up = "from shop import app, bandit\nbandit.get('teapot')\n"
    (tmp_path / "warmed.py").write_text(warm_up)
    with shop_under_gunicorn(server.address, tmp_path, *arguments) as shop:

        def settled_view(visitor):
            """On a busy machine, a view may miss the shop's deadline and show the fallback."""
            views = (shop.view(visitor) for _ in range(1000))
            return next(view for reason, *view in views if reason != "fallback")

        def buy_twice(visitor):
            (teapot, order), (again, other_order) = settled_view(visitor), settled_view(visitor)
            assert again == teapot
            for each in (order, other_order) * 2:
                shop.buy(visitor, teapot, each)
            return 2 * {"glass": 45, "iron": 120}[teapot]

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(settled_view, range(20)))
            spent = sum(threads.map(buy_twice, range(8)))

        def has_linked():
            """Like a view, a link may miss the deadline."""
            for device in (0, "phone"):
                shop.log_in(device, "ann")
            first, *others = bandit.look_up("teapot", [0, "phone", "ann"])
            return others == [first, first]

        wait_for(has_linked)
        assert settled_view("phone")[0] == settled_view(0)[0]
        shop.ask("POST", "/refund", Cookie="visitor=phone")
    totals = list(bandit.export("teapot"))[-1].arms
    assert (totals[0].pulls, sum(arm.pulls for arm in totals)) == (0, 20)
    assert sum(arm.observations for arm in totals) == 8
    assert sum(arm.reward_sum for arm in totals) == spent
    refunds = [arm.metrics[0].mean * arm.observations for arm in bandit.audit("teapot").arms]
    assert sum(refunds) == pytest.approx(1)  # of the eight buyers


def test_the_shop_sells_while_banditd_is_down(tmp_path):
    with shop_under_gunicorn(f"127.0.0.1:{free_port()}", tmp_path, "shop:app") as shop:
        _, teapot, order = shop.view("someone")
        assert (teapot, shop.buy("someone", teapot, order)) == ("glass", "Thank you!")
        assert shop.log_in("someone", "ann") == "Welcome back."


def test_the_node_example_needs_only_the_proto_file(server, tmp_path):
    folder = installed_copy("examples/node", tmp_path)
    env = environment({"BANDITD_SERVER": server.address})
    output = subprocess.check_output(
        ["node", "main.js"], cwd=folder, env=env, text=True, timeout=60
    )
    assert "outcome: OUTCOME_RECORDED" in output
    arm = re.search(r"arm: (\w+)", output)[1]
    assert server.api.totals("node-example")[arm] == (1, 1, 1)


@pytest.fixture
def guarded():
    with Server(env={"BANDITD_ADMIN_TOKEN": "secret"}) as server:
        server.api.metadata = [("authorization", "Bearer secret")]
        yield server


def test_a_generated_typescript_client_calls_over_http_in_json_and_binary(guarded, tmp_path):
    folder = installed_copy("examples/typescript", tmp_path)
    env = environment({"BANDITD_URL": guarded.http_url, "BANDITD_TOKEN": "secret"})
    for command in ("npm start", "node dist/main.js --binary"):
        output = subprocess.check_output(command.split(), cwd=folder, env=env, text=True)
        assert re.search(r"^(blue|green): RECORDED$", output, re.MULTILINE)
        assert "NotFound, EXPERIMENT_NOT_FOUND: there is no experiment 'typo'" in output
    assert sum(sum_ for _, _, sum_ in guarded.api.totals("typescript-example").values()) == 2
