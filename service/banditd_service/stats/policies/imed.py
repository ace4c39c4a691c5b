"""IMED: the smallest n kl(mean, best mean) + ln n. Honda and Takemura (2015)."""

import numpy as np

from banditd_service.domain.experiment import Rewards
from banditd_service.stats.arrays import Floats
from banditd_service.stats.divergence import kl
from banditd_service.stats.policies.situation import Situation

DETERMINISTIC = True

_MARGIN = 1e-12  # keeps kl finite when the best mean is 0 or 1


def score(situation: Situation) -> Floats:
    best = np.where(situation.active, situation.means, 0).max(axis=-1, keepdims=True)
    pulls = situation.divisor
    return -(pulls * kl(situation.means, np.clip(best, _MARGIN, 1 - _MARGIN)) + np.log(pulls))


def index(scores: Floats, rewards: Rewards) -> Floats:
    return -scores
