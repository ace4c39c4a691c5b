"""The model, put together from the parts that an experiment's settings ask for."""

from dataclasses import replace

import numpy as np

from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Tallies
from banditd_service.domain.memory import PRIOR, Memory
from banditd_service.stats.arrays import Floats, Ints, Mask, Numbers
from banditd_service.stats.model import missing, plain, priors, segments
from banditd_service.stats.model.occasion import Occasion
from banditd_service.stats.model.spread import Moments
from banditd_service.stats.model.view import View

_LEAST_WEIGHT = 0.001  # what has faded below this is forgotten


class Model:
    """Models one bandit for each row of the ledger. Tell it of an event after the ledger."""

    def __init__(self, experiment: Experiment, ledger: Tallies, memory: Memory) -> None:
        self.experiment, self.ledger, self.memory = experiment, ledger, memory
        self._bandits = np.arange(len(ledger.pulls))
        self._priors = priors.priors_of(experiment) if experiment.has_priors else None
        rewards = experiment.rewards
        # What a pull counts for until its report: nothing, or one reward at the default.
        self._is_evidence = not experiment.ignore_missing
        self._view_of = plain.view if self._is_evidence else missing.view
        self._default = self._is_evidence * (rewards.default - rewards.offset) / rewards.scale

    def view(self, t: int | Ints, eligible: Mask, occasion: Occasion) -> View:
        """What the policy sees for one request, which follows t − 1 pulls."""
        return self.view_in(t, eligible, occasion.time_ms, segments.rows_of(occasion.values))

    def view_in(self, t: int | Ints, eligible: Mask, now_ms: int, rows: Ints) -> View:
        """As `view`, for a context that is given as its rows of `Memory.segments`."""
        experiment, memory = self.experiment, self.memory
        unit = memory.advance(now_ms)
        tallies = self._tallies(unit)
        weight = tallies.pulls.sum(axis=-1) + 1 if experiment.fades else t
        view = self._view_of(experiment.rewards, tallies, weight, eligible)
        if experiment.needs_spread:
            moments, squares = self._moments(tallies, view), memory.squares[:, 0] / unit
            view = replace(
                view, variance=moments.variance(squares), dispersion=moments.dispersion(squares)
            )
        if experiment.segment_by:
            view = segments.in_context(view, memory.segments[self._bandits[:, None], rows] / unit)
        if self._priors:
            pulls, means = self._priors
            if experiment.fades:
                pulls = _remembered(pulls * memory.arms[:, PRIOR] / unit)
            view = priors.with_priors(view, pulls, means)
        return view

    def on_pull(self, arms: Ints, occasion: Occasion) -> None:
        """Each bandit has pulled one arm."""
        self._count_pull(arms, occasion, occasion.time_ms, 1)

    def on_cancel(self, arms: Ints, occasion: Occasion, now_ms: int) -> None:
        self._count_pull(arms, occasion, now_ms, -1)

    def on_reward(
        self,
        arms: Ints,
        rewards: Floats,
        occasion: Occasion,
        now_ms: int,
        earlier: float | None = None,
    ) -> None:
        """Each bandit has the reward of an earlier pull. Under a sum it replaces `earlier`."""
        experiment, memory = self.experiment, self.memory
        if not experiment.has_memory:
            return
        unit, weight = memory.advance(now_ms), memory.weight(occasion.time_ms)
        if experiment.fades:
            memory.arms[self._bandits, 1, arms] += weight * (earlier is None)
            memory.arms[self._bandits, 2, arms] += weight * (rewards - (earlier or 0))
        offset, scale = experiment.rewards.offset, experiment.rewards.scale
        worth = (rewards - offset) / scale
        was = self._default if earlier is None else (earlier - offset) / scale
        if experiment.needs_spread:
            memory.squares[:, 0] += weight * (worth * worth - was * was)
        if experiment.segment_by:
            pulls = weight * (earlier is None and not self._is_evidence)
            self._add_to_segments(arms, occasion, unit, pulls, weight * (worth - was))

    def moments(self, now_ms: int) -> Moments:
        tallies = self._tallies(self.memory.advance(now_ms))
        view = self._view_of(self.experiment.rewards, tallies, 1, np.array(True))
        return self._moments(tallies, view)

    def of_first(self, bandits: int) -> "Model":
        """A model of the first so many bandits, which shares their state with this one."""
        ledger = Tallies(*(column[:bandits] for column in self.ledger.columns))
        return Model(self.experiment, ledger, self.memory.of_first(bandits))

    def _tallies(self, unit: float) -> Tallies:
        if not self.experiment.fades:
            return self.ledger
        pulls, observations, total = (self.memory.arms[:, :PRIOR] / unit).transpose(1, 0, 2)
        observations = _remembered(observations)
        return Tallies(_remembered(pulls), observations, total * (observations > 0))

    def _moments(self, tallies: Tallies, view: View) -> Moments:
        return Moments.of(tallies.pulls if self._is_evidence else tallies.observations, view.mean)

    def _count_pull(self, arms: Ints, occasion: Occasion, now_ms: int, sign: int) -> None:
        experiment, memory = self.experiment, self.memory
        if not experiment.has_memory:
            return
        unit, weight = memory.advance(now_ms), sign * memory.weight(occasion.time_ms)
        if experiment.fades:
            memory.arms[self._bandits, 0, arms] += weight
        if experiment.needs_spread and self._default:
            memory.squares += weight * self._default**2
        if experiment.segment_by and self._is_evidence:
            self._add_to_segments(arms, occasion, unit, weight, weight * self._default)

    def _add_to_segments(
        self, arms: Ints, occasion: Occasion, unit: float, pulls: float, reward: float | Floats
    ) -> None:
        table, bandits = self.memory.segments, self._bandits[:, None]
        rows, columns = segments.rows_of(occasion.values), 1 + arms[:, None]
        if pulls:
            _, level = segments.level_in(table[bandits, rows, :, :1] / unit)
            table[bandits, rows, 0, 0] += pulls
            # A cancel takes back the level as it is now, which may be more than its pull added.
            expected = table[bandits, rows, 0, columns] + pulls * level
            table[bandits, rows, 0, columns] = np.maximum(expected, 0)
        if np.any(reward):
            table[bandits, rows, 1, 0] += np.asarray(reward)[..., None]
            table[bandits, rows, 1, columns] += np.asarray(reward)[..., None]


def _remembered(weights: Numbers) -> Floats:
    return np.where(weights >= _LEAST_WEIGHT, weights, 0.0)
