"""How often the audit names a wrong winner, and how soon the right one.

Each case has 100 runs and allows 5 wrong winners, which a true rate of 15% passes once in 600.
`make peeking` has three times the runs, and the shops under two policies as well as an even split.
The figures for days and decisions are the medians of an independent implementation.
"""

import os
from dataclasses import replace

import numpy as np
import pytest

from banditd_service.domain.experiment import Aggregation
from banditd_service.stats.policies import POLICIES
from tests.stats.snapshots import experiment
from tests.stats.trials import Neighbours, Prompt, Shop, daily_reversals, first_winners

IS_THOROUGH = "PEEKING_RUNS" in os.environ
RUNS = 300 if IS_THOROUGH else 100
MOST_WRONG, SLACK = 0.05, 1.2

EVEN = {"uniform_share": 1}
TOP_TWO = {"policy": POLICIES["top_two"]}
SPLITS = {"even": EVEN}
if IS_THOROUGH:
    SPLITS |= {"ucb1": {}, "thompson": {"policy": POLICIES["thompson"], "uniform_share": 0.2}}


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=table)


def tried(traffic, arms, best, **settings):
    """The results, after checking how often any arm but the best won."""
    of = experiment(arms, **settings)
    results = first_winners(of, traffic.looks(of, RUNS, np.random.default_rng(0)), RUNS)
    wrong = results.share_won_by(*{*range(arms)} - {best})
    print(
        f"\nwrong {wrong:.1%}, right {np.mean(results.winner == best):.1%}, median day "
        f"{np.median(results.day):.1f}, median decisions {np.median(results.decisions):,.0f}"
    )
    assert wrong <= MOST_WRONG
    return results


SOONER_BUT_LESS = Shop((0.04, 0.025), (0.002, 0.025), delay_days=3)


@cases("split", SPLITS)
@cases(
    ("shop", "best", "day"),
    {
        "equal": (Shop((0.02, 0.02), (0.015, 0.015)), None, None),
        "equal, with repeat orders": (Shop((0.02, 0.02), (0.015, 0.015), again=0.4), None, None),
        "a fifth more": (Shop((0.02, 0.024), (0.015, 0.018)), 1, 5.2),
        "more only later": (Shop((0.02, 0.02), (0.015, 0.022)), 1, 8.0),
        "later and a little more": (Shop((0.035, 0.025), (0.01, 0.025)), 1, None),
        "later and more": (SOONER_BUT_LESS, 1, 13.6),
        "the same, ten times": (replace(SOONER_BUT_LESS, visitors_a_day=80_000), 1, 8.4),
    },
)
def test_rewards_that_come_over_days(shop, best, day, split):
    summed = {"aggregation": Aggregation.SUM, "reward_max": 2} if shop.again else {}
    results = tried(shop, 2, best, **split, **summed)
    if split is EVEN and day:
        assert np.median(results.day) <= SLACK * day
    elif split is EVEN and best:
        assert results.share_won_by(best) >= 0.61 / SLACK


@cases("split", SPLITS if IS_THOROUGH else {"ucb1": {}})  # where it is hardest to tell
@cases(
    ("shop", "best"),
    {
        "the control's stop": (Shop((0.05, 0.045), visitors_a_day=3000, tracked=(0, 1)), 0),
        "the arm loses half": (Shop((0.05, 0.055), visitors_a_day=3000, tracked=(1, 0.5)), 1),
    },
)
def test_reports_that_break_on_day_four(shop, best, split):
    tried(shop, 2, best, **split)


def test_whole_tracking_is_seldom_taken_for_broken():
    of, shop = experiment(2), Shop((0.02, 0.024), (0.015, 0.018))
    warned = daily_reversals(of, shop.looks(of, RUNS, np.random.default_rng(0)), RUNS)
    print(f"\non {warned.mean():.1%} of days, and ever in {warned.any(axis=0).mean():.1%} of runs")
    assert warned.mean() <= 0.02


MAILINGS = Neighbours(visitors=20_000, hours=2, is_mailing=True, head_start=1001)


@cases(
    "visitors",
    {
        "started together": Neighbours(),
        "purchases 200 visitors late": Neighbours(delay=200),
        "mailings": MAILINGS,
        "mailings with three arms": replace(MAILINGS, rates=(0.05, 0.05, 0.07)),
        "in lockstep": Neighbours(reports_zeros=True),
    },
)
def test_no_effect_beside_an_experiment_that_has_one(visitors):
    of = experiment(arms := len(visitors.rates))
    unguarded = replace(visitors, is_guarded=False).looks(of, 20, np.random.default_rng(0))
    assert first_winners(of, unguarded, 20).share_won_by(*range(arms)) > 0.5
    tried(visitors, arms, None)


@cases(
    ("rewards", "settings", "decisions"),
    {
        "conversions": (Prompt((0.04, 0.05), 500), EVEN, 14_300),
        "retention": (Prompt((0.182, 0.1902), 2000), EVEN, 83_000),
        "three scores": (Prompt((0.78, 0.84, 0.86), 50, 0.08), TOP_TWO, 1050),
        "six scores": (Prompt((0.7, 0.72, 0.74, 0.78, 0.775, 0.82), 50, 0.15), TOP_TWO, 1900),
    },
)
@pytest.mark.parametrize("are_equal", [False, True], ids=["unequal", "equal"])
def test_rewards_that_come_at_once(rewards, settings, decisions, are_equal):
    arms = len(rewards.means)
    if are_equal:
        tried(replace(rewards, means=rewards.means[:1] * arms), arms, None, **settings)
    else:
        results = tried(rewards, arms, arms - 1, **settings)
        assert np.median(results.decisions) <= SLACK * decisions
