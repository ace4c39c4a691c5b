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

    def of(self, bandits: Ints) -> "View":
        """The view of these bandits, which may repeat. All must have the same eligible arms."""
        own = {name: getattr(self, name) for name in self.__slots__ if name != "eligible"}
        taken = {name: x.take(bandits, 0) for name, x in own.items() if isinstance(x, np.ndarray)}
        return View(eligible=self.eligible, **own | taken)


class Occasion(NamedTuple):
    """What a model is told of decisions besides their arms."""

    time_ms: int
    values: Ints | None = None  # by decision and attribute, numbered as in domain/memory.py
    bandits: Ints | None = None  # whose each decision is, unless every bandit has just one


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
        return self.view_in(
            t, eligible, occasion.time_ms, rows_of(occasion.values), occasion.bandits
        )

    def view_in(
        self, t: int | Ints, eligible: Mask, now_ms: int, rows: Ints, bandits: Ints | None = None
    ) -> View:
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
        by_bandit = view
        view, bandits = (view, self._bandits) if bandits is None else (view.of(bandits), bandits)
        if experiment.segment_by:
            mean, doubt = _in_context(memory.segments, unit, by_bandit.dispersion, bandits, rows)
            view = replace(view, n=np.minimum(view.n, 1 / doubt), mean=mean)
        if self._priors:
            pulls, means = self._priors
            if experiment.fades:
                pulls = _remembered(pulls * memory.arms[bandits, PRIOR] / unit)
            pulls = pulls * eligible
            n = view.n + pulls
            mean = view.mean + _divided(pulls, n, 0) * (means - view.mean)
            view = replace(view, n=n, mean=mean, t=view.t + pulls.sum(axis=-1))
        return view

    def on_pull(self, arms: Ints, occasion: Occasion, count: int | Ints = 1) -> None:
        self._count_pull(arms, occasion, occasion.time_ms, count)

    def on_cancel(self, arms: Ints, occasion: Occasion, now_ms: int) -> None:
        self._count_pull(arms, occasion, now_ms, -1)

    def on_reward(
        self,
        arms: Ints,
        rewards: Floats,
        occasion: Occasion,
        now_ms: int,
        earlier: float | None = None,
        *,
        count: int | Floats = 1,
        scatter: float | Floats = 0.0,
    ) -> None:
        """The rewards of earlier pulls. Under a sum, a reward replaces `earlier`.

        Each may be the mean of `count` rewards, whose squared deviations add up to `scatter`.
        """
        experiment, memory, bandits = self.experiment, self.memory, self._whose(occasion)
        if not experiment.has_memory:
            return
        unit, each = memory.advance(now_ms), memory.weight(occasion.time_ms)
        weight = each * count
        if experiment.fades:
            np.add.at(memory.arms[:, 1], (bandits, arms), weight * (earlier is None))
            np.add.at(memory.arms[:, 2], (bandits, arms), weight * (rewards - (earlier or 0)))
        offset, scale = experiment.rewards.offset, experiment.rewards.scale
        worth = (rewards - offset) / scale
        was = self._default if earlier is None else (earlier - offset) / scale
        if experiment.needs_spread:
            squares = weight * (worth * worth - was * was) + each * scatter / scale**2
            np.add.at(memory.squares[:, 0], bandits, squares)
        if experiment.segment_by:
            pulls = weight if earlier is None and not self._is_evidence else None
            self._add_to_segments(arms, occasion, unit, pulls, weight * (worth - was))

    def spread(self, now_ms: int) -> Spread:
        tallies = self._tallies(self.memory.advance(now_ms))
        view = ledger_view(self.experiment.measures[0], tallies, 1, np.array(True))
        return self._spread(tallies, view)

    def _tallies(self, unit: float) -> Tallies:
        if not self.experiment.fades:
            return self.ledger
        pulls, observations, total = (self.memory.arms[:, :PRIOR] / unit).transpose(1, 0, 2)
        observations = _remembered(observations)
        return Tallies(_remembered(pulls), observations, total * (observations > 0))

    def _spread(self, tallies: Tallies, view: View) -> Spread:
        return Spread.of(tallies.pulls if self._is_evidence else tallies.observations, view.mean)

    def _whose(self, occasion: Occasion) -> Ints:
        return self._bandits if occasion.bandits is None else occasion.bandits

    def _count_pull(self, arms: Ints, occasion: Occasion, now_ms: int, count: int | Ints) -> None:
        experiment, memory, bandits = self.experiment, self.memory, self._whose(occasion)
        if not experiment.has_memory:
            return
        unit, weight = memory.advance(now_ms), count * memory.weight(occasion.time_ms)
        if experiment.fades:
            np.add.at(memory.arms[:, 0], (bandits, arms), weight)
        if experiment.needs_spread and self._default:
            np.add.at(memory.squares[:, 0], bandits, weight * self._default**2)
        if experiment.segment_by and self._is_evidence:
            self._add_to_segments(arms, occasion, unit, weight, weight * self._default)

    def _add_to_segments(
        self,
        arms: Ints,
        occasion: Occasion,
        unit: float,
        pulls: float | Numbers | None,
        rewards: float | Numbers,
    ) -> None:
        table = self.memory.segments
        places = _places(table, self._whose(occasion), rows_of(occasion.values))
        # Indexes into the flat table make `add.at` many times faster.
        flat, width = table.reshape(-1), table.shape[-1]
        of_all = places * (2 * width)
        of_arm = of_all + (1 + arms)

        def add(cells: Ints, amounts: float | Numbers) -> None:
            np.add.at(flat, cells.ravel(), np.full(cells.shape, amounts).ravel())

        if pulls is not None:
            add(of_arm, pulls * _level_in(table, unit, places))
            add(of_all, pulls)
            # A cancel takes back the level as it is now, which may be more than its pull added.
            flat[of_arm] = np.maximum(flat[of_arm], 0)
        if np.count_nonzero(rewards):
            add(of_all + width, rewards)
            add(of_arm + width, rewards)


def rows_of(values: Ints | None) -> Ints:
    """For each decision, the rows of `Memory.segments` for everyone and for its values."""
    if values is None:
        return _ANYONE
    rows = np.full((1 + values.shape[1], len(values)), EVERYONE)
    rows[1:] = values.T + np.arange(1, values.shape[1] * NUMBERS, NUMBERS)[:, np.newaxis]
    return rows.T


def _places(table: Floats, bandits: Ints, rows: Ints) -> Ints:
    """The rows, numbered through all bandits. The last axis runs over decisions."""
    places: Ints = bandits * table.shape[1] + np.atleast_2d(rows).T
    return places


def _overall(pulls: Floats, total: Floats) -> Floats:
    return (total + 0.5) / (pulls + 1)


def _level_in(table: Floats, unit: float, places: Ints) -> Floats:
    width = table.shape[-1]
    cells = places * (2 * width)
    pulls, total = table.take(cells) / unit, table.take(cells + width) / unit
    overall = _overall(pulls[0], total[0])
    ratios = (total[1:] + _LEVEL_START) / (pulls[1:] * overall + _LEVEL_START)
    level: Floats = overall * ratios.prod(axis=0)
    return level


def _in_context(
    table: Floats, unit: float, dispersion: float | Floats, bandits: Ints, rows: Ints
) -> tuple[Floats, Floats]:
    """Each arm's mean for each decision, and 1/n. docs/formulas.md has the formulas.

    A context has a *level*, which is what an average arm earns there. Each pull adds its level to
    the arm's *expected* reward, for everyone and for each of the context's values. An arm's mean is
    the level, times its reward over what was expected of it, times the same ratio for each value.
    A value's ratios count only as far as the arms have been seen to differ there.
    """
    pulls, totals = table[:, EVERYONE].swapaxes(0, 1) / unit
    noise = np.maximum(dispersion * (1 - _overall(pulls[:, 0], totals[:, 0])), _LEAST_NOISE)
    start = _RATIO_START * noise[:, np.newaxis]
    earned = totals[:, 1:] + start
    ratio = earned / (pulls[:, 1:] + start)

    # Each of a bandit's values is worked out once, however many of its decisions have it.
    places = _places(table, bandits, rows)
    used, values = _distinct(places[1:], table.shape[0] * table.shape[1])
    owner, row = np.divmod(used, table.shape[1])
    noise, start = noise[owner, np.newaxis], start[owner]
    expected = table[owner, row, 0, 1:] / unit * ratio[owner] + start
    there = table[owner, row, 1, 1:] / unit + start
    surplus = there - expected
    shift = surplus / expected
    log_odds = (surplus * shift / noise - np.log(expected / start)).sum(axis=1, keepdims=True) / 2
    matters = np.maximum(1 / (1 + np.exp(-np.maximum(log_odds, -700))) - _LEAST_CHANCE, 0)

    usual = _level_in(table, unit, places)[:, np.newaxis] * ratio.take(bandits, 0)
    mean = np.minimum(usual * (1 + matters * shift).take(values, 0).prod(axis=0), 1)
    doubts = (1 / earned).take(bandits, 0) + (matters / there).take(values, 0).sum(axis=0)
    return mean, mean * doubts


def _distinct(numbers: Ints, limit: int) -> tuple[Ints, Ints]:
    """As `np.unique` with its inverse, for numbers below a limit, but with no sorting."""
    is_there, rank = np.zeros(limit, bool), np.empty(limit, np.int64)
    is_there[numbers] = True
    distinct = np.flatnonzero(is_there)
    rank[distinct] = np.arange(len(distinct))
    return distinct, rank[numbers]


def _remembered(weights: Numbers) -> Floats:
    return np.where(weights >= _LEAST_WEIGHT, weights, 0.0)


def _divided(total: Floats, weight: Numbers, otherwise: float | Floats) -> Floats:
    has_any = weight > 0
    return np.where(has_any, total / np.where(has_any, weight, 1), otherwise)
