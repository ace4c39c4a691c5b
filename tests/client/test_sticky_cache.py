"""Repeat selections that are answered without a call."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest
from openfeature.evaluation_context import EvaluationContext

from banditd import BanditError, Client, InvalidArgument, Reason, Selection
from banditd.openfeature import BanditdProvider
from banditd.v1 import banditd_pb2 as pb
from tests.client.conftest import PATIENT
from tests.client.scripted import refuse
from tests.support.waiting import wait_for


@pytest.fixture
def bandit(connect, server, name):
    client = connect(server.address, sticky_cache="1h")
    client.create(name, {"a": "A", "b": "B", "c": "C"}, control="c")
    return client


@pytest.fixture
def client(connect, scripted):
    return connect(scripted.address, sticky_cache=3600)


def test_a_hit_reads_as_the_services_own_answer(bandit, connect, server, name):
    first = bandit.select(name, unit=7)
    repeat = connect(server.address).select(name, unit=7)
    assert repeat == replace(first, reason=Reason.STICKY, propensity=None)
    connect(server.address).pause(name)
    assert bandit.select(name, unit="7", context={"device": "phone"}) == repeat
    assert bandit.select(name, unit=8).reason is Reason.PAUSED


@pytest.mark.parametrize("off", [{}, {"sticky_cache": 0}, {"sticky_cache": None}], ids=str)
def test_it_is_off_by_default(connect, scripted, off):
    client = connect(scripted.address, **off)
    assert [client.select("e", unit="ann").round for _ in range(2)] == [1, 2]


def test_hits_do_not_put_off_the_next_call(connect, scripted):
    client, began = connect(scripted.address, sticky_cache="200ms"), time.monotonic()
    wait_for(lambda: client.select("e", unit="ann").round == 2)
    assert time.monotonic() - began >= 0.2


def test_what_only_the_service_can_answer_goes_to_it(client, scripted):
    client.select("e", unit="ann")
    assert client.select("e", unit="ann", exclude_arms=["other"]).round == 1
    for options in ({"force_arm": "b"}, {"request_id": "mine"}, {"unit": None}, {"unit": None}):
        assert client.select("e", **{"unit": "ann"} | options).reason is Reason.POLICY
    assert client.select("other", unit="ann").reason is Reason.POLICY
    assert client.select("e", unit="ann").round == 1
    with pytest.raises(InvalidArgument):
        client.select("e", unit="ann", context="phone")


def test_a_unit_whose_arm_is_excluded_gets_a_stand_in_and_keeps_its_arm(bandit, name):
    own = bandit.select(name, unit="ann")
    assert bandit.select(name, unit="ann", exclude_arms=[own.arm]).reason is Reason.EXCLUDED
    assert bandit.select(name, unit="ann").id == own.id


def test_only_a_units_own_decision_is_kept(client, scripted):
    for reason in ("REASON_PAUSED", "REASON_CONCLUDED", "REASON_EXCLUDED", "REASON_FORCED", 99):
        scripted.select = lambda _, reason=reason: pb.SelectArmResponse(reason=reason)
        client.select("e", unit="ann")
    scripted.select = refuse("NOT_FOUND", "EXPERIMENT_NOT_FOUND")
    assert client.select("e", unit="ann", fallback="a").is_fallback
    scripted.select = lambda _: pb.SelectArmResponse(arm="own", reason="REASON_STICKY")
    assert [client.select("e", unit="ann").arm for _ in range(2)] == ["own", "own"]
    assert len(scripted.requests) == 7


def test_select_many_sends_only_the_misses(client, scripted):
    client.select("e", unit="ann")
    asked = [Selection("e", unit="ann"), Selection("e", unit="bob"), None]
    for _ in range(2):
        ann, bob, bad = client.select_many(asked)
        assert (ann.round, bob.round, type(bad)) == (1, 2, InvalidArgument)
    assert [request.unit for request in scripted.requests[1:]] == ["bob"]


CHANGES = {
    "pause": lambda c, name, d: c.pause(name),
    "conclude": lambda c, name, d: c.conclude(name, "c"),
    "retire": lambda c, name, d: c.retire_arm(name, d.arm),
    "update": lambda c, name, d: c.update(name, payloads={d.arm: "new"}),
    "delete": lambda c, name, d: c.delete(name),
    "cancel": lambda c, name, d: c.cancel(d),
    "cancel-bare-id": lambda c, name, d: c.cancel(d.id.partition("~")[2], experiment=name),
    "cancel-unit": lambda c, name, d: c.cancel(experiment=name, unit=7),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_clients_own_change_takes_effect_at_once(bandit, name, change):
    first, cached = bandit.select(name, unit=7), bandit.select(name, unit=7)
    CHANGES[change](bandit, name, first)
    assert bandit.select(name, unit=7, fallback="a") != cached


def test_a_decision_that_the_cache_shows_outlasts_the_cancel_of_another_request(bandit, name):
    unseen = bandit.select(name, unit="ann", request_id="lost")
    bandit.select(name, unit="ann")
    assert not bandit.cancel(experiment=name, request_id="lost")
    shown = bandit.select(name, unit="ann")
    assert (shown.id, bandit.report(shown, 1).outcome) == (unseen.id, "recorded")


def test_an_answer_that_a_cancel_overtook_is_not_kept(client, scripted):
    answer = scripted.select
    scripted.select = lambda request: scripted.hang() or answer(request)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(client.select, "e", unit="ann")
        try:
            wait_for(lambda: scripted.requests)
            client.cancel(experiment="e", unit="ann")
        finally:
            scripted.released.set()
    assert (slow.result().round, client.select("e", unit="ann").round) == (1, 2)


def test_it_holds_the_latest_ten_thousand_units(scripted):
    with Client(scripted.address, timeout=PATIENT, sticky_cache=timedelta(hours=1)) as client:
        client.select_many(Selection("e", unit=unit) for unit in range(10_001))
        assert [client.select("e", unit=unit).reason for unit in (1, 0)] == ["sticky", "policy"]


def test_it_answers_through_an_outage_but_not_once_closed(client, scripted):
    client.select("e", unit="ann")
    scripted.stop()
    assert client.select("e", unit="ann", fallback="a").arm == "ann"
    client.close()
    with pytest.raises(BanditError, match="closed"):
        client.select("e", unit="ann")


def test_a_forked_child_starts_with_an_empty_cache(scripted):
    program = f"""
import os, banditd
client = banditd.Client({scripted.address!r}, timeout=20, sticky_cache=60)
client.select("e", unit="ann")
if os.fork():
    os.wait()
print(client.select("e", unit="ann").round)
"""
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"2", b"1"]


def test_the_provider_takes_it(scripted):
    provider = BanditdProvider(scripted.address, timeout=PATIENT, sticky_cache="1m")
    for _ in range(2):
        assert provider.resolve_string_details("e", "", EvaluationContext("ann")).value == "ann"
    provider.shutdown()
    assert len(scripted.requests) == 1


@pytest.mark.parametrize("value", [-1, True, "soon", "5", "2d", float("nan"), float("inf"), [5]])
def test_a_bad_value_is_refused_by_name(value):
    with pytest.raises(InvalidArgument, match="sticky_cache"):
        Client(sticky_cache=value)
