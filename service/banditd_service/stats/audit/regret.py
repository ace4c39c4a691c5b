"""What learning has cost, by the arms' own intervals, and what theory promises that it will cost.

docs/formulas.md has the formulas and their terms.
"""

import math
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from banditd_service.domain.audit import Bounds, Estimate
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Snapshot, Tallies
from banditd_service.domain.rewards import Bounded, SubGaussian
from banditd_service.stats import model
from banditd_service.stats.arrays import Floats, Ints, finite, kl, sum_by
from banditd_service.stats.audit import evidence
from banditd_service.stats.audit.intervals import Evidence, arm_intervals, error_rate
from banditd_service.stats.model import scaled
from banditd_service.stats.policies import ucb1
from banditd_service.stats.wording import count

_C = 1 + math.pi**2 / 3  # the constant in UCB1's bounds
_LEAST_ALPHA = {Bounded: 1.5, SubGaussian: 6.0}


class Means(NamedTuple):
    """Each arm's scaled estimate, inside its interval. An interval is finite or the whole line."""

    estimate: Floats
    lower: Floats
    upper: Floats


def means_of(fair: Snapshot, confidence: float) -> tuple[Means, bool]:
    """From the decisions that `evidence.of_arms` keeps.

    Also gives whether some arm's ripe interval and bracket fail to overlap: a sign of drift.
    """
    measure, arms = fair.experiment.measures[0], len(fair.experiment.arms)
    as_seen = scaled(measure.rewards, model.means(measure, fair.totals))
    if evidence.is_boundless(fair):
        return Means(as_seen, np.full(arms, -np.inf), np.full(arms, np.inf)), False
    seen, error = evidence.all_decisions(fair), error_rate(confidence, arms)
    ends, is_apart = arm_intervals(seen, error, measure.rewards)
    return Means(np.clip(as_seen, *ends), *ends), bool(is_apart.any())


def coverage(snapshot: Snapshot) -> str:
    """A sentence on which decisions regret and gain cover. Empty if they cover all."""
    if snapshot.is_costed.all():
        return ""
    covered = int(snapshot.cells.tallies.pulls[snapshot.is_costed].sum())
    since = since_when(snapshot)
    if not covered and not since:
        return "Regret and gain are not measured, since every decision excluded an arm."
    which = " that excluded no arm" * snapshot.has_exclusions
    return f"Regret and gain cover only the {count(covered, 'decision')}{which}{since}."


def since_when(snapshot: Snapshot) -> str:
    """The end of a sentence on regret or gain, if they do not reach back to the start."""
    reweighed_at = max(snapshot.era_ends, default=0)
    if snapshot.personalises and snapshot.reshared_at > reweighed_at:
        return " since the uniform share last changed"
    return " since the weights last changed" if reweighed_at else ""


class Cost(NamedTuple):
    regret: Estimate = Estimate()
    gain: Estimate = Estimate()
    even_split_regret: Estimate = Estimate()


# Below, a figure is a table: rows of estimates, lower and upper ends, and a column for each moment.
# Pulls have a row for each moment.
_SWAPPED_ENDS = [0, 2, 1]  # of a figure that is subtracted


def running_costs(
    snapshot: Snapshot, means: Means, confidence: float, stops: list[int], *, are_true: bool = False
) -> list[Cost]:
    """The cost in reward units up to each of these buckets, which are in order.

    Each stretch is measured against the arms that were active in it. Unless the means `are_true`,
    they are estimated again where some decisions are not costed.
    """
    costed, experiment = evidence.with_only(snapshot, snapshot.is_costed), snapshot.experiment
    if costed is not snapshot and not are_true:
        means = means_of(evidence.of_arms(costed), confidence)[0]
    cost_of = _personalised(costed, confidence) if costed.personalises else _cost
    ends_of_stretches = np.flatnonzero(np.diff(snapshot.stretches, append=-1)).tolist()
    places = sorted({*stops, *ends_of_stretches})
    moments = zip(places, pulls_up_to(places, costed), strict=False)
    active, applied = evidence.active_arms(snapshot, stretch=0), 0
    first, past_pulls, past = 0, np.zeros(len(active)), np.zeros((len(Cost._fields), 3, 1))
    costs: dict[int, list[list[float]]] = {}
    for stretch, own in groupby(moments, key=lambda moment: snapshot.buckets[moment[0]].stretch):
        for change in experiment.arm_changes[applied:stretch]:
            active[change.arm] = change.active
        lasts, pulls = map(np.array, zip(*own, strict=True))
        made = (pulls - past_pulls).compress(active, axis=1)
        seen = Means(*(each[active] for each in means))
        even_split = _regret(np.ones_like(made) * made.mean(axis=1, keepdims=True), seen)
        added = np.array([*cost_of(first, lasts, made, seen), even_split])
        figures = past + added * experiment.rewards.scale
        costs.update(zip(lasts.tolist(), np.moveaxis(figures, -1, 0).tolist(), strict=True))
        applied, first, past_pulls, past = stretch, lasts[-1] + 1, pulls[-1], figures[..., -1:]
    return [Cost(*(Estimate(*figure) for figure in costs[stop])) for stop in stops]


def pulls_up_to(places: list[int], snapshot: Snapshot) -> Iterator[Floats]:
    """Each arm's pulls up to each of these buckets. The last are the exact totals, not cells."""
    cells, pulls = snapshot.cells, np.zeros(len(snapshot.experiment.arms))
    order = np.argsort(cells.bucket, kind="stable")
    for rows in np.split(order, cells.bucket[order].searchsorted(places, "right"))[:-2]:
        yield (pulls := pulls + sum_by(cells.arm[rows], cells.tallies.pulls[rows], len(pulls)))
    yield snapshot.totals.pulls.astype(np.float64)


def _cost(_first: int, _lasts: Ints, pulls: Floats, means: Means) -> tuple[Floats, Floats]:
    """Regret and gain from one bucket to each of some others, where a pull earns its arm's mean."""
    return _regret(pulls, means), _gain(pulls, means)


def _personalised(
    snapshot: Snapshot, confidence: float
) -> Callable[[int, Ints, Floats, Means], tuple[Floats, Floats]]:
    """In place of `_cost`, where a pull's worth depends on its context. What was earned is compared
    with what the uniform decisions show of the arms."""
    error, cells = error_rate(confidence, len(snapshot.experiment.arms)), snapshot.cells
    overall, uniform = _pooled(snapshot, error), _pooled(evidence.of_arms(snapshot), error)
    buckets, is_even = len(snapshot.buckets), len({a.weight for a in snapshot.experiment.arms}) == 1
    table = np.array([sum_by(cells.bucket, each, buckets) for each in cells.tallies])

    def cost(first: int, lasts: Ints, pulls: Floats, means: Means) -> tuple[Floats, Floats]:
        # The stretch's mean reward gets an interval as wide as that of the overall mean.
        so_far = table[:, first:].cumsum(axis=1)[:, lasts - first]
        earned = overall + (_mean(snapshot, so_far) - _mean(snapshot, table.sum(axis=1)))
        best, rounds = np.max(means, axis=1, keepdims=True), pulls.sum(axis=1)
        even = uniform if is_even else np.mean(means, axis=1, keepdims=True)
        return (best - earned[_SWAPPED_ENDS]) * rounds, (earned - even[_SWAPPED_ENDS]) * rounds

    return cost


def _pooled(snapshot: Snapshot, error: float) -> Floats:
    """The figure for the mean of all its decisions, as if they were one arm's."""
    as_one = Evidence(*np.sum(evidence.all_decisions(snapshot), axis=1, keepdims=True))
    ends, _ = arm_intervals(as_one, error, snapshot.experiment.rewards)
    return np.array([np.clip(_mean(snapshot, np.sum(snapshot.totals, axis=1)), *ends), *ends])


def _mean(snapshot: Snapshot, tallies: Floats) -> Floats:
    """The scaled mean of each column of pulls, observations and sum."""
    measure = snapshot.experiment.measures[0]
    return scaled(measure.rewards, model.means(measure, Tallies(*tallies[..., None])))[..., 0]


def _regret(pulls: Floats, means: Means) -> Floats:
    """What these pulls lost against always pulling the best arm."""
    rounds = pulls.sum(axis=1, keepdims=True)
    if len(means.estimate) < 2:
        return np.zeros((3, len(pulls)))
    lower = _dot(pulls, np.maximum(means.lower.max() - means.upper, 0))
    if math.isinf(means.upper.max()):
        upper = np.where(pulls.any(axis=1), math.inf, 0)
    else:
        # The worst case over which arm j is best: Σ_{i≠j} n_i (U_j − L_i).
        floor = pulls * means.lower
        upper = ((rounds - pulls) * means.upper + floor).max(axis=1) - floor.sum(axis=1)
    return _ordered(_dot(pulls, means.estimate.max() - means.estimate), lower, upper)


def _gain(pulls: Floats, means: Means) -> Floats:
    """What these pulls won over an even split: Σ w_i μ_i, with w_i = n_i − T/K."""
    weights, (estimate, lower, upper) = pulls - pulls.mean(axis=1, keepdims=True), means
    # An end may be infinite, and so must not be multiplied by a weight of 0.
    worst = np.where(weights > 0, lower, np.where(weights < 0, upper, 0))
    best = np.where(weights > 0, upper, np.where(weights < 0, lower, 0))
    return _ordered(*(_dot(weights, each) for each in (estimate, worst, best)))


def _dot(left: Floats, right: Floats) -> Floats:
    """Of each row. Not `@`, which may wake a pool of BLAS threads inside the server."""
    return np.asarray((left * right).sum(axis=1))


def _ordered(estimate: Floats, lower: Floats, upper: Floats) -> Floats:
    """Rounding must not leave an estimate outside its interval."""
    return np.array([estimate, np.minimum(lower, estimate), np.maximum(upper, estimate)])


class Theory:
    """The bounds for the experiment's settings, on arms with these scaled means."""

    def __init__(self, experiment: Experiment, means: Floats, history: Snapshot | None = None):
        self._scale, self._is_bounded = experiment.rewards.scale, experiment.sigma is None
        self._obstacle = _obstacle(experiment, history)
        self._alpha = None if self._obstacle else experiment.alpha
        self._best, self._rivals = float(means.max()), len(means) - 1
        worse = means[means < self._best]
        self._gaps, has_rate = self._best - worse, self._is_bounded and not experiment.segment_by
        self._rate = _lai_robbins_rate(worse, self._best) if has_rate else math.inf

    def at(self, rounds: int) -> Bounds:
        """In reward units. A bound that overflows is left out."""
        if rounds == 0:
            return Bounds()
        lai_robbins = finite(self._scale * math.log(rounds) * self._rate)
        if self._alpha is None:
            return Bounds(lai_robbins=lai_robbins)
        exploration, gaps = 4 * self._alpha * math.log(rounds), self._gaps
        widest = 1 if self._is_bounded else gaps.max(initial=0)
        with np.errstate(over="ignore"):
            dependent = self._scale * (exploration / gaps + _C * gaps).sum()
        independent = math.sqrt(rounds * self._rivals * (exploration + _C * widest**2))
        return Bounds(finite(dependent), finite(self._scale * independent), lai_robbins)

    def pull_bounds(self, rounds: int, means: Floats) -> Floats:
        """The most pulls expected of arms with these means. Not finite where none holds."""
        if self._alpha is None or rounds == 0:
            return np.full_like(means, np.inf)
        with np.errstate(all="ignore"):
            gaps: Floats = np.maximum(self._best - means, 0)
            return 4 * self._alpha * math.log(rounds) / gaps**2 + _C

    def note(self, rounds: int, *, true_gaps: bool) -> str:
        """What the bounds rest on, or why one is missing."""
        if rounds == 0:
            return "There are no bounds before the first decision."
        bounds, gaps = self.at(rounds), "the true gaps" if true_gaps else "estimated gaps"
        worst = rounds * self._gaps.max(initial=0) * self._scale
        note = f"UCB1's bounds are on expected regret, assume prompt rewards and use {gaps}."
        if self._obstacle:
            note = f"UCB1's bounds are left out: {self._obstacle}."
        elif bounds.problem_dependent is None or bounds.problem_dependent > worst:
            note += " So far the problem-dependent one exceeds what the worst arm would lose."
        if bounds.lai_robbins is None:
            return f"{note} Lai–Robbins is left out: it needs a range, clear gaps and no segments."
        return (
            f"{note} Lai–Robbins is the asymptotic rate for Bernoulli rewards with {gaps}, "
            "not a floor: good policies run below it."
        )


def _obstacle(experiment: Experiment, history: Snapshot | None) -> str:
    """Why UCB1's bounds do not hold, if they do not."""
    if experiment.policy != ucb1.POLICY or experiment.alpha is None:
        return "the policy is not UCB1"
    least, alpha = _LEAST_ALPHA[type(experiment.rewards)], experiment.alpha
    had_uniform = history and history.cells.uniform.any()
    arms_changed = history and len(set(history.stretches)) > 1
    was_steered, had_exclusions = history and history.steered_at, history and history.has_exclusions
    fixed = "they are for a fixed set of arms, and"
    obstacles = {
        f"they need an alpha of at least {least:g}, and it is {alpha:.15g}": alpha < least,
        "they are for one bandit for everybody, and segment_by is set": experiment.segment_by,
        "they need every decision's full weight, and half_life is set": experiment.half_life_ms,
        "they are for a start from nothing, and an arm has a prior": experiment.has_priors,
        "they are for one policy throughout, and it was changed after decisions": was_steered,
        "they do not hold with a uniform share": experiment.uniform_share or had_uniform,
        f"{fixed} arms were added or retired between decisions": arms_changed,
        f"{fixed} some selections excluded arms": had_exclusions,
        "they need every decision to count, and ignore_missing is set": experiment.ignore_missing,
    }
    return next((words for words, applies in obstacles.items() if applies), "")


def _lai_robbins_rate(worse: Floats, best: float) -> float:
    """Σ Δ_i / kl(μ_i, μ*)."""
    if best >= 1 or len(worse) == 0:  # one failure tells any arm from one that never fails
        return 0.0
    gaps = best - worse
    with np.errstate(all="ignore"):
        # For the smallest gaps kl is lost to rounding, and its quadratic term is as good as exact.
        close = gaps < 1e-5 * best * (1 - best)
        terms = np.where(close, 2 * best * (1 - best) / gaps, gaps / kl(worse, best))
        return float(np.abs(terms).sum())
