"""All that a policy may look at."""

from dataclasses import dataclass

import numpy as np

from banditd_service.stats.arrays import Floats, Mask, Numbers


@dataclass(frozen=True, slots=True)
class View:
    """One bandit about to decide or, along leading axes, many. The last axis runs over arms."""

    n: Numbers  # the weight of each arm's evidence, in pulls; 0 for an untried arm
    mean: Floats  # in scaled rewards
    t: float | Numbers  # all weight, with the pull being decided; for all bandits, or for each
    eligible: Mask  # broadcasts against `mean`
    # The rewards' spread, for each bandit, if the policy needs it. See spread.py.
    variance: float | Floats = 0.0
    dispersion: float | Floats = 1.0
    # For each bandit, what one more pending pull would add to an arm's n, and its scaled worth in
    # the arm's mean. That is NaN if it would leave the mean alone.
    pull_n: float | Floats = 1.0
    pull_worth: float | Floats = 0.0

    @property
    def log_t(self) -> Floats:
        return np.log(np.asarray(self.t, dtype=np.float64))[..., np.newaxis]

    @property
    def nonzero_n(self) -> Numbers:
        """`n`, with 1 for an untried arm, whose score is replaced anyway."""
        return np.where(self.n > 0, self.n, 1)
