"""The view under `ignore_missing`, in which a decision with no report is no evidence.

Its twin is store/lua/modules/missing.lua, which adds in the same order. It needs every arm's
tallies, retired ones too.
"""

import math

from banditd_service.domain.history import Tallies
from banditd_service.domain.rewards import Rewards
from banditd_service.stats.arrays import Floats, Mask, Numbers
from banditd_service.stats.model.plain import divided, scaled
from banditd_service.stats.model.view import View


def view(rewards: Rewards, tallies: Tallies, t: float | Numbers, eligible: Mask) -> View:
    """An arm's n is its pulls times the share of all pulls that have a report.

    So n rises with each pull, and a burst of selections does not all go to one arm.
    """
    reported_share = (tallies.observations.sum(axis=-1) + 1) / t
    n = tallies.pulls * reported_share[..., None]
    mean = scaled(rewards, means(rewards, tallies))
    return View(n, mean, t, eligible, pull_n=reported_share, pull_worth=math.nan)


def means(rewards: Rewards, tallies: Tallies) -> Floats:
    """In reward units. An arm with no report takes the mean of all, or else the default."""
    reports = tallies.observations.sum(axis=-1, keepdims=True)
    pooled = divided(tallies.reward_sum.cumsum(axis=-1)[..., -1:], reports, rewards.default)
    return divided(tallies.reward_sum, tallies.observations, pooled)
