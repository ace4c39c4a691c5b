"""Purchases that come days after the visit, under default settings."""

from banditd.v1 import banditd_pb2 as pb
from tests.support.server import verified


def kinds(audit):
    return {pb.WarningKind.Name(each.kind).removeprefix("WARNING_KIND_") for each in audit.warnings}


def shoppers(site, rates):
    """`rates` has each arm's chance of a purchase at once, and of one some three days later."""

    def visit(person, arm):
        (at_once, later), luck = rates[arm], site.rng.random()
        if luck < at_once:
            site.report("test", person)
        elif luck < at_once + later:
            site.report("test", person, after_hours=site.rng.expovariate(1 / 72))

    return visit


def test_a_visitor_who_comes_back_on_day_3_has_the_same_arm_and_the_purchase_counts(site):
    site.create("test")
    (first,) = site.select("test", ["ann"])
    site.select("test", site.newcomers(10))
    site.wait(3 * 24)
    (again,) = site.select("test", ["ann"])
    assert (again.arm, again.reason) == (first.arm, pb.REASON_STICKY)
    assert site.api.report("test", again, 1).outcome == pb.OUTCOME_RECORDED
    assert site.api.totals("test")[first.arm][1:] == (1, 1)

    site.wait(87 * 24)
    assert site.select("test", ["ann"])[0].reason == pb.REASON_POLICY
    assert site.api.report("test", first, 1).outcome == pb.OUTCOME_LATE
    assert verified(site.server, "test")["decisions"] == 12


def test_an_arm_that_only_sells_sooner_does_not_win(site):
    site.create("test")
    visit = shoppers(site, {"a": (0.025, 0.025), "b": (0.04, 0.01)})
    audits = [each["test"] for each in site.run(21, 8000, visit, every_hours=6)]
    assert {audit.winner for audit in audits} == {""}
    assert any("CATCHING_UP" in kinds(audit) for audit in audits)
    assert not any(kinds(audit) & {"DRIFT", "REVERSAL"} for audit in audits)


def test_an_arm_that_sells_later_but_more_wins(site):
    site.create("test")
    visit = shoppers(site, {"a": (0.04, 0.002), "b": (0.025, 0.03)})
    audits = (each["test"] for each in site.run(28, 8000, visit, every_hours=6))
    assert next(audit.winner for audit in audits if audit.winner) == "b"


def test_the_audit_speaks_from_the_second_day_also_of_sums_metrics_and_segments(site):
    site.create(
        "test",
        aggregation=pb.AGGREGATION_SUM,
        reward_max=3,
        metrics=[{"name": "signup"}],
        segment_by=["device"],
        uniform_share=1,
    )

    def visit(person, arm):
        for metric in ("", "signup"):
            if site.rng.random() < {"a": 0.1, "b": 0.2}[arm]:
                site.report("test", person, metric=metric)

    audits = [each["test"] for each in site.run(2, 8000, visit)]
    assert {(audit.winner, audit.arms[1].HasField("lift")) for audit in audits[:8]} == {("", False)}
    last = audits[-1]
    assert last.winner == "b"
    for each in (last.arms[1], last.arms[1].metrics[0], last.segments[0].arms[1]):
        assert 0 < each.lift.lower < 1 < each.lift.upper


def test_a_zero_at_the_end_of_each_visit_does_not_hide_the_later_purchases(site):
    site.create("test")
    buy = shoppers(site, {"a": (0.04, 0.002), "b": (0.025, 0.04)})

    def visit(person, arm):
        site.report("test", person, 0)
        buy(person, arm)

    audits = (each["test"] for each in site.run(28, 4000, visit, every_hours=6))
    audit = next(audit for audit in audits if audit.winner)
    assert audit.winner == "b"
    assert all(arm.observations == arm.pulls for arm in audit.arms)
