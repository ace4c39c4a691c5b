"""Keeping an experiment small: freeing what has outlived its use, and compacting its history."""

import logging
from dataclasses import replace
from typing import NamedTuple

from banditd_service.domain import limits
from banditd_service.domain.experiment import Experiment, State
from banditd_service.domain.history import Bucket
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.lua import STEP_MS, script
from banditd_service.store.records import Table, bucket_member, folded_text
from banditd_service.store.scripts import describe_span

log = logging.getLogger(__name__)

# A watched experiment with no event for so long is asleep, and is seldom looked at. The script call
# that brings its next event says so, and that replica makes its upkeep due.
ASLEEP_AFTER_MS = 30_000
_STEPS_PER_LIFETIME = 16


class Tidied(NamedTuple):
    more_to_do: bool
    buckets: int
    now_ms: int
    events: int  # of every kind, so far
    latest_event_ms: int


def is_watched(experiment: Experiment) -> bool:
    """Whether upkeep acts on its audits."""
    has_rule = experiment.auto_conclude or any(metric.guardrail for metric in experiment.metrics)
    return bool(has_rule) and experiment.state is State.RUNNING


def step_interval_ms(experiment: Experiment) -> int:
    """How often `tidy` must run for nothing to stay much longer than promised."""
    shortest_ms = min(_log_bound(experiment)[1], experiment.unit_ttl_ms)
    if experiment.remembers_reports:
        shortest_ms = min(shortest_ms, experiment.reward_window_ms)
    return shortest_ms // _STEPS_PER_LIFETIME


def _log_bound(experiment: Experiment) -> tuple[int, int]:
    """An event stays until it has so many after it, and is so many milliseconds old."""
    if experiment.log_retention_ms is None:
        return limits.MAX_LOGGED_EVENTS, limits.MIN_LOG_AGE_MS
    return 0, experiment.reward_window_ms + experiment.log_retention_ms


async def tidy(stored: StoredExperiment) -> Tidied:
    """One short step. Any number of replicas may take steps at once."""
    experiment = stored.experiment
    lifetimes = experiment.unit_ttl_ms, experiment.reward_window_ms
    args = len(experiment.arms), *_log_bound(experiment), *lifetimes
    more_to_do, buckets, gained_ms, *rest = await stored.run(script("tidy"), args)
    if gained_ms > STEP_MS:
        log.warning(
            "Redis's clock went back, which leaves the time of %s ahead by %s; "
            "it runs a tenth slower until they meet",
            experiment.name,
            describe_span(gained_ms),
        )
    return Tidied(bool(more_to_do), buckets, *rest)


async def fold(stored: StoredExperiment, was_before: int, before: int, rows: Table) -> None:
    """Stores the sums of the periods before a round, unless another replica got there first."""
    await stored.run(script("fold"), (was_before, before, folded_text(rows)))


async def merge(stored: StoredExperiment, earlier: Bucket, later: Bucket) -> None:
    """Merges two neighbours, unless another replica has changed either."""
    buckets = (earlier, later, replace(earlier, end_ms=later.end_ms))
    sizes = len(stored.experiment.arms), len(stored.experiment.metrics)
    args: list[str | int] = [*sizes, *map(bucket_member, buckets)]
    while await stored.run(script("merge"), args) != [1]:
        pass
