import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

from banditd import Client
from tests.support.redis_server import need
from tests.support.server import environment
from tests.support.waiting import free_port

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
        """The page's decision id and button."""
        page = self.ask("GET", "/", Cookie=f"visitor={visitor}")
        return re.search(r'value="(.*?)">\s*<button>(.*?)<', page).groups()

    def buy(self, decision_id):
        return self.ask("POST", "/buy", f"decision={decision_id}")


@contextmanager
def shop_under_gunicorn(address, folder, *arguments):
    env = environment({"BANDITD_SERVER": address, "PYTHONPATH": SHOP, "HOME": folder})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--workers", "2"]
        command += ["--bind", f"fd://{listener.fileno()}", *arguments]
        gunicorn = subprocess.Popen(command, cwd=folder, env=env, pass_fds=[listener.fileno()])
        try:
            yield Shop(listener.getsockname()[1])
        finally:
            gunicorn.terminate()
            assert gunicorn.wait(60) == 0


@pytest.fixture
def bandit(server):
    setup = [sys.executable, "-m", "flask", "--app", "shop", "setup"]
    subprocess.run(setup, cwd=SHOP, env=environment({"BANDITD_SERVER": server.address}), check=True)
    with Client(server.address) as client:
        yield client
        client.delete("buy-button")


@pytest.mark.parametrize(
    "arguments",
    [["shop:app"], ["--preload", "shop:app"], ["--preload", "--threads", "4", "warmed:app"]],
    ids=["plain", "preloaded", "used-before-the-fork"],
)
def test_the_shop_counts_each_visitor_and_purchase_once(server, bandit, tmp_path, arguments):
    warm_up = "from shop import app, bandit\nbandit.get('buy-button')\n"
    (tmp_path / "warmed.py").write_text(warm_up)
    with shop_under_gunicorn(server.address, tmp_path, *arguments) as shop:

        def settled_view(visitor):
            """On a busy machine, a view may miss the shop's deadline."""
            views = (shop.view(visitor) for _ in range(1000))
            return next(view for view in views if "fallback" not in view[0])

        with ThreadPoolExecutor(4) as threads:
            views = list(threads.map(settled_view, range(20)))
            assert list(threads.map(settled_view, range(20))) == views
            list(threads.map(shop.buy, [decision_id for decision_id, _ in views[:8]] * 2))
    audit = bandit.audit("buy-button")
    assert (audit.rounds, sum(arm.observations for arm in audit.arms)) == (20, 8)


def test_the_shop_sells_while_banditd_is_down(tmp_path):
    with shop_under_gunicorn(f"127.0.0.1:{free_port()}", tmp_path, "shop:app") as shop:
        decision_id, button = shop.view("someone")
        assert button == "Buy"
        assert shop.buy(decision_id) == shop.buy("") == "Thank you!"


def test_the_node_example_needs_only_the_proto_file(server, tmp_path):
    node, npm = need("node"), need("npm")
    for part in ("proto", "examples/node"):
        shutil.copytree(ROOT / part, tmp_path / part, ignore=shutil.ignore_patterns("node_modules"))
    folder = tmp_path / "examples/node"
    install = [npm, "install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline"]
    subprocess.run(install, cwd=folder, check=True)
    env = environment({"BANDITD_SERVER": server.address})
    output = subprocess.check_output([node, "main.js"], cwd=folder, env=env, text=True, timeout=60)
    assert "outcome: OUTCOME_RECORDED" in output
    arm = re.search(r"arm: (\w+)", output)[1]
    assert server.api.totals("node-example")[arm] == (1, 1, 1)
