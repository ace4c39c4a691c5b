"""IMED: the smallest n kl(mean, best mean) + ln n. Honda and Takemura (2015)."""

import numpy as np

from banditd_service.domain.experiment import Policy
from banditd_service.domain.rewards import Rewards
from banditd_service.stats.arrays import Floats, kl
from banditd_service.stats.model import View

POLICY = Policy("imed", "IMED")

_EPSILON = 1e-12  # keeps kl finite when the best mean is 0 or 1


def score(view: View) -> Floats:
    best = np.where(view.eligible, view.mean, 0).max(axis=-1, keepdims=True)
    n = view.nonzero_n
    return -(n * kl(view.mean, np.clip(best, _EPSILON, 1 - _EPSILON)) + np.log(n))


def index(scores: Floats, rewards: Rewards) -> Floats:
    """The smallest is chosen, and it has no unit."""
    return -scores
