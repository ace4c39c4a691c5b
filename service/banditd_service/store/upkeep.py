"""Keeping an experiment small: freeing what has outlived its use, and compacting its history."""

import logging
from dataclasses import replace
from typing import NamedTuple

from banditd_service.domain import limits
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Bucket, Outline
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.lua import script
from banditd_service.store.records import Table, bucket_member, folded_text
from banditd_service.store.redis.clock import STEP_MS, describe_span

log = logging.getLogger(__name__)

# The log is cut only at a checkpoint, so it may outlive its retention by one part in this many.
_CHECKPOINTS = 16


class Tidied(NamedTuple):
    more_to_do: bool
    buckets: int
    now_ms: int
    events: int  # of every kind, so far


def step_interval_ms(experiment: Experiment) -> int:
    """How often `tidy` must run for nothing to stay much longer than promised."""
    if experiment.remembers_reports:
        return experiment.reward_window_ms // _CHECKPOINTS
    return min(_keep_for_ms(experiment), experiment.unit_ttl_ms) // _CHECKPOINTS


def _keep_for_ms(experiment: Experiment) -> int:
    return experiment.reward_window_ms + (experiment.log_retention_ms or 0)


async def tidy(stored: StoredExperiment) -> Tidied:
    """One short step. Any number of replicas may take steps at once."""
    experiment = stored.experiment
    args = (
        len(experiment.arms),
        _keep_for_ms(experiment),
        _keep_for_ms(experiment) // _CHECKPOINTS,
        experiment.unit_ttl_ms,
        limits.REQUEST_ID_TTL_MS,
        experiment.reward_window_ms,
    )
    more_to_do, buckets, gained_ms, now_ms, events = await stored.run(script("tidy"), args)
    if gained_ms > STEP_MS:
        log.warning(
            "Redis's clock went back, which leaves the time of %s ahead by %s; "
            "it runs a tenth slower until they meet",
            experiment.name,
            describe_span(gained_ms),
        )
    return Tidied(bool(more_to_do), buckets, now_ms, events)


async def fold(stored: StoredExperiment, outline: Outline, rows: Table) -> None:
    """Stores the sums of the outline's foldable periods, unless another replica got there first."""
    args = (outline.folded_before, outline.foldable_before, folded_text(rows))
    await stored.run(script("fold"), args)


async def merge(stored: StoredExperiment, earlier: Bucket, later: Bucket) -> None:
    """Merges two neighbours, unless another replica has changed either."""
    buckets = (earlier, later, replace(earlier, end_ms=later.end_ms))
    sizes = len(stored.experiment.arms), len(stored.experiment.metrics)
    args: list[str | int] = [*sizes, *map(bucket_member, buckets)]
    while await stored.run(script("merge"), args) != [1]:
        pass
