"""Arms that sell more, and may do harm."""

import pytest

from banditd.v1 import banditd_pb2 as pb
from banditd_service.stats.audit.warnings import HARM
from tests.support.server import verified

REFUNDS = {"name": "refunds", "lower_is_better": True, "guardrail": True}
BY_ITSELF = {"basis": pb.WINNER_BASIS_ADAPTIVE}
RETIRE = HARM.raised("b", metric="'refunds'", margin="")
HARMED = RETIRE.happened.removesuffix(".")  # up to the figures


def shoppers(site, refunded):
    """The arm b sells 40% more. Refunds come 3 to 10 days after the purchase."""

    def visit(person, arm):
        if site.rng.random() < {"a": 0.05, "b": 0.07}[arm]:
            site.report("test", person)
            if site.rng.random() < refunded[arm]:
                site.report("test", person, after_hours=site.rng.uniform(72, 240), metric="refunds")

    return visit


def is_flagged(audit):
    return audit.arms[1].metrics[0].difference.lower > 0


def audits_with_refunds(site):
    for audits in site.run(21, 4000, shoppers(site, {"a": 0.08, "b": 0.4}), every_hours=6):
        assert audits["test"].winner != "b"
        yield audits["test"]


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_under_bayes_ucb_it_is_retired_as_soon_as_it_is_flagged(site, seed):
    site.rng.seed(seed)
    site.create(
        "test", metrics=[REFUNDS], policy=pb.POLICY_BAYES_UCB, reward_window={"seconds": 14 * 86400}
    )
    flagged = next(each for each in audits_with_refunds(site) if HARMED in each.verdict)
    assert flagged.verdict.startswith(RETIRE.step.text)
    site.upkeep()
    assert [arm.retired for arm in site.api.get("test").arms] == [False, True]


def test_an_arm_whose_sales_come_back_is_retired_and_never_wins(site):
    site.create("test", metrics=[REFUNDS], auto_conclude=BY_ITSELF)
    assert any(each.verdict.startswith(RETIRE.step.text) for each in audits_with_refunds(site))
    site.upkeep()
    experiment = site.api.get("test")
    assert [arm.retired for arm in experiment.arms] == [False, True]
    assert {each.arm for each in site.select("test", site.newcomers(100))} == {"a"}
    change = site.api.call("ListChanges", name="test").changes[-1]
    assert change.kind == pb.CHANGE_KIND_ARM_RETIRED
    assert "refunds" in str(change)

    site.api.call("AddArm", name="test", arm={"name": "b"})
    site.upkeep()
    assert not site.api.get("test").arms[1].retired
    assert site.api.audit("test").winner != "b"


def test_an_arm_that_earns_more_wins_though_it_is_slower_within_the_margin(site):
    latency = {"name": "latency", "max": 1000, "lower_is_better": True, "guardrail": True}
    site.create("test", metrics=[latency], auto_conclude=BY_ITSELF)

    def visit(person, arm):
        site.report("test", person, site.rng.gauss({"a": 300, "b": 305}[arm], 30), metric="latency")
        if site.rng.random() < {"a": 0.1, "b": 0.13}[arm]:
            site.report("test", person)

    *_, audits = site.run(8, 3000, visit, every_hours=6)
    assert is_flagged(audits["test"])
    site.upkeep()
    assert site.api.get("test").winner == "b"


@pytest.mark.parametrize("per_reward", [True, False])
def test_more_refunds_from_more_sales_are_no_harm(site, per_reward):
    site.create("test", metrics=[REFUNDS | {"per_reward": per_reward}], auto_conclude=BY_ITSELF)
    for audits in site.run(18, 8000, shoppers(site, {"a": 0.2, "b": 0.2}), every_hours=12):
        assert site.day >= 14 or not audits["test"].winner
        if is_flagged(audits["test"]):
            site.upkeep()
    site.upkeep()
    experiment, audit = site.api.get("test"), audits["test"]
    assert not experiment.arms[1].retired
    assert experiment.winner == ("b" if per_reward else "")
    assert ("per_reward" in audit.verdict) == is_flagged(audit) == (not per_reward)
    assert verified(site.server, "test")["decisions"] == audit.rounds
