"""What learning has cost: regret and gain in scaled rewards, from the arms' own intervals."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from banditd_service.domain.audit import Estimate
from banditd_service.domain.history import Snapshot, Tallies
from banditd_service.domain.rewards import SubGaussian
from banditd_service.pacing import paced
from banditd_service.stats import model
from banditd_service.stats.arrays import Floats, Ints, Mask, sum_by
from banditd_service.stats.audit import evidence
from banditd_service.stats.audit.intervals import Evidence, arm_intervals, error_rate
from banditd_service.stats.model.plain import scaled
from banditd_service.stats.wording import count


@dataclass(frozen=True, slots=True)
class Means:
    """Each arm's scaled estimate, inside its interval. An interval is finite or the whole line."""

    estimate: Floats
    lower: Floats
    upper: Floats
    is_apart: Mask  # whether the two intervals that make the arm's own do not meet
    is_boundless: bool = False  # whether no arm can have an interval

    def of(self, arms: Ints) -> "Means":
        return Means(self.estimate[arms], self.lower[arms], self.upper[arms], self.is_apart[arms])


def means_of(snapshot: Snapshot, confidence: float) -> Means:
    fair = evidence.of_arms(snapshot)
    measure, arms = fair.experiment.measures[0], len(fair.experiment.arms)
    as_seen = scaled(measure.rewards, model.means(measure, fair.totals))
    # With sigma, a default in place of a reward is not sub-Gaussian noise around the mean.
    has_defaults = not measure.ignore_missing and evidence.unrewarded(fair, fair.ripe).any()
    if has_defaults and isinstance(measure.rewards, SubGaussian):
        return Means(
            as_seen, np.full(arms, -np.inf), np.full(arms, np.inf), np.zeros(arms, bool), True
        )
    seen, error = evidence.all_decisions(fair), error_rate(confidence, arms)
    ends, is_apart = arm_intervals(seen, error, measure.rewards)
    return Means(np.clip(as_seen, ends.lower, ends.upper), ends.lower, ends.upper, is_apart)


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
    is_cut = snapshot.personalises and snapshot.reshared_at
    return " since the uniform share last changed" if is_cut else ""


@dataclass(frozen=True, slots=True)
class Stretch:
    """A time with a fixed set of active arms, from its start to the end of one bucket."""

    bucket: int
    complete: bool  # no later bucket belongs to this stretch
    arms: Ints  # the active ones
    pulls: Floats  # of each of `arms`


def _stretches(snapshot: Snapshot, also_after: Collection[int]) -> Iterator[Stretch]:
    """Each stretch that had decisions, oldest first, and part-way after the buckets named."""
    buckets, cells = snapshot.buckets, snapshot.cells
    changes = snapshot.experiment.arm_changes
    active = evidence.active_arms(snapshot)
    for change in reversed(changes):
        active[change.arm] = not change.active

    order = np.argsort(cells.bucket, kind="stable")
    arm, pulls = cells.arm[order], cells.tallies.pulls[order]
    ends = np.searchsorted(cells.bucket[order], np.arange(len(buckets)), side="right")

    applied = start = 0
    for place, bucket in enumerate(buckets):
        last = place + 1 == len(buckets)
        complete = last or buckets[place + 1].stretch != bucket.stretch
        if not complete and place not in also_after:
            continue
        for change in changes[applied : bucket.stretch]:
            active[change.arm] = change.active
        applied = bucket.stretch
        if last:  # its cells may be ahead of the totals, which are exact
            so_far = snapshot.totals.pulls - sum_by(arm[:start], pulls[:start], len(active))
        else:
            rows = slice(start, ends[place])
            so_far = sum_by(arm[rows], pulls[rows], len(active))
        arms = np.flatnonzero(active)
        yield Stretch(place, complete, arms, so_far[arms])
        if complete:
            start = ends[place]


class Cost(NamedTuple):
    regret: Estimate = Estimate()
    gain: Estimate = Estimate()
    even_split_regret: Estimate = Estimate()
    true_regret: Estimate = Estimate()  # exact


def running_costs(
    snapshot: Snapshot, means: Means, confidence: float, truth: Floats, stops: Collection[int]
) -> Iterator[tuple[Stretch, Floats, Cost]]:
    """After each of these buckets: its stretch, each arm's pulls, and the cost in reward units."""
    costed = evidence.with_only(snapshot, snapshot.is_costed)
    means = means if costed is snapshot else means_of(costed, confidence)
    cost_of = _personalised(costed, confidence) if costed.personalises else _cost
    exact, scale = Means(truth, truth, truth, means.is_apart), snapshot.experiment.rewards.scale
    past_pulls, past = np.zeros(len(truth)), Cost()
    for stretch, own in paced(
        zip(_stretches(snapshot, stops), _stretches(costed, stops), strict=True)
    ):
        pulls, of_arms = (
            past_pulls + sum_by(stretch.arms, stretch.pulls, len(truth)),
            means.of(own.arms),
        )
        even_split = _regret(np.full_like(own.pulls, own.pulls.mean()), of_arms)
        parts = *cost_of(own, of_arms), even_split, cost_of(own, exact.of(own.arms))[0]
        cost = Cost(*(before + part * scale for before, part in zip(past, parts, strict=True)))
        if stretch.bucket in stops:
            yield stretch, pulls, cost
        if stretch.complete:
            past_pulls, past = pulls, cost


def _cost(stretch: Stretch, means: Means) -> tuple[Estimate, Estimate]:
    """Regret and gain, where a pull earns its arm's mean whoever gets it."""
    return _regret(stretch.pulls, means), _gain(stretch.pulls, means)


def _personalised(
    snapshot: Snapshot, confidence: float
) -> Callable[[Stretch, Means], tuple[Estimate, Estimate]]:
    """Where a pull's worth depends on its context, what was earned is set beside what the uniform
    decisions show of the arms."""
    error, cells = error_rate(confidence, len(snapshot.experiment.arms)), snapshot.cells
    overall, uniform = _pooled(snapshot, error), _pooled(evidence.of_arms(snapshot), error)
    stretch_of = np.array([bucket.stretch for bucket in snapshot.buckets])
    table = np.array(
        [sum_by(cells.bucket, each, len(stretch_of)) for each in cells.tallies.columns]
    )

    def cost(stretch: Stretch, means: Means) -> tuple[Estimate, Estimate]:
        # The stretch's mean reward gets an interval as wide as that of the overall mean.
        first = stretch_of.searchsorted(stretch_of[stretch.bucket])
        shift = _mean(snapshot, table[:, first : stretch.bucket + 1]) - _mean(snapshot, table)
        earned, pulls = overall + Estimate(shift, shift, shift), float(stretch.pulls.sum())
        best = Estimate(*(float(each.max()) for each in (means.estimate, means.lower, means.upper)))
        return (best + -earned) * pulls, (earned + -uniform) * pulls

    return cost


def _pooled(snapshot: Snapshot, error: float) -> Estimate:
    """The mean of all its decisions, as if they were one arm's."""
    seen, totals = evidence.all_decisions(snapshot), snapshot.totals
    as_one = Evidence(*(np.sum(each, keepdims=True) for each in astuple(seen)))
    ends, _ = arm_intervals(as_one, error, snapshot.experiment.rewards)
    lower, upper = float(ends.lower[0]), float(ends.upper[0])
    mean = _mean(snapshot, np.array(totals.columns))
    return Estimate(min(max(mean, lower), upper), lower, upper)


def _mean(snapshot: Snapshot, tallies: Floats) -> float:
    """The scaled mean of a table whose three rows are pulls, observations and sums."""
    measure = snapshot.experiment.measures[0]
    mean = model.means(measure, Tallies(*tallies.sum(axis=1, keepdims=True)))
    return float(scaled(measure.rewards, mean)[0])


def _regret(pulls: Floats, means: Means) -> Estimate:
    """What these pulls lost against always pulling the best arm."""
    rounds = pulls.sum()
    if rounds == 0 or len(pulls) < 2:
        return Estimate()
    lower = _dot(pulls, np.maximum(means.lower.max() - means.upper, 0))
    if math.isinf(means.upper.max()):
        upper = math.inf
    else:
        # The worst case over which arm j is best: Σ_{i≠j} n_i (U_j − L_i).
        floor = pulls * means.lower
        upper = float(((rounds - pulls) * means.upper + floor).max() - floor.sum())
    return _ordered(_dot(pulls, means.estimate.max() - means.estimate), lower, upper)


def _gain(pulls: Floats, means: Means) -> Estimate:
    """What these pulls won over an even split: Σ w_i μ_i, with w_i = n_i − T/K."""
    weights = pulls - pulls.mean()
    estimate = _dot(weights, means.estimate)
    if math.isinf(means.upper.max(where=weights != 0, initial=0)):
        return Estimate(estimate, -math.inf, math.inf)
    more, fewer = weights > 0, weights < 0
    lower = _dot(weights, np.where(more, means.lower, np.where(fewer, means.upper, 0)))
    upper = _dot(weights, np.where(more, means.upper, np.where(fewer, means.lower, 0)))
    return _ordered(estimate, lower, upper)


def _dot(left: Floats, right: Floats) -> float:
    """Not `@`, which may wake a pool of BLAS threads inside the server."""
    return float((left * right).sum())


def _ordered(estimate: float, lower: float, upper: float) -> Estimate:
    """Rounding must not leave an estimate outside its interval."""
    return Estimate(estimate, min(lower, estimate), max(upper, estimate))
