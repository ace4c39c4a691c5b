import logging
import subprocess
import sys
import time

import pytest

from banditd import Counters
from banditd.v1 import banditd_pb2 as pb
from tests.client.conftest import PATIENT
from tests.client.scripted import Refusal, refuse
from tests.support.waiting import wait_for

OUTAGE = refuse("UNAVAILABLE", "STORE_UNAVAILABLE")


def test_rewards_travel_in_batches_and_in_order(connect, scripted):
    client = connect(scripted.address)
    for number in range(1000):
        client.report_unit_later("e", "user", number)
    assert client.flush()
    assert scripted.rewards() == list(range(1000))
    assert len(scripted.requests) < 100
    assert client.counters == Counters(rewards_sent=1000)


def test_a_full_buffer_drops_the_newest_and_sends_the_rest_after_the_outage(
    connect, scripted, caplog
):
    answer, scripted.reward = scripted.reward, OUTAGE
    client = connect(scripted.address, buffer_size=10)
    for number in range(25):
        client.report_later("e~id", number)
    assert not client.flush(timeout=0.1)
    assert (client.counters.rewards_waiting, client.counters.rewards_dropped) == (10, 15)
    (line,) = wait_for(lambda: caplog.messages)
    assert "BUFFER_FULL" in line

    scripted.reward = answer
    assert client.flush()
    assert set(scripted.rewards()) == set(range(10))
    assert (client.counters.rewards_waiting, client.counters.rewards_sent) == (0, 10)


def test_a_refused_reward_is_dropped_and_a_stuck_one_holds_up_no_other(connect, scripted, caplog):
    answer = scripted.reward

    def reward(request):
        if request.experiment == "gone":
            raise Refusal("NOT_FOUND", "EXPERIMENT_NOT_FOUND")
        if request.experiment == "stuck":
            raise Refusal("RESOURCE_EXHAUSTED", "STORE_FULL")
        return answer(request)

    scripted.reward = reward
    client = connect(scripted.address)
    for experiment in ["stuck"] * 300 + ["gone", "fine"]:
        client.report_unit_later(experiment, "user", 1)
    wait_for(lambda: client.counters.rewards_sent == 1)
    assert client.counters == Counters(rewards_waiting=300, rewards_sent=1, rewards_dropped=1)

    client.close(timeout=0)
    assert client.counters == Counters(rewards_sent=1, rewards_dropped=301)
    wait_for(lambda: len(caplog.messages) > 1)
    assert "EXPERIMENT_NOT_FOUND" in caplog.messages[0]
    assert "Dropped 300" in caplog.messages[1]


def test_outcomes_are_counted_and_wasted_rewards_logged_once_each(connect, server, name, caplog):
    client = connect(server.address)
    client.create(name, ["a", "b"])
    client.create(f"{name}-brief", ["a", "b"], reward_window=1)
    late = client.select_many([f"{name}-brief"] * 4)
    wait_for(lambda: client.report(late[0], 1).outcome and not _pending(client, f"{name}-brief"))
    decision = client.select(name)
    for one in (decision, decision, *late[1:]):
        client.report_later(one, 1)
    for stranger in range(20):
        client.report_unit_later(name, stranger, 1)
    for _ in range(5):
        client.report_later(client.select(name), 99)
    assert client.flush(timeout=PATIENT)
    assert client.counters == Counters(
        rewards_sent=25, rewards_duplicate=1, rewards_late=3, rewards_ignored=20, rewards_dropped=5
    )
    wait_for(lambda: len(caplog.messages) > 3)
    words = "aggregation=sum", "LATE", "IGNORED", "Dropped"
    for line, word in zip(caplog.messages, words, strict=True):
        assert word in line


def test_rewards_of_those_outside_a_ramp_are_no_waste_to_log(connect, server, name, caplog):
    client = connect(server.address)
    client.create(name, ["a", "b"], traffic_share=0)
    client.report_later(client.select(name, unit="ann"), 1)
    client.report_later(f"missing-{client.select(name).id}", 1)  # whose line comes after any other
    assert client.flush(timeout=PATIENT)
    assert client.counters.rewards_ignored == 1
    assert "Dropped" in wait_for(lambda: caplog.messages)[0]


@pytest.mark.parametrize("refusal", [("UNAVAILABLE", "LOST"), ("RESOURCE_EXHAUSTED", "OVERLOADED")])
def test_a_duplicate_of_the_clients_own_making_is_not_logged(connect, scripted, caplog, refusal):
    def reward(_):
        if len(scripted.requests) == 1:
            raise Refusal(*refusal)
        return pb.ReportRewardResponse(outcome="OUTCOME_DUPLICATE")

    scripted.reward = reward
    client = connect(scripted.address)
    client.report_later("e~id", 1)
    assert client.flush(timeout=PATIENT)
    assert (client.counters.rewards_duplicate, caplog.messages) == (1, [])


def _pending(client, name):
    return any(arm.pending for arm in client.audit(name).arms)


def test_rewards_held_for_a_refused_token_are_logged(connect, scripted, caplog):
    scripted.before = refuse("UNAUTHENTICATED", "TOKEN_INVALID")
    client = connect(scripted.address)
    client.report_later("e~id", 1)
    wait_for(lambda: len(scripted.requests) > 1)
    (line,) = wait_for(lambda: caplog.messages)
    assert "Holding" in line
    assert "TOKEN_INVALID" in line


def test_a_blocked_log_holds_up_no_call_and_gets_its_lines_later(connect, scripted, monkeypatch):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: scripted.released.wait() and lines.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("banditd"), "handlers", [handler])
    scripted.select = scripted.reward = refuse("NOT_FOUND", "EXPERIMENT_NOT_FOUND")
    client = connect(scripted.address)
    for _ in range(2):
        client.report_later("e~id", 1)
        assert client.flush(timeout=PATIENT)
        assert client.select("e", fallback="a").is_fallback
    client.close()
    scripted.released.set()
    wait_for(lambda: [line.split()[0] for line in lines] == ["Dropped", "Served"])


def test_the_exit_waits_for_as_long_as_a_slow_service_takes_rewards(scripted):
    program = f"""
import banditd
client = banditd.Client({scripted.address!r})
for reward in range(2400):
    client.report_later("e~id", reward)
"""
    scripted.before = lambda _: time.sleep(0.5)  # so 6 s in all
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
    assert set(scripted.rewards()) == set(range(2400))


def test_closing_flushes(connect, scripted):
    client = connect(scripted.address)
    client.report_later("e~id", 0.5)
    client.close()
    assert scripted.rewards() == [0.5]


def test_a_program_that_never_closes_flushes_at_exit_and_its_child_resends_nothing(scripted):
    program = f"""
import os, banditd
client = banditd.Client({scripted.address!r})
client.report_later("e~parent", 1)
if os.fork() == 0:
    client.report_later("e~child", 2)
else:
    assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    assert sorted(scripted.rewards()) == [1, 2]


def test_a_reward_from_an_exit_handler_is_sent(scripted):
    program = f"""
import atexit, banditd
client = banditd.Client({scripted.address!r}, timeout={PATIENT})
atexit.register(client.report_later, "e~id", 1)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    assert scripted.rewards() == [1]
