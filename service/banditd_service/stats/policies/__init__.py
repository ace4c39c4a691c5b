"""The policies, as pure functions of a model's view. Every module here is one, and is a `Rule`.

Each has a twin of the same name in store/lua/policies/, which serves.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any, Protocol, cast

import numpy as np

from banditd_service.domain.experiment import Policy
from banditd_service.domain.rewards import Rewards
from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.model import View


class Rule(Protocol):
    POLICY: Policy

    def score(self, view: View, **parameters: Any) -> Floats:
        """A finite score for every arm, higher being better.

        A random policy also gets `rng` or, if it only tosses a coin, `heads`.

        Unless the policy needs the spread, verification relies on a score without chance never
        falling as t grows, and depending on other arms only by never rising with their best mean.
        """

    def index(self, scores: Floats, rewards: Rewards) -> Floats:
        """The scores as an audit shows them. A random policy has none."""


_MODULES = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
_RULES = {rule.POLICY: rule for rule in cast("list[Rule]", list(_MODULES))}

POLICIES = {policy.name: policy for policy in _RULES}
DEFAULT_POLICY = POLICIES["ucb1"]


def score(
    policy: Policy, view: View, parameters: dict[str, float], rng: np.random.Generator | None = None
) -> Floats:
    """Higher is better: +inf for an untried arm, and −inf for one that is not eligible."""
    if policy.tosses_coin and rng:
        return _score(
            policy, view, **parameters, heads=rng.random((*view.mean.shape[:-1], 1)) < 0.5
        )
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
    scores = np.where(view.n > 0, _RULES[policy].score(view, **arguments), np.inf)
    return scores if view.eligible.all() else np.where(view.eligible, scores, -np.inf)


def choose(
    policy: Policy, view: View, parameters: dict[str, float], rng: np.random.Generator | None = None
) -> Ints:
    """The arm with the best score. Ties go to the smallest n, then to the earliest."""
    scores = score(policy, view, parameters, rng)
    tied = scores == scores.max(axis=-1, keepdims=True)
    chosen: Ints = np.where(tied, view.n, np.inf).argmin(axis=-1)
    return chosen


def indexes(policy: Policy, view: View, parameters: dict[str, float], rewards: Rewards) -> Floats:
    """Each arm's index for an audit. Not finite where there is none to show."""
    if policy.is_random:
        return np.full_like(view.mean, np.inf)
    return _RULES[policy].index(score(policy, view, parameters), rewards)
