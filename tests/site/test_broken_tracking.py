"""Reports that stop or go missing for one arm, and cancels that favour one."""

from datetime import UTC, datetime

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import responses


def held_by(audit):
    return {(each.kind, each.arm) for each in audit.warnings if each.holds_winner_back}


def buyers(site, rate_of):
    def visit(person, arm):
        if site.rng.random() < rate_of(arm):
            site.report("test", person)

    return visit


def test_a_worse_arm_does_not_win_when_the_controls_reports_stop(site):
    site.create("test", auto_conclude={"basis": pb.WINNER_BASIS_ADAPTIVE})
    visit = buyers(site, lambda arm: 0.045 if arm == "b" else 0.05 * (site.day < 3))
    audits = [each["test"] for each in site.run(16, 3000, visit)]
    site.upkeep()
    assert {audit.winner for audit in audits} == {""}
    assert site.api.get("test").state == pb.STATE_RUNNING
    assert held_by(audits[-1]) == {(pb.WARNING_KIND_REVERSAL, "a")}
    broke = datetime.fromtimestamp(site.time_of(3 * 24), UTC)
    assert f"{broke:%Y-%m-%d}" in audits[-1].verdict


def test_the_control_does_not_win_when_a_better_arm_loses_half_its_reports(site):
    site.create("test")
    visit = buyers(site, lambda arm: 0.05 if arm == "a" else 0.055 / (1 + (site.day >= 3)))
    audits = [each["test"] for each in site.run(16, 3000, visit)]
    assert {audit.winner for audit in audits} == {""}
    assert held_by(audits[-1]) == {(pb.WARNING_KIND_REVERSAL, "b")}


def test_auto_conclude_waits_while_the_control_has_never_reported(site):
    site.create("test", uniform_share=0.5, auto_conclude={})
    *_, audits = site.run(9, 3000, buyers(site, lambda arm: 0.05 * (arm == "b")))
    site.upkeep()
    assert audits["test"].arms[1].difference.lower > 0
    assert held_by(audits["test"]) == {(pb.WARNING_KIND_SILENT_ARM, "a")}
    assert site.api.get("test").state == pb.STATE_RUNNING


def test_an_arm_does_not_win_by_having_its_non_buyers_cancelled(site):
    site.create("test")
    gone = []

    def visit(person, arm):
        if site.rng.random() < 0.05:
            site.report("test", person)
        elif arm == "b" and site.rng.random() < 0.3:
            gone.append({"experiment": "test", "unit": person})

    for _ in site.run(6, 6000, visit):
        responses(site.api.call("Batch", cancels=gone).cancels)
        gone.clear()
        assert not (audit := site.api.audit("test")).winner
    assert audit.arms[1].difference.lower > 0
    assert held_by(audit) == {(pb.WARNING_KIND_UNEVEN_CANCELS, "b")}
