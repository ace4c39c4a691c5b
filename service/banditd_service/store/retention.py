"""Freeing what has outlived its use: log entries, units and request ids."""

from typing import NamedTuple

from banditd_service.domain import limits
from banditd_service.domain.experiment import Experiment
from banditd_service.store.handle import Handle
from banditd_service.store.scripts import script

# The log is cut only at a checkpoint, so it may outlive its retention by one part in this many.
_CHECKPOINTS = 16


class Tidied(NamedTuple):
    more_to_do: bool
    buckets: int


def step_interval_ms(experiment: Experiment) -> int:
    """How often `tidy` must run for nothing to stay much longer than promised."""
    return min(_keep_for_ms(experiment), experiment.unit_ttl_ms) // _CHECKPOINTS


def _keep_for_ms(experiment: Experiment) -> int:
    return experiment.reward_window_ms + experiment.log_retention_ms


async def tidy(handle: Handle) -> Tidied:
    """One short step. Any number of replicas may take steps at once."""
    experiment = handle.experiment
    args = (
        _keep_for_ms(experiment),
        _keep_for_ms(experiment) // _CHECKPOINTS,
        experiment.unit_ttl_ms,
        limits.REQUEST_ID_TTL_MS,
    )
    more_to_do, buckets = await handle.run(script("tidy"), args)
    return Tidied(bool(more_to_do), buckets)
