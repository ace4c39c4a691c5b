"""Exceptions from signal handlers, such as a job's time limit, in the middle of a call."""

import json
import subprocess
import sys

import pytest

# The main thread's calls are interrupted, while other threads use the same client.
PROGRAM = """
import faulthandler, itertools, json, random, signal, sys, threading
from banditd import Client

address, name, how, others = sys.argv[1:]
client, done, seen, errors = Client(address, timeout=20), threading.Event(), [], []
faulthandler.dump_traceback_later(100, exit=True)

class TimeLimit(Exception):
    pass

def time_limit(*_):
    raise TimeLimit

def visit():
    while not done.is_set():
        try:
            seen.append((decision := client.select(name)).round)
            client.report_later(decision, 1)
        except Exception as error:
            errors.append(repr(error))

def at_random(_, chance=random.Random(1)):
    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 2e-3))

def at_every_step(steps):
    "Python runs a handler on entering a function, and on leaving a built-in one."
    count = itertools.count()
    def step(frame, event, _):
        if event in ("call", "c_return") and next(count) == steps:
            time_limit()
    sys.setprofile(step)

signal.signal(signal.SIGALRM, time_limit)
sys.unraisablehook = lambda _: None  # Python drops an exception that comes in a finalizer
client.select(name)
threads = [threading.Thread(target=visit, daemon=True) for _ in range(int(others))]
for thread in threads:
    thread.start()
kept = []  # with their tracebacks, as an error tracker keeps them
for turn in range(400):
    try:
        globals()[how](turn)
        client.select(name)
        client.select_many([name] * 2)
        client.select(name)
        sys.setprofile(None)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except TimeLimit as interruption:
        kept.append(interruption)
done.set()
for thread in threads:
    thread.join()
client.close(timeout=20)
print(json.dumps([len(kept), errors, seen, client.counters.rewards_sent]))
"""


@pytest.mark.parametrize("others", [1, 5], ids=["alone", "merged"])
@pytest.mark.parametrize("how", ["at_random", "at_every_step"])
def test_interrupting_one_thread_has_no_effect_on_the_others(server, name, how, others):
    server.api.create(name)
    command = [sys.executable, "-c", PROGRAM, server.address, name, how, str(others)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    interruptions, errors, seen, rewards_sent = json.loads(done.stdout)
    assert interruptions > 50
    assert errors == []
    observations = sum(count for _, count, _ in server.api.totals(name).values())
    assert len(set(seen)) == len(seen) == rewards_sent == observations
