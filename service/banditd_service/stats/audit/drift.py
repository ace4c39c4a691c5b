"""Do the arms' rates change over time? A chi-square test of homogeneity, pooled over the arms."""

import math

import numpy as np

from banditd_service.domain.history import UNMATCHED, Snapshot
from banditd_service.domain.rewards import SubGaussian
from banditd_service.stats.arrays import Floats, Mask, Numbers, sum_by
from banditd_service.stats.audit.evidence import (
    NEARLY_COMPLETE,
    active_arms,
    final_cells,
    scaled_total,
)

_MAX_PERIODS = 48
_MIN_EXPECTED = 5
_SIGNIFICANCE = 1e-4


def rates_drift(snapshot: Snapshot) -> bool:
    cells, rewards = final_cells(snapshot), snapshot.experiment.rewards
    tallies, buckets = cells.tallies, len(snapshot.buckets)
    ripe = snapshot.ripe
    usable = ripe | (
        sum_by(cells.bucket, tallies.observations, buckets)
        >= NEARLY_COMPLETE * sum_by(cells.bucket, tallies.pulls, buckets)
    )
    periods = min(int(usable.sum()), _MAX_PERIODS)
    if periods < 2:
        return False
    period = (np.cumsum(usable) - 1) * periods // usable.sum()
    active = active_arms(snapshot)
    rows = usable[cells.bucket] & active[cells.arm] & (cells.group != UNMATCHED)
    # An arm's rate may differ with the exclusions, so it has a column for each group.
    columns, column = np.unique((cells.group * len(active) + cells.arm)[rows], return_inverse=True)
    place = period[cells.bucket[rows]] * len(columns) + column

    def table(values: Numbers) -> Floats:
        return sum_by(place, values[rows], periods * len(columns)).reshape(periods, len(columns))

    reported = table(tallies.observations)
    if isinstance(rewards, SubGaussian):
        statistic, freedom = _normal_statistic(reported, table(tallies.reward_sum) / rewards.scale)
    else:
        missing = table((tallies.pulls - tallies.observations) * ripe[cells.bucket])
        total = scaled_total(rewards, table(tallies.reward_sum), reported, missing)
        pulls = np.maximum(table(tallies.pulls), reported + missing)
        statistic, freedom = _bounded_statistic(pulls, total, pulls - reported - missing)
    return freedom > 0 and chi_square_tail(statistic, freedom) < _SIGNIFICANCE


def _bounded_statistic(pulls: Floats, total: Floats, pending: Floats) -> tuple[float, int]:
    """On tables of periods by arms. Only an excess that no pending reward can undo counts."""
    rate = (total + pending / 2).sum(axis=0) / np.maximum(pulls.sum(axis=0), 1)
    kept = pulls * np.minimum(rate, 1 - rate) >= _MIN_EXPECTED
    # Centring on the kept periods alone, and n/(n − 1), make each arm's expected statistic its
    # degrees of freedom. Pooled over thousands of arms, even a slight bias would pass for drift.
    pulls, total, pending = pulls * kept, total * kept, pending * kept
    n = np.maximum(pulls.sum(axis=0), 2)
    low = np.clip(total.sum(axis=0) / n, 0, 1)
    high = np.clip(low + pending.sum(axis=0) / n, 0, 1)
    excess = np.maximum(np.maximum(total - pulls * high, pulls * low - total - pending), 0)
    mean = np.clip(0.5, low, high)  # of the possible means, the one with the most variance
    variance = pulls * mean * (1 - mean) * n / (n - 1)
    return _pool(excess, variance, variance > 0)


def _normal_statistic(reported: Floats, total: Floats) -> tuple[float, int]:
    mean = total.sum(axis=0) / np.maximum(reported.sum(axis=0), 1)
    return _pool(total - reported * mean, reported, reported > 0)


def _pool(excess: Floats, variance: Floats, kept: Mask) -> tuple[float, int]:
    periods = kept.sum(axis=0)
    kept = kept & (periods > 1)
    return float((excess[kept] ** 2 / variance[kept]).sum()), int(np.maximum(periods - 1, 0).sum())


def chi_square_tail(statistic: float, freedom: int) -> float:
    """P(χ² > statistic), from Q(a + 1, x) = Q(a, x) + x^a e^−x / Γ(a + 1) with x = statistic/2."""
    x = statistic / 2
    if x <= 0:
        return 1.0
    first, tail = (0.5, math.erfc(math.sqrt(x))) if freedom % 2 else (1.0, math.exp(-x))
    shapes = np.arange(first, freedom / 2)
    log_gammas = math.lgamma(first) + np.cumsum(np.log(shapes))
    return tail + float(np.exp(shapes * math.log(x) - x - log_gammas).sum())
