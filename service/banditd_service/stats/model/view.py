"""All that a policy may look at."""

from dataclasses import dataclass

import numpy as np

from banditd_service.stats.arrays import Floats, Ints, Mask, Numbers


@dataclass(frozen=True, slots=True)
class View:
    """One bandit about to decide or, along leading axes, many. The last axis runs over arms."""

    n: Numbers  # the weight of each arm's evidence, in pulls; 0 for an untried arm
    mean: Floats  # in scaled rewards
    t: int | Ints  # all pulls, with the one being decided; one for all, or one for each bandit
    eligible: Mask  # broadcasts against `mean`
    variance: float | Floats = 0.0  # of all scaled rewards, if the policy needs it; shaped as `t`

    @property
    def log_t(self) -> Floats:
        return np.log(np.asarray(self.t, dtype=np.float64))[..., np.newaxis]

    @property
    def nonzero_n(self) -> Numbers:
        """`n`, with 1 for an untried arm, whose score is replaced anyway."""
        return np.where(self.n > 0, self.n, 1)
