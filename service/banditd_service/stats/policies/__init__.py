"""The numpy twins of the Lua policies. Each `Policy` value names a module here that is a `Rule`."""

from functools import cache
from importlib import import_module
from typing import Protocol, cast

import numpy as np

from banditd_service.domain.experiment import Policy, Rewards
from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.policies.situation import Situation, policy_means, scaled_means

__all__ = [
    "Situation",
    "choose",
    "indexes",
    "is_deterministic",
    "policy_means",
    "scaled_means",
    "score",
]


class Rule(Protocol):
    DETERMINISTIC: bool

    def score(self, situation: Situation) -> Floats:
        """A finite score for every arm, higher being better.

        The replay relies on a deterministic score never falling with the round, and depending on
        other arms only by never rising with their best mean.
        """

    def index(self, scores: Floats, rewards: Rewards) -> Floats:
        """The scores as an audit shows them. Only deterministic rules have this."""


@cache
def _rule(policy: Policy) -> Rule:
    return cast(Rule, import_module(f"{__name__}.{policy.value}"))


def is_deterministic(policy: Policy) -> bool:
    return _rule(policy).DETERMINISTIC


def score(policy: Policy, situation: Situation) -> Floats:
    """Higher is better: +inf for an untried active arm, and −inf for an inactive one."""
    scores = np.where(situation.pulls > 0, _rule(policy).score(situation), np.inf)
    return scores if situation.active.all() else np.where(situation.active, scores, -np.inf)


def choose(policy: Policy, situation: Situation) -> Ints:
    """The arm with the best score. Ties go to the fewest pulls, then to the earliest."""
    scores = score(policy, situation)
    tied = scores == scores.max(axis=-1, keepdims=True)
    chosen: Ints = np.where(tied, situation.pulls, np.inf).argmin(axis=-1)
    return chosen


def indexes(policy: Policy, situation: Situation, rewards: Rewards) -> Floats:
    """Each arm's index for an audit. Not finite where there is none to show."""
    if not is_deterministic(policy):
        return np.full_like(situation.means, np.inf)
    return _rule(policy).index(score(policy, situation), rewards)
