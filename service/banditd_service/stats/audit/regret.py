"""Regret and gain over a fixed set of arms, with intervals that follow from the arms' own."""

import math
from dataclasses import dataclass

import numpy as np

from banditd_service.domain.audit import Estimate
from banditd_service.domain.history import Snapshot
from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.wording import count


@dataclass(frozen=True, slots=True)
class Means:
    """Each arm's scaled estimate, inside its interval. An interval is finite or the whole line."""

    estimate: Floats
    lower: Floats
    upper: Floats

    def of(self, arms: Ints) -> "Means":
        return Means(self.estimate[arms], self.lower[arms], self.upper[arms])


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


def pseudo_regret(pulls: Floats, means: Floats) -> float:
    """Σ n_i Δ_i."""
    return _dot(pulls, means.max() - means)


def regret(pulls: Floats, means: Means) -> Estimate:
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
    return _ordered(pseudo_regret(pulls, means.estimate), lower, upper)


def even_split_regret(pulls: Floats, means: Means) -> Estimate:
    """What as many pulls, spread evenly, would have lost."""
    return regret(np.full_like(pulls, pulls.mean()), means)


def gain(pulls: Floats, means: Means) -> Estimate:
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
