"""The request path's questions and answers.

These are not frozen because that would treble the cost of making one, and a batch makes two for
every decision.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, NamedTuple
from uuid import UUID

from banditd_service.domain.errors import BanditError
from banditd_service.domain.experiment import Arm

# What programs write for an id that is missing, in lower case and without what may be around it.
_NO_ID = {"", "undefined", "null", "none", "nil", "nan", "object object", str(UUID(int=0))}
_AROUND = " \t\r\n\"'()<>[]"


def means_no_id(unit: str) -> bool:
    return unit.strip(_AROUND).lower() in _NO_ID


class Reason(StrEnum):
    POLICY = "policy"
    UNIFORM = "uniform"
    STICKY = "sticky"
    FORCED = "forced"
    PAUSED = "paused"
    CONCLUDED = "concluded"
    EXCLUDED = "excluded"
    NOT_ENROLLED = "not_enrolled"


class Outcome(StrEnum):
    RECORDED = "recorded"
    DUPLICATE = "duplicate"
    LATE = "late"
    IGNORED = "ignored"


@dataclass(slots=True)
class Select:
    unit: str = ""
    request_id: str = ""
    force_arm: str = ""
    exclude_arms: Sequence[str] = ()
    context: Mapping[str, str] | None = None
    lookup_only: bool = False


ANYONE = Select()


@dataclass(slots=True)
class Report:
    decision_id: str = ""
    unit: str = ""
    reward: float | None = None
    request_id: str = ""
    metric: str = ""
    event_id: str = ""
    age_ms: float = 0
    event: str | None = None  # of a track: the event that must feed its measure, or "" for none


@dataclass(slots=True)
class Track:
    unit: str
    event: str
    value: float
    event_id: str
    age_ms: float
    also_by_name: bool


@dataclass(slots=True)
class Link:
    unit: str
    alias: str
    unless_concluded: bool

    request_id: ClassVar = ""  # it is safe to repeat


@dataclass(slots=True)
class Cancel:
    decision_id: str = ""
    unit: str = ""
    of_request: str = ""  # the id of a selection, or of a batch
    if_given_once: bool = False

    request_id: ClassVar = ""  # it has none of its own


@dataclass(slots=True)
class BatchId:
    """A batch's request id, with a digest of all that was sent under it."""

    request_id: str
    fingerprint: str
    part: str = ""  # tells apart the lists of a batch that go to one experiment


class Parcel(NamedTuple):
    """Items for one experiment, which apply in order."""

    experiment: str
    items: Sequence["Item"]
    batch: BatchId | None = None


@dataclass(slots=True)
class Batch:
    """Items, each with its experiment's name. They are read once, and only if `size` is allowed."""

    size: int
    reports: Iterable[tuple[str, Report]]
    cancels: Iterable[tuple[str, Cancel]]
    selects: Iterable[tuple[str, Select]]
    id: BatchId | None = None
    tracked: Sequence[Parcel] = ()  # what its tracks come to


@dataclass(slots=True)
class Decision:
    arm: Arm
    id: str
    round: int
    reason: Reason
    propensity: float | None


@dataclass(slots=True)
class Receipt:
    outcome: Outcome
    arm: str
    observations: int
    mean: float


@dataclass(slots=True)
class Cancellation:
    cancelled: bool


class Tracked(NamedTuple):
    experiment: str
    metric: str
    result: Receipt | BanditError


Item = Report | Cancel | Select | Link
Answer = Receipt | Cancellation | Decision | bool  # a link's is True
Result = Answer | BanditError
