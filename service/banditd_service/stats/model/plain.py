"""The view of a plain experiment, which is its ledger: every pull weighs 1, for ever."""

import numpy as np

from banditd_service.domain.history import Tallies
from banditd_service.domain.rewards import Bounded, Rewards
from banditd_service.stats.arrays import Floats, Mask, Numbers
from banditd_service.stats.model.view import View


def view(rewards: Rewards, tallies: Tallies, t: float | Numbers, eligible: Mask) -> View:
    default = (rewards.default - rewards.offset) / rewards.scale
    return View(tallies.pulls, scaled_means(rewards, tallies), t, eligible, pull_worth=default)


def means(rewards: Rewards, tallies: Tallies) -> Floats:
    """In reward units. A pull without a reward, and an untried arm, is worth the default."""
    total = tallies.reward_sum + (tallies.pulls - tallies.observations) * rewards.default
    return divided(total, tallies.pulls, rewards.default)


def scaled_means(rewards: Rewards, tallies: Tallies) -> Floats:
    return scaled(rewards, means(rewards, tallies))


def scaled(rewards: Rewards, values: Floats) -> Floats:
    values = (values - rewards.offset) / rewards.scale
    return values.clip(0, 1) if isinstance(rewards, Bounded) else values


def divided(total: Floats, weight: Numbers, otherwise: float | Floats) -> Floats:
    has_any = weight > 0
    return np.where(has_any, total / np.where(has_any, weight, 1), otherwise)
