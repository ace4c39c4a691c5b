"""Top-two, as EB-TCI. Jourdan, Degenne, Baudry, de Heide and Kaufmann (2022).

A coin decides between the leader l, which has the highest mean, and the challenger: the rival j
with the smallest (mean_l − mean_j)² / (2 variance (1/n_l + 1/n_j)) + ln n_j.
"""

import numpy as np

from banditd_service.domain.experiment import Policy
from banditd_service.stats.arrays import Floats, Mask
from banditd_service.stats.model import View

POLICY = Policy("top_two", "Top-two", needs_spread=True, is_random=True, tosses_coin=True)

_LEAST_VARIANCE = 1e-12
_FIRST, _LAST = 1e300, -1e300


def score(view: View, heads: Mask) -> Floats:
    """The leader comes first on heads, and last on tails."""
    n, mean = view.nonzero_n, np.where(view.eligible, view.mean, -1)
    top = mean.max(axis=-1, keepdims=True)
    tied_n = np.where(mean == top, n, np.inf)
    is_leader = np.arange(n.shape[-1]) == tied_n.argmin(axis=-1, keepdims=True)

    noise = 2 * np.maximum(view.variance, _LEAST_VARIANCE)[..., np.newaxis]
    cost = (top - view.mean) ** 2 / (noise * (1 / tied_n.min(axis=-1, keepdims=True) + 1 / n))
    return np.where(is_leader, np.where(heads, _FIRST, _LAST), -(cost + np.log(n)))
