"""A model turns what has happened into the (n, mean, t) that a policy sees.

It is the twin of store/lua/modules/model.lua. The ledger holds the exact counts, for the audit and
for verification; a model may read it, and may keep state of its own beside it.
"""

from typing import Protocol

import numpy as np

from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Tallies
from banditd_service.domain.rewards import Measure
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.model import missing, plain
from banditd_service.stats.model.missing import MissingModel
from banditd_service.stats.model.plain import PlainModel
from banditd_service.stats.model.spread import Spread, SpreadModel
from banditd_service.stats.model.view import View

__all__ = ["Model", "View", "ledger_model", "load_model", "means"]


class Model(Protocol):
    """Of one bandit or, along a leading axis, many. It hears of each event after the ledger has."""

    def view(self, t: int | Ints, eligible: Mask) -> View:
        """What the policy sees for one request."""

    def on_pull(self, arms: Ints) -> None:
        """Each bandit has pulled one arm."""

    def on_reward(self, arms: Ints, rewards: Floats, rounds_ago: int) -> None:
        """Each bandit has the reward of an earlier pull."""

    def of_first(self, bandits: int) -> "Model":
        """The same state, for when the other bandits have stopped."""


def load_model(experiment: Experiment, ledger: Tallies) -> Model:
    """The model that the settings ask for. It follows `ledger`; its own state starts empty."""
    measure = experiment.measures[0]
    model = ledger_model(measure, ledger)
    if not experiment.policy.needs_variance:
        return model
    return SpreadModel(model, Spread(measure, *np.zeros((2, *ledger.pulls.shape[:-1]))))


def ledger_model(measure: Measure, ledger: Tallies) -> PlainModel:
    """The part of a model that follows from the ledger alone."""
    return (MissingModel if measure.ignore_missing else PlainModel)(measure.rewards, ledger)


def means(measure: Measure, ledger: Tallies) -> Floats:
    """Those of that model, unscaled."""
    of = missing.means if measure.ignore_missing else plain.means
    return of(measure.rewards, ledger)
