"""Uneven splits, ramps and events on a real service, while the level of rewards moves."""

import math
import re
from collections import defaultdict

import pytest

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.history import MOST_SEGMENT_ERAS
from banditd_service.domain.limits import MAX_CHANGES_KEPT
from tests.support.api import responses
from tests.support.server import verified

LIFTS = {"phone": 0.5, "desktop": 0.0}
BY_DEVICE = {"uniform_share": 1, "segment_by": ["device"]}


def kinds(audit):
    return {pb.WarningKind.Name(each.kind).removeprefix("WARNING_KIND_") for each in audit.warnings}


def weighed(**weights):
    return [{"name": name, "weight": weight} for name, weight in weights.items()]


def reweigh(site, name, **weights):
    experiment = {"name": name, "arms": weighed(**weights)}
    site.api.call("UpdateExperiment", experiment=experiment, update_mask={"paths": ["arms.weight"]})
    site.redis.zadd("banditd:{@}:due", {name: math.inf})


class Buyers:
    """The service's draws have no seed, so purchases leave nothing to chance: each group of
    visitors buys whenever its rates have added up to one more."""

    def __init__(self):
        self._due = defaultdict(lambda: 0.5)

    def buys(self, rate, *group):
        bought, self._due[group] = divmod(self._due[group] + rate, 1)
        return bought


@pytest.fixture
def site(site):
    site.buys = Buyers().buys
    return site


def visit(site, name, device, visitors, rate, lift):
    """Those who are enrolled report whether they bought."""
    request = {"experiment": name, "context": {"device": device}}
    selects = [request | {"unit": each} for each in site.newcomers(visitors)]
    made = [
        each for each in responses(site.api.call("Batch", selects=selects).selects) if each.round
    ]
    bought = (
        site.buys(rate * (1 + lift * (each.arm == "b")), name, device, each.arm) for each in made
    )
    if made:
        site.api.report_many(name, zip(made, bought, strict=True))


def covers(estimate, truth):
    return estimate.lower < truth < estimate.upper


def test_lifts_stay_right_from_90_10_to_10_90_under_a_swing_and_a_trend(site):
    for name in "differs", "equal":
        site.create(name, weighed(a=9, b=1), reward_window={"seconds": 3600}, **BY_DEVICE)
    for step in range(108):  # of 40 minutes, so that a change falls within an hour
        for name in site.names if step in (37, 73) else ():
            reweigh(site, name, a=1, b=1 if step == 37 else 9)
        rate = 0.3 * 0.4 ** (step / 108) * (1 + 0.4 * math.sin(2 * math.pi * site.day))
        for device, lift in LIFTS.items():
            visit(site, "differs", device, 150, rate, lift)
            visit(site, "equal", device, 150, rate, 0)
        site.wait(2 / 3)
        if step % 9 == 8:
            assert site.api.audit("equal").winner == ""
    site.upkeep()

    for name, lifts in ("differs", LIFTS), ("equal", dict.fromkeys(LIFTS, 0)):
        audit, truth = site.api.audit(name), sum(lifts.values()) / 2
        control, arm = audit.arms
        assert covers(arm.lift, truth)
        assert arm.mean / control.mean - 1 < arm.lift.lower  # which is what pooling gives
        assert (audit.winner, kinds(audit)) == ("b" if truth else "", {"DRIFT"})
        for segment in audit.segments:
            assert covers(segment.arms[1].lift, lifts[segment.value])
            assert segment.arms[1].lift.upper - segment.arms[1].lift.lower < 0.7
    assert verified(site.server, "differs")["decisions"] == 108 * 300


def test_no_comparison_pools_a_moment_before_a_change_with_the_moment_after(site):
    site.create("test", weighed(a=9, b=1), **BY_DEVICE)
    for turn in range(3 * MOST_SEGMENT_ERAS - 2):
        visit(site, "test", "phone", 200, 0.1 if turn % 2 else 0.8, 0)
        reweigh(site, "test", a=1, b=1 / 9 if turn % 2 else 9)
    audit = site.api.audit("test")
    assert audit.winner == ""
    for arm in audit.arms[1], audit.segments[0].arms[1]:
        assert -0.2 < arm.difference.lower < 0 < arm.difference.upper < 0.2
    assert site.redis.hlen("banditd:{test}:value_cells") <= 1 + 2 * MOST_SEGMENT_ERAS


def test_what_is_kept_of_changes_of_weight_is_bounded(site):
    site.create("test", weighed(a=2, b=1, c=1), uniform_share=1)
    site.api.call("RetireArm", name="test", arm="c")
    reweigh(site, "test", a=3)  # before any decision
    site.api.select("test")
    reweigh(site, "test", a=6, b=2, c=5)  # which leaves the chances as they were
    assert not site.redis.hexists("banditd:{test}:meta", "era_ends")
    for turn in range(MAX_CHANGES_KEPT + 2):
        site.api.select("test")
        reweigh(site, "test", a=1 + turn % 2)
    assert len(site.redis.hget("banditd:{test}:meta", "era_ends").split()) == MAX_CHANGES_KEPT
    visit(site, "test", "", 4000, 0.2, 1)
    assert site.api.audit("test").winner == "b"


def test_a_ramp_and_a_stop_leave_the_lift_right_and_raise_no_warning(site):
    site.create("test", uniform_share=1, traffic_share=0.05)
    ramps = {75: 0.5, 84: 0}
    for hour in range(120):
        if hour in ramps:
            site.api.update("test", traffic_share=ramps[hour])
        people, rate = site.newcomers(400), 0.2 * (1 + 0.4 * math.sin(2 * math.pi * site.day))
        for person, made in zip(people, site.select("test", people), strict=True):
            own_rate = rate * (1 + 0.2 * (made.arm == "b"))
            site.report("test", person, site.buys(own_rate, made.arm, made.reason))
        site.send_reports()
        site.wait(1)
        if hour == 77:
            ramped = site.api.audit("test", confidence=0.9999)
    audit = site.api.audit("test", confidence=0.9999)
    assert audit.arms[1].lift.estimate == pytest.approx(0.2, abs=0.05)
    assert kinds(audit) <= {"DRIFT"}
    assert audit.verdict.startswith("Raise the traffic share")
    assert "Enrolment is stopped" in audit.verdict
    assert audit.unmatched_reports == 120 * 400 - audit.rounds
    assert "use Track" in audit.verdict
    # Three hours after the ramp, 200 people enter in an hour and no longer 20.
    number, unit = re.search(r"about (\d+) (hour|day)s at this pace", ramped.verdict).groups()
    hours = int(number) * {"hour": 1, "day": 24}[unit]
    assert hours == pytest.approx(ramped.decisions_needed / 200, rel=0.4)


def test_purchases_from_before_a_ramp_raise_no_warning_after_it(site):
    site.create("test", traffic_share=0.02)
    site.select("test", buyers := site.newcomers(3000))
    site.api.update("test", traffic_share=1)
    for buyer in buyers:
        site.report("test", buyer)
    site.send_reports()
    audit = site.api.audit("test")
    assert (audit.unmatched_reports, kinds(audit)) == (3000 - audit.rounds, set())


def test_no_figure_that_compares_arms_pools_a_good_day_with_a_bad_one(site):
    site.create("test", weighed(a=9, b=1), uniform_share=1)
    for rate in 0.3, 0.15:
        reweigh(site, "test", a=9 if rate == 0.3 else 1)
        for _ in range(4):
            visit(site, "test", "", 5000, rate, 0.2)
            site.wait(6)
    site.wait(24)
    audit = site.api.audit("test")
    assert audit.arms[0].mean > audit.arms[1].mean  # a total, which does pool
    assert [arm.estimate for arm in audit.arms] == pytest.approx([0.15, 0.18], abs=0.002)
    assert audit.arms[0].gap == pytest.approx(0.03, abs=0.002)
    assert audit.regret.estimate == pytest.approx(10_000 * 0.03, rel=0.1)
    assert abs(audit.gain.estimate) < 20
    assert "20,000 decisions since the weights last changed" in audit.bounds.note


def test_an_arm_that_was_just_added_is_not_blamed_for_having_no_traffic(site):
    site.create("test", weighed(a=2, b=1), uniform_share=1)
    visit(site, "test", "", 3000, 0.1, 0)
    site.api.call("AddArm", name="test", arm={"name": "new"})
    assert "Retire" not in site.api.audit("test").verdict


def test_wrong_ids_are_found_during_a_ramp(site):
    site.create("test", traffic_share=0)
    site.api.update("test", traffic_share=0.2)
    site.select("test", site.newcomers(1000))
    for account in range(19):
        site.report("test", f"account-{account}")
    site.send_reports()
    assert "matched no decision" not in site.api.audit("test").verdict
    for account in range(200):
        site.report("test", f"account-{account}")
    site.send_reports()
    audit = site.api.audit("test")
    assert (audit.unmatched_reports, kinds(audit)) == (219, {"UNKNOWN_UNITS"})
    assert "link them at login" in audit.verdict


def test_missing_ids_are_warned_of_before_any_decision_and_hold_no_winner_back(site):
    site.create("test", uniform_share=1)
    site.select("test", ["undefined"] * 30)
    audit = site.api.audit("test")
    assert (audit.rounds, kinds(audit)) == (0, {"MISSING_IDS"})
    assert "30 selections" in audit.warnings[0].message
    assert audit.verdict.startswith("Give each visitor an id")
    visit(site, "test", "", 2000, 0.2, 1)
    audit = site.api.audit("test")
    assert (audit.winner, kinds(audit)) == ("b", {"MISSING_IDS"})


def test_an_event_that_never_comes_is_named(site):
    site.create("test", reward_event="purchase")
    site.select("test", site.newcomers(1000))
    site.wait(25)
    audit = site.api.audit("test")
    assert "NO_REWARDS" in kinds(audit)
    assert "'purchase'" in audit.verdict
    assert "linked" in audit.verdict


def test_whether_an_event_happened_is_judged_just_as_a_plain_conversion_is(site):
    site.create("test", uniform_share=1, reward_event="purchase", metrics=[{"name": "plain"}])
    site.create("plain", uniform_share=1)
    winners, rates = [], {"a": 0.05, "b": 0.3}
    for _ in range(12):
        people, tracks = site.newcomers(1000), []
        made = (site.select(name, people) for name in site.names)
        for person, own, other in zip(people, *made, strict=True):
            if site.buys(rates[own.arm], "test", own.arm):
                tracks += [{"unit": person, "event": "purchase", "value": 83.2}] * 2
                site.report("test", person, metric="plain")
            if site.buys(rates[other.arm], "plain", other.arm):
                site.report("plain", person)
        site.api.call("Batch", tracks=tracks)
        site.send_reports()
        site.wait(3)
        audits = site.audits()
        winners.append([audits[name].winner for name in site.names])
    assert {tuple(each) for each in winners} == {("", ""), ("b", "b")}
    arm = audits["test"].arms[1]
    assert arm.lift.estimate == pytest.approx(arm.metrics[0].lift.estimate)
    assert (arm.clipped, "range" in audits["test"].verdict) == (0, False)
