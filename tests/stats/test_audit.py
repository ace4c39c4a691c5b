import math
from dataclasses import astuple, replace

import numpy as np
import pytest
from scipy import special

from banditd_service.domain.audit import AuditOptions, WinnerBasis
from banditd_service.domain.errors import InvalidField
from banditd_service.domain.experiment import Arm, ArmChange
from banditd_service.domain.history import Tallies
from banditd_service.stats.audit import audit
from banditd_service.stats.policies import POLICIES
from tests.stats.snapshots import HOUR_MS, Hour, experiment, snapshot

WORKED = Hour([2000, 10_000, 30_000], [40, 300, 1350])


def run(of, hours, *, settled=False, **options):
    return audit(snapshot(of, hours, settled=settled), AuditOptions(**options))


def ends(result):
    return np.array([(arm.lower, arm.upper) for arm in result.arms])


def by_name(*means):
    return {f"a{arm}": mean for arm, mean in enumerate(means)}


def replaced_a0_by_a2():
    """a2 was added, and then a0 retired."""
    return replace(
        experiment(3, control="a1"),
        arms=(Arm("a0", retired=True), Arm("a1"), Arm("a2")),
        arm_changes=(ArmChange(2, True), ArmChange(0, False)),
    )


@pytest.mark.parametrize("settled", [False, True])
def test_the_worked_example(settled):
    result = run(experiment(3), [WORKED], settled=settled)
    expected = [(0.009856, 0.035307), (0.023344, 0.037774), (0.039981, 0.050403)]
    assert ends(result) == pytest.approx(np.array(expected), abs=1e-6)
    assert astuple(result.regret) == pytest.approx((200, 31.415187, 351.681085))
    assert astuple(result.gain) == pytest.approx((360, 64.908977, 594.790196))
    assert (result.winner, result.winner_basis) == ("a2", WinnerBasis.ADAPTIVE)
    assert [arm.gap for arm in result.arms] == pytest.approx([0.025, 0.015, 0])


def test_figures_are_in_reward_units():
    sums = 10 * np.array(WORKED.sums) - 2 * np.array(WORKED.pulls)
    wide = run(experiment(3, reward_min=-2, reward_max=8), [Hour(WORKED.pulls, sums)])
    unit = run(experiment(3), [WORKED])
    assert ends(wide) == pytest.approx(10 * ends(unit) - 2)
    assert astuple(wide.gain) == pytest.approx(astuple(unit.gain * 10))
    assert wide.arms[0].index == pytest.approx(10 * unit.arms[0].index - 2)


@pytest.mark.parametrize(("pulls", "total"), [(1, 0.3), (20, 0), (20, 20), (10**9, 3e7)])
def test_an_intervals_ends_solve_the_mixture_equation(pulls, total):
    result = run(experiment(2), [Hour([pulls, 0], [total, 0])])
    (lower, upper), untried = ends(result)
    assert untried.tolist() == [0, 1]
    assert (lower == 0, upper == 1) == (total == 0, total == pulls)
    mixture = special.betaln(total + 0.5, pulls - total + 0.5) - math.log(math.pi)
    for end in {lower, upper} - {0, 1}:
        odds = mixture - total * math.log(end) - (pulls - total) * math.log1p(-end)
        assert odds == pytest.approx(math.log(2 / 0.05), abs=1e-4)


def test_pending_rewards_widen_an_interval_until_they_expire():
    hours = [Hour([1000, 1000], [50, 200], reported=[50, 200])]
    waiting, closed = run(experiment(2), hours), run(experiment(2), hours, settled=True)
    assert [arm.pending for arm in waiting.arms + closed.arms] == [950, 800, 0, 0]
    assert ends(waiting).tolist() == [[arm.lower, 1] for arm in closed.arms]
    assert (waiting.winner, closed.winner) == ("", "a1")


def test_settled_decisions_keep_the_estimate_from_sinking_with_pending_ones():
    hours = [Hour([1000] * 2, [500] * 2), Hour([9000] * 2, [0, 0], reported=[0, 0])]
    arm = run(experiment(2, reward_window_ms=HOUR_MS), hours).arms[0]
    assert arm.mean == 0.05
    assert 0.4 < arm.estimate == arm.lower < 0.5 < arm.upper < 0.6


def test_with_sigma_an_arms_own_interval_needs_every_reward_and_a_comparison_does_not():
    settings = experiment(2, sigma=2.0, default_reward=0.0)
    width = 2 * math.sqrt(500 * math.log(500 / (100 * 0.025**2))) / 400
    complete = run(settings, [Hour([400, 400], [400, 2000])])
    assert ends(complete)[0] == pytest.approx([1 - width, 1 + width])
    assert complete.winner == "a1"

    hours = [Hour([400, 400], [400, 2000], reported=[399, 400])]
    pending, expired = run(settings, hours), run(settings, hours, settled=True)
    assert np.isinf(ends(pending)).tolist() == [[True, True], [False, False]]
    assert np.isinf(ends(expired)).all()
    assert (expired.winner, expired.regret.lower, expired.regret.upper) == ("a1", 0, math.inf)


@pytest.mark.parametrize(
    ("settings", "means", "rounds", "expected"),
    [
        ({}, (0.9, 0.6), 100_000, (308.298306, 3104.726588, 11.097199)),
        (
            {"sigma": 1.0, "default_reward": 0.0},
            (0.9, 0.8, 0.5),
            10_000,
            (2765.247046, 2105.870594, None),
        ),
        (
            {"reward_min": -2, "reward_max": 8, "alpha": 3},
            (7, 5, 2),
            10_000,
            (7766.714989, 15153.478320),
        ),
    ],
)
def test_bounds_match_their_reference_values(settings, means, rounds, expected):
    hour = Hour([rounds] + [0] * (len(means) - 1), [0] * len(means))
    result = run(experiment(len(means), **settings), [hour], true_means=by_name(*means))
    assert astuple(result.bounds)[: len(expected)] == pytest.approx(expected)


def test_only_worse_arms_have_a_pull_bound():
    result = run(experiment(2), [Hour([900, 100], [810, 60])])
    expected = 8 * math.log(1000) / 0.09 + 1 + math.pi**2 / 3
    assert [arm.pull_bound for arm in result.arms] == [None, pytest.approx(expected)]


@pytest.mark.parametrize(
    ("settings", "uniform", "reason"),
    [
        ({"policy": POLICIES["imed"]}, False, "not UCB1"),
        ({"alpha": 1.4}, False, "at least 1.5"),
        ({"alpha": 5, "sigma": 1, "default_reward": 0}, False, "at least 6"),
        ({"uniform_share": 0.1}, False, "uniform share"),
        ({}, True, "uniform share"),
    ],
)
def test_a_bound_that_does_not_hold_is_left_out_with_the_reason(settings, uniform, reason):
    result = run(experiment(3, **settings), [replace(WORKED, uniform=uniform)])
    assert astuple(result.bounds)[:2] == (None, None)
    assert result.arms[0].pull_bound is None
    assert reason in result.bounds.note


def test_each_stretch_is_measured_against_its_own_arms():
    hours = [
        Hour([300, 100, 0], [240, 50, 0]),
        Hour([100, 100, 400], [80, 50, 240], stretch=1),
        Hour([0, 100, 300], [0, 50, 180], stretch=2),
    ]
    result = run(
        replaced_a0_by_a2(), hours, true_means=by_name(0.8, 0.5, 0.6), include_timeline=True
    )
    regrets, even = np.cumsum([30, 30 + 80, 10]), np.cumsum([60, 100, 20])
    assert result.regret.estimate == result.true_regret == pytest.approx(regrets[-1])
    assert result.gain.estimate == pytest.approx(even[-1] - regrets[-1])
    assert [point.regret.estimate for point in result.timeline] == pytest.approx(regrets)
    assert [point.even_split_regret.estimate for point in result.timeline] == pytest.approx(even)
    assert result.leader == "a2"
    assert "fixed set of arms" in result.bounds.note


@pytest.mark.parametrize(("stretch", "winner"), [(0, ""), (1, "a2")])
def test_own_intervals_on_the_randomized_basis_start_when_an_arm_was_last_added(stretch, winner):
    hours = [
        Hour([0, 500, 0], [0, 50, 0], uniform=True, stretch=stretch),
        Hour([0, 0, 500], [0, 0, 400], uniform=True, stretch=2),
    ]
    assert run(replace(replaced_a0_by_a2(), uniform_share=1), hours).winner == winner


def test_a_tolerance_lets_a_nearly_best_arm_win():
    settings, hours = experiment(2, reward_max=10), [Hour([5000, 5000], [25_000, 25_100])]
    assert (run(settings, hours).winner, run(settings, hours).leader) == ("", "a1")
    assert run(settings, hours, tolerance=0.6).winner == "a1"
    assert run(settings, [], tolerance=100).winner == ""


def test_the_timeline_is_bounded_and_ends_at_the_totals():
    hours = [Hour(np.arange(1, 13), np.arange(12) / 2)] * 250
    result = run(experiment(12), hours, include_timeline=True)
    last = result.timeline[-1]
    assert len(result.timeline) == 100
    assert (last.time_ms, last.rounds, last.regret) == (250 * HOUR_MS, 19_500, result.regret)
    assert last.pulls == {arm.name: arm.pulls for arm in result.arms[2:]}
    assert last.bounds == replace(result.bounds, note="")


def test_cells_that_are_ahead_of_the_totals_change_no_count_and_no_regret():
    exact = snapshot(experiment(3), [WORKED, WORKED])
    pulls, observations, sums = exact.cells.tallies
    more = 5 * exact.cells.bucket
    cells = replace(exact.cells, tallies=Tallies(pulls + more, observations + more, sums + more))
    options = AuditOptions(include_timeline=True)
    ahead, level = audit(replace(exact, cells=cells), options), audit(exact, options)
    assert (ahead.regret, ahead.gain, ahead.timeline) == (level.regret, level.gain, level.timeline)
    for ours, theirs in zip(ahead.arms, level.arms, strict=True):
        assert replace(ours, difference=theirs.difference, lift=theirs.lift) == theirs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confidence": 1}, "confidence is 1"),
        ({"tolerance": -1}, "tolerance is -1"),
        ({"true_means": by_name(0.1)}, "lacks 'a1'"),
        ({"true_means": by_name(0.1, 0.1, 0.1)}, "'a2', which is no arm"),
        ({"true_means": by_name(0.1, 1.5)}, r"true_means\['a1'\] is 1.5"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InvalidField, match=message):
        run(experiment(2), [], **options)
