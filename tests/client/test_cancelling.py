"""Decisions whose answers the client gave up on."""

import asyncio
from functools import partial

import pytest

from banditd import AsyncClient, Client, DeadlineExceeded, Overloaded, Reason, Selection
from banditd.v1 import banditd_pb2 as pb
from tests.client.conftest import PATIENT, frozen
from tests.client.scripted import refuse
from tests.faults.slow_redis import slow_spell
from tests.support.proxy import Proxy
from tests.support.server import Server
from tests.support.waiting import wait_for


def cancelled_rounds(api, name):
    return sorted(event.cancel.round for event in api.export(name) if event.HasField("cancel"))


@pytest.fixture(scope="module")
def proxied(shared_redis):
    with Proxy(shared_redis.port) as proxy, Server(f"redis://{proxy.host_port}") as server:
        yield server, proxy


@pytest.fixture
def slow(proxied, shared_redis, name):
    """A service, and a function that holds its next answers from Redis, or lets them go."""
    server, proxy = proxied
    server.api.create(name)
    server.api.get(name)

    def hold(is_held):
        proxy.fault, proxy.trigger = "hold" if is_held else None, b" 0,2 "  # of selections alone

    yield server, hold
    hold(False)


@pytest.mark.parametrize("kind", ["blocking", "asyncio"])
def test_after_a_spell_of_slow_redis_the_pulls_that_nobody_saw_are_cancelled(tmp_path, kind):
    spell = slow_spell(tmp_path, kind, seconds=2)
    assert spell.left <= 0.05 * spell.unseen
    assert spell.unseen > 0


def test_it_cancels_no_decision_that_somebody_may_have_seen(connect, slow, name):
    server, hold = slow
    bandit = connect(server.address)
    earlier = bandit.select(name, unit="ann")
    for asked in [{"unit": "ann"}, {"request_id": "mine"}, {"unit": "bob"}, {"unit": "cy"}, {}]:
        hold(True)
        with pytest.raises(DeadlineExceeded):
            bandit.select(name, timeout=0.15, **asked)
        hold(False)
        if asked.get("unit") == "bob":
            seen_elsewhere = server.api.select(name, unit="bob")
    assert bandit.flush()
    rounds = server.api.export(name)[-1].totals.rounds
    kept = {earlier.round, seen_elsewhere.round, bandit.select(name, request_id="mine").round}
    assert cancelled_rounds(server.api, name) == sorted(set(range(1, rounds + 1)) - kept)
    assert bandit.select(name, unit="cy").reason is Reason.POLICY


def test_a_decision_that_is_made_after_it_gave_up_is_cancelled(connect, redis, own_server, name):
    own_server.api.create(name)
    bandit = connect(own_server.address)
    bandit.select(name)

    def made_late():
        """On a busy machine, the service may drop the batch instead."""
        with frozen(redis.process):
            results = bandit.select_many([name, Selection(name, unit="ann")], timeout=0.3)
        assert {type(each) for each in results} == {DeadlineExceeded}
        return own_server.api.export(name)[-1].totals.rounds > 1

    wait_for(made_late)
    wait_for(lambda: own_server.api.audit(name).rounds == 1, "the cancels")
    assert cancelled_rounds(own_server.api, name)[:2] == [2, 3]


async def test_of_merged_calls_only_those_that_gave_up_are_cancelled(slow, name):
    server, hold = slow
    async with AsyncClient(server.address, timeout=PATIENT) as bandit:
        await bandit.get(name)
        hold(True)
        hasty = [bandit.select(name, unit=unit, timeout=0.5) for unit in (None, "ann", "bob")]
        calls = [*hasty, bandit.select(name, unit="bob"), bandit.select(name), bandit.select(name)]
        *gave_up, same_unit, patient, dropped = map(asyncio.create_task, calls)
        await asyncio.wait(gave_up)
        dropped.cancel()
        hold(False)
        assert [(await each).round for each in (same_unit, patient)] == [3, 4]
        assert {type(each.exception()) for each in gave_up} == {DeadlineExceeded}
    assert cancelled_rounds(server.api, name) == [1, 2, 5]


@pytest.mark.parametrize("closes_first", [False, True])
@pytest.mark.parametrize("is_merged", [False, True])
async def test_the_selections_of_cancelled_tasks_are_cancelled(
    slow, shared_redis, name, is_merged, closes_first
):
    server, hold = slow
    async with AsyncClient(server.address, timeout=PATIENT) as bandit:
        await bandit.get(name)
        hold(True)
        if is_merged:
            calls = [bandit.select(name, unit=unit) for unit in ("ann", "ann", None)]
        else:
            calls = [bandit.select_many([name] * 2)]
        tasks = list(map(asyncio.create_task, calls))
        rounds = partial(shared_redis.client.hget, f"banditd:{{{name}}}:meta", "rounds")
        await asyncio.to_thread(wait_for, lambda: rounds() == "2")
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        hold(False)
        if not closes_first:
            await asyncio.to_thread(wait_for, lambda: server.api.audit(name).rounds == 0)
    assert cancelled_rounds(server.api, name) == [1, 2]


def test_cancels_go_one_full_batch_at_a_time_and_outlast_an_outage(scripted):
    def sent():
        return [
            len(each.cancels) for each in scripted.requests if isinstance(each, pb.BatchRequest)
        ]

    def give_up(_):
        with pytest.raises(DeadlineExceeded):
            bandit.select("e")

    scripted.select = refuse("DEADLINE_EXCEEDED", "")
    scripted.cancel = scripted.hang
    with Client(scripted.address, timeout=PATIENT) as bandit:
        give_up(0)
        wait_for(sent, "the first cancel")
        list(map(give_up, range(450)))
        assert len(sent()) < 5  # one, unless it timed out and was sent again
        cancelled, answers = set(), iter([refuse("RESOURCE_EXHAUSTED", "OVERLOADED")] * 10)
        scripted.cancel = lambda one: (
            next(answers, lambda _: cancelled.add(one.request_id))(one) or {}
        )
        scripted.released.set()
        asked = {
            each.request_id for each in scripted.requests if isinstance(each, pb.SelectArmRequest)
        }
        wait_for(lambda: len(cancelled) >= 450, "the cancels")
        assert cancelled <= asked
    assert max(sent()) == 200
    assert len(sent()) < 10


def test_a_call_that_was_plainly_refused_is_not_cancelled(connect, redis, own_server, name):
    own_server.api.create(name)
    bandit = connect(own_server.address)
    redis.set_full(True)
    with pytest.raises(Overloaded):
        bandit.select(name)
    redis.set_full(False)
    assert bandit.flush()
    assert not redis.client.hexists(f"banditd:{{{name}}}:meta", "withdrawn")


def test_a_unit_keeps_its_arm_while_redis_is_full(connect, redis, own_server, name):
    own_server.api.create(name)
    bandit = connect(own_server.address)
    first = bandit.select(name, unit="ann")
    redis.set_full(True)
    assert bandit.select(name, unit="ann").id == first.id
    redis.set_full(False)
    assert not own_server.api.cancel(name, unit="ann", if_given_once=True)
