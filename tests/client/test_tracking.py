"""Events that name no experiment, sent at once and through the buffer."""

import asyncio
import subprocess
import sys
from itertools import count, islice

import pytest
from redis.crc import key_slot

from banditd import (
    AsyncClient,
    Client,
    Counters,
    InvalidArgument,
    Metric,
    Outcome,
    Selection,
    TrackedReport,
    Unavailable,
)
from tests.client.conftest import PATIENT
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisCluster
from tests.support.server import Server
from tests.support.waiting import wait_for


def listen(client, name, event, units=("ann",), **settings):
    client.create(name, ["a", "b"], reward_event=event, reward_max=10_000, **settings)
    for unit in units:
        client.select(name, unit=unit)


def earned(server, name):
    return sum(sum_ for _, _, sum_ in server.api.totals(name).values())


def test_an_event_reaches_all_that_listen_and_each_id_counts_once(connect, server, name):
    client, other = connect(server.address), f"{name}-other"
    listen(client, name, name, [7])
    client.create(other, ["a", "b"], metrics=[Metric("bought", event=name)])
    client.select(other, unit=7)

    assert client.track(7, name, 83.25, event_id=1) == [
        TrackedReport(name, "", Outcome.RECORDED, "a"),
        TrackedReport(other, "bought", Outcome.RECORDED, "a"),
    ]
    assert {one.outcome for one in client.track("7", name, 5, event_id="1")} == {"duplicate"}
    client.track(7, name)
    client.track(7, name)
    assert client.track("stranger", name) == client.track(7, "nothing listens") == []
    assert earned(server, name) == 85.25
    assert client.audit(other).arms[0].metrics[0].mean == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, "sale"), "unit must be a string, an integer or a UUID, not NoneType"),
        (("", "sale"), r"unit is empty\.$"),
        (("ann", None), "event must be a string"),
        (("ann", "sale", "3"), "value must be a number"),
    ],
)
def test_a_bad_argument_is_named(connect, scripted, arguments, message):
    client = connect(scripted.address)
    for call in (client.track, client.track_later):
        with pytest.raises(InvalidArgument, match=message):
            call(*arguments)


@pytest.mark.parametrize("method", ["track", "track_later"])
def test_an_event_whose_answer_is_lost_counts_once(connect, server, name, method, caplog):
    listen(connect(server.address), name, name)
    with Proxy(int(server.address.rpartition(":")[2])) as proxy:
        client = connect([proxy.host_port, server.address])
        proxy.fault, proxy.trigger = "drop", name.encode()
        for _ in range(2):  # one of which begins with the proxy
            getattr(client, method)("ann", name, 3)
            assert client.flush(timeout=PATIENT)
    assert proxy.faults
    assert (earned(server, name), caplog.messages) == (6, [])


@pytest.mark.parametrize("is_many", [False, True])
def test_a_buffered_purchase_does_not_count_for_the_page_that_thanks_for_it(
    connect, server, name, is_many
):
    client, buyers = connect(server.address), list(map(str, range(20)))
    listen(client, name, name, buyers)
    listen(client, thanks := f"{name}-thanks", name, [])
    for buyer in buyers:
        client.track_later(buyer, name)
        if is_many:
            client.select_many([Selection(thanks, unit=buyer)])
        else:
            client.select(thanks, unit=buyer)
    assert client.flush(timeout=PATIENT)
    assert (earned(server, name), earned(server, thanks)) == (20, 0)


def test_buffered_events_are_counted_and_only_a_refusal_is_logged(connect, server, name, caplog):
    client = connect(server.address)
    listen(client, name, name, ["ann", "bot"])
    client.cancel(experiment=name, unit="bot")
    for unit in ("ann", "ann", "bot", "stranger"):
        client.track_later(unit, name, 2, event_id="order")
    client.track_later("ann", "nothing listens")
    assert client.flush(timeout=PATIENT)
    assert client.counters == Counters(rewards_sent=5, rewards_duplicate=1)
    assert (earned(server, name), caplog.messages) == (2, [])

    client.track_later("ann", name, float("nan"))
    for _ in range(1000):
        client.track_later("ann", name)
    assert client.flush(timeout=PATIENT)
    assert client.counters == Counters(rewards_sent=1004, rewards_duplicate=1, rewards_dropped=2)
    wait_for(lambda: len(caplog.messages) == 2)
    assert "TOO_MANY_REPORTS" in caplog.messages[1]
    assert client.track("ann", name) == [
        TrackedReport(name, "", Outcome.UNKNOWN, "", "TOO_MANY_REPORTS")
    ]


def test_a_buffered_event_outlasts_an_outage_and_credits_no_later_decision(connect, server, name):
    direct = connect(server.address)
    listen(direct, name, name)
    with Proxy(int(server.address.rpartition(":")[2])) as proxy:
        proxy.bars = lambda _: True
        client = connect(proxy.host_port)
        client.track_later("ann", name, 1)
        client.track_later("bob", name, 10)
        assert not client.flush(timeout=3.1)  # a batch's deadline, and the margin of an age
        direct.select(name, unit="bob")
        proxy.bars = lambda _: False
        assert client.flush(timeout=PATIENT)
    assert (earned(server, name), client.counters.rewards_sent) == (1, 2)


def test_the_exit_sends_buffered_events_and_a_child_resends_none(server, name):
    program = """
import os, sys, banditd
client = banditd.Client(sys.argv[1], timeout=20)
client.track_later("ann", sys.argv[2], 1)
if os.fork() == 0:
    client.track_later("ann", sys.argv[2], 10)
else:
    assert os.wait()[1] == 0
"""
    with Client(server.address, timeout=PATIENT) as client:
        listen(client, name, name)
    subprocess.run([sys.executable, "-c", program, server.address, name], check=True, timeout=60)
    assert earned(server, name) == 11


def test_events_that_the_service_does_not_know_hold_up_no_reward(connect, scripted, caplog):
    """The scripted service ignores a batch's tracks, as an earlier release does."""
    client = connect(scripted.address)
    for _ in range(100):
        client.track_later("ann", "sale")
    client.report_later("e~id", 1)
    assert client.flush(timeout=PATIENT)
    assert client.counters == Counters(rewards_sent=1, rewards_dropped=100)
    wait_for(lambda: "UNIMPLEMENTED" in caplog.text)


@pytest.fixture(scope="module")
def popular(server):
    """An event that 64 rewards and metrics name, so that a full batch of it is too large."""
    with Client(server.address, timeout=PATIENT) as client:
        metrics = [Metric(f"m{n}", event="popular") for n in range(7)]
        for number in range(8):
            listen(client, f"popular-{number}", "popular", metrics=metrics)
        yield lambda: earned(server, "popular-7")
        for number in range(8):
            client.delete(f"popular-{number}")


def test_a_buffer_whose_events_reach_too_many_listeners_is_split(connect, server, popular):
    client, before = connect(server.address), popular()
    for number in range(200):
        client.track_later("stranger" if number % 10 else "ann", "popular")
    assert client.flush(timeout=PATIENT)
    assert (client.counters.rewards_sent, popular() - before) == (200, 20)


async def test_merged_events_get_their_own_answers_however_many_listen(server, popular, name):
    before, units = popular(), ["stranger" if number % 10 else "ann" for number in range(200)]
    async with AsyncClient(server.address, timeout=PATIENT) as client:
        for some in (units[:20], units):
            answers = await asyncio.gather(*(client.track(unit, "popular") for unit in some))
            assert list(map(len, answers)) == [64 * (unit == "ann") for unit in some]
    assert popular() - before == 22


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with RedisCluster(folder, cluster_require_full_coverage="no") as cluster:
        yield cluster


@pytest.fixture
def sharded(cluster, name):
    """A service, a shard to break, and three experiments. The first is on that shard. The second
    listens to the same event, which is `name`, and the third to an event of its own name."""
    sound = cluster.primary_of(key_slot(b"@"))
    broken = next(node for node in cluster.nodes if node is not sound)

    def names_on(node):
        names = (f"{name}-{n}" for n in count())
        return (each for each in names if cluster.primary_of(key_slot(each.encode())) is node)

    down, (beside, apart) = next(names_on(broken)), islice(names_on(sound), 2)
    with Server(cluster.url) as server, Client(server.address, timeout=PATIENT) as client:
        for each, event in [(down, name), (beside, name), (apart, apart)]:
            listen(client, each, event)
        yield server, broken.client, (down, beside, apart)


def test_a_listener_that_is_down_holds_up_nothing_else(connect, sharded, name):
    server, shard, (down, beside, apart) = sharded
    client = connect(server.address, buffer_size=500)
    shard.config_set("min-replicas-to-write", 1)
    try:
        with pytest.raises(Unavailable):
            client.track("ann", name, event_id="first")
        for _ in range(500):
            client.track_later("ann", name)
        wait_for(lambda: earned(server, beside) == 501)
        # The buffer is full, so each takes the place of one that has failed.
        client.track_later("ann", apart)
        client.report_unit_later(apart, "ann", 10)
        wait_for(lambda: client.counters.rewards_sent == 2)
    finally:
        shard.config_set("min-replicas-to-write", 0)
    assert client.flush(timeout=PATIENT)
    client.track("ann", name, event_id="first")
    dropped = client.counters.rewards_dropped
    assert dropped in (1, 2)  # the first of the two may have been sent before the second came
    assert [earned(server, each) for each in (down, beside, apart)] == [501 - dropped, 501, 11]


def test_an_event_passes_the_backlog_of_one_whose_listener_hangs(sharded, name):
    server, shard, (down, beside, apart) = sharded
    with Client(server.address) as client:
        shard.client_pause(60_000, all=False)
        try:
            for _ in range(900):
                client.track_later("ann", name)
            client.track_later("ann", apart)
            wait_for(lambda: client.counters.rewards_sent == 1)
        finally:
            shard.client_unpause()
        assert client.flush(timeout=PATIENT)
    assert [earned(server, each) for each in (down, beside, apart)] == [900, 900, 1]
