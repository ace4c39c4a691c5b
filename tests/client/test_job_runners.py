"""Processes that fork for a job and end by os._exit, which waits for no thread."""

import subprocess
import sys
from pathlib import Path

import pytest
from redis import Redis
from rq import Queue

from tests.client.conftest import PATIENT
from tests.support.server import environment

JOBS = """
import os
from openfeature import api
from openfeature.evaluation_context import EvaluationContext
from banditd import Client
from banditd.openfeature import BanditdProvider

client = Client(os.environ["SERVER"], timeout=float(os.environ["TIMEOUT"]))
provider = BanditdProvider(os.environ["SERVER"], timeout=float(os.environ["TIMEOUT"]))
api.set_provider(provider)

def report(name, unit, flush):
    client.report_unit_later(name, unit, 1)
    assert not flush or client.flush(timeout=20)

def track(name, unit, flush):
    api.get_client().track(name, EvaluationContext(unit))
    assert not flush or provider.flush(timeout=20)
"""
# RQ's listener for remote commands sometimes takes a minute to stop.
WORKER = """
import rq

class Worker(rq.Worker):
    def subscribe(self):
        pass
"""


@pytest.fixture
def work(redis, tmp_path):
    """Runs ten jobs in an RQ worker, and gives its log."""

    def run(address, name, flush, timeout=PATIENT):
        (tmp_path / "jobs.py").write_text(JOBS)
        (tmp_path / "workers.py").write_text(WORKER)
        with Redis.from_url(redis.url) as connection:
            queue = Queue(connection=connection)
            for unit in range(10):
                queue.enqueue(["jobs.report", "jobs.track"][unit % 2], name, str(unit), flush)
            rq = [Path(sys.executable).with_name("rq"), "worker", "--burst", "--url", redis.url]
            rq += ["--worker-class", "workers.Worker"]
            env = environment({"SERVER": address, "TIMEOUT": timeout})
            done = subprocess.run(rq, cwd=tmp_path, env=env, capture_output=True, text=True)
            assert queue.finished_job_registry.count == 10, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("flush", [True, False])
def test_rq_jobs_deliver_every_reward_without_a_warning(work, server, name, flush):
    server.api.create(name)
    for unit in range(10):
        server.api.select(name, unit=str(unit))
    assert "rewards_" not in work(server.address, name, flush)
    assert sum(observations for _, observations, _ in server.api.totals(name).values()) == 10


def test_rq_jobs_deliver_an_event_that_the_provider_tracks(work, server, name):
    for each in (name, f"{name}-listens"):
        server.api.create(each, reward_event=name)
        for unit in range(10):
            server.api.select(each, unit=str(unit))
    assert "rewards_" not in work(server.address, name, flush=False)
    assert sum(sum_ for _, _, sum_ in server.api.totals(f"{name}-listens").values()) == 5


def test_each_rq_job_that_cannot_send_its_reward_says_so(work, scripted):
    scripted.before = scripted.hang
    assert work(scripted.address, "e", flush=False, timeout=0.1).count("NO_THREAD") == 10


CHILDREN = """
import multiprocessing, sys, banditd
from concurrent.futures import ProcessPoolExecutor

client = banditd.Client(sys.argv[1])

def job(reward):
    client.report_later("e~id", reward)

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[2])
    job(0)
    child = context.Process(target=job, args=[1])
    child.start()
    child.join()
    with ProcessPoolExecutor(2, context) as pool:
        list(pool.map(job, [2, 3, 4]))
    with context.Pool(2) as pool:  # whose end kills its processes
        pool.map(job, [5, 6, 7])
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_children_of_multiprocessing_send_their_own_rewards_as_they_end(scripted, tmp_path, method):
    (tmp_path / "children.py").write_text(CHILDREN)
    command = [sys.executable, tmp_path / "children.py", scripted.address, method]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "rewards_" in done.stderr) == (0, False), done.stderr
    assert sorted(scripted.rewards()) == list(range(8))


def test_a_child_of_multiprocessing_that_cannot_send_its_reward_says_so(scripted):
    scripted.before = scripted.hang
    program = f"""
import multiprocessing, banditd
client = banditd.Client({scripted.address!r})
multiprocessing.get_context("fork").Process(target=client.report_later, args=["e~id", 1]).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "rewards_dropped=1" in done.stderr


FORKS = {
    "inline": """
from banditd import Client
client = Client(address, timeout=20)
if os.fork() == 0:
    for reward in range(3):
        client.report_later("e~id", reward)
    os._exit(0)
""",
    "imported-by-the-child": """
def job(reward):
    from banditd import Client
    Client(address, timeout=20).report_later("e~id", reward)

if os.fork() == 0:
    with ThreadPoolExecutor() as threads:
        list(threads.map(job, range(3)))
    os._exit(0)
""",
    "ended-by-the-job": """
from os import _exit
from banditd import Client

def job():
    for reward in range(3):
        Client(address, timeout=20).report_later("e~id", reward)
    _exit(0)

os.fork() or job()
""",
    "socketserver": """
from banditd import Client
client = Client(address, timeout=20)

class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        client.report_later("e~id", self.request.recv(1)[0])

with socketserver.ForkingTCPServer(("127.0.0.1", 0), Handler) as server:
    for reward in range(3):
        with socket.create_connection(server.server_address) as connection:
            connection.send(bytes([reward]))
            server.handle_request()
sys.exit()
""",
}
AROUND = """
import os, socket, socketserver, sys
from concurrent.futures import ThreadPoolExecutor
address = sys.argv[1]
{}
assert os.wait()[1] == 0
"""


@pytest.mark.parametrize("fork", FORKS)
def test_a_fork_that_ends_by_os_exit_loses_no_reward(scripted, fork):
    command = [sys.executable, "-c", AROUND.format(FORKS[fork]), scripted.address]
    subprocess.run(command, check=True, timeout=60)
    assert sorted(scripted.rewards()) == [0, 1, 2]


@pytest.mark.parametrize(
    "fork",
    ["os.fork() or sys.exit(report())", "os.fork() or os._exit(0); report()"],
    ids=["a-child-that-exits-as-usual", "the-parent"],
)
def test_no_other_process_waits_for_a_silent_service(scripted, fork):
    scripted.before = scripted.hang
    worker = f"""
from banditd import Client
client = Client(address, timeout=600)

def report():
    client.report_later("e~id", 1)
    client.close(timeout=0)

{fork}
"""
    command = [sys.executable, "-c", AROUND.format(worker), scripted.address]
    done = subprocess.run(command, check=True, timeout=60, capture_output=True, text=True)
    assert "NO_THREAD" not in done.stderr


def test_os_exit_ends_the_process_with_a_reward_buffered_and_the_log_blocked(scripted):
    scripted.before = scripted.hang
    program = f"""
import logging, os, threading, banditd
blocked = logging.StreamHandler()
blocked.emit = lambda _: threading.Event().wait()
logging.getLogger().addHandler(blocked)
real_exit = os._exit
banditd.Client({scripted.address!r}).report_later("e~id", 1)
os._exit(3 if os._exit is real_exit else 1)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 3
