"""Contexts: how an attribute's values are numbered, and what is counted for each."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from banditd_service.domain.limits import MAX_VALUES

# Values are numbered from 1 in the order of their first decisions. Two more numbers are reserved:
# for all values after the first MAX_VALUES, and for a context that lacks the attribute.
OTHER, _MISSING = 0, MAX_VALUES + 1
OTHER_NAME = "(other)"
RESERVED = {OTHER_NAME: OTHER, "": _MISSING}
NUMBERS = MAX_VALUES + 2


@dataclass(frozen=True)
class Segment:
    """The decisions whose context had one value of one attribute."""

    attribute: int  # index into Experiment.segment_by
    number: int
    value: str
    pulls: NDArray[np.int64]  # by arm
    # Its uniform decisions without exclusions are also counted in slots of time.
    slot_ends_ms: NDArray[np.int64]
    # By slot and arm: the pulls, the observations, and the reported rewards' sum and squares.
    uniform: NDArray[np.float64]
