"""Uneven splits and ramps that change while the level of rewards moves."""

from dataclasses import replace

import numpy as np
import pytest

from banditd_service.domain.audit import AuditOptions, WarningKind
from banditd_service.domain.experiment import Arm
from banditd_service.domain.history import Bucket, Outline, Segment, plan_merges
from banditd_service.domain.limits import DAY_MS, MAX_CHANGES_KEPT
from banditd_service.stats.audit import audit
from tests.stats.snapshots import HOUR_MS, Hour, experiment, snapshot

RUNS, DAYS = 20, 9
HOURS = np.arange(24 * DAYS)
LEVELS = {
    "swing": 1 + 0.5 * np.sin(2 * np.pi * HOURS / 24),
    "trend": np.geomspace(2, 0.5, len(HOURS)),
}
# The control's share by hour. Under the swing it is high by day and low by night, at first.
SPLITS = {
    "swing": np.select([HOURS < 12, HOURS < 36, HOURS < 48], [0.9, 0.5, 0.1], 0.5),
    "trend": np.repeat([0.9, 0.5, 0.1], len(HOURS) // 3),
}


def split_test(weights, **settings):
    of = experiment(len(weights), **{"uniform_share": 1, "reward_window_ms": HOUR_MS} | settings)
    return replace(of, arms=tuple(Arm(f"a{n}", weight=each) for n, each in enumerate(weights)))


def draw(rng, level, split, lift, visitors=1000):
    """By hour and arm, the pulls and the conversions."""
    pulls = rng.multinomial(visitors, np.c_[split, 1 - split])
    return pulls, rng.binomial(pulls, 0.05 * np.c_[level, level * (1 + lift)])


def look(pulls, sums, split, hours, **settings):
    """After so many hours, which have all settled. Everybody is in one segment."""
    pulls, sums, split = pulls[:hours], sums[:hours], split[:hours]
    eras = np.append(0, np.diff(split) != 0).cumsum()
    ends = tuple(pulls.sum(axis=1).cumsum()[np.flatnonzero(np.diff(eras))].tolist())
    of = split_test((split[-1], 1 - split[-1]), segment_by=("device",), **settings)
    table = np.stack([pulls, sums, sums, sums], axis=-1) * 1.0
    segment = Segment(0, 1, "phone", pulls.sum(axis=0), np.zeros_like(eras), eras, table)
    buckets = [Hour(*each, each[1], uniform=True) for each in zip(pulls, sums, strict=True)]
    return snapshot(of, buckets, settled=True, era_ends=ends, segments=(segment,))


def pooled(state):
    """As one period, with nothing known of the changes."""
    pulls, reports, sums = state.totals
    (segment,), hour = state.segments, Hour(pulls, sums, reports, uniform=True)
    one_era = replace(segment, slot_eras=0 * segment.slot_eras)
    return snapshot(state.experiment, [hour], settled=True, segments=(one_era,))


def misses(result, lift):
    """Whether the overall lift's interval does, and whether the segment's does."""
    lifts = result.arms[1].lift, result.segments[0].arms[1].lift
    return [bool(each) and not each.lower <= lift <= each.upper for each in lifts]


def kinds(result):
    return {each.kind for each in result.warnings}


@pytest.mark.parametrize("lift", [0, 0.2])
@pytest.mark.parametrize("shape", LEVELS)
def test_lifts_cover_the_truth_across_changes_of_weight_where_pooling_would_not(shape, lift):
    rng, split, missed, naive, winners = np.random.default_rng(1), SPLITS[shape], [], [], []
    stops = [24, 48, 72] if shape == "swing" else [72, 144, 216]
    for _ in range(RUNS):
        traffic = draw(rng, LEVELS[shape], split, lift, visitors=4000)
        states = [look(*traffic, split, hours) for hours in stops]
        results = [audit(each, AuditOptions()) for each in states]
        missed.append(np.any([misses(each, lift) for each in results], axis=0))
        naive.append(np.any([misses(audit(pooled(s), AuditOptions()), lift) for s in states], 0))
        winners += [each.winner for each in results if not lift or each is results[-1]]
    assert np.sum(missed, axis=0).max() <= 1
    assert np.sum(naive, axis=0).min() >= 0.9 * RUNS
    assert set(winners) == {"a1" if lift else ""}


@pytest.mark.parametrize("share", [0.1, 0.01])
def test_a_daily_dip_is_no_reversal_where_the_rival_is_rarely_drawn(share):
    rng, split = np.random.default_rng(2), np.full(len(HOURS), share)
    for _ in range(5):
        traffic = draw(rng, LEVELS["swing"], split, 0.3)
        for hours in range(18, len(HOURS), 24):
            assert WarningKind.REVERSAL not in kinds(
                audit(look(*traffic, split, hours), AuditOptions())
            )


@pytest.mark.parametrize("broken", [0, 1])
def test_broken_tracking_on_either_side_of_an_uneven_split_is_a_reversal(broken):
    rng, split = np.random.default_rng(3), np.full(len(HOURS), 0.9)
    pulls, sums = draw(rng, LEVELS["swing"], split, 0)
    sums[120:, broken] //= 2
    result = audit(look(pulls, sums, split, len(HOURS)), AuditOptions())
    assert (result.winner, WarningKind.REVERSAL in kinds(result)) == ("", True)


def test_a_ramp_within_a_period_leaves_the_lift_right():
    rng = np.random.default_rng(4)
    for _ in range(RUNS):
        # Each hour's second half has ten times the traffic, and twice the rate.
        halves = [draw(rng, n * LEVELS["swing"], 0 * HOURS + 0.5, 0.2, 50 * n**3) for n in (1, 2)]
        state = look(*np.sum(halves, axis=0), 0 * HOURS + 0.5, len(HOURS))
        assert misses(audit(state, AuditOptions()), 0.2) == [False, False]


def test_the_forecast_goes_by_the_present_weights():
    hours = [Hour([2000, 2000], [100, 120], uniform=True)]
    even, uneven = (
        audit(snapshot(split_test(weights), hours), AuditOptions()).decisions_needed
        for weights in [(1, 1), (9, 1)]
    )
    assert uneven / even == pytest.approx(0.25 / 0.09, rel=0.01)


def test_a_harmful_arm_goes_by_its_traffic_since_the_weights_changed():
    hours = [Hour([50_000] * 3, [5000, 5000, 2500], uniform=True)]
    hours.append(Hour([1000, 1000, 20], [100, 100, 1], uniform=True))
    state = snapshot(split_test((50, 50, 1)), hours, era_ends=(150_000,))
    assert WarningKind.HARMFUL_ARM not in kinds(audit(state, AuditOptions()))


def test_personalising_is_set_beside_an_even_split_whatever_the_weights():
    of = split_test((9, 1), uniform_share=0.5, segment_by=("device",))
    hours = [Hour([9000, 1000], [900, 300], uniform=True), Hour([0, 10_000], [0, 3000])]
    gain = audit(snapshot(of, hours), AuditOptions()).gain
    assert gain.estimate == pytest.approx(4200 - 20_000 * 0.2)


def test_periods_end_with_an_era_and_no_merge_crosses_one():
    buckets = tuple(Bucket(1 + 10 * n, 1000 * n, 1000 * (n + 1), 0) for n in range(300))
    for folded_before in 0, 2991:
        outline = Outline(
            experiment=split_test((1, 9)),
            now_ms=DAY_MS,
            buckets=buckets,
            last_round=3000,
            era_ends=(20, 50, 2500),
            folded_before=folded_before,
        )
        assert {2, 5, 250} <= {period.start for period in outline.periods}
        merged = {later.first_round for _, later in plan_merges(outline)}
        assert len(merged) == 300 - 96 - 3
        assert not merged & {21, 51, 2501}


def test_decisions_from_before_the_changes_that_are_kept_are_not_compared():
    # The first hour's eras are forgotten, and pooled they make it look as if a1 were far better.
    hours = [Hour([5000, 5000], [250, 2500], uniform=True)]
    hours += [Hour([10, 10], [1, 1], uniform=True)] * MAX_CHANGES_KEPT
    ends = tuple(10_000 + 20 * n for n in range(MAX_CHANGES_KEPT))
    result = audit(snapshot(split_test((1, 9)), hours, era_ends=ends), AuditOptions())
    assert (result.winner, result.arms[1].difference.estimate) == ("", 0)
