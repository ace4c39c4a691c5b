"""UCB1: the largest mean + sqrt(α ln t / n). Auer, Cesa-Bianchi and Fischer (2002) have α = 2."""

import numpy as np

from banditd_service.domain.experiment import Policy
from banditd_service.domain.rewards import Bounded, Rewards
from banditd_service.stats.arrays import Floats
from banditd_service.stats.model import View


def default_alpha(rewards: Rewards) -> float:
    return 2.0 if isinstance(rewards, Bounded) else 6.0


POLICY = Policy("ucb1", "UCB1", parameters={"alpha": default_alpha}, needs_range=False)


def score(view: View, alpha: float) -> Floats:
    return view.mean + np.sqrt(alpha * view.log_t / view.nonzero_n)
