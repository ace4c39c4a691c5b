"""The request path's questions and answers.

These are named tuples because a frozen dataclass costs several times as much to build, and a
batch builds two for every decision.
"""

from enum import StrEnum
from typing import NamedTuple

from banditd_service.domain.experiment import Arm


class Reason(StrEnum):
    POLICY = "policy"
    UNIFORM = "uniform"
    STICKY = "sticky"
    FORCED = "forced"
    PAUSED = "paused"
    CONCLUDED = "concluded"


class Outcome(StrEnum):
    RECORDED = "recorded"
    DUPLICATE = "duplicate"
    LATE = "late"
    IGNORED = "ignored"


class Select(NamedTuple):
    unit: str = ""
    request_id: str = ""
    force_arm: str = ""


class Report(NamedTuple):
    decision_id: str = ""
    unit: str = ""
    reward: float | None = None


class BatchId(NamedTuple):
    """A batch's request id, with a digest of all that was sent under it."""

    request_id: str
    fingerprint: str


class Decision(NamedTuple):
    arm: Arm
    id: str
    round: int
    reason: Reason
    propensity: float | None


class Receipt(NamedTuple):
    outcome: Outcome
    arm: str
    observations: int
    mean: float
