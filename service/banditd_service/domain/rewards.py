"""The kinds of reward. Formulas work on scaled rewards: (reward − offset) / scale."""

import math
from dataclasses import dataclass
from typing import ClassVar

from banditd_service.domain.checks import check_number
from banditd_service.domain.errors import InvalidField
from banditd_service.domain.limits import MAX_MAGNITUDE


@dataclass(frozen=True)
class Bounded:
    """Rewards from `low` to `high`, which scale onto [0, 1]."""

    low: float = 0.0
    high: float = 1.0
    default: float = 0.0

    @property
    def support(self) -> tuple[float, float]:
        """Where a true mean can lie."""
        return self.low, self.high

    @property
    def offset(self) -> float:
        return self.low

    @property
    def scale(self) -> float:
        return self.high - self.low


@dataclass(frozen=True)
class SubGaussian:
    """Rewards of any size with σ-sub-Gaussian noise, which scale into units of σ."""

    sigma: float
    default: float

    support: ClassVar = (-math.inf, math.inf)
    offset: ClassVar = 0.0
    # What a report may hold. These keep sums from overflowing, and mean nothing statistically.
    low: ClassVar = -MAX_MAGNITUDE
    high: ClassVar = MAX_MAGNITUDE

    @property
    def scale(self) -> float:
        return self.sigma


Rewards = Bounded | SubGaussian


@dataclass(frozen=True)
class Measure:
    """How a decision's reports become its one value: for the reward, or for a metric."""

    rewards: Rewards
    is_sum: bool = False
    clip: bool = False
    ignore_missing: bool = False
    metric: str = ""  # its name; empty for the reward
    per_reward: bool = False  # it counts only the decisions whose reward has left the default
    event: str = ""  # the tracked event that feeds it

    def check(self, report: float) -> None:
        field = f"the value of metric {self.metric}" if self.metric else "reward"
        if not self.clip:
            check_number(field, report, self.rewards.low, self.rewards.high, self._range_settings)
        elif not math.isfinite(report):
            raise InvalidField(f"{field} is {report!r}; use a finite number")

    def held(self, value: float) -> float:
        return min(max(value, self.rewards.low), self.rewards.high)

    @property
    def _range_settings(self) -> str:
        if self.metric:
            return "the metric's min and max"
        is_bounded = isinstance(self.rewards, Bounded)
        return "the experiment's reward_min and reward_max" if is_bounded else ""
