"""The experiment over time, judged by today's intervals."""

import numpy as np

from banditd_service.domain.audit import Estimate, TimelinePoint
from banditd_service.domain.history import Snapshot
from banditd_service.pacing import paced
from banditd_service.stats.audit.bounds import Theory
from banditd_service.stats.audit.costs import Costs
from banditd_service.stats.audit.evidence import stretches

_MAX_POINTS = 100
_MAX_ARMS_SHOWN = 10


def timeline(snapshot: Snapshot, costs: Costs, theory: Theory) -> tuple[TimelinePoint, ...]:
    """A point at the end of each bucket, or of evenly spaced ones, the last among them."""
    buckets, arms = snapshot.buckets, snapshot.experiment.arms
    scale = snapshot.experiment.rewards.scale
    points = min(len(buckets), _MAX_POINTS)
    stops = {(point + 1) * len(buckets) // points - 1 for point in range(points)}
    shown = np.sort(np.argsort(-snapshot.totals.pulls, kind="stable")[:_MAX_ARMS_SHOWN])

    result = []
    past_pulls, past_regret, past_even = np.zeros(len(arms)), Estimate(), Estimate()
    both = zip(stretches(snapshot, stops), stretches(costs.snapshot, stops), strict=True)
    for stretch, its_costed in paced(both):
        pulls = past_pulls.copy()
        pulls[stretch.arms] += stretch.pulls
        lost = past_regret + costs.regret(its_costed)
        even = past_even + costs.even_split_regret(its_costed)
        if stretch.bucket in stops:
            rounds = int(pulls.sum())
            result.append(
                TimelinePoint(
                    time_ms=snapshot.ends_ms[stretch.bucket],
                    rounds=rounds,
                    pulls={arms[arm].name: int(pulls[arm]) for arm in shown},
                    regret=lost * scale,
                    even_split_regret=even * scale,
                    bounds=theory.at(rounds),
                )
            )
        if stretch.complete:
            past_pulls, past_regret, past_even = pulls, lost, even
    return tuple(result)
