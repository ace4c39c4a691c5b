"""The client in a gunicorn worker that runs on gevent."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client.scripted import log_page
from tests.client.test_examples import shop_under_gunicorn
from tests.support.waiting import wait_for

APP = """
import asyncio, json, os, socket
from dataclasses import asdict
from flask import Flask
from banditd import AsyncClient, Client

if os.path.exists("init_gevent"):
    import grpc.experimental.gevent
    grpc.experimental.gevent.init_gevent()

app = Flask(__name__)
client = Client(os.environ["BANDITD_SERVER"], timeout=600, management_timeout=600)
async_client = AsyncClient(os.environ["BANDITD_SERVER"], timeout=600)
PAGES = {
    "unrelated": lambda: socket.getaddrinfo("localhost", 80) and asdict(client.counters),
    "select": lambda: client.select("e").arm,
    "select-async": lambda: asyncio.run(async_client.select("e")).arm,
    "export": lambda: len(list(client.export("e"))),
    "reward": lambda: client.report_later("e~id", 1),
}

@app.get("/<page>")
def show(page):
    return json.dumps(PAGES[page]())
"""


def calls_in(request):
    return max(len(getattr(request, "selects", ())), 1)


@pytest.mark.parametrize("setup", ["plain", "preloaded", "init_gevent"])
def test_pages_are_served_while_other_calls_wait_for_a_hung_service(scripted, tmp_path, setup):
    (tmp_path / "pages.py").write_text(APP)
    (tmp_path / setup).touch()
    scripted.before = scripted.hang
    scripted.pages = [log_page({"cursor": "1"})]
    arguments = ["--workers", "1", "--worker-class", "gevent", "pages:app"]
    arguments += ["--preload"] * (setup == "preloaded")
    pages = ["export", "select-async", *["select"] * 15]  # gevent's own pool has ten threads
    with (
        shop_under_gunicorn(scripted.address, tmp_path, *arguments) as site,
        ThreadPoolExecutor(len(pages)) as visitors,
    ):

        def get(page):
            return json.loads(site.ask("GET", f"/{page}"))

        try:
            get("reward")
            wait_for(lambda: scripted.requests)
            waiting = visitors.map(get, pages)
            wait_for(lambda: sum(map(calls_in, scripted.requests)) > len(pages))
            assert get("unrelated")["rewards_waiting"] == 1
        finally:
            scripted.released.set()
        assert list(waiting) == [1, *["a"] * (len(pages) - 1)]
        wait_for(lambda: get("unrelated")["rewards_sent"] == 1)


def test_greenlets_share_a_client_and_a_forked_child_resends_nothing_and_ends(scripted):
    program = f"""
from gevent import monkey; monkey.patch_all()
import os, signal, sys, gevent, banditd
client = banditd.Client({scripted.address!r}, timeout=60)

def visit(unit):
    assert [client.select("e", unit=unit).arm for _ in range(5)] == [str(unit)] * 5

gevent.joinall([gevent.spawn(visit, unit) for unit in range(100)], raise_error=True)
client.report_later("e~parent", 1)
if (child := os.fork()) == 0:
    signal.alarm(60)
    client.report_later("e~child", 2)
    sys.exit(3)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(scripted.rewards()) == [1, 2]


@pytest.mark.parametrize("has_patched_locks", [True, False])
def test_a_greenlet_that_is_killed_strands_no_other(scripted, has_patched_locks):
    program = f"""
from gevent import monkey; monkey.patch_all(thread={has_patched_locks})
import gevent, banditd
client = banditd.Client({scripted.address!r}, timeout=20)
calls = [gevent.spawn(client.select, "e", unit=unit) for unit in range(10)]
gevent.sleep(0.1)
calls.pop().kill()  # it has the latest deadline, so it is sending for the others
print(*(call.get().arm for call in calls))
"""
    scripted.before = lambda _: time.sleep(0.3)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("0 1 2 3 4 5 6 7 8\n", "")
