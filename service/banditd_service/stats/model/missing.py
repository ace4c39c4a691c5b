"""The model under `ignore_missing`, in which a decision with no report is no evidence.

Its twin is store/lua/modules/missing.lua, which adds in the same order.
"""

import numpy as np

from banditd_service.domain.history import Tallies
from banditd_service.domain.rewards import Rewards
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.model.plain import PlainModel, scaled
from banditd_service.stats.model.view import View


class MissingModel(PlainModel):
    """It needs every arm's tallies, retired ones too."""

    def view(self, t: int | Ints, eligible: Mask) -> View:
        """n is the pulls times the share of all that have a report, so a burst still spreads."""
        rewards, ledger = self._rewards, self._ledger
        reported_share = (ledger.observations.sum(axis=-1) + 1) / t
        n = ledger.pulls * reported_share[..., np.newaxis]
        return View(n, scaled(rewards, means(rewards, ledger)), t, eligible)

    def evidence(self, t: int | Ints) -> int | Ints:
        reports: Ints = self._ledger.observations.sum(axis=-1)
        return reports


def means(rewards: Rewards, ledger: Tallies) -> Floats:
    """In reward units. An arm with no report takes the mean of all, or else the default."""
    reports = ledger.observations.sum(axis=-1, keepdims=True)
    total = ledger.reward_sum.cumsum(axis=-1)[..., -1:]
    pooled = np.where(reports > 0, total / np.maximum(reports, 1), rewards.default)
    own = ledger.reward_sum / np.maximum(ledger.observations, 1)
    return np.where(ledger.observations > 0, own, pooled)
