"""All that a policy may look at."""

from dataclasses import dataclass

import numpy as np

from banditd_service.domain.experiment import Rewards
from banditd_service.stats.arrays import Counts, Floats, Ints, Mask


@dataclass(frozen=True, slots=True)
class Situation:
    """One bandit about to decide or, along leading axes, many. The last axis runs over arms."""

    means: Floats  # from `scaled_means`
    pulls: Counts
    round: int | Ints  # the round being decided, from 1; one for all, or one for each bandit
    active: Mask  # broadcasts against `means`
    alpha: float | None = None  # for UCB1
    rng: np.random.Generator | None = None  # for Thompson sampling

    @property
    def log_round(self) -> Floats:
        return np.log(np.asarray(self.round, dtype=np.float64))[..., np.newaxis]

    @property
    def divisor(self) -> Counts:
        """The pulls, with 1 for an untried arm, whose score is replaced anyway."""
        return np.maximum(self.pulls, 1)


def policy_means(
    rewards: Rewards, pulls: Counts, observations: Counts, reward_sum: Floats
) -> Floats:
    """Means in reward units. A pull without a reward, and an untried arm, is worth the default."""
    total = reward_sum + (pulls - observations) * rewards.default
    return np.where(pulls > 0, total / np.maximum(pulls, 1), rewards.default)


def scaled_means(
    rewards: Rewards, pulls: Counts, observations: Counts, reward_sum: Floats
) -> Floats:
    """`policy_means` on [0, 1], or in units of sigma."""
    means = policy_means(rewards, pulls, observations, reward_sum)
    scaled = (means - rewards.offset) / rewards.scale
    return np.clip(scaled, 0, 1) if rewards.sigma is None else scaled
