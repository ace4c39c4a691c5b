"""The verdict where the evidence is lopsided or sampled."""

from banditd.v1 import banditd_pb2 as pb
from banditd_service.stats.wording import roughly

SCORES = {"a": 0.7, "b": 0.72, "c": 0.74, "d": 0.76, "e": 0.775, "f": 0.81}


def judge(site):
    """It scores a tenth of the answers."""

    def visit(person, arm):
        if site.rng.random() < 0.1:
            site.report("test", person, min(max(site.rng.gauss(SCORES[arm], 0.12), 0), 1))

    return visit


def test_the_interval_that_is_shown_agrees_with_the_verdict_on_a_starved_arm(site):
    site.create("test")
    starved = site.api.select_many("test", 40, exclude_arms=["b"])
    others = site.api.select_many("test", 3000, exclude_arms=["a"])
    rewards = [(each, place < 900) for place, each in enumerate(others)]
    site.api.report_many("test", [*((each, 0) for each in starved), *rewards])
    audit = site.api.audit("test")
    assert (audit.winner == "b") == (audit.arms[1].difference.lower > 0)


def test_a_late_prompt_that_is_best_leads_the_verdict_and_wins_under_top_two(site):
    site.create("test", "abcde", ignore_missing=True, policy=pb.POLICY_TOP_TWO)
    list(site.run(3, 5000, judge(site)))
    site.api.call("AddArm", name="test", arm={"name": "f"})
    *_, audits = site.run(3, 5000, judge(site))
    assert audits["test"].leader == "f"
    assert "'f'" in audits["test"].verdict
    audit = next(each["test"] for each in site.run(15, 5000, judge(site)) if each["test"].winner)
    assert audit.winner == "f"


def test_a_late_prompt_that_is_best_leads_the_verdict_under_the_default_policy(site):
    site.create("test", "abcde", ignore_missing=True)
    list(site.run(3, 5000, judge(site)))
    site.api.call("AddArm", name="test", arm={"name": "f"})
    *_, audits = site.run(6, 5000, judge(site))
    audit = audits["test"]
    assert audit.leader == "f"
    assert audit.arms[-1].lift.lower > 0
    assert "'f'" in audit.verdict
    assert not any(repr(arm) in audit.verdict for arm in "bcde")


def test_sampled_scores_without_ignore_missing_get_a_hint_and_no_absurd_forecast(site):
    site.create("test", "de")
    *_, audits = site.run(4, 5000, judge(site))
    assert "ignore_missing" in audits["test"].verdict
    assert f"{roughly(audits['test'].decisions_needed):,}" not in audits["test"].verdict
