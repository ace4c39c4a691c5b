"""What the audit makes of arms that are out of stock, sums, sampled scores and guardrails."""

import random
from collections import Counter
from itertools import combinations

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused, responses
from tests.support.guarded import REFUND
from tests.support.server import verified
from tests.support.waiting import wait_for


@pytest.fixture
def chance():
    return random.Random(1)


@pytest.fixture
def happens():
    """True at a given rate for each key, evenly spaced, so that the service's draws have no say."""
    calls = Counter()

    def happens(rate, *key):
        calls[key] += 1
        return int(calls[key] * rate) > int((calls[key] - 1) * rate)

    return happens


def visit(api, name, exclusions, reward):
    """A selection for each list of exclusions. `reward` takes the arm and those."""
    selects = [{"experiment": name, "exclude_arms": each} for each in exclusions]
    decisions = responses(api.call("Batch", selects=selects).selects)
    pairs = zip(decisions, exclusions, strict=True)
    api.report_many(name, [(each, reward(each.arm, excluded)) for each, excluded in pairs])
    return decisions


def warnings_of(audit, kind):
    return [warning for warning in audit.warnings if warning.kind == kind]


def test_the_better_arm_wins_though_it_is_out_of_stock_half_the_time(api, name, chance, happens):
    api.create(name, "ba", uniform_share=1)
    for _ in range(4):
        exclusions = [["a"] * (chance.random() < 0.5) for _ in range(4000)]
        visit(
            api, name, exclusions, lambda arm, out: happens({"a": 0.06, "b": 0.04}[arm], arm, *out)
        )
    audit = api.audit(name)
    assert audit.winner == "a"
    assert audit.arms[1].lift.lower < 0.5 < audit.arms[1].lift.upper


@pytest.mark.parametrize("uniform_share", [0, 1])
def test_equal_arms_have_no_winner_though_one_never_meets_the_best_buyers(
    api, name, chance, happens, uniform_share
):
    api.create(name, "abc", uniform_share=uniform_share)
    for _ in range(6):
        exclusions = [chance.choice([[], ["b", "c"], ["b"]]) for _ in range(1000)]
        visit(api, name, exclusions, lambda arm, out: happens(0.05 + 0.3 * len(out), arm, *out))
        assert api.audit(name).winner == ""
    audit = api.audit(name)
    assert audit.arms[0].lower > audit.arms[1].upper  # which is why those intervals cannot decide
    for figure in (audit.regret, audit.gain, *(arm.difference for arm in audit.arms)):
        assert figure.lower <= 0 <= figure.upper
    assert not warnings_of(audit, pb.WARNING_KIND_DRIFT)
    assert not audit.bounds.HasField("problem_dependent")
    assert "excluded" in audit.bounds.note


def test_three_slots_on_a_page_have_no_duplicates_and_find_the_best_arm(server, api, name, happens):
    api.create(name, "abcde", policy=pb.POLICY_TOP_TWO)
    for _ in range(20):
        pages = [[] for _ in range(100)]
        for _ in range(3):
            # A lower slot earns less, whatever is in it.
            decisions = visit(
                api,
                name,
                pages,
                lambda arm, above: happens(
                    (0.9 if arm == "d" else 0.2) / (1 + len(above)), arm, len(above)
                ),
            )
            pages = [[*page, each.arm] for page, each in zip(pages, decisions, strict=True)]
        assert {len(set(page)) for page in pages} == {3}
    assert api.audit(name).winner == "d"
    assert verified(server, name)["recomputed"] == 6000


def test_countless_sets_of_exclusions_take_bounded_room(api, shared_redis, name):
    arms = [f"arm{number}" for number in range(16)]
    api.create(name, arms, uniform_share=1)
    visit(api, name, list(map(list, combinations(arms, 4))), lambda *_: 0)
    cells = shared_redis.client.hkeys(f"banditd:{{{name}}}:cells")
    assert len({cell.split()[2] for cell in cells} - {"0"}) == 127
    assert "Exclude fewer different sets" in api.audit(name).verdict


@pytest.mark.parametrize("rewards", [{"policy": pb.POLICY_IMED}, {"sigma": 0.05}], ids=str)
def test_with_a_tenth_scored_the_means_and_the_arm_are_right(server, api, name, chance, rewards):
    means = {"a": 0.78, "b": 0.84, "c": 0.7}
    api.create(name, means, ignore_missing=True, reward_window={"seconds": 2}, **rewards)
    for _ in range(100):
        scored = [each for each in api.select_many(name, 100) if chance.random() < 0.1]
        api.report_many(name, [(d, min(chance.gauss(means[d.arm], 0.05), 1)) for d in scored])
    wait_for(lambda: not any(arm.pending for arm in api.audit(name).arms), "settling")
    audit = api.audit(name)
    for arm in audit.arms:
        assert 0 < arm.lower < means[arm.name] < arm.upper < arm.lower + 1
        assert arm.mean == pytest.approx(means[arm.name], abs=0.04)
    assert audit.arms[1].pulls > 0.6 * audit.rounds
    assert verified(server, name)["recomputed"] == audit.rounds


def test_a_sum_is_no_evidence_on_its_first_day(api, name):
    api.create(name, uniform_share=1, reward_max=10, aggregation=pb.AGGREGATION_SUM)
    decisions = visit(api, name, [[]] * 1000, lambda arm, _: {"a": 2, "b": 1}[arm])
    audit = api.audit(name)
    assert (audit.winner, audit.arms[1].HasField("difference")) == ("", False)
    assert "decisions count after 1d" in audit.verdict
    api.report_many(name, [(each, 3) for each in decisions if each.arm == "b"])
    assert api.audit(name, include_pending=True).arms[1].lift.estimate == pytest.approx(1)


def test_settled_sums_and_metrics_are_compared(api, name, happens):
    cost = {"name": "cost", "max": 9, "aggregation": pb.AGGREGATION_SUM}
    api.create(
        name,
        uniform_share=1,
        reward_max=10,
        aggregation=pb.AGGREGATION_SUM,
        reward_window={"seconds": 3},
        metrics=[cost],
    )
    decisions = api.select_many(name, 600)
    for arms, metric in [("ab", ""), ("b", ""), ("ab", "cost"), ("a", "cost")]:
        reports = [
            (each, 1 + 2 * happens(0.5, each.arm, arms, metric))
            for each in decisions
            if each.arm in arms
        ]
        api.report_many(name, reports, metric=metric)
    audit = wait_for(lambda: (now := api.audit(name)).winner and now, "a winner")
    lift, cost_lift = audit.arms[1].lift, audit.arms[1].metrics[0].lift
    assert 0 < lift.lower < 1 < lift.upper
    assert cost_lift.lower < -0.5 < cost_lift.upper < 0


def sell(api, name, happens, sales, refunds, *, with_zeros=True):
    decisions = visit(api, name, [[]] * 3000, lambda arm, _: happens(sales[arm], arm))
    refunded = [(each, happens(refunds[each.arm], each.arm, "refund")) for each in decisions]
    api.report_many(name, [pair for pair in refunded if with_zeros or pair[1]], metric="refund")
    return api.audit(name)


def retired(api, name):
    return [arm.name for arm in api.get(name).arms if arm.retired]


def test_an_arm_that_harms_a_guardrail_is_retired_and_need_not_be_beaten(api, name, happens):
    api.create(name, "abc", uniform_share=1, metrics=[REFUND | {"guardrail": False}])
    sell(api, name, happens, {"a": 0.3, "b": 0.6, "c": 0.45}, {"a": 0.1, "b": 0.5, "c": 0.05})
    assert api.audit(name).winner == "b"
    api.update(name, metrics=[REFUND | {"margin": 9}])
    assert api.audit(name).winner == "b"

    api.update(name, metrics=[REFUND | {"margin": 0.05}])
    assert wait_for(lambda: retired(api, name), "the retirement") == ["b"]
    audit = api.audit(name)
    assert (audit.winner, audit.leader) == ("c", "c")
    (warning,) = warnings_of(audit, pb.WARNING_KIND_GUARDRAIL)
    assert (warning.arm, warning.holds_winner_back) == ("b", False)


def test_a_guardrail_on_what_should_be_high_retires_the_arm_that_lowers_it(api, name, happens):
    metrics = [REFUND | {"lower_is_better": False}]
    api.create(name, "abc", uniform_share=1, metrics=metrics, auto_conclude={})
    sell(api, name, happens, dict.fromkeys("abc", 0.3), {"a": 0.3, "b": 0.6, "c": 0.1})
    assert wait_for(lambda: retired(api, name), "the retirement") == ["c"]


def test_harm_that_has_not_settled_holds_an_arm_back_but_lets_no_other_win(api, name, happens):
    api.create(name, uniform_share=1, metrics=[REFUND])
    audit = sell(api, name, happens, {"a": 0.2, "b": 0.6}, {"a": 0.1, "b": 0.3}, with_zeros=False)
    assert audit.winner == ""
    assert audit.verdict.startswith("Keep it running until the guardrail 'refund' can be judged.")
    assert [each.arm for each in warnings_of(audit, pb.WARNING_KIND_GUARDRAIL)] == ["b"]


def test_a_guardrail_whose_reports_come_late_is_named(api, name):
    api.create(name, reward_window={"seconds": 1}, metrics=[REFUND])
    decisions = visit(api, name, [[]] * 100, lambda *_: 1)
    wait_for(lambda: api.report(name, decisions[0], 1).outcome == pb.OUTCOME_LATE)
    api.report(name, decisions[0], 1, metric="refund")
    audit = api.audit(name)
    late = warnings_of(audit, pb.WARNING_KIND_LATE_REWARDS)[-1]
    assert late.message.startswith("1 of 1 report of the metric 'refund' came after")
    assert late.holds_winner_back
    assert audit.verdict.startswith("Report the metric 'refund' sooner")


def test_the_verdict_names_an_arm_that_is_never_shown_and_a_range_that_is_too_small(api, name):
    api.create(name, "abc", clip=True, uniform_share=1)
    visit(api, name, [["c"]] * 1100, lambda arm, _: {"a": 0, "b": 120}[arm])
    audit = api.audit(name)
    assert audit.verdict.startswith("Retire 'c' for now")
    assert f"too narrow: {audit.arms[1].pulls} reports were cut" in audit.verdict
    assert "Regret and gain are not measured" in audit.bounds.note


def test_an_experiment_whose_every_decision_is_cancelled_can_be_audited(api, name):
    api.create(name, metrics=[REFUND], uniform_share=0.5)
    assert all(api.cancel(name, each) for each in api.select_many(name, 3, exclude_arms=["a"]))
    audit = api.audit(name, include_timeline=True, include_pending=True)
    assert (audit.rounds, audit.arms[1].cancelled) == (0, 3)
    assert audit.verdict.endswith("No decision has been counted yet.")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"aggregation": "AGGREGATION_SUM", "reward_min": 1, "reward_max": 2}, "include 0"),
        ({"aggregation": "AGGREGATION_SUM", "sigma": 1, "default_reward": 0}, "needs a range"),
        ({"clip": True, "sigma": 1, "default_reward": 0}, "clip needs a range"),
        ({"aggregation": 9}, "aggregation is 9"),
        ({"metrics": [{"name": "m"}] * 2}, "'m' twice"),
        ({"metrics": [{"name": ""}]}, "metrics[0].name"),
        ({"metrics": [{"name": "delay"}]}, "a column of the export"),
        ({"metrics": [{"name": "m", "min": 1}]}, "metrics[0].max is 1"),
        ({"metrics": [{"name": "m", "min": 0.5, "aggregation": 2}]}, "metrics[0].aggregation"),
        ({"metrics": [{"name": f"m{n}"} for n in range(9)]}, "0 to 8 metrics"),
        ({"arms": map(str, range(5001)), "metrics": [{"name": "m"}, {"name": "n"}]}, "times"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_settings_that_cannot_work_are_refused(api, name, settings, words):
    with refused("INVALID_ARGUMENT", words):
        api.create(name, **settings)
