"""Who leads, and when that is certain. Vectorised over leading axes, for simulations."""

import numpy as np

from banditd_service.stats.arrays import Ints, Mask
from banditd_service.stats.intervals import Intervals

NOBODY = -1


def leader(intervals: Intervals, active: Mask) -> Ints:
    """The active arm with the highest lower end, or NOBODY if several share it."""
    lower = np.where(active, intervals.lower, -np.inf)
    at_top = active & (lower == lower.max(axis=-1, keepdims=True))
    return np.where(at_top.sum(axis=-1) == 1, at_top.argmax(axis=-1), NOBODY)


def winner(intervals: Intervals, active: Mask, tolerance: float) -> Ints:
    """The active arm with the highest lower end, if no rival can beat it by the tolerance."""
    lower = np.where(active, intervals.lower, -np.inf)
    best = lower.argmax(axis=-1)
    rivals = active & (np.arange(lower.shape[-1]) != best[..., np.newaxis])
    threat = np.where(rivals, intervals.upper, -np.inf).max(axis=-1)
    certain = rivals.any(axis=-1) & (lower.max(axis=-1) > threat - tolerance)
    return np.where(certain, best, NOBODY)
