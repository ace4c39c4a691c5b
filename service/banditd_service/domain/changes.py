"""An experiment's history of changes: who changed which field, from what and to what."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice, takewhile
from typing import Any

from banditd_service.domain import kinds, limits
from banditd_service.domain.definition import as_stated
from banditd_service.domain.errors import cut
from banditd_service.domain.experiment import AS_TRACKED, Experiment
from banditd_service.domain.settings import settings_of

# The service's own changes. A caller's actor starts with its role, so none can be one of these.
BY_AUTO_CONCLUDE, BY_GUARDRAIL = "banditd (auto_conclude)", "banditd (guardrail)"
AUTOMATIC = "automatic"  # the note of a conclusion that the service drew by itself

_KEPT_BEFORE_A_DIFFERENCE = 20  # characters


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
    """As the log holds it."""

    kind: ChangeKind
    arm: str = ""
    note: str = ""
    model: str = ""  # if it changes how arms are chosen; see stats/handover.py


@dataclass(frozen=True, slots=True)
class FieldChange:
    name: str
    before: str
    after: str


@dataclass(frozen=True, slots=True)
class Authorship:
    """Who made a change, and what it did to each field."""

    actor: str
    fields: tuple[FieldChange, ...]

    @classmethod
    def of(cls, actor: str, before: Experiment | None, after: Experiment) -> "Authorship":
        found = differences(before, after)
        fields = list(islice(found, limits.MAX_CHANGED_FIELDS))
        if more := sum(1 for _ in found):
            fields.append(FieldChange("(more)", "", str(more)))
        return cls(actor, tuple(fields))


@dataclass(frozen=True, slots=True)
class RecordedChange:
    time_ms: int
    kind: ChangeKind
    actor: str
    fields: tuple[FieldChange, ...]


def differences(before: Experiment | None, after: Experiment) -> Iterator[FieldChange]:
    """How two versions differ. With none before, the settings that are off their defaults."""
    if before:
        yield from _change("state", before.state, after.state)
        yield from _change("winner", before.winner, after.winner)
    yield from _between("", before, after if before else as_stated(after))


def describe(field: Any) -> str:
    """A FieldChange of the service or of the client, in one line."""
    before, after = (repr(text) if text else "unset" for text in (field.before, field.after))
    return f"{field.name}: {before} -> {after}"


def implied_by_event(group: object) -> Collection[str]:
    """The settings of an experiment or a metric that follow from its event, and nobody chose."""
    return AS_TRACKED if getattr(group, "event", "") or getattr(group, "reward_event", "") else ()


def _between(path: str, old: Any, new: Any) -> Iterator[FieldChange]:
    """`old` is None for a group that is new. Lists come last, since they may be long."""
    unlisted = {"name", "retired", *implied_by_event(old), *implied_by_event(new)}
    declared = settings_of(new.__class__)
    for each in sorted(declared, key=lambda one: type(one.kind) is kinds.GroupList):
        name, kind = path + each.name, each.kind
        was, now = getattr(old, each.attribute, each.default), getattr(new, each.attribute)
        if was == now or each.name in unlisted:
            continue
        if isinstance(kind, kinds.GroupList):
            yield from _between_lists(name, was if old else (), now)
        elif isinstance(kind, kinds.Group) and old and was and now:
            yield from _between(f"{name}.", was, now)
        else:
            yield from _change(name, _text(kind, was) if old else "", _text(kind, now))


def _between_lists(name: str, old: Sequence[Any], new: Sequence[Any]) -> Iterator[FieldChange]:
    """No arm or metric is ever removed."""
    known = {item.name: item for item in old}
    for item in new:
        if item != (was := known.get(item.name)):
            yield from _change(f"{name}[{item.name}]", _status(was), _status(item))
            yield from _between(f"{name}[{item.name}].", was, item)


def retirement(guardrail: str) -> str:
    return f"retired for harming {guardrail}" if guardrail else "retired"


def _status(item: Any) -> str:
    if getattr(item, "retired", False):
        return retirement(item.retired_for)
    return "" if item is None else "active"


def _text(kind: kinds.Kind, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(kind, kinds.Group):
        parts = settings_of(kind.of)
        return ", ".join(f"{p.name} {_text(p.kind, getattr(value, p.attribute))}" for p in parts)
    return kind.describe(value)


def _change(name: str, before: str, after: str) -> Iterator[FieldChange]:
    """Long values are cut to where they begin to differ, or both might read the same."""
    if before == after:
        return
    most, start = limits.MAX_CHANGED_VALUE_BYTES, 0
    if max(len(before.encode()), len(after.encode())) > most:
        alike = sum(takewhile(bool, map(str.__eq__, before, after)))
        start = max(alike - _KEPT_BEFORE_A_DIFFERENCE, 0)

    def excerpt(text: str) -> str:
        part = cut(text[start:], most)
        return "…" * (start > 0) + part + "…" * (start + len(part) < len(text))

    yield FieldChange(name, excerpt(before), excerpt(after))
