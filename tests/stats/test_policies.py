from decimal import Decimal, localcontext

import numpy as np
import pytest
from scipy import integrate, stats

from banditd_service.domain.history import Tallies
from banditd_service.domain.rewards import Bounded, Measure, SubGaussian
from banditd_service.stats import policies
from banditd_service.stats.arrays import kl_upper
from banditd_service.stats.model import View, ledger_view
from banditd_service.stats.policies import POLICIES

DETERMINISTIC = [policy for policy in POLICIES.values() if not policy.is_random]


def view(means, pulls, active=None):
    means, pulls = np.array(means, float), np.array(pulls)
    active = np.full(means.shape[-1], True) if active is None else np.array(active)
    return View(pulls, means, pulls.sum(axis=-1) + 1, active)


def choose(policy, view):
    parameters = {name: default(Bounded()) for name, default in policy.parameters.items()}
    return policies.choose(policy, view, parameters, np.random.default_rng(0))


def test_ucb1_explores_a_barely_tried_arm():
    scores = policies.score(POLICIES["ucb1"], view([0.6, 0.5], [1000, 2]), {"alpha": 2})
    assert scores == pytest.approx([0.72, 3.13], abs=0.005)


@pytest.mark.parametrize("policy", POLICIES.values(), ids=str)
def test_the_earliest_untried_active_arm_goes_first(policy):
    now = view([1, 0, 0, 0], [1, 0, 0, 0], active=[True, False, True, True])
    assert choose(policy, now) == 2


@pytest.mark.parametrize("policy", POLICIES.values(), ids=str)
def test_an_inactive_arm_is_never_chosen(policy):
    assert choose(policy, view([1, 0], [1, 10**9], active=[False, True])) == 1


@pytest.mark.parametrize("policy", DETERMINISTIC, ids=str)
def test_ties_go_to_the_fewest_pulls_and_then_the_earliest(policy):
    assert choose(policy, view([1, 1, 1], [9, 4, 4])) == 1


@pytest.mark.parametrize("policy", DETERMINISTIC, ids=str)
def test_leading_axes_are_independent_bandits(policy):
    rng = np.random.default_rng(0)
    means, pulls = rng.random((20, 4)), rng.integers(0, 30, (20, 4))
    alone = [choose(policy, view(*one)) for one in zip(means, pulls, strict=True)]
    assert choose(policy, view(means, pulls)).tolist() == alone


def drawn_among(policy, means, pulls, outstanding=True):
    """Each arm's share of many draws."""
    parameters = {name: default(Bounded()) for name, default in policy.parameters.items()}
    now, rng = view([means] * 6000, [pulls] * 6000), np.random.default_rng(0)
    chosen = policies.choose(policy, now, parameters, rng, outstanding=outstanding)
    return (np.bincount(chosen, minlength=len(means)) / 6000).tolist()


@pytest.mark.parametrize("policy", DETERMINISTIC, ids=str)
def test_near_ties_are_drawn_evenly_but_only_while_rewards_are_outstanding(policy):
    means, third = [0.5, 0.598, 0.6, 0.599], pytest.approx(1 / 3, abs=0.025)
    assert drawn_among(policy, means, [40] * 4) == [0, third, third, third]
    assert drawn_among(policy, means, [40] * 4, outstanding=False) == [0, 0, 1, 0]


@pytest.mark.parametrize("policy", DETERMINISTIC, ids=str)
def test_neither_an_untried_arm_nor_one_that_is_a_pull_ahead_is_a_near_tie(policy):
    assert drawn_among(policy, [0.5, 0, 0], [9, 0, 0]) == [0, 1, 0]
    assert drawn_among(policy, [0, 0], [10, 9]) == [0, 1]


@pytest.mark.parametrize("policy", DETERMINISTIC, ids=str)
def test_a_draw_is_among_the_best_sixteen_at_most(policy):
    shares = drawn_among(policy, np.linspace(0.6, 0.601, 20), [40] * 20)
    assert shares == [0] * 4 + [pytest.approx(1 / 16, abs=0.013)] * 16


def test_imed_measures_from_the_best_active_arm():
    now = view([0.9, 0.5, 0.25], [10, 20, 8], active=[False, True, True])
    divergence = stats.entropy([0.25, 0.75], [0.5, 0.5])
    expected = [np.inf, np.log(20), 8 * divergence + np.log(8)]
    assert policies.indexes(POLICIES["imed"], now, {}, Bounded()) == pytest.approx(expected)


def test_thompson_chooses_an_arm_as_often_as_it_is_likely_best():
    draws = 40_000
    chosen = choose(POLICIES["thompson"], view([[0.25, 0.5]] * draws, [[10, 4]] * draws))
    chance, _ = integrate.quad(
        lambda x: stats.beta.pdf(x, 3, 3) * stats.beta.cdf(x, 3.5, 8.5), 0, 1
    )
    assert chosen.mean() == pytest.approx(chance, abs=0.007)


def test_a_pending_pull_is_worth_the_default():
    ledger = Tallies(np.array([4, 0]), np.array([1, 0]), np.array([8.0, 0.0]))
    for rewards, means in (Bounded(-2, 8, 0), [0.4, 0.2]), (SubGaussian(2, -8), [-2, -4]):
        assert ledger_view(Measure(rewards), ledger, 5, np.full(2, True)).mean.tolist() == means


def exact_kl_upper(mean, radius):
    with localcontext(prec=40):
        p = low = Decimal(mean)
        high = Decimal(1)
        while high - low > 1e-14:
            q = (low + high) / 2
            divergence = (p * (p / q).ln() if p else 0) + (1 - p) * ((1 - p) / (1 - q)).ln()
            low, high = (q, high) if divergence <= Decimal(radius) else (low, q)
        return float(low)


@pytest.mark.parametrize("mean", [0, 1e-300, 1e-9, 0.03, 0.5, 0.97, 1 - 1e-9, 1])
def test_kl_ucbs_bound_is_accurate_at_the_extremes(mean):
    for radius in 0.0, 1e-15, 2e-8, 1e-3, 0.7, 21.0, 1000.0:
        bound = kl_upper(np.array([float(mean)]), np.array([radius]))
        assert bound[0] == pytest.approx(exact_kl_upper(mean, radius), abs=1e-12)
