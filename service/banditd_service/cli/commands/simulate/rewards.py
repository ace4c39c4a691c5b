"""Which kind of reward the flags of `simulate` ask for."""

from typing import Any, NamedTuple

from banditd_service.domain import checks, limits
from banditd_service.domain.errors import InvalidField
from banditd_service.stats.simulation.scenario import Coins, Outcomes, Revenue, Scores


class RewardFlags(NamedTuple):
    low: float | None
    high: float | None
    sigma: float | None
    spend: float | None

    @property
    def is_unbounded(self) -> bool:
        return self.sigma is not None and (self.low, self.high, self.spend) == (None,) * 3

    @property
    def gives_amounts(self) -> bool:
        """Whether a mean is in reward units of the user's choice, and so is no share."""
        return self.spend is None and any(value is not None for value in self)

    def outcomes(self) -> Outcomes:
        for flag, value in (("--sigma", self.sigma), ("--spend", self.spend)):
            if value is not None:
                checks.check_number(flag, value, limits.MIN_SCALE)
        if self.spend is not None:
            return self._revenue(self.spend)
        if self.sigma is None:
            return Coins(*self.range())
        return Scores(self.sigma) if self.is_unbounded else Scores(self.sigma, *self.range())

    def check_level(self, source: str, level: float) -> None:
        low, high = (0, 1) if self.spend else self.range()
        if not self.is_unbounded and not low <= level <= high:
            remedy = "the share who buy" if self.spend else "or give --reward-min and --reward-max"
            raise InvalidField(f"{source} has {level!r}; use {low:g} to {high:g}, {remedy}")
        checks.check_number(source, level)

    def settings(self, least_mean: float) -> dict[str, Any]:
        """For the experiment."""
        if self.is_unbounded:
            return {"sigma": self.sigma, "default_reward": least_mean}
        return {"reward_min": self.low, "reward_max": self.high}

    def range(self) -> tuple[float, float]:
        low, high = self.low or 0.0, 1.0 if self.high is None else self.high
        checks.check_number("--reward-min", low)
        checks.check_number("--reward-max", high)
        if high - low < limits.MIN_SCALE:
            raise InvalidField(f"--reward-max is {high:g}; make it greater than {low:g}")
        return low, high

    def _revenue(self, spend: float) -> Revenue:
        if self.low:
            raise InvalidField("--reward-min is set, but revenue starts at 0; remove it")
        if self.high is None:
            raise InvalidField("--reward-max is missing; with --spend, give the most that counts")
        return Revenue(spend, self.sigma or spend, self.range()[1])
