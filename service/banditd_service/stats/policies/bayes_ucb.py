"""An upper bound on each arm's mean, shrunk towards the others and scaled by the rewards' noise.

It is in the family of Bayes-UCB (Kaufmann, Cappé and Garivier 2012), but is a heuristic of this
project's, with no proven bound. docs/formulas.md has the formula.
"""

import numpy as np

from banditd_service.domain.experiment import Policy
from banditd_service.stats.arrays import Floats
from banditd_service.stats.model import View

POLICY = Policy("bayes_ucb", "Bayes-UCB", needs_spread=True)

_START_REWARDS = 4  # each arm starts as if it had earned about this many, at the pooled mean
_EXPLORATION = 1.25


def score(view: View) -> Floats:
    n = view.n * view.eligible
    all_n = n.sum(axis=-1, keepdims=True)
    pooled = ((n * view.mean).sum(axis=-1, keepdims=True) + 0.5) / (all_n + 1)
    start = np.maximum(_START_REWARDS * (1 - pooled) / pooled, 1)
    dispersion = np.asarray(view.dispersion)[..., np.newaxis]

    own = view.n / dispersion
    weight = own + start
    mean = (own * view.mean + start * pooled) / weight
    room = (1 - mean) * _EXPLORATION * np.log(1 + all_n / dispersion / weight) / weight
    bound: Floats = mean + np.sqrt(mean * room) + room / 3
    return bound
