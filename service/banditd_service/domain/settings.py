"""How a setting is declared. The declarations themselves are in experiment.py.

A setting is a field of a dataclass. Checks, storage, messages, experiment files, flags and display
go through the declarations and act on each one's kind, so a new setting is known to them all.
"""

from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from typing import Any

from banditd_service.domain import kinds
from banditd_service.domain.errors import quote


@dataclass(frozen=True, slots=True)
class Setting:
    name: str  # in the API, in files and, with hyphens, as a flag
    attribute: str
    default: Any  # MISSING if it must be given; None if it may be unset, or is derived from others
    kind: kinds.Kind
    help: str  # for the command line, which adds the default
    may_change: bool  # whether UpdateExperiment takes it

    @property
    def label(self) -> str:
        return self.name.replace("_", " ")


def setting(
    kind: kinds.Kind, help: str, *, default: Any = MISSING, may_change: bool = False
) -> Any:
    """Declares a dataclass's field as a Setting."""
    return field(default=default, metadata={"kind": kind, "help": help, "may_change": may_change})


@cache
def settings_of(group: Any) -> tuple[Setting, ...]:
    return tuple(
        Setting(each.name.removesuffix("_ms"), each.name, each.default, **each.metadata)
        for each in fields(group)
        if each.metadata
    )


def check_settings(group: Any, path: str = "") -> None:
    """Holds each setting that is set, and each of its parts, to the limits of its kind."""
    for each in settings_of(group.__class__):
        if (value := getattr(group, each.attribute)) is None:
            continue
        each.kind.check(name := path + each.name, value, group)
        if type(each.kind) is kinds.Group:
            check_settings(value, f"{name}.")
        elif type(each.kind) is kinds.GroupList:
            for index, item in enumerate(value):
                check_settings(item, f"{name}[{index}].")


def first_difference(stored: Any, asked: Any, path: str = "") -> str | None:
    """The first way in which the settings of two groups differ, in words."""
    # A setting that was left out may differ only because it follows another, so those come last.
    unstated = getattr(asked, "unstated", ())
    for each in sorted(settings_of(stored.__class__), key=lambda one: one.attribute in unstated):
        name, kind = path + each.name, each.kind
        ours, theirs = getattr(stored, each.attribute), getattr(asked, each.attribute)
        if ours == theirs:
            continue
        if isinstance(kind, kinds.GroupList):
            if len(ours) != len(theirs):
                return f"the number of {name} was {len(ours)}, not {len(theirs)}"
            index = next(index for index, item in enumerate(ours) if item != theirs[index])
            return first_difference(ours[index], theirs[index], f"{name}[{index}].")
        if isinstance(kind, kinds.Group) and ours and theirs:
            return first_difference(ours, theirs, f"{name}.")
        shown = str if isinstance(kind, kinds.Number) else quote
        return f"{name} was {shown(kind.describe(ours))}, not {shown(kind.describe(theirs))}"
    return None
