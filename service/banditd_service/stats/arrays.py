"""Array types, and the arithmetic that all of stats/ shares.

Unless a function says otherwise, the last axis runs over arms.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]
Numbers: TypeAlias = NDArray[Any]  # integers or floats

_TINY = 1e-300
_BELOW_ONE = 1 - 2.0**-53
_MIN_RADIUS = 1e-26  # moves q by under 1e-13, and keeps Newton's slope above zero
_MAX_STEPS = 50


def sum_by(group: Ints, values: Numbers, groups: int) -> Floats:
    """The sum of `values` in each group, numbered from 0."""
    return np.bincount(group, values, groups).astype(np.float64, copy=False)


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def kl(p: Floats, q: Floats | float) -> Floats:
    """The Bernoulli divergence, for p in [0, 1] and q in (0, 1). It rounds as the Lua one does."""
    ones = p * np.log(np.maximum(p, _TINY) / q)
    zeros = (1 - p) * np.log(np.maximum(1 - p, _TINY) / (1 - q))
    return ones + zeros


def kl_upper(p: Floats, radius: Floats) -> Floats:
    """The largest q with kl(p, q) ≤ radius, to about 1e-13.

    Newton's method on z = ln((1 − p)/(1 − q)), in which kl = (1 − p) z − p ln(q/p) is convex and
    has no pole. From a start above the root, the steps descend to it without overshooting.
    """
    mean = np.clip(p, _TINY, _BELOW_ONE)
    rest = 1 - mean
    radius = np.maximum(radius, _MIN_RADIUS)
    # Both starts lie above the root: kl ≥ (q − p)² / (2 q (1 − p)), and kl ≥ (1 − p) z + p ln p.
    spread = radius * rest
    share = (spread + np.sqrt(spread * (spread + 2 * mean))) / rest
    with np.errstate(divide="ignore"):
        z = np.minimum(-np.log1p(-np.minimum(share, 1)), (radius - mean * np.log(mean)) / rest)
    for _ in range(_MAX_STEPS):
        rise = -rest * np.expm1(-z)
        step = (rest * z - mean * np.log1p(rise / mean) - radius) * (mean + rise) / rise
        z = z - step
        if (step <= 1e-7 * z + 1e-15).all():  # the error left is about the square of the step
            break
    upper: Floats = np.clip(mean - rest * np.expm1(-z), p, 1)
    return upper


def kl_lower(p: Floats, radius: Floats) -> Floats:
    """The smallest q with kl(p, q) ≤ radius."""
    return np.minimum(1 - kl_upper(1 - p, radius), p)
