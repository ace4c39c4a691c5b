"""What theory promises about expected regret. docs/audit.md has the formulas and their terms."""

import math

import numpy as np

from banditd_service.domain.audit import Bounds
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Snapshot
from banditd_service.domain.rewards import Bounded, SubGaussian
from banditd_service.stats.arrays import Floats, finite
from banditd_service.stats.divergence import kl
from banditd_service.stats.policies import ucb1

_C = 1 + math.pi**2 / 3
_LEAST_ALPHA = {Bounded: 1.5, SubGaussian: 6.0}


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
    if experiment.policy != ucb1.POLICY or experiment.alpha is None:
        return "the policy is not UCB1"
    least, alpha = _LEAST_ALPHA[type(experiment.rewards)], experiment.alpha
    had_uniform = history and history.cells.uniform.any()
    arms_changed = history and len({bucket.stretch for bucket in history.buckets}) > 1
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
