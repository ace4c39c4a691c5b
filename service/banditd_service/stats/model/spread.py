"""The variance of all scaled rewards, for the policies that need it.

Its twin is store/lua/modules/spread.lua, which adds in the same order and so gets the same bits. As
in the means, a pull is worth the default until its reward arrives, or is left out.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from banditd_service.domain.rewards import Measure
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.model.plain import PlainModel
from banditd_service.stats.model.view import View


@dataclass(slots=True)
class Spread:
    """Of one bandit, in floats, or of many, in arrays."""

    measure: Measure
    total: Any = 0.0
    squares: Any = 0.0

    @classmethod
    def read(cls, measure: Measure, stored: str) -> "Spread":
        return cls(measure, *map(float, stored.split()))

    def on_pull(self) -> None:
        self._replace(0.0, self._default)

    def on_cancel(self) -> None:
        self._replace(self._default, 0.0)

    def on_reward(self, reward: float | Floats, earlier: float | None = None) -> None:
        """Under a sum it replaces the decision's `earlier` worth."""
        was = self._default if earlier is None else self._scaled(earlier)
        self._replace(was, self._scaled(reward))

    def variance(self, decisions: int | Ints) -> Any:
        n = np.maximum(decisions, 1)
        mean = self.total / n
        return self.squares / n - mean * mean

    def _replace(self, old: float, new: Any) -> None:
        self.total += new - old
        self.squares += new * new - old * old

    @property
    def _default(self) -> Any:
        return 0.0 if self.measure.ignore_missing else self._scaled(self.measure.rewards.default)

    def _scaled(self, reward: Any) -> Any:
        return (reward - self.measure.rewards.offset) / self.measure.rewards.scale


class SpreadModel:
    def __init__(self, plain: PlainModel, spread: Spread) -> None:
        self._plain, self._spread = plain, spread

    def view(self, t: int | Ints, eligible: Mask) -> View:
        variance = self._spread.variance(self._plain.evidence(t))
        return replace(self._plain.view(t, eligible), variance=variance)

    def on_pull(self, arms: Ints) -> None:
        self._spread.on_pull()

    def on_reward(self, arms: Ints, rewards: Floats, rounds_ago: int) -> None:
        self._spread.on_reward(rewards)

    def of_first(self, bandits: int) -> "SpreadModel":
        spread = self._spread
        first = Spread(spread.measure, spread.total[:bandits], spread.squares[:bandits])
        return SpreadModel(self._plain.of_first(bandits), first)
