"""UCB1: the largest mean + sqrt(α ln t / n). Auer, Cesa-Bianchi and Fischer (2002) have α = 2."""

import numpy as np

from banditd_service.domain.experiment import Rewards
from banditd_service.stats.arrays import Floats
from banditd_service.stats.policies.situation import Situation

DETERMINISTIC = True


def score(situation: Situation) -> Floats:
    if situation.alpha is None:
        raise ValueError("UCB1 needs alpha")
    return situation.means + np.sqrt(situation.alpha * situation.log_round / situation.divisor)


def index(scores: Floats, rewards: Rewards) -> Floats:
    return rewards.offset + rewards.scale * scores
