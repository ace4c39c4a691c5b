"""A model turns what has happened into the (n, mean, t) that a policy sees.

The ledger holds the exact counts, for the audit and for verification. A model reads it, and may
keep a `Memory` of its own beside it.

The twins that serve are model.lua, missing.lua, faded.lua, spread.lua, segments.lua and priors.lua
in store/lua/modules/. Both sides add in the same order, so that they round alike.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from banditd_service.domain.experiment import Experiment, Prior
from banditd_service.domain.history import Snapshot, Tallies
from banditd_service.domain.memory import EVERYONE, NUMBERS, PRIOR, Memory
from banditd_service.domain.rewards import Bounded, Measure, Rewards
from banditd_service.stats.arrays import Floats, Ints, Mask, Numbers, sum_by

_LEAST_WEIGHT = 0.001  # what has faded below this is forgotten

# With segments, each ratio starts as if it had earned this many rewards of 1, just as expected.
_LEVEL_START, _RATIO_START = 20, 8
_LEAST_NOISE = 1e-6
_LEAST_CHANCE = 0.01  # that a value matters; below it, serving saves time by skipping the value
_ANYONE: Ints = np.array([[EVERYONE]])


@dataclass(frozen=True, slots=True)
class View:
    """One bandit about to decide or, along leading axes, many. The last axis runs over arms."""

    n: Numbers  # the weight of each arm's evidence, in pulls; 0 for an untried arm
    mean: Floats  # in scaled rewards
    t: float | Numbers  # all weight, with the pull being decided; for all bandits, or for each
    eligible: Mask  # broadcasts against `mean`
    # The rewards' spread, for each bandit, if the policy needs it. See Spread.
    variance: float | Floats = 0.0
    dispersion: float | Floats = 1.0
    # For each bandit, what one more pending pull would add to an arm's n, and its scaled worth in
    # the arm's mean. That is NaN if it would leave the mean alone.
    pull_n: float | Floats = 1.0
    pull_worth: float | Floats = 0.0

    @property
    def log_t(self) -> Floats:
        return np.log(np.asarray(self.t, dtype=np.float64))[..., np.newaxis]

    @property
    def nonzero_n(self) -> Numbers:
        """`n`, with 1 for an untried arm, whose score is replaced anyway."""
        return np.where(self.n > 0, self.n, 1)


class Occasion(NamedTuple):
    """What a model is told of a decision besides its arm."""

    time_ms: int
    values: Ints | None = None  # by bandit and attribute, numbered as in domain/memory.py


def means(measure: Measure, ledger: Tallies) -> Floats:
    """In reward units. A pull with no report, and an untried arm, is worth the default.

    Under `ignore_missing` such a pull is left out, and an arm with no report takes the mean of all
    arms, retired ones too.
    """
    (pulls, observations, sums), default = ledger, measure.rewards.default
    if not measure.ignore_missing:
        return _divided(sums + (pulls - observations) * default, pulls, default)
    reports = observations.sum(axis=-1, keepdims=True)
    return _divided(sums, observations, _divided(sums.cumsum(axis=-1)[..., -1:], reports, default))


def scaled(rewards: Rewards, values: Floats) -> Floats:
    values = (values - rewards.offset) / rewards.scale
    return values.clip(0, 1) if isinstance(rewards, Bounded) else values


def ledger_view(measure: Measure, ledger: Tallies, t: float | Numbers, eligible: Mask) -> View:
    """The view of a model with neither memory nor priors.

    Under `ignore_missing` an arm's n is its pulls times the share of all pulls that have a report.
    So n rises with each pull, and a burst of selections does not all go to one arm.
    """
    rewards, mean = measure.rewards, scaled(measure.rewards, means(measure, ledger))
    if not measure.ignore_missing:
        default = (rewards.default - rewards.offset) / rewards.scale
        return View(ledger.pulls, mean, t, eligible, pull_worth=default)
    reported_share = (ledger.observations.sum(axis=-1) + 1) / t
    n = ledger.pulls * reported_share[..., None]
    return View(n, mean, t, eligible, pull_n=reported_share, pull_worth=math.nan)


def priors_of(experiment: Experiment) -> tuple[Floats, Floats]:
    """Each arm's pulls and scaled mean."""
    priors = [arm.prior or Prior(0, 0) for arm in experiment.arms]
    pulls, means = np.array([(prior.pulls, prior.mean) for prior in priors], dtype=np.float64).T
    return pulls, scaled(experiment.rewards, means)


class Spread(NamedTuple):
    """Sums over all arms that, with the sum of the squared rewards, say how noisy those are.

    The `variance` is that of all scaled rewards. The `dispersion` is the variance within arms over
    what it would be for 0/1 rewards with the same means: 1 for those, and less for any others.
    """

    weight: Floats  # Σ n
    total: Floats  # Σ n mean
    of_means: Floats  # Σ n mean²

    @classmethod
    def of(cls, n: Numbers, mean: Floats) -> "Spread":
        totals = n * mean
        return cls(n.sum(axis=-1), totals.sum(axis=-1), (totals * mean).sum(axis=-1))

    def variance(self, squares: Floats) -> Floats:
        return _divided(squares, self.weight, 0) - _divided(self.total, self.weight, 0) ** 2

    def dispersion(self, squares: Floats) -> Floats:
        within: Floats = np.maximum(squares - self.of_means, 0)
        return (within + 1) / (self.total - self.of_means + 1)

    def squares_at(self, noise: float) -> Floats:
        """The sum of squares for which `noise_of` would give this."""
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
    own = Spread.of(n, _divided(total, n, 0))
    within = squares.sum() / scale**2 - own.of_means
    return float(_divided(within, own.total - own.of_means, 1).clip(0, 1))


class Model:
    """Models one bandit for each row of the ledger. Tell it of an event after the ledger."""

    def __init__(
        self, experiment: Experiment, ledger: Tallies, memory: Memory | None = None
    ) -> None:
        self.experiment, self.ledger = experiment, ledger
        self.memory = memory or Memory.empty(experiment, ledger.pulls.shape)
        self._bandits = np.arange(len(ledger.pulls))
        self._priors = priors_of(experiment) if experiment.has_priors else None
        rewards = experiment.rewards
        # What a pull counts for until its report: nothing, or one reward at the default.
        self._is_evidence = not experiment.ignore_missing
        self._default = self._is_evidence * (rewards.default - rewards.offset) / rewards.scale

    def view(self, t: int | Ints, eligible: Mask, occasion: Occasion) -> View:
        """What the policy sees for one request, which follows t − 1 pulls."""
        return self.view_in(t, eligible, occasion.time_ms, rows_of(occasion.values))

    def view_in(self, t: int | Ints, eligible: Mask, now_ms: int, rows: Ints) -> View:
        """As `view`, for a context that is given as its rows of `Memory.segments`."""
        experiment, memory = self.experiment, self.memory
        unit = memory.advance(now_ms)
        tallies = self._tallies(unit)
        weight = tallies.pulls.sum(axis=-1) + 1 if experiment.fades else t
        view = ledger_view(experiment.measures[0], tallies, weight, eligible)
        if experiment.needs_spread:
            spread, squares = self._spread(tallies, view), memory.squares[:, 0] / unit
            variance, dispersion = spread.variance(squares), spread.dispersion(squares)
            view = replace(view, variance=variance, dispersion=dispersion)
        if experiment.segment_by:
            view = _in_context(view, memory.segments[self._bandits[:, None], rows] / unit)
        if self._priors:
            pulls, means = self._priors
            if experiment.fades:
                pulls = _remembered(pulls * memory.arms[:, PRIOR] / unit)
            pulls = pulls * eligible
            n = view.n + pulls
            mean = view.mean + _divided(pulls, n, 0) * (means - view.mean)
            view = replace(view, n=n, mean=mean, t=view.t + pulls.sum(axis=-1))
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

    def spread(self, now_ms: int) -> Spread:
        tallies = self._tallies(self.memory.advance(now_ms))
        view = ledger_view(self.experiment.measures[0], tallies, 1, np.array(True))
        return self._spread(tallies, view)

    def of_first(self, bandits: int) -> "Model":
        """A model of the first so many bandits, which shares their state with this one."""
        ledger = Tallies(*(column[:bandits] for column in self.ledger))
        return Model(self.experiment, ledger, self.memory.of_first(bandits))

    def _tallies(self, unit: float) -> Tallies:
        if not self.experiment.fades:
            return self.ledger
        pulls, observations, total = (self.memory.arms[:, :PRIOR] / unit).transpose(1, 0, 2)
        observations = _remembered(observations)
        return Tallies(_remembered(pulls), observations, total * (observations > 0))

    def _spread(self, tallies: Tallies, view: View) -> Spread:
        return Spread.of(tallies.pulls if self._is_evidence else tallies.observations, view.mean)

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
        rows, columns = rows_of(occasion.values), 1 + arms[:, None]
        if pulls:
            _, level = _level_in(table[bandits, rows, :, :1] / unit)
            table[bandits, rows, 0, 0] += pulls
            # A cancel takes back the level as it is now, which may be more than its pull added.
            expected = table[bandits, rows, 0, columns] + pulls * level
            table[bandits, rows, 0, columns] = np.maximum(expected, 0)
        if np.any(reward):
            table[bandits, rows, 1, 0] += np.asarray(reward)[..., None]
            table[bandits, rows, 1, columns] += np.asarray(reward)[..., None]


def rows_of(values: Ints | None) -> Ints:
    """For each bandit, the rows of `Memory.segments` for everyone and for its context's values."""
    if values is None:
        return _ANYONE
    rows = np.full((len(values), 1 + values.shape[1]), EVERYONE)
    rows[:, 1:] = values + np.arange(1, values.shape[1] * NUMBERS, NUMBERS)
    return rows


def _level_in(rows: Floats) -> tuple[Floats, Floats]:
    """The level for everyone and the level in the context, from each bandit's `rows_of`."""
    pulls, total = rows[:, :, 0, 0], rows[:, :, 1, 0]
    overall = (total[:, :1] + 0.5) / (pulls[:, :1] + 1)
    ratios = (total[:, 1:] + _LEVEL_START) / (pulls[:, 1:] * overall + _LEVEL_START)
    return overall, overall * ratios.prod(axis=1, keepdims=True)


def _in_context(view: View, rows: Floats) -> View:
    """What is known of each arm for one context. docs/segments.md has the formulas.

    A context has a *level*, which is what an average arm earns there. Each pull adds its level to
    the arm's *expected* reward, for everyone and for each of the context's values. An arm's mean is
    the level, times its reward over what was expected of it, times the same ratio for each value.
    A value's ratios count only as far as the arms have been seen to differ there.
    """
    overall, level = _level_in(rows)
    noise = np.maximum(np.asarray(view.dispersion)[..., None] * (1 - overall), _LEAST_NOISE)
    start = _RATIO_START * noise
    earned = rows[:, 0, 1, 1:] + start
    ratio = earned / (rows[:, 0, 0, 1:] + start)

    noise, start = noise[..., None], start[..., None]
    expected = rows[:, 1:, 0, 1:] * ratio[:, None] + start
    there = rows[:, 1:, 1, 1:] + start
    surplus = there - expected
    shift = surplus / expected
    log_odds = (surplus * shift / noise - np.log(expected / start)).sum(axis=2, keepdims=True) / 2
    matters = np.maximum(1 / (1 + np.exp(-np.maximum(log_odds, -700))) - _LEAST_CHANCE, 0)

    mean = np.minimum(level * ratio * (1 + matters * shift).prod(axis=1), 1)
    doubt = mean * (1 / earned + (matters / there).sum(axis=1))
    return replace(view, n=np.minimum(view.n, 1 / doubt), mean=mean)


def _remembered(weights: Numbers) -> Floats:
    return np.where(weights >= _LEAST_WEIGHT, weights, 0.0)


def _divided(total: Floats, weight: Numbers, otherwise: float | Floats) -> Floats:
    has_any = weight > 0
    return np.where(has_any, total / np.where(has_any, weight, 1), otherwise)
