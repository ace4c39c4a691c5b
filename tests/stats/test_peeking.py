"""Whether intervals cover the truth, on simulated traffic that is audited again and again.

By default each test has one site, under UCB1; two are those that the corrections are for.
`make peeking` has every site under every policy, and more looks.
"""

import os
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest

from banditd_service.domain.audit import AuditOptions
from banditd_service.stats.audit import audit
from banditd_service.stats.policies import POLICIES
from banditd_service.stats.simulation.scenario import Revenue
from tests.stats import stock
from tests.stats.snapshots import HOUR_MS
from tests.stats.traffic import Site, Traffic

IS_THOROUGH = "PEEKING_RUNS" in os.environ
TRIED = list(POLICIES.values()) if IS_THOROUGH else [POLICIES["ucb1"]]
RUNS = int(os.environ.get("PEEKING_RUNS", "100"))  # of each policy
BETWEEN_LOOKS = 1 / 24 if IS_THOROUGH else 1 / 5  # as a share of the age

CONVERSIONS = (0.04, 0.06)
SITES = {
    "steady": Site((0.03, 0.04, 0.06)),
    "delayed": Site((0.03, 0.04, 0.06), delay_hours=1.5, window_hours=6),
    "revenue": Site((0.0057, 0.0088, 0.0125), Revenue(112.17, 106.2, 499)),
    "swing": Site(CONVERSIONS, swing=0.3, hours=60 * 24, steps_an_hour=5, block=800),
    "swing, uniform share": Site(CONVERSIONS, swing=0.3, uniform_share=0.2),
    "fall": Site((0.2, 0.3), falls=True),
}
SLOW = Site(CONVERSIONS, hours=60 * 24, steps_an_hour=5, block=40)


def sites(table, *by_default):
    names = list(table) if IS_THOROUGH else by_default
    return pytest.mark.parametrize("site", [table[name] for name in names], ids=names)


def shares(site):
    """For each thing that can happen at a look, the share of runs in which it ever did."""
    truth = {f"a{arm}": mean for arm, mean in enumerate(site.means)}
    options, runs = AuditOptions(true_means=truth), Counter()
    for seed, policy in enumerate(TRIED):
        traffic, found = Traffic(site, policy, RUNS, seed), Counter()
        for run in range(RUNS):
            seen = set()
            for look in traffic.looks(run, BETWEEN_LOOKS):
                differences = traffic.true_differences(run, look.now_ms // HOUR_MS)
                seen.update(events(audit(look, options), site.means, differences))
            found.update(seen)
        print(f"\n  {policy}: {dict(sorted(found.items()))}", end="")
        runs += found
    found = Counter({event: count / (RUNS * len(TRIED)) for event, count in runs.items()})
    print(f"\n{site.rates}: {dict(sorted(found.items()))}")
    return found


def events(result, means, differences):
    for arm, mean, difference in zip(result.arms, means, differences, strict=True):
        for name, true in ("difference", difference), ("lift", mean / means[0] - 1):
            if (figure := getattr(arm, name)) and not figure.lower <= true <= figure.upper:
                yield f"{name} missed"
                yield "comparison missed"
        if not arm.lower <= mean <= arm.upper:
            yield "mean missed"
    if not result.regret.lower <= result.true_regret <= result.regret.upper:
        yield "mean missed"
    if result.winner:
        yield "winner"
        yield "right winner" if result.winner == result.arms[-1].name else "other winner"
    yield from (warning.kind.value for warning in result.warnings)


def check_what_holds_of_any_arms(site, found):
    assert found["comparison missed"] <= 0.05
    if site.swing or site.falls:
        assert found["drift"] >= 0.8
    else:
        assert max(found["mean missed"], found["drift"]) <= 0.05
        assert found["reversal"] <= 0.01


@sites(SITES, "fall")
def test_equal_arms_rarely_get_a_winner_or_a_lift(site):
    site = replace(site, rates=(site.rates[1],) * 2)
    found = shares(site)
    assert found["winner"] <= 0.05
    check_what_holds_of_any_arms(site, found)


@sites(SITES, "delayed")
def test_unequal_arms_get_the_right_winner_and_lifts_that_cover_the_truth(site):
    found = shares(site)
    assert found["right winner"] > 0.3
    assert found["other winner"] <= 0.01
    check_what_holds_of_any_arms(site, found)


@sites({"steady": SLOW, "swing": replace(SLOW, swing=0.3)}, "swing")
def test_thin_traffic_keeps_its_lift_and_its_difference(site):
    found = shares(site)
    assert found["comparison missed"] <= 0.05
    assert found["other winner"] <= 0.01


@sites({"no uniform share": 0.0, "a share of 0.2": 0.2}, "no uniform share")
def test_equal_arms_rarely_get_a_winner_though_exclusions_follow_the_buyers(site):
    found = Counter()
    for policy, seed in product(TRIED, range(RUNS)):
        looks = stock.looks(policy, site, seed, every=3 if IS_THOROUGH else 12)
        results = (audit(look, AuditOptions()) for look in looks)
        found.update({event for each in results for event in stock_events(each)})
    found = Counter({event: count / (RUNS * len(TRIED)) for event, count in found.items()})
    print(f"\nexclusions, uniform share {site}: {dict(sorted(found.items()))}")
    for event in ("winner", "comparison missed", "guardrail", "drift"):
        assert found[event] <= 0.05, event
    assert found["reversal"] <= 0.01


def stock_events(result):
    figures = [figure for arm in result.arms for figure in (arm.difference, arm.lift) if figure]
    if not all(figure.lower <= 0 <= figure.upper for figure in figures):
        yield "comparison missed"
    if result.winner:
        yield "winner"
    yield from (warning.kind.value for warning in result.warnings)
