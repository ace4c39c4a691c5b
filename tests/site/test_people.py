"""Visitors who log in, change device, have no id or ask to be erased, and an order service that
knows of no experiment."""

import re

import pytest

from banditd import Client, Metric
from banditd.v1 import banditd_pb2 as pb
from banditd_service.store.ids import Signer
from tests.support.api import responses
from tests.support.server import banditd, verified

RATES = {"a": 0.3, "b": 0.39}
TRUE_LIFT = 0.3


@pytest.fixture
def client(site):
    with Client(site.server.address, timeout=30) as client:
        yield client


def warnings_of(audit):
    return {
        each.kind: each for each in audit.warnings if each.kind != pb.WARNING_KIND_POLICY_ADVICE
    }


def purchases_in(site, name):
    return sum(total for _, _, total in site.api.totals(name).values())


def first_ids(site, accounts):
    """What each is known by on arrival: for 60% that is a cookie."""
    return [f"cookie of {each}" if site.rng.random() < 0.6 else each for each in accounts]


def log_in(site, accounts, ids):
    site.link([pair for pair in zip(accounts, ids, strict=True) if len(set(pair)) == 2])


def orders_of(accounts):
    return [{"unit": each, "event": "order", "event_id": f"order of {each}"} for each in accounts]


@pytest.mark.parametrize("is_linked", [True, False])
def test_purchases_by_account_count_with_a_link_and_are_missed_aloud_without(site, is_linked):
    site.create("shop")
    accounts = site.newcomers(2000)
    ids = first_ids(site, accounts)
    site.select("shop", ids)
    buyers, their_ids = accounts[::4], ids[::4]
    if is_linked:
        log_in(site, buyers, their_ids)
    for buyer in buyers:
        site.report("shop", buyer)
    site.wait(1)

    missed, audit = 0 if is_linked else len({*buyers} - {*their_ids}), site.api.audit("shop")
    assert is_linked or missed == pytest.approx(300, abs=30)
    assert (purchases_in(site, "shop"), audit.unmatched_reports) == (500 - missed, missed)
    hints = [f"{missed} of 500", "link", "Track"]
    assert [hint in audit.verdict for hint in hints] == [not is_linked] * 3


@pytest.mark.parametrize("uniform_share", [1, 0], ids=["even split", "bandit"])
def test_people_keep_their_arm_at_login_and_on_a_second_device_and_the_lift_is_true(
    site, uniform_share
):
    site.create("shop", reward_event="order", uniform_share=uniform_share)
    earlier, strangers, purchases = {}, 0, 0
    for _ in range(24):
        accounts = site.newcomers(400)
        ids = first_ids(site, accounts)
        # Some of the last step's people see a page on their phone before they log in there.
        travellers = [each for each in earlier if site.rng.random() < 0.25]
        phones = [f"phone of {each}" for each in travellers]
        arrivals = site.rng.sample(ids + phones, len(ids + phones))
        made = dict(zip(arrivals, site.select("shop", arrivals), strict=True))
        first = {account: made[each] for account, each in zip(accounts, ids, strict=True)}
        log_in(site, accounts, ids)
        log_in(site, travellers, phones)
        kept = [*first.values(), *(earlier[each] for each in travellers)]
        again = site.select("shop", accounts + phones)
        assert [each.decision_id for each in again] == [each.decision_id for each in kept]

        buyers = [each for each, given in earlier.items() if site.rng.random() < RATES[given.arm]]
        site.track(orders_of(buyers))
        earlier, strangers, purchases = first, strangers + len(phones), purchases + len(buyers)
        site.wait(3)
    site.wait(48)

    audit = site.api.audit("shop")
    assert (audit.rounds, purchases_in(site, "shop")) == (24 * 400 + strangers, purchases)
    lift = audit.arms[1].lift
    assert 0.1 < lift.lower < TRUE_LIFT < lift.upper  # 0.1 is what it reads without links
    assert not any(each.holds_winner_back for each in audit.warnings)


def test_tracking_every_buyer_during_a_ramp_of_5_percent_raises_no_warning(site):
    site.create("shop", reward_event="order", traffic_share=0.05)
    people = site.newcomers(10_000)
    given = dict(zip(people, site.select("shop", people), strict=True))
    buyers = people[::5]
    answers = site.track(orders_of(buyers))
    site.wait(48)

    assert [[each.arm for each in answer.reports] for answer in answers] == [
        [given[each].arm] if given[each].round else [] for each in buyers
    ]
    audit = site.api.audit("shop")
    assert purchases_in(site, "shop") == sum(bool(given[each].round) for each in buyers) > 70
    assert (warnings_of(audit), audit.unmatched_reports) == ({}, 0)
    assert "matched no decision" not in audit.verdict


def test_two_orders_and_a_refund_reach_six_experiments_in_three_calls(site, client):
    refunded = Metric("refunded", event="refund")
    paid_back = Metric("paid_back", event="refund", max=500, per_reward=True)
    small_change = Metric("small_change", event="refund", max=20)
    spent = Metric("spent", event="order", max=1000)
    experiments = {  # the settings, and then what the reward and each metric should come to
        "bought": ({"reward_event": "order"}, [1]),
        "revenue": ({"reward_event": "order", "reward_max": 500}, [83.20 + 40]),
        "capped": ({"reward_event": "order", "reward_max": 100, "metrics": [refunded]}, [100, 1]),
        "returns": (
            {"reward_event": "order", "reward_max": 50, "metrics": [paid_back, small_change]},
            [50, 83.20, 20],
        ),
        "clicks": ({"metrics": [spent, refunded]}, [0, 83.20 + 40, 1]),
        "regret": (
            {"reward_event": "refund", "reward_max": 200, "metrics": [spent]},
            [83.20, 123.20],
        ),
    }
    for name, (settings, _) in experiments.items():
        client.create(name, ["a", "b"], **settings)
        assert client.select(name, unit="ann").arm == "a"

    calls = [("order", 83.20, "order-1"), ("order", 40, "order-2"), ("refund", 83.20, "order-1")]
    for outcome in ("recorded", "duplicate"):
        answers = [client.track("ann", event, value, event_id=id_) for event, value, id_ in calls]
        assert [[each.outcome for each in answer] for answer in answers] == [
            [outcome] * reports for reports in (6, 6, 5)
        ]
        for name, (_, totals) in experiments.items():
            arm = site.api.audit(name).arms[0]
            assert [each.mean for each in (arm, *arm.metrics)] == pytest.approx(totals)
    assert all(verified(site.server, name)["ok"] for name in experiments)


def test_a_traffic_share_of_5_percent_launches_to_5_percent(site):
    site.create("shop", traffic_share=0.05, uniform_share=1)
    given = site.select("shop", site.newcomers(10_000))
    left_out = [each.arm for each in given if each.reason == pb.REASON_NOT_ENROLLED]
    assert set(left_out) == {"a"}
    assert site.api.audit("shop").rounds == 10_000 - len(left_out) == pytest.approx(500, abs=70)
    assert sum(each.arm == "b" for each in given) == pytest.approx(250, abs=50)


@pytest.mark.parametrize("command", ["create", "update"])
def test_the_help_of_each_share_points_to_the_other(command):
    entries = re.split(r"\n {1,4}(?=--)", banditd(command, "--help").stdout)
    helps = {entry.split()[0]: re.sub(r"\s", "", entry) for entry in entries}
    assert "--traffic-share" in helps["--uniform-share"]
    assert "--uniform-share" in helps["--traffic-share"]


def test_visitors_whose_unit_is_undefined_are_not_enrolled_and_the_audit_says_so(site):
    site.create("shop")
    site.select("shop", site.newcomers(100))
    given = site.select("shop", ["undefined"] * 2000)
    assert {(each.arm, each.reason) for each in given} == {("a", pb.REASON_NOT_ENROLLED)}
    rewards = [{"experiment": "shop", "unit": "undefined", "reward": 1}] * 112
    answers = responses(site.api.call("Batch", rewards=rewards).rewards)
    answers += site.api.report_many("shop", [(each, 1) for each in given[:112]])
    assert {each.outcome for each in answers} == {pb.OUTCOME_IGNORED}

    audit = site.api.audit("shop")
    assert (audit.rounds, purchases_in(site, "shop")) == (100, 0)
    assert "2,000" in warnings_of(audit)[pb.WARNING_KIND_MISSING_IDS].message


def everything_in(redis):
    readers = {
        "string": redis.get,
        "hash": redis.hgetall,
        "set": redis.smembers,
        "list": lambda key: redis.lrange(key, 0, -1),
        "zset": lambda key: redis.zrange(key, 0, -1),
        "stream": redis.xrange,
    }
    return repr({key: readers[redis.type(key)](key) for key in redis.scan_iter()})


def test_nothing_is_left_of_an_erased_buyer_but_totals(site, client):
    names, ids = ["running", "paused", "concluded"], ["ann@example.com", "laptop-7", "phone-9"]
    for name in names:
        site.create(name, reward_event="order", reward_max=500, segment_by=["land"])
        for unit in (*ids[1:], "bob"):
            client.select(name, unit=unit, context={"land": "de"})
    client.track("phone-9", "order", 20, event_id="order-1")
    for cookie in ids[1:]:
        client.link(ids[0], alias=cookie)
    client.track(ids[0], "order", 83.20, event_id="order-2")
    client.pause("paused")
    client.conclude("concluded", "a")
    secrets = [site.redis.hget(f"banditd:{{{name}}}:meta", "secret") for name in names]
    hashes = [Signer(bytes.fromhex(secret)).digest(each) for secret in secrets for each in ids]
    before, totals = everything_in(site.redis), [site.api.totals(name) for name in names]
    assert all(each in before for each in hashes)

    assert sorted(client.forget(ids[0])) == sorted(names)

    after = everything_in(site.redis)
    assert [each for each in (*hashes, *ids) if each in after] == []
    assert [site.api.totals(name) for name in names] == totals
    for name in names:
        assert client.look_up(name, [*ids, "bob"]) == [0, 0, 0, 3]
        assert verified(site.server, name)["ok"]
    assert [client.track(each, "order", 5) for each in ids] == [[]] * 3
    assert [client.select("running", unit=each).round for each in ids] == [4, 5, 6]
