"""What holds a winner back. In each test an arm would win, and one thing decides if it does."""

from dataclasses import replace

import numpy as np
import pytest

from banditd_service.domain.audit import AuditOptions, Harm, WarningKind
from banditd_service.domain.changes import Change, ChangeKind
from banditd_service.domain.experiment import Arm, ArmChange, Metric
from banditd_service.domain.history import TimedChange
from banditd_service.stats.audit import audit
from tests.stats.snapshots import (
    HOUR_MS,
    Hour,
    cells_beside,
    experiment,
    snapshot,
    with_refunded_sales,
)

TWO_WEEKS = 14 * 24
CLEAR = Hour([5000] * 2, [500, 700])
SALES = replace(CLEAR, reported=CLEAR.sums)  # with no zeros reported
REFUND = Metric("refund", lower_is_better=True, guardrail=True)
WINS = "a1", []


def outcome(state):
    """The winner, and the kind and arm of each warning that holds one back."""
    result = audit(state, AuditOptions())
    return result.winner, [(w.kind, w.arm) for w in result.warnings if w.holds_winner_back]


def held(kind, arm=""):
    return "", [(WarningKind(kind), arm)]


@pytest.mark.parametrize(
    ("late", "settings", "idle_hours", "expected"),
    [
        ([130, 90], {}, 24, held("catching_up", "a0")),
        ([110, 90], {}, 24, WINS),
        ([130, 90], {}, TWO_WEEKS - 2, held("catching_up", "a0")),
        ([130, 90], {}, TWO_WEEKS - 1, WINS),
        ([130, 90], {"reward_window_ms": 48 * HOUR_MS}, 48, WINS),
    ],
    ids=["z = 2.7", "z = 1.4", "under two weeks old", "two weeks old", "settled"],
)
def test_a_rival_that_leads_on_the_late_part(late, settings, idle_hours, expected):
    state = snapshot(experiment(2, **settings), [SALES], idle_hours=idle_hours)
    assert outcome(replace(state, late_cells=cells_beside(state, late))) == expected


@pytest.mark.parametrize(("young", "expected"), [(12, held("catching_up", "a0")), (0, WINS)])
def test_the_late_part_of_periods_that_do_not_count_yet_is_compared_too(young, expected):
    state = snapshot(experiment(2), [SALES] * (1 + young), idle_hours=24 - young)
    assert outcome(replace(state, late_cells=cells_beside(state, [60, 50]))) == expected


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([500, 450], [0, 450], held("reversal", "a0")),
        ([500, 550], [500, 275], held("reversal", "a1")),
        ([500, 450], [500, 900], held("reversal", "a1")),
        ([500, 600], [500, 1000], WINS),
        ([500, 600], [100, 120], WINS),
    ],
    ids=[
        "the control breaks",
        "the arm breaks",
        "the arm counts twice",
        "a lead grows",
        "both fall",
    ],
)
def test_a_ratio_that_changes_unless_the_leader_leads_on_each_side(before, after, expected):
    hours = [Hour([5000] * 2, sums) for sums in [before] * 4 + [after] * 8]
    assert outcome(snapshot(experiment(2), hours)) == expected


@pytest.mark.parametrize(
    ("after", "expected"),
    [([[31, 50]] * 5, held("reversal", "a0")), ([[34, 50]] * 40, WINS)],
    ids=["near the middle", "long ago"],
)
def test_a_ratio_that_changes_by_between_three_and_four_standard_errors(after, expected):
    hours = [Hour([1000] * 2, sums) for sums in [[50, 50]] * 4 + after]
    assert outcome(snapshot(experiment(2), hours)) == expected


def test_older_decisions_that_have_had_longer_are_neither_drift_nor_a_reversal():
    # One arm sells at once, and most of the other's sales come over the days that follow.
    age = np.arange(TWO_WEEKS * 2)[::-1, np.newaxis]
    late = (-np.expm1(-age / 96) * [20, 300]).astype(int)
    hours = [Hour([5000] * 2, sums, sums) for sums in late + np.array([300, 150])]
    state = snapshot(experiment(2), hours)
    result = audit(replace(state, late_cells=cells_beside(state, late)), AuditOptions())
    assert result.winner == "a1"
    assert not {WarningKind.DRIFT, WarningKind.REVERSAL} & {each.kind for each in result.warnings}


@pytest.mark.parametrize(("sales", "expected"), [(0, held("silent_arm", "a0")), (1, WINS)])
def test_an_arm_that_never_reports(sales, expected):
    hours = [Hour([5000] * 2, [sales, 700], [sales, 700])]
    assert outcome(snapshot(experiment(2), hours, idle_hours=24)) == expected


def test_no_rewards_at_all_even_under_a_tolerance():
    state = snapshot(experiment(2), [Hour([5000] * 2, [0, 0], [0, 0])], idle_hours=24)
    result = audit(state, AuditOptions(tolerance=0.1))
    assert (result.winner, [each.kind for each in result.warnings][:1]) == ("", ["no_rewards"])


@pytest.mark.parametrize(
    ("metric", "late", "expected"),
    [
        (REFUND, {"late_metrics": (50,)}, held("late_rewards")),
        (replace(REFUND, guardrail=False), {"late_metrics": (50,)}, WINS),
        (REFUND, {"late": 5000}, WINS),
    ],
    ids=["a guardrail", "another metric", "the reward"],
)
def test_reports_after_the_window_only_if_they_are_of_a_guardrail(metric, late, expected):
    state = guarded([50, 50], metric, settled=True, **late)
    assert outcome(state) == expected
    assert WarningKind.LATE_REWARDS in [w.kind for w in audit(state, AuditOptions()).warnings]


@pytest.mark.parametrize(
    ("hours", "cancelled", "expected"),
    [
        ([CLEAR], [[0, 1500]], held("uneven_cancels", "a1")),
        ([CLEAR], [[1500, 1500]], WINS),
        ([CLEAR], [[0, 40]], WINS),
        ([CLEAR], [[1500, 1650]], WINS),
        (
            [Hour([9000, 1000], [900, 140]), Hour([1000, 9000], [100, 1260])],
            [[0, 0], [300, 2700]],
            WINS,
        ),
    ],
    ids=["uneven", "even", "under a point", "z = 2.4", "even within each period"],
)
def test_cancels_that_differ_between_arms(hours, cancelled, expected):
    gone = snapshot(experiment(2), [Hour(each, [0, 0], [0, 0]) for each in cancelled]).cells
    assert outcome(snapshot(experiment(2), hours, cancelled_cells=gone)) == expected


@pytest.mark.parametrize(("twin", "expected"), [("other", held("lockstep")), ("", WINS)])
def test_a_twin(twin, expected):
    assert outcome(snapshot(experiment(2), [CLEAR], twin=twin)) == expected


def guarded(values, metric=REFUND, reported=None, of=None, **state):
    """'a1' sells 40% more."""
    state = snapshot(of or experiment(2, metrics=(metric,)), [CLEAR], **state)
    return replace(state, metric_cells=(cells_beside(state, values, reported),))


def harms(state):
    return audit(state, AuditOptions()).harms


@pytest.mark.parametrize(
    ("metric", "values", "is_harm"),
    [
        (REFUND, [100, 400], True),
        (REFUND, [400, 100], False),
        (replace(REFUND, margin=4), [100, 400], False),
        (replace(REFUND, guardrail=False), [100, 400], False),
        (replace(REFUND, lower_is_better=False), [400, 100], True),
        (replace(REFUND, lower_is_better=False), [100, 400], False),
        (replace(REFUND, lower_is_better=False), [4900, 4750], False),
        (replace(REFUND, lower_is_better=False, margin=0), [4900, 4750], True),
    ],
)
def test_harm_is_an_interval_wholly_on_the_bad_side_of_the_margin(metric, values, is_harm):
    state = guarded(values, metric, settled=True)
    assert [each.calls_for_retiring for each in harms(state)] == [True] * is_harm
    assert outcome(state) == (held("guardrail", "a1") if is_harm else WINS)


def test_harm_shows_in_the_reports_so_far_once_they_are_a_day_old():
    assert harms(guarded([100, 400], idle_hours=23)) == ()
    assert harms(guarded([100, 400], idle_hours=24)) == (Harm("a1", "refund", False, False),)


def test_refunds_that_grow_with_sales_hold_the_winner_back_and_retire_nothing():
    state = guarded([400, 560], settled=True)
    assert harms(state) == (Harm("a1", "refund", may_be_sales=True, is_pardoned=False),)
    assert outcome(state) == held("guardrail", "a1")


@pytest.mark.parametrize(
    ("latest", "refunds", "is_sales"),
    [
        ([0, 5000], 660, False),
        ([0, 5000], 600, True),
        ([1000, 1000], 660, True),
    ],
    ids=["starved", "starved, and sales explain it", "more evidence will come"],
)
def test_with_a_starved_control_one_look_says_if_sales_explain_a_harm(latest, refunds, is_sales):
    state = with_refunded_sales(latest, refunds)
    assert [each.calls_for_retiring for each in harms(state)] == [not is_sales]


@pytest.mark.parametrize(("refunds", "expected"), [(280, WINS), (560, held("guardrail", "a1"))])
def test_per_reward_judges_refunds_for_each_buyer(refunds, expected):
    of = experiment(2, metrics=(replace(REFUND, per_reward=True),))
    buyers = snapshot(of, [Hour(CLEAR.sums, [200, refunds], [200, refunds])]).cells
    state = snapshot(of, [CLEAR], settled=True, metric_cells=(buyers,))
    assert outcome(state) == expected
    assert [each.calls_for_retiring for each in harms(state)] == [True] * (expected != WINS)


def test_an_arm_that_was_brought_back_is_not_retired_again_for_that_metric():
    def calls(*pardoned):
        of = experiment(2, metrics=(REFUND,))
        of = replace(of, arms=(Arm("a0"), Arm("a1", pardoned=pardoned)))
        return [each.calls_for_retiring for each in harms(guarded([100, 400], of=of, settled=True))]

    assert (calls("refund"), calls("latency")) == ([False], [True])


def test_a_retired_arm_is_no_contender():
    of = replace(
        experiment(3, metrics=(REFUND,)),
        arms=(Arm("a0"), Arm("a1"), Arm("a2", retired=True, retired_for="refund")),
        arm_changes=(ArmChange(2, False),),
    )
    state = snapshot(of, [Hour([5000] * 3, [500, 700, 900])])
    state = replace(
        state,
        metric_cells=(cells_beside(state, [100, 100, 900], 5000),),
        changes=(TimedChange(HOUR_MS, Change(ChangeKind.ARM_RETIRED, "a2")),),
    )
    assert (outcome(state), harms(state)) == (WINS, ())
    assert ("guardrail", "a2") in [(w.kind, w.arm) for w in audit(state, AuditOptions()).warnings]


@pytest.mark.parametrize(("refunds", "expected"), [(135, held("guardrail", "a1")), (125, WINS)])
def test_an_arm_that_looks_worse_than_the_margin_by_1_645_errors(refunds, expected):
    state = guarded([100, refunds], settled=True)
    assert (outcome(state), harms(state)) == (expected, ())


@pytest.mark.parametrize(
    ("reported", "state", "expected"),
    [
        (None, {"idle_hours": TWO_WEEKS - 2}, held("guardrail")),
        (None, {"idle_hours": TWO_WEEKS - 1}, WINS),
        (5000, {}, WINS),
    ],
    ids=["under two weeks old", "two weeks old", "nearly complete"],
)
def test_a_guardrail_whose_reports_may_still_come(reported, state, expected):
    assert outcome(guarded([100, 100], reported=reported, **state)) == expected


def test_a_guardrail_whose_periods_have_settled_causes_no_wait():
    of = experiment(2, metrics=(REFUND,), reward_window_ms=HOUR_MS)
    assert outcome(guarded([100, 100], of=of, settled=True)) == WINS
