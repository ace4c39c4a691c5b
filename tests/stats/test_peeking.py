"""The audit's promises, on simulated traffic that is audited again and again.

A few runs of one policy on each site can only catch a gross failure. `make peeking` holds many runs
of every policy to the promised 5%.
"""

import os
from collections import Counter
from dataclasses import replace
from itertools import cycle, product

import pytest
from scipy import stats

from banditd_service.domain.audit import AuditOptions
from banditd_service.stats.audit.findings import audit
from banditd_service.stats.policies import POLICIES
from banditd_service.stats.simulation.outcomes import Revenue
from tests.stats import stock
from tests.stats.snapshots import HOUR_MS
from tests.stats.traffic import Site, Traffic

RUNS = int(os.environ.get("PEEKING_RUNS", "6"))  # of each policy
IS_THOROUGH = RUNS >= 100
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


# Bayes-UCB so rarely proves a winner that a few runs of it alone would show none.
BAYES_UCB, *OTHERS = POLICIES.values()
_turns = cycle(OTHERS)


def with_policies(sites):
    cases = [
        (site, [*OTHERS, BAYES_UCB] if IS_THOROUGH else [next(_turns)]) for site in sites.values()
    ]
    return pytest.mark.parametrize(("site", "policies"), cases, ids=sites)


def shares(site, policies):
    """For each thing that can happen at a look, the share of runs in which it ever did."""
    truth = {f"a{arm}": mean for arm, mean in enumerate(site.means)}
    options, runs = AuditOptions(true_means=truth), Counter()
    for seed, policy in enumerate(policies):
        traffic, found = Traffic(site, policy, RUNS, seed), Counter()
        for run in range(RUNS):
            seen = set()
            for look in traffic.looks(run, BETWEEN_LOOKS):
                differences = traffic.true_differences(run, look.now_ms // HOUR_MS)
                seen.update(events(audit(look, options), site.means, differences))
            found.update(seen)
        print(f"\n  {policy}: {dict(sorted(found.items()))}", end="")
        runs += found
    found = Counter({event: count / (RUNS * len(policies)) for event, count in runs.items()})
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
        yield result.winner_basis.value
    yield from (warning.kind.value for warning in result.warnings)


def at_most(share):
    """What the measured share may be, if the true one is this."""
    return share if IS_THOROUGH else stats.binom.isf(0.01, RUNS, share) / RUNS


def check_what_holds_of_any_arms(site, found):
    assert found["comparison missed"] <= at_most(0.05)
    if site.swing or site.falls:
        assert found["drift"] >= 0.8
    else:
        assert max(found["mean missed"], found["drift"]) <= at_most(0.05)
        assert found["reversal"] <= at_most(0.01)


@with_policies(SITES)
def test_equal_arms_rarely_get_a_winner_or_a_lift(site, policies):
    site = replace(site, rates=(site.rates[1],) * 2)
    found = shares(site, policies)
    assert found["winner"] <= at_most(0.05)
    check_what_holds_of_any_arms(site, found)


@with_policies(SITES)
def test_unequal_arms_get_the_right_winner_and_lifts_that_cover_the_truth(site, policies):
    found = shares(site, policies)
    assert found["right winner"] > 0.3
    assert found["other winner"] <= at_most(0.01)
    assert not site.uniform_share or found["randomized"] >= 0.9
    check_what_holds_of_any_arms(site, found)


@with_policies({"steady": SLOW, "swing": replace(SLOW, swing=0.3)})
def test_thin_traffic_keeps_its_lift_and_while_steady_its_difference(site, policies):
    found = shares(site, policies)
    assert found["lift missed" if site.swing else "comparison missed"] <= at_most(0.05)
    assert found["other winner"] <= at_most(0.01)


@with_policies({"no uniform share": 0.0, "a share of 0.2": 0.2})
def test_equal_arms_rarely_get_a_winner_though_exclusions_follow_the_buyers(site, policies):
    found = Counter()
    for policy, seed in product(policies, range(RUNS)):
        looks = stock.looks(policy, site, seed, every=1 if IS_THOROUGH else 8)
        results = (audit(look, AuditOptions()) for look in looks)
        found.update({event for each in results for event in stock_events(each)})
    found = Counter({event: count / (RUNS * len(policies)) for event, count in found.items()})
    print(f"\nexclusions, uniform share {site}: {dict(sorted(found.items()))}")
    for event in ("winner", "comparison missed", "guardrail", "drift"):
        assert found[event] <= at_most(0.05), event
    assert found["reversal"] <= at_most(0.01)


def stock_events(result):
    figures = [figure for arm in result.arms for figure in (arm.difference, arm.lift) if figure]
    if not all(figure.lower <= 0 <= figure.upper for figure in figures):
        yield "comparison missed"
    if result.winner:
        yield "winner"
    yield from (warning.kind.value for warning in result.warnings)
