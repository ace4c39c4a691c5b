"""A change to an experiment, as its log holds it."""

from dataclasses import dataclass
from enum import StrEnum

AUTOMATIC = "automatic"  # the note of a conclusion that the service drew by itself


class ChangeKind(StrEnum):
    CREATED = "created"
    UPDATED = "updated"
    ARM_ADDED = "arm_added"
    ARM_RETIRED = "arm_retired"
    PAUSED = "paused"
    RESUMED = "resumed"
    CONCLUDED = "concluded"


@dataclass(frozen=True, slots=True)
class Change:
    kind: ChangeKind
    arm: str = ""
    note: str = ""
    model: str = ""  # if it changes how arms are chosen; see stats/handover.py
