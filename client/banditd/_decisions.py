"""The values of the request path."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import TypeAlias
from uuid import UUID

from banditd._experiments import Arm

Context: TypeAlias = Mapping[str, str | int | float | bool | UUID | None]
Unit: TypeAlias = str | int | UUID
EventId: TypeAlias = str | int | UUID


class Reason(StrEnum):
    """Why an arm was given. Only POLICY and UNIFORM count as pulls."""

    POLICY = "policy"
    UNIFORM = "uniform"
    STICKY = "sticky"
    FORCED = "forced"
    PAUSED = "paused"
    CONCLUDED = "concluded"
    EXCLUDED = "excluded"
    NOT_ENROLLED = "not_enrolled"
    FALLBACK = "fallback"
    UNKNOWN = "unknown"


class Outcome(StrEnum):
    """What became of a reward. Only RECORDED changes an arm's figures."""

    RECORDED = "recorded"
    DUPLICATE = "duplicate"
    LATE = "late"
    IGNORED = "ignored"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Selection:
    """One item of `select_many`: the arguments of `select`."""

    experiment: str
    _: KW_ONLY
    unit: Unit | None = None
    fallback: str | Arm | None = None
    force_arm: str | None = None
    request_id: str | None = None
    exclude_arms: Iterable[str] | None = None
    context: Context | None = None
    lookup_only: bool = False


@dataclass(frozen=True, slots=True)
class Decision:
    """The arm to show.

    `id` is URL-safe and is all that `report` needs, in any process. For a fallback, `error` is
    the `reason` of the error that it stands in for.
    """

    experiment: str
    arm: str
    payload: str
    id: str
    round: int
    reason: Reason
    propensity: float | None = None
    is_fallback: bool = False
    error: str = ""


@dataclass(frozen=True, slots=True)
class Receipt:
    """The outcome of a report, and its arm's figures for that reward or metric just after it."""

    outcome: Outcome
    arm: str
    observations: int
    mean: float


@dataclass(frozen=True, slots=True)
class TrackedReport:
    """What an event did to one metric, or to the reward if `metric` is empty.

    `error` is the reason of a failure that no repeat would mend. The outcome is then UNKNOWN.
    """

    experiment: str
    metric: str
    outcome: Outcome
    arm: str
    error: str = ""


@dataclass(frozen=True, slots=True)
class Counters:
    """What one client has done in this process.

    A buffered reward or track is waiting, sent or dropped. The dropped met a full buffer, were
    refused, or were unsent when `close` or the exit gave up. The duplicate, late and ignored are
    among those that were sent. The ignored were for no counted decision; a track never is.
    """

    fallbacks: int = 0
    retries: int = 0
    rewards_waiting: int = 0
    rewards_sent: int = 0
    rewards_dropped: int = 0
    rewards_duplicate: int = 0
    rewards_late: int = 0
    rewards_ignored: int = 0
