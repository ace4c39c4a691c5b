import subprocess
import sys

from banditd import Counters
from tests.client.scripted import Refusal, refuse
from tests.support.waiting import wait_for

OUTAGE = refuse("UNAVAILABLE", "STORE_UNAVAILABLE")


def sent(scripted):
    return [item.reward for request in scripted.requests for item in request.rewards]


def test_rewards_travel_in_batches_and_in_order(connect, scripted):
    client = connect(scripted.address)
    for number in range(1000):
        client.report_unit_later("e", "user", number)
    assert client.flush()
    assert sent(scripted) == list(range(1000))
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
    (line,) = caplog.messages
    assert "BUFFER_FULL" in line

    scripted.reward = answer
    assert client.flush()
    assert set(sent(scripted)) == set(range(10))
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
    assert "EXPERIMENT_NOT_FOUND" in caplog.messages[0]
    assert "Dropped 300" in caplog.messages[1]


def test_closing_flushes(connect, scripted):
    client = connect(scripted.address)
    client.report_later("e~id", 0.5)
    client.close()
    assert sent(scripted) == [0.5]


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
    assert sorted(sent(scripted)) == [1, 2]
