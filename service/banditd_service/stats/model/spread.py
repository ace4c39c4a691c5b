"""How noisy the rewards are. Its twin is store/lua/modules/spread.lua.

The `variance` is that of all scaled rewards. The `dispersion` is the variance within arms over what
it would be for 0/1 rewards with the same means: 1 for those, and less for any others.
"""

from typing import NamedTuple

import numpy as np

from banditd_service.domain.history import Snapshot
from banditd_service.stats.arrays import Floats, Numbers, sum_by
from banditd_service.stats.model.plain import divided


class Moments(NamedTuple):
    """Over all arms: Σ n, Σ n mean, and Σ n mean²."""

    weight: Floats
    total: Floats
    of_means: Floats

    @classmethod
    def of(cls, n: Numbers, mean: Floats) -> "Moments":
        totals = n * mean
        return cls(n.sum(axis=-1), totals.sum(axis=-1), (totals * mean).sum(axis=-1))

    def variance(self, squares: Floats) -> Floats:
        return divided(squares, self.weight, 0) - divided(self.total, self.weight, 0) ** 2

    def dispersion(self, squares: Floats) -> Floats:
        within: Floats = np.maximum(squares - self.of_means, 0)
        return (within + 1) / (self.total - self.of_means + 1)

    def squares_at(self, noise: float) -> Floats:
        return self.of_means + noise * (self.total - self.of_means)


def noise_of(snapshot: Snapshot) -> float:
    """The dispersion of all rewards so far, less the +1 terms that draw it towards 1.

    Without those it does not depend on the weights, so a model whose counts fade can start from it.
    """
    rewards, cells = snapshot.experiment.rewards, snapshot.cells
    reports, sums = cells.tallies.observations, cells.tallies.reward_sum
    defaults = (cells.tallies.pulls - reports) * (not snapshot.experiment.ignore_missing)
    offset, scale, default = rewards.offset, rewards.scale, rewards.default - rewards.offset
    totals = (sums - reports * offset + defaults * default) / scale
    squares = cells.squares - offset * (2 * sums - reports * offset) + defaults * default**2
    n, total = (
        sum_by(cells.arm, each, len(snapshot.experiment.arms))
        for each in (reports + defaults, totals)
    )
    own = Moments.of(n, divided(total, n, 0))
    within = squares.sum() / scale**2 - own.of_means
    return float(divided(within, own.total - own.of_means, 1).clip(0, 1))
