"""The truth that a policy is played on: the kind of reward, and each arm's *level*.

A level is the one number that its kind of reward needs for an arm, such as a rate.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist

import numpy as np

from banditd_service.stats.arrays import Floats, Ints

_NORMAL = NormalDist()


@dataclass(frozen=True, slots=True)
class Coins:
    """One end of the range or the other. A level is the mean."""

    low: float = 0.0
    high: float = 1.0

    def __str__(self) -> str:
        is_plain = (self.low, self.high) == (0, 1)
        return "Bernoulli rewards" if is_plain else f"rewards of {self.low:g} or {self.high:g}"

    def mean(self, level: float) -> float:
        return level

    def chance(self, levels: Floats) -> Floats:
        """Of the high end."""
        return ((levels - self.low) / (self.high - self.low)).clip(0, 1)

    def draw(self, levels: Floats, rng: np.random.Generator) -> Floats:
        return np.where(rng.random(len(levels)) < self.chance(levels), self.high, self.low)


@dataclass(frozen=True, slots=True)
class Scores:
    """Gaussian around the level, and cut to the range if there is one."""

    sigma: float
    low: float = -math.inf
    high: float = math.inf

    def __str__(self) -> str:
        cut = "" if math.isinf(self.high) else f", cut to between {self.low:g} and {self.high:g}"
        return f"Gaussian rewards with sigma {self.sigma:g}{cut}"

    def mean(self, level: float) -> float:
        if math.isinf(self.high):
            return level
        return level + self._excess(self.low - level) - self._excess(level - self.high)

    def draw(self, levels: Floats, rng: np.random.Generator) -> Floats:
        return np.clip(rng.normal(levels, self.sigma), self.low, self.high)

    def _excess(self, gap: float) -> float:
        """The mean of max(gap + noise, 0)."""
        z = gap / self.sigma
        return gap * _NORMAL.cdf(z) + self.sigma * _NORMAL.pdf(z)


@dataclass(frozen=True, slots=True)
class Revenue:
    """A level is the share who buy. They spend a log-normal amount, cut at `high`."""

    spend: float  # its mean and standard deviation, before the cut
    sigma: float
    high: float

    def __str__(self) -> str:
        return f"buyers who spend {self.spend:g} with sigma {self.sigma:g}, cut at {self.high:g}"

    def mean(self, level: float) -> float:
        centre, width = self._logarithm
        z = (math.log(self.high) - centre) / width
        return level * (self.spend * _NORMAL.cdf(z - width) + self.high * _NORMAL.cdf(-z))

    def draw(self, levels: Floats, rng: np.random.Generator) -> Floats:
        spent = np.minimum(rng.lognormal(*self._logarithm, len(levels)), self.high)
        return spent * (rng.random(len(levels)) < levels)

    @property
    def _logarithm(self) -> tuple[float, float]:
        """The mean and standard deviation of an amount's logarithm."""
        variance = math.log1p((self.sigma / self.spend) ** 2)
        return math.log(self.spend) - variance / 2, math.sqrt(variance)


class Resampled:
    """A level is the number of a pool: a stretch of past rewards, each as likely as the next."""

    def __init__(self, rewards: Floats, starts: Ints, stops: Ints, low: float, high: float) -> None:
        self.low, self.high = low, high
        self._rewards, self._starts, self._sizes = rewards.clip(low, high), starts, stops - starts
        sums = np.concatenate([[0], self._rewards.cumsum(dtype=np.longdouble)])
        self._means = (sums[stops] - sums[starts]) / self._sizes

    def __str__(self) -> str:
        return f"rewards of {self.low:g} to {self.high:g} drawn from {len(self._rewards):,} rows"

    def mean(self, level: float) -> float:
        return float(self._means[int(level)])

    def draw(self, levels: Floats, rng: np.random.Generator) -> Floats:
        pools = levels.astype(np.int64)
        within = (rng.random(len(pools)) * self._sizes[pools]).astype(np.int64)
        rewards: Floats = self._rewards[self._starts[pools] + within]
        return rewards


Outcomes = Coins | Scores | Revenue | Resampled


@dataclass(frozen=True, eq=False)
class Contexts:
    shares: Floats  # of the traffic
    values: Ints  # by context and attribute, numbered as an Occasion has them


@dataclass(frozen=True, eq=False)
class Scenario:
    """A situation is a context, or the time between two changes. A plain scenario has one."""

    levels: Floats  # by situation and arm, as `outcomes` reads them
    horizon: int
    outcomes: Outcomes = field(default_factory=Coins)  # the same throughout a study
    # The rounds after which the next situation holds. They too are the same throughout a study.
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
