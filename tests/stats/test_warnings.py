import numpy as np
import pytest

from banditd_service.domain.audit import AuditOptions, WarningKind
from banditd_service.domain.history import UnitReports
from banditd_service.stats.audit import audit
from banditd_service.stats.audit.warnings import MAX_ARMS_WARNED
from banditd_service.stats.policies import POLICIES
from tests.stats.snapshots import HOUR_MS, Hour, experiment, snapshot


def warned(kind, of, hours, **state):
    result = audit(snapshot(of, hours, **state), AuditOptions())
    return [warning.arm for warning in result.warnings if warning.kind is kind]


@pytest.mark.parametrize("settings", [{}, {"sigma": 0.5, "default_reward": 0}])
def test_drift_withholds_a_win_by_the_arms_own_intervals_but_not_by_comparison(settings):
    def result(*hours):
        return audit(snapshot(experiment(2, **settings), hours), AuditOptions())

    together = result(Hour([1000] * 2, [100, 500]), Hour([1000] * 2, [200, 600]))
    in_turn = [Hour([1000, 0], [100, 0]), Hour([0, 1000], [0, 500])]
    apart = result(*in_turn, Hour([0, 1000], [0, 700]))
    assert all(WarningKind.DRIFT in [w.kind for w in each.warnings] for each in (together, apart))
    assert (together.winner, result(*in_turn).winner, apart.winner) == ("a1", "a1", "")


@pytest.mark.parametrize(("recent_pulls", "harmful"), [(1000, ["a1"]), (100, [])])
def test_an_arm_is_harmful_only_while_it_gets_a_real_share(recent_pulls, harmful):
    hours = [Hour([2000] * 2, [400, 100]), Hour([5000, recent_pulls], [1000, recent_pulls / 20])]
    assert warned(WarningKind.HARMFUL_ARM, experiment(2), hours) == harmful


@pytest.mark.parametrize(
    ("pulls", "reported", "settled", "warnings"),
    [(500, 0, True, 1), (499, 0, True, 0), (500, 1, True, 0), (500, 0, False, 0)],
)
def test_no_rewards_takes_a_thousand_settled_decisions(pulls, reported, settled, warnings):
    hours = [Hour([500, pulls], [0, 0], [0, reported])]
    assert len(warned(WarningKind.NO_REWARDS, experiment(2), hours, settled=settled)) == warnings


@pytest.mark.parametrize(("known", "unknown", "warnings"), [(0, 19, 0), (2, 20, 1), (10, 90, 0)])
def test_unknown_units_take_twenty_reports_and_over_nine_in_ten(known, unknown, warnings):
    state = {"unit_reports": UnitReports(known, unknown)}
    assert len(warned(WarningKind.UNKNOWN_UNITS, experiment(2), [], **state)) == warnings


def test_rewards_that_are_still_to_come_are_not_drift():
    # The missing 0.9% may all be conversions. Only once they expire has the rate fallen.
    done = Hour([10**6] * 2, [20_000] * 2)
    recent = Hour([10**6] * 2, [11_000] * 2, reported=[991_000] * 2)
    assert warned(WarningKind.DRIFT, experiment(2), [done, recent]) == []
    assert warned(WarningKind.DRIFT, experiment(2), [done, recent], settled=True) == [""]


def test_an_arm_whose_two_intervals_part_is_drift_and_is_shown_its_bracket():
    settings = experiment(2, reward_window_ms=HOUR_MS)
    hours = [Hour([1000] * 2, [100] * 2), Hour([1000] * 2, [900, 100], reported=[900, 900])]
    assert warned(WarningKind.DRIFT, settings, hours) == [""]
    arm = audit(snapshot(settings, hours), AuditOptions()).arms[0]
    assert 0.4 < arm.lower < 0.5 < 0.55 < arm.upper


@pytest.mark.parametrize(("late", "warnings"), [(5, 0), (6, 1)])
def test_late_rewards_warn_above_five_percent(late, warnings):
    hours = [Hour([50, 45], [20, 20])]
    assert len(warned(WarningKind.LATE_REWARDS, experiment(2), hours, late=late)) == warnings


@pytest.mark.parametrize(
    ("hours", "silent"),
    [
        ([Hour([900, 20], [400, 0], reported=[900, 0])], ["a1"]),
        ([Hour([9000, 900], [300, 0], reported=[300, 0])], ["a1"]),
        ([Hour([9000, 60], [300, 0], reported=[300, 0])], []),
        ([Hour([9000, 0], [900, 0]), Hour([500, 500], [0, 0], reported=[0, 0])], []),
    ],
    ids=["prompt rewards", "conversions only", "starved", "only recent pulls"],
)
def test_an_arm_is_silent_only_where_that_is_implausible(hours, silent):
    assert warned(WarningKind.SILENT_ARM, experiment(2), hours) == silent


def test_silent_arms_are_capped():
    reported = np.repeat([50, 0], 100)
    hours = [Hour(np.full(200, 50), reported / 2, reported)]
    assert len(warned(WarningKind.SILENT_ARM, experiment(200), hours)) == MAX_ARMS_WARNED


@pytest.mark.parametrize(("worse_pulls", "warnings"), [(1000, 0), (50_000, 1)])
def test_regret_above_the_bound_warns(worse_pulls, warnings):
    hours = [Hour([50_000, worse_pulls], [45_000, worse_pulls / 10])]
    assert len(warned(WarningKind.REGRET_ABOVE_BOUND, experiment(2), hours)) == warnings


@pytest.mark.parametrize(
    ("policy", "hour", "warnings"),
    [
        (POLICIES["ucb1"], Hour([1000] * 2, [30, 90]), 1),
        (POLICIES["ucb1"], Hour([1000] * 2, [30, 110]), 0),
        (POLICIES["ucb1"], Hour([1000] * 2, [0, 0], reported=[0, 0]), 0),
        (POLICIES["imed"], Hour([1000] * 2, [30, 90]), 0),
    ],
)
def test_ucb1_on_low_rates_gets_advice(policy, hour, warnings):
    assert len(warned(WarningKind.POLICY_ADVICE, experiment(2, policy=policy), [hour])) == warnings
