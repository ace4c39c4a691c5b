"""What a model keeps beside the ledger. store/lua/modules/memory.lua keeps it while serving."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditd_service.domain.experiment import Experiment
from banditd_service.domain.limits import MAX_VALUES

# An attribute's values are numbered from 1 in the order of their first decisions. Two more numbers
# are reserved: for all values after the first MAX_VALUES, and for a context that lacks it.
OTHER, _MISSING = 0, MAX_VALUES + 1
OTHER_NAME = "(other)"
RESERVED = {OTHER_NAME: OTHER, "": _MISSING}
NUMBERS = MAX_VALUES + 2

PRIOR = 3  # in Memory.arms, the row of the priors' weights
EVERYONE = 0  # in Memory.segments, the row of all decisions

_PACES_KEPT = 50
_MOST_DOUBLINGS = 30  # of a new decision's weight, before all sums are scaled down


class Pace(NamedTuple):
    """How fast weights have faded since a change of half-life."""

    since_ms: int
    half_life_ms: int  # 0 for none
    elapsed: float  # half-lives, before `since_ms`


@dataclass(slots=True)
class Memory:
    """Sums in which a decision has the weight 2 ** (elapsed(its time) − `unit_at`).

    So time passes without touching them. Leading axes run over bandits, if there are many.
    """

    paces: list[Pace]  # the latest changes of half-life, oldest first
    unit_at: float
    squares: NDArray[np.float64]  # of all scaled rewards, along an axis of length 1
    # Rows by arm: the pulls, the observations, the sum of the rewards, and the weight of the prior.
    arms: NDArray[np.float64]
    # Rows by `segment_row`, each of two lines. The first has all pulls, then each arm's expected
    # reward. The second has the sum of all scaled rewards, and then each arm's.
    segments: NDArray[np.float64]

    @classmethod
    def empty(cls, experiment: Experiment, shape: tuple[int, ...]) -> "Memory":
        """As at the experiment's creation. The shape is that of its ledger's pulls."""
        *bandits, arms = shape
        rows = 1 + len(experiment.segment_by) * NUMBERS if experiment.segment_by else 0
        sums = (np.zeros((*bandits, *own)) for own in ((1,), (4, arms), (rows, 2, 1 + arms)))
        memory = cls([], 0.0, *sums)
        memory.arms[..., PRIOR, :] = 1
        memory.set_half_life(experiment.create_time_ms, experiment.half_life_ms)
        return memory

    def elapsed(self, time_ms: int) -> float:
        """How many half-lives had passed by then."""
        if not self.paces:
            return 0.0
        later = bisect_right(self.paces, time_ms, key=lambda pace: pace.since_ms)
        since_ms, half_life_ms, before = self.paces[max(later - 1, 0)]
        return before + (time_ms - since_ms) / half_life_ms if later and half_life_ms else before

    def weight(self, time_ms: int) -> float:
        """The weight of a decision made at a time no later than the last `advance`."""
        return float(2 ** (self.elapsed(time_ms) - self.unit_at))

    def advance(self, now_ms: int) -> float:
        """The weight of a decision made now. It first rebases, if that would be too large."""
        if self.elapsed(now_ms) > self.unit_at + _MOST_DOUBLINGS:
            self.rebase(now_ms)
        return self.weight(now_ms)

    def rebase(self, now_ms: int) -> None:
        """Makes the weight of a decision made now 1."""
        factor = 2 ** (self.unit_at - self.elapsed(now_ms))
        for sums in self.squares, self.arms, self.segments:
            sums *= factor
        self.unit_at = self.elapsed(now_ms)

    def set_half_life(self, now_ms: int, half_life_ms: int | None) -> None:
        if (half_life_ms or 0) != (self.paces[-1].half_life_ms if self.paces else 0):
            self.paces.append(Pace(now_ms, half_life_ms or 0, self.elapsed(now_ms)))
            del self.paces[:-_PACES_KEPT]


def segment_row(attribute: int, number: int) -> int:
    return 1 + attribute * NUMBERS + number
