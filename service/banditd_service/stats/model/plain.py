"""The model of a plain experiment, which is its ledger: every pull weighs 1, for ever."""

import numpy as np

from banditd_service.domain.history import Tallies
from banditd_service.domain.rewards import Bounded, Rewards
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.model.view import View


class PlainModel:
    def __init__(self, rewards: Rewards, ledger: Tallies) -> None:
        self._rewards, self._ledger = rewards, ledger

    def view(self, t: int | Ints, eligible: Mask) -> View:
        return View(self._ledger.pulls, scaled_means(self._rewards, self._ledger), t, eligible)

    def evidence(self, t: int | Ints) -> int | Ints:
        """How many decisions the means rest on."""
        return t - 1

    def on_pull(self, arms: Ints) -> None:
        """The ledger has it already."""

    def on_reward(self, arms: Ints, rewards: Floats, rounds_ago: int) -> None:
        """The ledger has it already."""

    def of_first(self, bandits: int) -> "PlainModel":
        ledger = self._ledger
        columns = ledger.pulls, ledger.observations, ledger.reward_sum
        return type(self)(self._rewards, Tallies(*(column[:bandits] for column in columns)))


def means(rewards: Rewards, ledger: Tallies) -> Floats:
    """In reward units. A pull without a reward, and an untried arm, is worth the default."""
    total = ledger.reward_sum + (ledger.pulls - ledger.observations) * rewards.default
    return np.where(ledger.pulls > 0, total / np.maximum(ledger.pulls, 1), rewards.default)


def scaled_means(rewards: Rewards, ledger: Tallies) -> Floats:
    return scaled(rewards, means(rewards, ledger))


def scaled(rewards: Rewards, values: Floats) -> Floats:
    values = (values - rewards.offset) / rewards.scale
    return np.clip(values, 0, 1) if isinstance(rewards, Bounded) else values
