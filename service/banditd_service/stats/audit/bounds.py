"""What theory promises about expected regret. docs/audit.md has the formulas and their terms."""

import math
from dataclasses import dataclass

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


@dataclass(frozen=True, slots=True)
class Theory:
    """The bounds for one set of arms, as functions of the number of rounds."""

    alpha: float | None  # None where UCB1's bounds do not hold
    obstacle: str  # why they do not
    scale: float
    arms: int
    max_gap: float  # scaled, like the sums below
    widest_gap: float  # the largest that the problem-independent bound allows for
    gap_sum: float
    inverse_gap_sum: float
    lai_robbins_rate: float | None  # None with sigma or segments
    rate_obstacle: str  # why, if it is None

    def at(self, rounds: int) -> Bounds:
        """In reward units. A bound that overflows is left out."""
        if rounds == 0:
            return Bounds()
        log_rounds = math.log(rounds)
        rate = self.lai_robbins_rate
        lai_robbins = None if rate is None else finite(self.scale * log_rounds * rate)
        if self.alpha is None:
            return Bounds(lai_robbins=lai_robbins)
        exploration = 4 * self.alpha * log_rounds
        dependent = exploration * self.inverse_gap_sum + _C * self.gap_sum
        independent = math.sqrt(rounds * (self.arms - 1) * (exploration + _C * self.widest_gap**2))
        return Bounds(finite(self.scale * dependent), finite(self.scale * independent), lai_robbins)

    def pull_bounds(self, rounds: int, gaps: Floats) -> Floats:
        """The most pulls expected of arms with these scaled gaps. Not finite where none holds."""
        if self.alpha is None or rounds == 0:
            return np.full_like(gaps, np.inf)
        with np.errstate(all="ignore"):
            return 4 * self.alpha * math.log(rounds) / gaps**2 + _C

    def note(self, rounds: int, *, true_gaps: bool) -> str:
        """What the bounds rest on, or why one is missing."""
        if rounds == 0:
            return "There are no bounds before the first decision."
        bounds = self.at(rounds)
        gaps = "the true gaps" if true_gaps else "estimated gaps"
        if self.alpha is None:
            notes = [f"UCB1's bounds are left out: {self.obstacle}."]
        else:
            notes = [f"UCB1's bounds are on expected regret, assume prompt rewards and use {gaps}."]
            worst = rounds * self.max_gap * self.scale
            if bounds.problem_dependent is None:
                notes.append("A gap is too small for a finite problem-dependent bound.")
            elif min(bounds.problem_dependent, bounds.problem_independent or math.inf) > worst:
                notes.append("So far they exceed what always giving the worst arm would lose.")
            elif bounds.problem_dependent > worst:
                notes.append(
                    "So far the problem-dependent one exceeds what always giving the worst arm "
                    "would lose."
                )
        if bounds.lai_robbins is not None:
            notes.append(
                f"Lai–Robbins is the asymptotic rate for Bernoulli rewards with {gaps}, "
                "not a floor: good policies run below it."
            )
        elif self.lai_robbins_rate is None:
            notes.append(f"Lai–Robbins is left out: {self.rate_obstacle}.")
        else:
            notes.append("A gap is too small for a finite Lai–Robbins rate.")
        return " ".join(notes)


def theory(experiment: Experiment, means: Floats, history: Snapshot | None = None) -> Theory:
    """The bounds for the experiment's settings, on arms with these scaled means."""
    bounded, obstacle = isinstance(experiment.rewards, Bounded), _obstacle(experiment, history)
    has_rate = bounded and not experiment.segment_by
    rate_obstacle = "it is for one bandit for everybody" if bounded else "it needs a reward range"
    best = float(means.max())
    worse = means[means < best]
    gaps = best - worse
    max_gap = float(gaps.max(initial=0))
    with np.errstate(over="ignore"):
        inverse_gap_sum = float((1 / gaps).sum())
    return Theory(
        alpha=None if obstacle else experiment.alpha,
        obstacle=obstacle,
        scale=experiment.rewards.scale,
        arms=len(means),
        max_gap=max_gap,
        widest_gap=1.0 if bounded else max_gap,
        gap_sum=float(gaps.sum()),
        inverse_gap_sum=inverse_gap_sum,
        lai_robbins_rate=_lai_robbins_rate(worse, best) if has_rate else None,
        rate_obstacle=rate_obstacle,
    )


def _obstacle(experiment: Experiment, history: Snapshot | None) -> str:
    if experiment.policy is not ucb1.POLICY or experiment.alpha is None:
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
