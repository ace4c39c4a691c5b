"""The policies, as pure functions of a model's view. Every module here is one, and is a `Rule`.

Each has a twin of the same name in store/lua/policies/, which serves.
"""

from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from banditd_service.domain.experiment import Policy
from banditd_service.domain.rewards import Rewards
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.model import View


class Rule(Protocol):
    POLICY: Policy

    def score(self, view: View, **parameters: Any) -> Floats:
        """A finite score for every arm, higher being better.

        A random policy also gets `rng` or, if it only tosses a coin, `heads`.

        No arm's score may depend on another arm that is not eligible.

        Verification relies on two more things, unless the policy is random or needs the spread: a
        score never falls as t grows, and depends on the other arms only through their best mean,
        with which it never rises.
        """

    def index(self, scores: Floats, rewards: Rewards) -> Floats:
        """The scores as an audit shows them. Leave it out if they are scaled rewards, or random."""


_MODULES = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
_RULES = {rule.POLICY.name: rule for rule in cast("list[Rule]", list(_MODULES))}

POLICIES = {name: rule.POLICY for name, rule in _RULES.items()}
DEFAULT_POLICY = POLICIES["ucb1"]

MOST_TIES = 16
_ROUNDING = 1e-12  # an arm must clear a bar by more than this


class Bar(NamedTuple):
    """An arm's n, mean and score as they would be after one more pending pull."""

    n: Floats
    mean: Floats
    score: Floats  # which its near ties exceed, if it is the best


def score(
    policy: Policy, view: View, parameters: dict[str, float], rng: np.random.Generator | None = None
) -> Floats:
    """Higher is better: +inf for an untried arm, and −inf for one that is not eligible."""
    if policy.tosses_coin and rng:
        heads = rng.random((*view.mean.shape[:-1], 1)) < 0.5
        return _score(policy, view, **parameters, heads=heads)
    return _score(policy, view, **parameters, **({"rng": rng} if policy.is_random else {}))


def rankings(policy: Policy, view: View, parameters: dict[str, float]) -> list[Floats]:
    """Each set of scores that a decision may have followed: one, or one for each side of a coin.

    Of a policy that draws its scores, all that is known is that untried arms come first.
    """
    if policy.tosses_coin:
        return [_score(policy, view, **parameters, heads=side) for side in (True, False)]
    if policy.is_random:
        return [np.where(view.eligible & (view.n == 0), np.inf, 0)]
    return [_score(policy, view, **parameters)]


def _score(policy: Policy, view: View, **arguments: Any) -> Floats:
    scores = np.where(view.n > 0, _RULES[policy.name].score(view, **arguments), np.inf)
    return scores if view.eligible.all() else np.where(view.eligible, scores, -np.inf)


def choose(
    policy: Policy,
    view: View,
    parameters: dict[str, float],
    rng: np.random.Generator | None = None,
    *,
    outstanding: bool | Mask = False,
) -> Ints:
    """The best arm or, for a bandit that has rewards `outstanding`, one of its near ties.

    Those are the best arm and the arms above its `Bar`, up to the best MOST_TIES. They are for a
    policy without chance of its own. store/lua/modules/ranking.lua is the twin, and says why.
    """
    scores = score(policy, view, parameters, rng)
    best = best_of(scores, view)
    if policy.is_random or not np.any(outstanding):
        return best
    assert rng, "near ties are drawn at random"
    is_near = scores > bars(policy, view, parameters, best[..., np.newaxis]).score
    draws = outstanding & np.isfinite(scores.max(axis=-1))  # untried arms go in order
    count = np.where(draws, is_near.sum(axis=-1).clip(1, MOST_TIES), 1)
    order = np.lexsort((np.broadcast_to(view.n, scores.shape), -scores))
    return np.take_along_axis(order, np.asarray(rng.integers(count))[..., np.newaxis], -1)[..., 0]


def best_of(scores: Floats, view: View) -> Ints:
    """Equal scores go to the smallest n, then to the earliest arm."""
    tied = scores == scores.max(axis=-1, keepdims=True)
    best: Ints = np.where(tied, view.n, np.inf).argmin(axis=-1)
    return best


def bars(policy: Policy, view: View, parameters: dict[str, float], arms: Ints) -> Bar:
    """For each bandit's `arms`. Neither t changes, nor what the policy takes from all the arms."""
    ns, means, eligible = np.broadcast_arrays(view.n, view.mean, view.eligible)
    n, mean = (np.take_along_axis(each, arms, -1) for each in (ns, means))
    worth = np.asarray(view.pull_worth)[..., np.newaxis]
    mean = np.where(np.isnan(worth), mean, (n * mean + worth) / (n + 1))
    n = n + np.asarray(view.pull_n)[..., np.newaxis]
    # They are scored as further arms, which are not eligible and so change nothing for the rest.
    beside = replace(
        view,
        n=np.concatenate([ns, n], axis=-1),
        mean=np.concatenate([means, mean], axis=-1),
        eligible=np.concatenate([eligible, np.full(n.shape, False)], axis=-1),
    )
    scores = _RULES[policy.name].score(beside, **parameters)[..., ns.shape[-1] :]
    return Bar(n, mean, scores + _ROUNDING)


def indexes(policy: Policy, view: View, parameters: dict[str, float], rewards: Rewards) -> Floats:
    """Each arm's index for an audit. Not finite where there is none to show."""
    if policy.is_random:
        return np.full_like(view.mean, np.inf)
    rule, scores = _RULES[policy.name], score(policy, view, parameters)
    if hasattr(rule, "index"):
        return rule.index(scores, rewards)
    return rewards.offset + rewards.scale * scores
