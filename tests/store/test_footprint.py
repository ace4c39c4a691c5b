"""What an experiment keeps in Redis, and for how long."""

import random
from itertools import combinations

import pytest

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.history import UNMATCHED
from tests.support.api import responses
from tests.support.server import verified
from tests.support.waiting import wait_for


@pytest.fixture
def api(redis_server):
    return redis_server.api


@pytest.fixture
def key(name):
    return lambda part: f"suite:{{{name}}}:{part}"


def test_units_and_request_ids_are_stored_only_as_keyed_hashes(api, shared_redis, name, key):
    fields = []
    for _ in range(2):
        api.create(name)
        api.select(name, unit="alice@example.com", request_id="alice's request")
        stored = [shared_redis.client.hgetall(key(part)) for part in ("units", "requests")]
        assert "alice" not in str([stored, shared_redis.client.xrange(key("log"))])
        fields.append(set(stored[0]) - {"-"})
        api.call("DeleteExperiment", name=name)
    assert len(fields[0]) == 1
    assert fields[0] != fields[1]


def test_deleting_frees_every_key(api, shared_redis, name, key):
    api.create(name)
    api.report(name, api.select(name, unit="u", request_id="r"), 1)
    assert shared_redis.client.keys(key("*"))
    api.call("DeleteExperiment", name=name)
    assert shared_redis.client.keys(key("*")) == []
    wait_for(lambda: shared_redis.client.zscore("suite:{@}:names", name) is None, "unlisting")


def test_old_state_is_freed_under_steady_traffic_and_all_of_it_when_idle(
    api, shared_redis, name, key
):
    client, second = shared_redis.client, {"seconds": 1}
    api.create(name, reward_window=second, unit_ttl=second, log_retention=second)
    rounds = 0

    def old_traffic_is_gone():
        nonlocal rounds
        selects = [{"experiment": name, "unit": str(rounds + i)} for i in range(100)]
        decisions = responses(api.call("Batch", selects=selects).selects)
        api.report_many(name, [(decision, 1) for decision in decisions])
        rounds += len(decisions)
        trimmed = int(client.hget(key("meta"), "log_start").split()[1].partition("-")[0])
        return max(client.hlen(key("units")), rounds - trimmed) < rounds / 2

    wait_for(old_traffic_is_gone, "most of the log and the units to go while traffic flows")

    def emptied():
        return (client.hlen(key("units")), client.xlen(key("log"))) == (1, 0)

    wait_for(emptied, "units and the log to go")
    wait_for(lambda: client.hlen(key("rewarded")) <= 2, "reward marks to go")
    assert client.llen(key("checkpoints")) == 1
    assert api.audit(name).rounds == rounds


def test_old_request_ids_are_swept(api, shared_redis, name, key):
    api.create(name, reward_window={"seconds": 1}, log_retention={})
    old = {f"old-{index}": "1000 - 1 r" for index in range(2500)}
    shared_redis.client.hset(key("requests"), mapping=old)
    first = api.select(name, request_id="fresh")
    wait_for(lambda: shared_redis.client.hlen(key("requests")) == 2, "the sweep")
    assert api.select(name, request_id="fresh") == first


def test_history_is_merged_to_a_bounded_size_without_changing_the_audit(
    api, shared_redis, name, key
):
    chance, client = random.Random(1), shared_redis.client
    api.create(name, map(str, range(300)), uniform_share=0.3, reward_window={"seconds": 3600})
    decisions = []
    for _ in range(130):
        decisions += api.select_many(name, 20)
        end_bucket(client, name)
    api.report_many(name, [(decision, chance.random()) for decision in decisions[::2]])
    before = api.audit(name)
    api.update(name, control="1")  # any change makes upkeep due

    wait_for(lambda: client.zcard(key("buckets")) == 97, "merging")
    wait_for(lambda: not client.hexists(key("meta"), "merging"), "the last merge")
    after = api.audit(name, include_timeline=True)
    assert (after.arms, after.regret) == (before.arms, before.regret)
    assert after.timeline[-1].rounds == 2600
    receipts = api.report_many(name, [(decision, 1) for decision in decisions[1::2]])
    assert {receipt.outcome for receipt in receipts} == {pb.OUTCOME_RECORDED}
    cells = [value.split() for value in client.hvals(key("cells"))]
    assert all(pulls == observations for pulls, observations, *_ in cells)
    assert sum(int(pulls) for pulls, *_ in cells) == 2600


def test_settled_periods_are_folded_and_merged_without_changing_the_lift(
    api, shared_redis, name, key
):
    chance, client = random.Random(1), shared_redis.client
    api.create(name, "abc", uniform_share=0.5, reward_window={"seconds": 3600})
    for _ in range(130):
        decisions = api.select_many(name, 100)
        api.report_many(name, [(d, chance.random() * (d.arm != "a" or 0.8)) for d in decisions])
        end_bucket(client, name)
    spread_over_hours(client, key("buckets"))
    before = api.audit(name)
    api.update(name, log_retention={})  # any change makes upkeep due

    wait_for(lambda: client.zcard(key("buckets")) == 97, "merging")
    after = api.audit(name)
    assert after.winner == before.winner
    for ours, theirs in zip(after.arms[1:], before.arms[1:], strict=True):
        assert ours.lift.lower == pytest.approx(theirs.lift.lower, rel=1e-9)
        assert 0 < ours.lift.lower < 0.25 < ours.lift.upper

    api.update(name, arms=[{"name": "b", "payload": "new"}])
    assert [arm.HasField("lift") for arm in api.audit(name).arms] == [False, False, True]


def test_exclusions_metrics_and_cancels_outlast_folding_and_merging(
    redis_server, api, shared_redis, name, key
):
    chance, client = random.Random(1), shared_redis.client
    api.create(
        name, "abc", uniform_share=0.5, reward_window={"seconds": 3600}, metrics=[{"name": "m"}]
    )
    for bucket in range(130):
        if bucket == 5:
            api.update(name, metrics=[{"name": "later"}])
        decisions = api.select_many(name, 30) + api.select_many(
            name, 30, exclude_arms=["abc"[bucket % 3]]
        )
        assert api.cancel(name, decisions.pop())
        for metric in ["", "m", "later"][: 2 + (bucket >= 5)]:
            api.report_many(name, [(d, chance.random()) for d in decisions], metric=metric)
        end_bucket(client, name)
    spread_over_hours(client, key("buckets"))

    def figures():
        arms = api.audit(name).arms
        measures = [each for arm in arms for each in (arm, *arm.metrics)]
        return [(m.observations, m.mean, m.lift.estimate, m.lift.lower) for m in measures]

    before = figures()
    api.update(name, log_retention={"seconds": 600})  # any change makes upkeep due
    wait_for(lambda: client.zcard(key("buckets")) == 97, "merging")
    wait_for(lambda: not client.hexists(key("meta"), "merging"), "the last merge")
    assert figures() == [pytest.approx(each, rel=1e-9) for each in before]
    assert len({field.split()[0] for field in client.hkeys(key("cells"))}) == 97
    assert verified(redis_server, name)["cancelled"] == 130


def test_reports_are_freed_with_their_window_and_a_trimmed_log_still_verifies(
    redis_server, api, shared_redis, name, key
):
    client, second = shared_redis.client, {"seconds": 1}
    summed = {"aggregation": pb.AGGREGATION_SUM, "clip": True}
    metrics = [{"name": "m", **summed}]
    api.create(name, reward_window=second, log_retention={}, metrics=metrics, **summed)

    def all_in_time():
        decisions = api.select_many(name, 100)
        for metric in ("", "m"):
            api.report_many(name, [(each, 0.75) for each in decisions[1:]] * 2, metric=metric)
        return api.cancel(name, decisions[0]) and client.hlen(key("reports")) >= 100

    wait_for(all_in_time)
    wait_for(lambda: client.hlen(key("reports")) == 1, "the reports to go")
    wait_for(
        lambda: not any("c" in field for field in client.hkeys(key("rewarded"))), "marks to go"
    )
    wait_for(lambda: client.xlen(key("log")) == 0, "the log to go")
    checkpoint = api.export(name)[0].checkpoint
    assert all(arm.clipped == arm.metrics[0].clipped > 0 for arm in checkpoint.arms)
    api.select_many(name, 10)
    assert verified(redis_server, name)["recomputed"] == 10


def test_a_cancelled_unit_stays_forgotten_after_its_log_has_gone(api, shared_redis, name, key):
    api.create(name, reward_window={"seconds": 1}, log_retention={})
    wait_for(lambda: api.cancel(name, api.select(name, unit="ann")))
    api.select_many(name, 100)
    wait_for(lambda: shared_redis.client.xlen(key("log")) == 0, "the log to go")
    assert api.select(name, unit="ann").reason == pb.REASON_POLICY


def test_a_group_passes_to_other_exclusions_only_after_an_hour(api, shared_redis, name, key):
    def kinds():
        return {int(field.split()[2]) for field in shared_redis.client.hkeys(key("cells"))}

    api.create(name, "abc")
    now_ms = shared_redis.client.time()[0] * 1000
    for excluded, minutes_ago in ("a", 59), ("b", 61):
        leases = {f"group:{group}": f"{now_ms - minutes_ago * 60_000} 7" for group in range(2, 128)}
        shared_redis.client.hset(key("meta"), mapping=leases)
        api.select(name, exclude_arms=[excluded])
        assert (max(kinds()) // 2 == UNMATCHED) == (minutes_ago < 60)


def test_many_sets_of_exclusions_are_told_apart_until_the_cells_are_many(
    api, shared_redis, name, key
):
    def groups_of(sets):
        shared_redis.client.hset(key("meta"), "bucket_end", 0)
        first = api.select(name).round
        for excluded in sets:
            api.select(name, exclude_arms=excluded)
        cells = shared_redis.client.hscan_iter(key("cells"), f"{first} *", 10_000)
        return {int(field.split()[2]) // 2 for field, _ in cells} - {0}

    api.create(name, "abcdefghij")
    assert len(groups_of(combinations("abcdefghij", 2)) - {UNMATCHED}) == 45
    filler = {f"0 {arm} 0": "0 0 0 0" for arm in range(200_000)}
    shared_redis.client.hset(key("cells"), mapping=filler)
    groups = groups_of(combinations("abcdefghij", 3))
    assert UNMATCHED in groups
    assert len(groups) <= 5
    api.call("DeleteExperiment", name=name)


def end_bucket(client, name):
    """As if its time were up. Upkeep waits for the next change, so as not to race with this."""
    client.hset(f"suite:{{{name}}}:meta", "bucket_end", 0)
    client.zadd("suite:{@}:due", {name: "+inf"})


def spread_over_hours(client, key):
    """As if each bucket had filled one of the hours until two hours ago."""
    _, *buckets = client.zrange(key, 0, -1)
    start_ms = (client.time()[0] - (len(buckets) + 2) * 3600) * 1000
    moved = {}
    for place, bucket in enumerate(buckets):
        first_round, hour_ms = bucket.split()[0], start_ms + place * 3_600_000
        moved[f"{first_round} {hour_ms} {hour_ms + 3_600_000} 0"] = first_round
    client.pipeline().zrem(key, *buckets).zadd(key, moved).execute()


def test_nothing_is_stored_for_those_who_are_not_enrolled(api, shared_redis, name, key):
    def stored():
        return [shared_redis.client.dump(key(part)) for part in ("units", "requests", "log")]

    api.create(name, traffic_share=0, reward_event=name)
    before = stored()
    selects = [{"experiment": name, "unit": unit} for unit in ("", "ann", "null")]
    responses(api.call("Batch", selects=selects, request_id="batch").selects)
    api.select(name, unit="ann", request_id="own")
    api.select(name, unit="ann", lookup_only=True, request_id="lookup")
    api.track("ann", name, event_id="order")
    assert stored() == before


def test_links_last_as_long_as_their_persons_decision_and_then_are_freed(site):
    api, units = site.api, "banditd:{x}:units"
    site.create("x", unit_ttl={"seconds": 10 * 3600})
    for unit, alias in ("a", "b"), ("c", "d"), ("a", "c"), ("idle", "too"):
        api.link(unit, alias)
    site.wait(8)
    api.select("x", unit="d")
    site.wait(8)
    site.upkeep()
    assert api.rounds("x", *"abcd") == [1] * 4
    assert [api.select("x", unit=each).round for each in ("idle", "too")] == [2, 3]
    site.wait(11)
    site.upkeep()
    assert site.redis.hlen(units) == 1


def test_an_erased_person_leaves_no_field_behind(api, shared_redis, name, key):
    api.create(name)
    api.select(name, unit=f"{name} a")
    for unit, alias in "ab", "cd", "ac":
        api.link(f"{name} {unit}", f"{name} {alias}", name)
    api.forget(f"{name} d")
    assert shared_redis.client.hgetall(key("units")) == {"-": "-"}
