"""The truth that a policy is played on: each arm's level, by context or by stretch of time."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.simulation.outcomes import Coins, Outcomes


@dataclass(frozen=True, eq=False)
class Contexts:
    shares: Floats  # of the traffic
    values: Ints  # by context and attribute, numbered as an Occasion has them


@dataclass(frozen=True, eq=False)
class Scenario:
    """A situation is a context, or the time between two changes. A plain scenario has one."""

    levels: Floats  # by situation and arm, as `outcomes` reads them
    horizon: int
    outcomes: Outcomes = field(default_factory=Coins)  # the same throughout a plan
    # The rounds after which the next situation holds. They too are the same throughout a plan.
    changes: tuple[int, ...] = ()
    contexts: Contexts | None = None  # never beside changes

    @property
    def arms(self) -> int:
        return int(self.levels.shape[1])

    @cached_property
    def means(self) -> Floats:
        """By situation and arm."""
        means: Floats = np.vectorize(self.outcomes.mean, otypes=[np.float64])(self.levels)
        return means

    @cached_property
    def gaps(self) -> Floats:
        """Below the best arm of the same situation."""
        gaps: Floats = self.means.max(axis=1, keepdims=True) - self.means
        return gaps

    @cached_property
    def steady_means(self) -> Floats:
        """Each arm's mean over all contexts, until the first change."""
        means: Floats = self.decisions(1) @ self.means
        return means

    @cached_property
    def best_reward(self) -> float:
        return float(self.decisions() @ self.means.max(axis=1))

    @property
    def best_single_arm_reward(self) -> float:
        return float((self.decisions() @ self.means).max())

    @property
    def even_split_reward(self) -> float:
        return float(self.decisions() @ self.means.mean(axis=1))

    def even_split_regret(self, rounds: float = math.inf) -> float:
        return float(self.decisions(rounds) @ self.gaps.mean(axis=1))

    def decisions(self, rounds: float = math.inf) -> Floats:
        """How many of a run's first so many are expected in each situation."""
        rounds = min(rounds, self.horizon)
        if self.contexts:
            return rounds * self.contexts.shares
        return np.diff(np.minimum([0.0, *self.changes, self.horizon], rounds))
