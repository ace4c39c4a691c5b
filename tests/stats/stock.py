"""Simulated traffic in which visitors who are denied some arms buy more, or less, than the rest.

The three arms are equal, in their rewards and in a guardrail metric that follows the same levels.
"""

from collections.abc import Iterator

import numpy as np

from banditd_service.domain.experiment import Metric, Policy
from banditd_service.domain.history import Bucket, Cells, Snapshot, Tallies
from banditd_service.stats import policies
from banditd_service.stats.model import View
from tests.stats.snapshots import HOUR_MS, experiment, no_extras

HOURS, STEPS_AN_HOUR, BLOCK = 48, 25, 160
# For each kind of visitor: its group, the arms that it may get, and its rate.
GROUPS = np.array([0, 2, 3, 4])
ELIGIBLE = np.array([[1, 1, 1], [1, 1, 0], [0, 1, 1], [1, 0, 0]], dtype=bool)
RATES = np.array([0.03, 0.08, 0.02, 0.1])


def looks(policy: Policy, uniform_share: float, seed: int, every: int) -> Iterator[Snapshot]:
    """One run, seen every so many hours."""
    refund = Metric("refund", lower_is_better=True, guardrail=True)
    of = experiment(3, policy=policy, uniform_share=uniform_share, metrics=(refund,))
    rng, counts = np.random.default_rng(seed), np.zeros((3, HOURS, 3, len(GROUPS), 2), np.int64)
    for hour in range(HOURS):
        pulls, sums, _ = totals = counts.sum(axis=(1, 3, 4))
        for kind in rng.integers(len(GROUPS), size=STEPS_AN_HOUR):
            rate = sums.sum() / max(pulls.sum(), 1)
            means, t = sums / np.maximum(pulls, 1), pulls.sum() + 1
            view = View(pulls, means, t, ELIGIBLE[kind], np.array(rate * (1 - rate)))
            arm = policies.choose(policy, view, of.parameters, rng, outstanding=True)
            if uniform := int(rng.random() < uniform_share):
                arm = rng.choice(np.flatnonzero(ELIGIBLE[kind]))
            outcome = [BLOCK, *rng.binomial(BLOCK, RATES[kind], 2)]
            counts[:, hour, arm, kind, uniform] += outcome
            totals[:, arm] += outcome
        if (hour + 1) % every == 0:
            yield _snapshot(of, counts[:, : hour + 1])


def _snapshot(of, counts):
    hours, hourly = counts.shape[1], STEPS_AN_HOUR * BLOCK
    hour, arm, kind, uniform = cell = np.nonzero(counts[0])
    pulls, rewards, refunds = (each[cell] for each in counts)
    cells, metric_cells = (
        Cells(hour, arm, uniform == 1, Tallies(pulls, pulls, 1.0 * sums), 1.0 * sums, GROUPS[kind])
        for sums in (rewards, refunds)
    )
    total_pulls, total_rewards, _ = counts.sum(axis=(1, 3, 4))
    return Snapshot(
        experiment=of,
        now_ms=hours * HOUR_MS,
        buckets=tuple(
            Bucket(1 + h * hourly, h * HOUR_MS, (h + 1) * HOUR_MS, 0) for h in range(hours)
        ),
        last_round=hours * hourly,
        totals=Tallies(total_pulls, total_pulls, 1.0 * total_rewards),
        cells=cells,
        metric_cells=(metric_cells,),
        extras=no_extras(of),
    )
