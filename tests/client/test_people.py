"""Links, erasure, look-ups, ramps and weights."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from banditd import (
    Arm,
    AsyncClient,
    Conflict,
    InvalidArgument,
    Metric,
    NotFound,
    Reason,
    Selection,
    Unavailable,
)
from banditd.v1 import banditd_pb2 as pb
from tests.client.conftest import PATIENT
from tests.support.redis_server import RedisServer
from tests.support.server import Server
from tests.support.waiting import free_port, wait_for


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """On a Redis of its own, since links and erasures reach every experiment."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as redis, Server(redis.url) as server:
        yield server


@pytest.fixture
def bandit(connect, server, name):
    client = connect(server.address, sticky_cache="1h")
    client.create(name, ["a", "b", "c"], control="c", reward_event=name, reward_max=9)
    return client


def rounds(client, name, *units):
    return [client.select(name, unit=unit, lookup_only=True).round for unit in units]


def test_a_link_gives_the_account_its_cookies_decision(bandit, name):
    decision = bandit.select(name, unit="cookie")
    assert bandit.link(42, alias="cookie", experiments=[name]) == 1
    assert bandit.link("42", alias="cookie") >= 1
    assert bandit.select(name, unit=42).id == decision.id
    assert [(one.outcome, one.arm) for one in bandit.track(42, name)] == [("recorded", "a")]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.link(None, alias="x"), "unit must be a string"),
        (lambda c: c.link("x", alias=None), "alias must be a string"),
        (lambda c: c.link("x", alias="undefined"), "means no id"),
        (lambda c: c.link("x", alias="y", experiments="one"), "experiments must be a list"),
        (lambda c: c.link("x", alias="y", experiments=[]), "or None for all"),
        (lambda c: c.link("x", alias="y", experiments=["e" * 500] * 10_000), "1 to 1,000"),
        (lambda c: c.forget(None), "unit must be a string"),
        (lambda c: c.look_up("e", "ann"), "units must be a list"),
        (lambda c: c.look_up("e", [None]), "A unit must be a string"),
        (lambda c: c.select("e", unit="x", lookup_only="yes"), "lookup_only must be True or False"),
        (lambda c: c.update("e", weights=[9, 1]), "weights must be a mapping"),
        (lambda c: c.update("e", weights={"a": None}), "A weight must be a number"),
    ],
)
def test_a_bad_argument_is_named(connect, server, call, message):
    with pytest.raises(InvalidArgument, match=message):
        call(connect(server.address))


def test_a_link_is_not_tried_while_the_service_is_known_to_be_down(connect):
    client = connect(f"127.0.0.1:{free_port()}", timeout=0.05)

    def refused(**timeout):
        with pytest.raises(Unavailable) as caught:
            client.link("ann", alias="cookie", **timeout)
        return caught.value.reason

    # One that was tried with no time at all would report that its deadline had passed.
    wait_for(lambda: refused() == refused(timeout=0) == "UNREACHABLE")


def test_a_link_outdates_what_the_cache_has_of_the_person_and_no_more(
    bandit, connect, server, name
):
    elsewhere = connect(server.address)
    for unit in ("laptop", "phone", "other"):
        bandit.select(name, unit=unit)
    bandit.link("ann", alias="phone", experiments=[name])
    assert rounds(bandit, name, "phone", "ann") == [2, 2]
    bandit.link("ann", alias="laptop", experiments=[name])
    assert rounds(bandit, name, "ann", "phone", "laptop") == [1, 1, 1]
    elsewhere.pause(name)
    assert rounds(bandit, name, "other") == [3]


@pytest.mark.parametrize("by", ["id", "unit"])
def test_a_cancel_outdates_what_the_cache_has_of_linked_ids(bandit, name, by):
    bandit.link("ann", alias="cookie", experiments=[name])
    decision = bandit.select(name, unit="cookie")
    bandit.select(name, unit="ann")
    assert bandit.cancel(decision) if by == "id" else bandit.cancel(experiment=name, unit="ann")
    assert rounds(bandit, name, "ann", "cookie") == [0, 0]


def test_an_event_that_is_buffered_at_a_login_counts_once(bandit, server, name):
    for unit in ("ann", "cookie"):
        bandit.select(name, unit=unit)
    bandit.track_later("cookie", name, 2, event_id="order")
    bandit.link("ann", alias="cookie", experiments=[name])
    bandit.track_later("ann", name, 2, event_id="order")
    assert bandit.flush(timeout=PATIENT)
    assert sum(sum_ for _, _, sum_ in server.api.totals(name).values()) == 2


def test_forgetting_keeps_what_was_buffered_and_leaves_no_id_of_the_person_cached(
    bandit, connect, server, name
):
    account, cookie = f"{name}-account", f"{name}-cookie"
    bandit.select(name, unit=cookie)
    connect(server.address).link(account, alias=cookie, experiments=[name])
    bandit.track_later(account, name, 2)
    assert bandit.forget(account) == [name]
    assert rounds(bandit, name, account, cookie) == [0, 0]
    assert bandit.forget(account) == []
    assert server.api.totals(name)["a"] == (1, 1, 2)


@pytest.mark.parametrize(("size", "width"), [(10_001, 1), (4500, 1024)], ids=["many", "long"])
def test_any_number_of_units_can_be_looked_up(bandit, name, size, width):
    units = [str(number).zfill(width) for number in range(size)]
    for unit in (units[-1], units[0]):
        bandit.select(name, unit=unit)
    assert bandit.look_up(name, iter(units)) == [2, *[0] * (size - 2), 1]
    assert bandit.look_up(name, []) == []
    with pytest.raises(NotFound):
        bandit.look_up("absent", [])


def test_a_lookup_makes_no_decision_and_may_come_from_the_cache(bandit, connect, server, name):
    nobody = bandit.select(name, unit="ann", lookup_only=True)
    assert (nobody.arm, nobody.reason, nobody.round) == ("c", Reason.NOT_ENROLLED, 0)
    assert bandit.report(nobody, 1).outcome == "ignored"
    assert not bandit.cancel(nobody)
    decision = bandit.select(name, unit="ann")
    assert (decision.reason, decision.round) == (Reason.POLICY, 1)
    (bob,) = bandit.select_many([Selection(name, unit="bob", lookup_only=True)])
    assert bob.reason is Reason.NOT_ENROLLED
    connect(server.address).pause(name)
    assert bandit.select(name, unit="ann", lookup_only=True).id == decision.id


def test_a_unit_outside_the_traffic_share_enters_as_soon_as_that_is_raised(
    bandit, connect, server, name
):
    assert bandit.create(f"{name}-0", ["a", "b"], traffic_share=0).traffic_share == 0
    assert bandit.get(name).traffic_share == 1
    assert bandit.update(name, traffic_share=0).traffic_share == 0
    assert bandit.select(name, unit="ann").reason is Reason.NOT_ENROLLED
    connect(server.address).update(name, traffic_share=1)
    assert bandit.select(name, unit="ann").reason is Reason.POLICY


async def test_an_unseen_answer_that_enrolled_nobody_is_not_cancelled(scripted):
    scripted.before = scripted.hang
    scripted.select = lambda _: pb.SelectArmResponse(arm="a", reason="REASON_NOT_ENROLLED")
    async with AsyncClient(scripted.address, timeout=PATIENT) as client:
        unseen, seen = (asyncio.create_task(client.select(each)) for each in "ef")
        await asyncio.to_thread(wait_for, lambda: scripted.requests)
        unseen.cancel()
        scripted.released.set()
        await seen
    assert len(scripted.requests) == 1


def test_weights_and_payloads_change_only_where_they_are_given(bandit, name):
    def arms(experiment):
        return [(arm.payload, arm.weight) for arm in experiment.arms]

    name = f"{name}-uneven"
    created = bandit.create(name, [Arm("a", "A", weight=3), Arm("b", "B")])
    assert arms(created) == [("A", 3), ("B", 1)]
    assert arms(bandit.update(name, weights={"a": 9})) == [("A", 9), ("B", 1)]
    assert arms(bandit.update(name, payloads={"a": "1"})) == [("1", 9), ("B", 1)]
    assert arms(bandit.update(name, payloads={"a": ""}, weights={"b": 2})) == [("", 9), ("B", 2)]
    assert arms(bandit.add_arm(name, Arm("c", weight=0.5)))[2] == ("", 0.5)
    with pytest.raises(Conflict):
        bandit.update(name, payloads={"a": "x"}, weights={"b": 5}, etag=created.etag)
    for wrong in ({"a": 0}, {"typo": 2}):
        with pytest.raises(InvalidArgument):
            bandit.update(name, payloads={"a": "x"}, weights=wrong)


def test_concurrent_updates_of_weights_and_payloads_undo_none_of_each_other(bandit, name):
    def update(arm):
        bandit.update(name, payloads={arm: arm}, weights={"bca"["abc".index(arm)]: 2})

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(update, "abc"))
    assert bandit.get(name).arms == tuple(Arm(arm, arm, weight=2) for arm in "abc")


def test_a_metric_with_an_event_is_accepted_again_as_it_was_written(bandit, name):
    name, refund = f"{name}-metrics", Metric("refund", event=name)
    created, again = (bandit.create(name, ["a", "b"], metrics=[refund]) for _ in range(2))
    assert created == again
    assert (created.metrics[0].aggregation, created.metrics[0].clip) == ("sum", True)
    guarded = Metric("refund", event=refund.event, guardrail=True)
    updated = bandit.update(name, metrics=[guarded, Metric("call", event="call")])
    assert [(m.guardrail, m.aggregation) for m in updated.metrics] == [
        (True, "sum"),
        (False, "sum"),
    ]
