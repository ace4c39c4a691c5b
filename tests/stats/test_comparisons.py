"""Difference, lift and the winner by direct comparison."""

import math
from dataclasses import astuple, replace

import numpy as np
import pytest
from scipy.optimize import brentq

from banditd_service.domain.audit import AuditOptions, WarningKind
from banditd_service.domain.experiment import Arm, AutoConclude, WinnerBasis
from banditd_service.domain.history import Bucket, bucket_budget, plan_merges
from banditd_service.stats.audit import audit
from banditd_service.stats.audit.periods import Periods, fold
from tests.stats.snapshots import HOUR_MS, Hour, experiment, snapshot

WORKED = [
    Hour([1000, 1000], [40, 55]),
    Hour([500, 4500], [10, 135]),
    Hour([6000, 4000], [300, 260]),
]


def by_the_manual(hours):
    """The second arm's difference and lift, from each 0/1 reward, as in docs/formulas.md."""
    weight, pooled, (x, a, v) = 0, 0, np.zeros((3, 2))
    for hour in hours:
        rewards = [np.arange(n) < ones for n, ones in zip(hour.pulls, hour.sums, strict=True)]
        w = math.prod(hour.pulls) / sum(hour.pulls)
        weight, pooled = weight + w, pooled + w * np.concatenate(rewards).var(ddof=1)
        x += [w * each.mean() for each in rewards]
        a += [w**2 / len(each) for each in rewards]
        v += [w**2 * each.var(ddof=1) / len(each) for each in rewards]
    v = np.maximum(v, pooled * a / weight)
    z2 = min(
        (1 + rho / weight) * math.log((1 + weight / rho) / (share * 0.05) ** 2)
        for rho, share in [(300, 0.85), (5, 0.1)]
    )

    def outside(q):
        return (x[1] - q * x[0]) ** 2 - z2 * (v[1] + q**2 * v[0])

    gap, reach, ratio = x[1] - x[0], math.sqrt(z2 * v.sum()), x[1] / x[0]
    ratios = [ratio, brentq(outside, 0, ratio), brentq(outside, ratio, 100)]
    return np.array([gap, gap - reach, gap + reach]) / weight, np.array(ratios) - 1


DIFFERENCE, LIFT = by_the_manual(WORKED)


def run(of, hours, *, state=None, **options):
    return audit(snapshot(of, hours, **(state or {})), AuditOptions(**options))


def test_a_worked_example():
    result = run(experiment(2), WORKED)
    control, arm = result.arms
    assert astuple(arm.difference) == pytest.approx(DIFFERENCE, abs=1e-6)
    assert astuple(arm.lift) == pytest.approx(LIFT, abs=1e-6)
    assert (control.difference, control.lift) == (None, None)
    assert (result.winner, result.winner_basis) == ("a1", WinnerBasis.ADAPTIVE)


def test_the_second_scale_serves_few_decisions():
    hours = [Hour([60, 60], [30, 45])]
    arm = run(experiment(2), hours).arms[1]
    assert astuple(arm.difference) == pytest.approx(by_the_manual(hours)[0])


@pytest.mark.parametrize(
    "hour", [Hour([40, 3000], [0, 900]), Hour([19, 19], [0, 19]), Hour([9, 900], [0, 900])]
)
def test_a_winner_over_a_starved_arm_is_shown_the_interval_that_decided(hour):
    result = run(experiment(2), [hour])
    assert result.winner == "a1"
    assert result.arms[1].difference.lower > 0


def test_an_arm_wins_exactly_when_the_interval_shown_is_above_minus_the_tolerance():
    rng, winners = np.random.default_rng(0), 0
    for pulls in np.geomspace(5, 3000, 20).astype(int)[rng.integers(20, size=(200, 2))]:
        tolerance = rng.choice([0, 0.05])
        hours = [Hour(pulls, rng.binomial(pulls, [0.1, rng.uniform(0.2, 0.9)]))]
        result = run(experiment(2), hours, tolerance=tolerance)
        shown = result.arms[1].difference
        assert (result.winner == "a1") == bool(shown and shown.lower > -tolerance)
        winners += result.winner == "a1"
    assert 50 < winners < 150


def test_the_control_may_be_any_arm():
    arm = run(experiment(2, control="a1"), WORKED).arms[0]
    estimate, lower, upper = DIFFERENCE
    assert astuple(arm.difference) == pytest.approx((-estimate, -upper, -lower), abs=1e-6)
    assert arm.lift.lower == pytest.approx(1 / (1 + LIFT[2]) - 1, abs=1e-6)


@pytest.mark.parametrize("low", [0, 100, -100])
def test_lift_is_in_the_rewards_own_units_and_needs_a_control_above_zero(low):
    hours = [replace(h, sums=low * np.array(h.pulls) + 8 * np.array(h.sums)) for h in WORKED]
    arm = run(experiment(2, reward_min=low, reward_max=low + 8), hours).arms[1]
    assert astuple(arm.difference) == pytest.approx(8 * np.array(DIFFERENCE), abs=1e-5)
    if low < 0:
        assert arm.lift is None
    else:
        control = low + 8 * DIFFERENCE[0] / LIFT[0]
        assert arm.lift.estimate == pytest.approx(8 * DIFFERENCE[0] / control, rel=1e-4)


def test_quiet_rewards_are_told_apart_long_before_coins_would_be():
    means = np.array([0.84, 0.86])
    coins = Hour([800, 800], 800 * means)
    scores = replace(coins, squares=800 * (means**2 + 0.08**2))
    assert [run(experiment(2), [hour]).winner for hour in (coins, scores)] == ["", "a1"]


def test_a_level_that_moves_between_hours_cancels_out():
    # The arms are equal, but one had most of the good hours.
    hours = [Hour([9000, 1000], [900, 100]), Hour([1000, 9000], [20, 180])] * 5
    result = run(experiment(2), hours)
    assert result.arms[0].mean > 3 * result.arms[1].mean
    assert (result.winner, result.arms[1].difference.estimate) == ("", pytest.approx(0))


def test_an_hour_in_which_the_level_jumped_between_the_arms_turns_names_no_winner():
    before, after = Hour([20_000] * 2, [6000] * 2), Hour([20_000] * 2, [600] * 2)
    hours = [*[before] * 10, Hour([20_000] * 2, [6000, 600]), *[after] * 3]
    result = run(experiment(2), hours)
    assert result.winner == ""
    assert result.arms[1].difference.lower < 0 < result.arms[1].difference.upper


@pytest.mark.parametrize(
    "hour",
    [Hour([19, 19], [4, 15]), Hour([500, 500], [0, 0]), Hour([500, 500], [50, 50], squares=[5, 5])],
    ids=["few decisions", "no success", "constant rewards"],
)
def test_nothing_is_said_without_evidence_of_the_noise(hour):
    assert run(experiment(2), [hour]).arms[1].difference is None


def test_noise_that_rounding_has_swallowed_names_no_winner():
    sums = 500 * np.array([1e9, 1e9 + 0.01])
    hours = [Hour([500, 500], sums, squares=sums**2 / 500)]
    result = run(experiment(2, sigma=1.0, default_reward=1e9), hours)
    assert (result.winner, result.arms[1].difference) == ("", None)


def test_a_period_counts_once_it_is_a_day_old_or_has_nearly_all_its_rewards():
    def difference(reported, **state):
        hours = [Hour([1000, 1000], [100, 200], reported)]
        return run(experiment(2), hours, state=state).arms[1].difference

    assert difference([100, 200]) is difference([989, 989]) is None
    assert difference([100, 200], idle_hours=23) is None
    assert difference([100, 200], idle_hours=24).estimate == pytest.approx(0.1)
    assert difference([990, 990]).estimate == pytest.approx(100 / 990)


def test_quiet_hours_in_which_everyone_happened_to_buy_do_not_count_early():
    lucky, usual = Hour([4, 4], [40, 360], squares=[400, 32_400]), Hour([4, 4], [0, 0], [0, 0])
    of = experiment(2, reward_max=100)
    assert run(of, [lucky, usual, usual] * 8).arms[1].difference is None
    assert run(of, [lucky] * 8).arms[1].difference.estimate == pytest.approx(80)


def test_an_early_look_changes_differences_and_lifts_and_nothing_else():
    hours = [Hour([5000, 5000], [100, 400], reported=[100, 400])]
    usual, early = run(experiment(2), hours), run(experiment(2), hours, include_pending=True)
    assert early.arms[1].lift.lower > 1
    assert (usual.winner, usual.arms[1].lift) == ("", None)
    assert replace(early, arms=usual.arms) == usual


def test_a_winner_beats_every_active_arm_not_only_the_control():
    hours = [Hour([5000] * 3, [200, 400, 410])]
    assert run(experiment(3), hours).winner == ""
    assert run(experiment(3), hours, tolerance=0.03).winner == "a2"
    of = experiment(3)
    retired = replace(of, arms=(*of.arms[:2], Arm("a2", retired=True)))
    assert run(retired, hours).winner == "a1"


@pytest.mark.parametrize(
    ("settings", "basis"),
    [
        ({}, "adaptive"),
        ({"uniform_share": 0.2}, "adaptive"),
        (
            {"uniform_share": 0.2, "auto_conclude": AutoConclude(basis=WinnerBasis.ADAPTIVE)},
            "adaptive",
        ),
        ({"uniform_share": 0.2, "auto_conclude": AutoConclude()}, "randomized"),
        ({"uniform_share": 1}, "randomized"),
        ({"uniform_share": 0.2, "segment_by": ("device",)}, "randomized"),
    ],
)
def test_the_definition_chooses_the_decisions_that_are_compared(settings, basis):
    hours = [Hour([5000] * 2, [200, 400], uniform=True), Hour([5000] * 2, [200, 380])]
    result = run(experiment(2, **settings), hours)
    assert (result.winner, result.winner_basis) == ("a1", basis)
    assert result.arms[1].lift.estimate == pytest.approx(1 if basis == "randomized" else 0.95)


def test_the_uniform_decisions_are_no_second_chance_to_win():
    uniform, level = Hour([5000] * 2, [200, 300], uniform=True), Hour([9000] * 2, [450, 450])
    assert run(experiment(2, uniform_share=1), [uniform, *[level] * 9]).winner == "a1"
    assert run(experiment(2, uniform_share=0.2), [uniform, *[level] * 9]).winner == ""


def test_a_large_field_is_compared_with_the_control_and_in_full_once_it_is_small():
    hours = [Hour([10_000] * 40, [400] * 39 + [600])]
    of = experiment(40)
    large = run(of, hours)
    assert (large.winner, large.arms[39].lift.estimate) == ("", pytest.approx(0.5))
    arms = tuple(replace(arm, retired=0 < place < 9) for place, arm in enumerate(of.arms))
    assert run(replace(of, arms=arms), hours).winner == "a39"


def test_an_edit_starts_an_arms_comparisons_afresh_and_ends_wins_by_its_own_interval():
    before, after = Hour([1000] * 3, [100, 110, 500]), Hour([1000] * 3, [100, 110, 120])
    state = {"edits": {2: 3000}}
    assert run(experiment(3), [before]).winner == "a2"
    edited = run(experiment(3), [before], state=state)
    assert (edited.winner, edited.arms[2].difference) == ("", None)
    later = run(experiment(3), [before, after], state=state)
    assert [arm.difference.estimate for arm in later.arms[1:]] == pytest.approx([0.01, 0.02])


def in_buckets_of(hours_each, state):
    """As an earlier release kept it."""
    buckets = tuple(
        replace(bucket, end_ms=bucket.start_ms + hours_each * HOUR_MS)
        for bucket in state.buckets[::hours_each]
    )
    cells = replace(state.cells, bucket=state.cells.bucket // hours_each)
    return replace(state, buckets=buckets, cells=cells)


def test_long_buckets_count_in_full_only_while_rates_are_steady():
    def lift(hours):
        state = in_buckets_of(2, snapshot(experiment(2), hours))
        return audit(state, AuditOptions()).arms[1].lift

    steady = [Hour([5000] * 2, [250, 500])] * 4
    day, night = Hour([1000, 9000], [100, 900]), Hour([9000, 1000], [180, 20])
    assert lift(steady).estimate == pytest.approx(1)
    assert lift([day, night, night, night]) is None
    uniform = [Hour([5000] * 2, [n, 2 * n], uniform=True) for n in (250, 250, 900, 900)]
    assert lift(uniform).estimate == pytest.approx(1)


def folded(state):
    return replace(state, folded=Periods(state).fold(), folded_before=state.foldable_before)


def test_folding_changes_no_figure_and_an_edit_drops_what_was_folded():
    rng = np.random.default_rng(0)
    pulls = rng.integers(0, 3000, (30, 3))
    hours = [Hour(n, rng.binomial(n, [0.1, 0.11, 0.2]), uniform=n[0] > 2000) for n in pulls]
    state = snapshot(experiment(3, reward_window_ms=5 * HOUR_MS), hours)
    assert folded(state).folded_before == 1 + pulls[:25].sum()
    plain, kept = (audit(each, AuditOptions()) for each in (state, folded(state)))
    assert kept.verdict == plain.verdict
    for ours, theirs in zip(kept.arms[1:], plain.arms[1:], strict=True):
        assert astuple(ours.lift) == pytest.approx(astuple(theirs.lift))

    edited = audit(replace(folded(state), edits={2: int(pulls.sum())}), AuditOptions())
    assert (edited.arms[1].lift, edited.arms[2].lift) == (kept.arms[1].lift, None)


@pytest.mark.parametrize("window_hours", [1, 24 * 7])
def test_a_year_keeps_few_buckets_and_none_grows_past_an_hour_before_it_is_folded(window_hours):
    state = snapshot(experiment(2, reward_window_ms=window_hours * HOUR_MS), [])
    buckets, folded_before = [], 0
    for day in range(0, 365, 5):
        for half_hour in range(48 * day, 48 * (day + 1)):
            start_ms = half_hour * HOUR_MS // 2
            buckets.append(Bucket(1 + half_hour, start_ms, start_ms + HOUR_MS // 2, 0))
        now = replace(state, buckets=tuple(buckets), now_ms=buckets[-1].end_ms)
        folded_before = replace(now, folded_before=folded_before).foldable_before
        for earlier, later in plan_merges(replace(now, folded_before=folded_before)):
            assert later.first_round < folded_before or later.end_ms - earlier.start_ms <= HOUR_MS
            at = buckets.index(earlier)
            buckets[at : at + 2] = [replace(earlier, end_ms=later.end_ms)]
    assert len(buckets) <= bucket_budget(state.experiment) + window_hours
    assert sum(map(now.is_settled, buckets)) >= 48


def test_the_forecast_is_when_the_winner_comes_if_the_estimates_hold():
    hour = Hour([500, 500, 1000], [20, 22, 55])
    needed = run(experiment(3), [hour] * 2).decisions_needed
    first = next(hours for hours in range(2, 99) if run(experiment(3), [hour] * hours).winner)
    assert (first - 3) * 2000 < needed <= (first - 2) * 2000
    assert run(experiment(3), [hour] * first).decisions_needed is None


def test_the_forecast_counts_on_decisions_that_have_yet_to_settle():
    of, hour = experiment(2, reward_window_ms=20 * HOUR_MS), Hour([500] * 2, [20, 30], [20, 30])
    assert run(of, [hour] * 22).decisions_needed == 0
    assert run(of, [hour] * 19).decisions_needed is None


def test_equal_estimates_have_a_forecast_only_under_a_tolerance():
    hours = [Hour([1000] * 2, [50] * 2)]
    assert run(experiment(2), hours).decisions_needed is None
    assert run(experiment(2), hours, tolerance=0.01).decisions_needed > 10_000


@pytest.mark.parametrize(
    ("hours", "leader"),
    [
        ([*[Hour([5000, 5000, 0], [600, 500, 0])] * 3, Hour([30] * 3, [3, 3, 4])], "a0"),
        ([*[Hour([5000, 5000, 0], [600, 500, 0])] * 3, Hour([30] * 3, [3, 3, 11])], "a2"),
        ([Hour([5000, 5000, 3], [50, 70, 2], reported=[50, 70, 2])], "a1"),
        ([Hour([5000, 0, 0], [500, 0, 0]), Hour([30, 0, 30], [3, 0, 4])], ""),
        ([Hour([30] * 3, [3, 3, 4])], "a2"),
    ],
    ids=["by luck", "clearly", "before anything counts", "with one rival", "like all the others"],
)
def test_an_arm_that_is_barely_tried_leads_only_if_it_is_clearly_ahead(hours, leader):
    result = run(experiment(3), hours)
    assert (result.winner, result.leader) == ("", leader)


def test_a_reversal_withholds_the_winner_unless_it_is_within_the_tolerance():
    hours = [Hour([3000] * 2, [900, 1500])] * 10 + [Hour([3000] * 2, [900, 600])]
    result = run(experiment(2), hours)
    assert (result.winner, result.leader, result.decisions_needed) == ("", "a1", None)
    assert (result.warnings[0].kind, result.warnings[0].arm) == (WarningKind.REVERSAL, "a1")
    assert run(experiment(2), hours, tolerance=0.15).winner == "a1"


@pytest.mark.parametrize(
    ("latest", "winner"),
    [
        (Hour([2, 3000], [1, 0]), ""),
        (Hour([100, 3000], [3, 150]), "a1"),
        (Hour([2, 3000], [1, 1200]), "a1"),
    ],
    ids=["below a starved rival", "with its rival", "not below its rival"],
)
def test_a_winner_that_falls_below_what_a_rival_had_waits_to_see_the_rival_fall(latest, winner):
    assert run(experiment(2), [*[Hour([500, 3000], [150, 1500])] * 5, latest]).winner == winner


def test_a_few_rewards_that_may_never_come_cannot_make_a_winner():
    # The second arm scores higher, but fails for 1.5% of its users, who then report nothing.
    means, reported = np.array([0.8, 0.805]), np.array([5000, 4925])
    hours = [Hour([5000] * 2, reported * means, reported, squares=reported * (means**2 + 0.04**2))]
    early, settled = (run(experiment(2), hours, state={"settled": each}) for each in (False, True))
    assert (early.winner, settled.winner) == ("", "a0")
    assert early.arms[1].lift.lower < settled.arms[1].lift.estimate < 0 < early.arms[1].lift.upper


def test_a_tolerance_never_admits_an_arm_that_is_clearly_beaten():
    hours = [Hour([300] * 2, [145, 150], uniform=True), Hour([9000] * 2, [4500, 4100])]
    assert run(experiment(2), hours, tolerance=0.25).winner == "a0"


@pytest.mark.parametrize(("successes", "warns"), [(0, True), (1200, False)])
def test_a_leader_that_has_not_won_gets_a_reversal_only_if_its_mean_halves(successes, warns):
    hours = [*[Hour([20, 3000], [9, 1500])] * 5, Hour([0, 3000], [0, successes])]
    result = run(experiment(2), hours)
    assert (WarningKind.REVERSAL in [each.kind for each in result.warnings]) == warns


FIRST_WELL_THEN_BADLY = [
    Hour(pulls, np.multiply(pulls, [0.3, rate, 0.3]), uniform=True)
    for rate in [0.5] * 22 + [0.24] * 15
    for pulls in ([0, 500, 500], [500, 0, 500], [500, 500, 0])
]
BROKEN_WHILE_RIVALS_STARVE = [
    *[Hour([500] * 3, [150, 250, 150])] * 5,
    *(Hour([0, 1000, 0], [0, sales, 0]) for sales in [500] * 30 + [20] * 5),
]


@pytest.mark.parametrize(
    ("hours", "sets"),
    [(FIRST_WELL_THEN_BADLY, 3), (BROKEN_WHILE_RIVALS_STARVE, 1)],
    ids=["beaten", "fallen"],
)
def test_a_reversal_shows_though_every_decision_has_exclusions_and_is_folded(hours, sets):
    plain = snapshot(experiment(3, reward_window_ms=HOUR_MS), hours)
    excluding = replace(plain, cells=replace(plain.cells, group=2 + plain.cells.bucket % sets))
    folded = replace(excluding, folded=fold(excluding), folded_before=excluding.foldable_before)
    for each in (excluding, folded):
        result = audit(each, AuditOptions())
        assert (result.winner, result.warnings[0].kind) == ("", WarningKind.REVERSAL)
