"""Many simulated bandits with as many arms each, played side by side. One bandit is a lane."""

import numpy as np

from banditd_service.domain.experiment import Experiment
from banditd_service.stats import policies
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.intervals import Evidence


class _Tally:
    """Counts by arm and lane. Arms come first in memory, which makes reductions over them fast."""

    def __init__(self, lanes: int, arms: int) -> None:
        self._table = np.zeros((3, arms, lanes))
        self.pulls, self.observations, self.reward_sum = self._table.reshape(3, -1)

    def of(self, lanes: slice | Ints) -> tuple[Floats, Floats, Floats]:
        pulls, observations, reward_sum = self._table[:, :, lanes]
        return pulls.T, observations.T, reward_sum.T


class Arena:
    """Rewards are Bernoulli, or Gaussian with `sigma`, and arrive `delay` rounds late."""

    def __init__(
        self, experiment: Experiment, means: Floats, delay: int, rng: np.random.Generator
    ) -> None:
        self._experiment, self._delay, self._rng = experiment, delay, rng
        self._lanes, self._arms = means.shape
        self._means = means.T.ravel()
        self._all, self._uniform = _Tally(*means.shape), _Tally(*means.shape)
        self.active: Mask = np.full(self._arms, True)
        self.rounds = 0
        self.earned = np.zeros(self._lanes)  # with the rewards that are still on their way
        # The last delay + 1 decisions of each lane, in a ring.
        self._cells = np.zeros((delay + 1, self._lanes), dtype=np.int64)
        self._rewards = np.zeros((delay + 1, self._lanes))
        self._drawn = np.zeros((delay + 1, self._lanes), dtype=bool)

    def play(self, rounds: int, lanes: int) -> None:
        """Plays the first so many lanes for so many more rounds. The others stop for good."""
        lane = np.arange(lanes)
        for _ in range(rounds):
            self.rounds += 1
            self._decide(lane)
            if self.rounds > self._delay:
                self._deliver(lanes)

    def pulls(self) -> Floats:
        return self._all.of(slice(None))[0]

    def evidence(self, lanes: Ints, *, randomized: bool) -> Evidence:
        """As if the reward window closed just after each reward arrived."""
        pulls, observations, reward_sum = (self._uniform if randomized else self._all).of(lanes)
        total = reward_sum / self._experiment.rewards.scale
        return Evidence(pulls, pulls - observations, total, observations, total)

    def _decide(self, lane: Ints) -> None:
        experiment, rng, lanes = self._experiment, self._rng, len(lane)
        slot = self.rounds % (self._delay + 1)
        counts = self._all.of(slice(lanes))
        means = policies.scaled_means(experiment.rewards, *counts)
        arm = policies.choose(
            experiment.policy,
            policies.Situation(means, counts[0], self.rounds, self.active, experiment.alpha, rng),
        )
        if experiment.uniform_share:
            drawn = self._drawn[slot, :lanes] = rng.random(lanes) < experiment.uniform_share
            arm = np.where(drawn, rng.integers(self._arms, size=lanes), arm)
        cell = self._cells[slot, :lanes] = arm * self._lanes + lane
        self._all.pulls[cell] += 1
        if experiment.uniform_share:
            self._uniform.pulls[cell] += drawn

        mean, sigma = self._means[cell], experiment.rewards.sigma
        reward = rng.random(lanes) < mean if sigma is None else rng.normal(mean, sigma)
        self._rewards[slot, :lanes] = reward
        self.earned[:lanes] += reward

    def _deliver(self, lanes: int) -> None:
        slot = (self.rounds - self._delay) % (self._delay + 1)
        cell, reward = self._cells[slot, :lanes], self._rewards[slot, :lanes]
        self._all.observations[cell] += 1
        self._all.reward_sum[cell] += reward
        if self._experiment.uniform_share:
            drawn = self._drawn[slot, :lanes]
            self._uniform.observations[cell] += drawn
            self._uniform.reward_sum[cell] += reward * drawn
