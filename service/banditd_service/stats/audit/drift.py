"""Do the arms' rates change over time? A chi-square test of homogeneity, pooled over the arms."""

import numpy as np

from banditd_service.domain.history import UNMATCHED, Snapshot
from banditd_service.domain.rewards import SubGaussian
from banditd_service.stats.arrays import Floats, Numbers, sum_by
from banditd_service.stats.audit import evidence
from banditd_service.stats.audit.periods import Periods

_MAX_PERIODS = 48
_MIN_EXPECTED = 5
_SIGNIFICANT = 3.719  # standard errors, which chance exceeds once in 10,000


def rates_drift(snapshot: Snapshot) -> bool:
    cells, rewards = evidence.final_cells(snapshot), snapshot.experiment.rewards
    tallies, ripe, usable = cells.tallies, snapshot.ripe, Periods(snapshot).counted
    periods = min(int(usable.sum()), _MAX_PERIODS)
    if periods < 2:
        return False
    period = (np.cumsum(usable) - 1) * periods // usable.sum()
    active = evidence.active_arms(snapshot)
    rows = usable[cells.bucket] & active[cells.arm] & (cells.group != UNMATCHED)
    # An arm's rate may differ with the exclusions, so it has a column for each group.
    columns, column = np.unique((cells.group * len(active) + cells.arm)[rows], return_inverse=True)
    place = period[cells.bucket[rows]] * len(columns) + column

    def table(values: Numbers) -> Floats:
        return sum_by(place, values[rows], periods * len(columns)).reshape(periods, len(columns))

    reported, sums = table(tallies.observations), table(tallies.reward_sum)
    if isinstance(rewards, SubGaussian):
        mean = sums.sum(axis=0) / np.maximum(reported.sum(axis=0), 1)
        return _is_significant((sums - reported * mean) / rewards.scale, reported)
    missing = table((tallies.pulls - tallies.observations) * ripe[cells.bucket])
    pulls = np.maximum(table(tallies.pulls), reported + missing)
    total = evidence.scaled_total(rewards, sums, reported, missing)
    return _is_significant(*_excess_and_variance(pulls, total, pulls - reported - missing))


def _excess_and_variance(pulls: Floats, total: Floats, pending: Floats) -> tuple[Floats, Floats]:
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
    return excess, pulls * mean * (1 - mean) * n / (n - 1)


def _is_significant(excess: Floats, variance: Floats) -> bool:
    """The cube root of a χ² statistic is nearly normal (Wilson and Hilferty 1931)."""
    periods = (variance > 0).sum(axis=0)
    kept, freedom = (variance > 0) & (periods > 1), np.maximum(periods - 1, 0).sum()
    statistic, spread = (excess[kept] ** 2 / variance[kept]).sum(), 2 / (9 * max(freedom, 1))
    return bool(statistic > freedom * (1 - spread + _SIGNIFICANT * spread**0.5) ** 3)
