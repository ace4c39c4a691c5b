"""A definition as it is stored, in JSON. The settings' attributes are part of the storage format.

Every released format is read, and only the newest is written. There an experiment has each of its
settings by name. So has a group such as an arm, but for those that are empty by default. Those of
`_UNSTORED` are left out too, so that an experiment that does not use them is no larger.
"""

import json
from collections.abc import Callable
from dataclasses import fields
from functools import cache, partial
from typing import Any, NamedTuple

from banditd_service.domain import kinds
from banditd_service.domain.changes import Change, ChangeKind
from banditd_service.domain.experiment import Arm, ArmChange, AutoConclude, Experiment, State
from banditd_service.domain.settings import settings_of
from banditd_service.stats.policies import POLICIES
from banditd_service.store.damage import UnknownFeature, reading

NEWEST_FORMAT = 3

LARGEST_COUNT = 2**53
_LATEST_MS = 2**47  # the year 6429
_NO_ARMS = '{"arms":[],"changes":[]}'
_JSON_TYPES: dict[Any, Any] = {
    kinds.Text | kinds.Choice | kinds.PolicyChoice: str,
    kinds.Flag: bool,
    kinds.Number | kinds.Duration: int | float,
    kinds.Names | kinds.GroupList: list,
    kinds.Group: dict | list,
}
# What is stored beside the settings, by the kind that it is read as.
_STATE: dict[type, dict[str, kinds.Kind]] = {
    Experiment: {
        "state": kinds.Choice(State),
        "winner": kinds.Text(),
        "had_half_life": kinds.Flag(),
        "defaults_version": kinds.Number(),
    },
    Arm: {"retired_for": kinds.Text(), "pardoned": kinds.Names(0)},
}

_UNSTORED: dict[str, Any] = {"weight": 1.0, "traffic_share": 1.0, "reward_event": ""}

# Formats 1 and 2 have these four settings in one list, and may lack those that follow. A group is a
# list there: of these settings, and then of an object with any others.
_EARLIER_REWARDS = ("reward_min", "reward_max", "default_reward", "sigma")
_EARLIER_OMISSIONS: dict[str, Any] = {
    "description": "",
    "aggregation": "first",
    "half_life_ms": None,
    **dict.fromkeys(("clip", "ignore_missing", "had_half_life"), False),
    **{name: [] for name in ("metrics", "segment_by")},
}
_EARLIER_POSITIONS: dict[type, tuple[str, ...]] = {
    Arm: ("name", "payload", "retired"),
    AutoConclude: ("confidence", "tolerance", "min_duration_ms"),
}


class Encoded(NamedTuple):
    settings: str
    arms: str  # apart from the settings, so that a listing need not read megabytes


class _Stored(NamedTuple):
    kind: kinds.Kind
    json_type: Any
    may_be_omitted: bool  # in a group, while it is empty


def encode(experiment: Experiment) -> Encoded:
    named = _write(experiment)
    del named["name"]
    changes = [[change.arm + 1, change.active] for change in experiment.arm_changes]
    arms = {"arms": named.pop("arms"), "changes": changes}
    return Encoded(dump(named), dump(arms))


def _write(group: Any) -> dict[str, Any]:
    named = {}
    for attribute, (kind, _, may_be_omitted) in _stored(group.__class__).items():
        value = getattr(group, attribute)
        if (may_be_omitted and not value) or value == _UNSTORED.get(attribute, ...):
            continue
        match kind:
            case kinds.PolicyChoice():
                value = value.name
            case kinds.Group() if value:
                value = _write(value)
            case kinds.GroupList():
                value = list(map(_write, value))
        named[attribute] = value
    return named


def decode(name: str, etag: str, created: str, settings: str, arms: str = _NO_ARMS) -> Experiment:
    """Raises StateDamaged or FormatTooNew."""
    with reading(name, "meta"):
        named, listed = json.loads(settings), json.loads(arms)
        if "defaults_version" not in named:
            named = _from_earlier_format(named)
        required = (each for each in _stored(Experiment) if each not in _UNSTORED)
        named = dict.fromkeys(required, ...) | named  # so that a missing one is named
        if named["reward_window_ms"] is None:  # which only a request may leave to the service
            raise KeyError("reward_window_ms")
        numbers = range(1, len(listed["arms"]) + 1)
        return Experiment(
            **_read(Experiment, named | {"name": name, "arms": listed["arms"]}),
            create_time_ms=milliseconds(created),
            etag=etag,
            arm_changes=tuple(ArmChange(numbers.index(n), on) for n, on in listed["changes"]),
        )


def decode_origin(name: str, settings: str, arms: str = _NO_ARMS) -> Experiment:
    """The definition as it was asked for at its creation, which has no etag and no time."""
    return decode(name, "", "0", settings, arms)


def _from_earlier_format(named: dict[str, Any]) -> dict[str, Any]:
    rewards = dict(zip(_EARLIER_REWARDS, named.pop("rewards"), strict=True))
    if rewards["sigma"] is not None:
        rewards |= {"reward_min": None, "reward_max": None}
    return _EARLIER_OMISSIONS | named | rewards | {"defaults_version": 1}


def _read(of: type, named: dict[str, Any]) -> dict[str, Any]:
    declared = _stored(of)
    if not named.keys() <= declared.keys():  # going on would drop them at the next change
        raise UnknownFeature
    for attribute, value in named.items():
        kind, json_type, _ = declared[attribute]
        if not isinstance(value, json_type):
            raise KeyError(attribute)
        match kind:
            case kinds.Text() | kinds.Flag():  # first, since 10,000 arms have little else
                pass
            case kinds.Number() if value and not abs(value) < LARGEST_COUNT:
                raise KeyError(attribute)
            case kinds.Duration() if value:
                milliseconds(value)
            case kinds.PolicyChoice():
                named[attribute] = known(POLICIES.__getitem__, value)
            case kinds.Names():
                named[attribute] = tuple(map(str, value))
            case kinds.Choice(members):
                named[attribute] = known(members, value)
            case kinds.Group(part) if value is not None:
                named[attribute] = _read_group(part, value)
            case kinds.GroupList(part):
                named[attribute] = tuple(_read_group(part, each) for each in value)
    return named


def _read_group(of: type, stored: Any) -> Any:
    if isinstance(stored, list):
        positions = _EARLIER_POSITIONS.get(of, ())
        others = stored.pop() if len(stored) > len(positions) else {}
        stored = dict(zip(positions, stored, strict=True)) | others
    elif not stored:
        raise ValueError(stored)
    return of(**_read(of, stored))


@cache
def _stored(of: type) -> dict[str, _Stored]:
    declared = {each.attribute: each.kind for each in settings_of(of)} | _STATE.get(of, {})
    defaults, found = {each.name: each.default for each in fields(of)}, {}
    for attribute, kind in declared.items():
        json_type = next(each for kinds_, each in _JSON_TYPES.items() if isinstance(kind, kinds_))
        if defaults[attribute] is None:
            json_type |= None
        may_be_omitted = of is not Experiment and not defaults[attribute]
        found[attribute] = _Stored(kind, json_type, may_be_omitted)
    return found


def encode_change(change: Change) -> str:
    return dump([change.kind, change.arm, change.note, change.model])


def decode_change(text: str) -> Change:
    """To be called while `reading`. Earlier formats leave out a model that is empty."""
    kind, arm, note, *model = json.loads(text)
    "".join([arm, note, *model]).encode()  # raises unless each is text
    return Change(known(ChangeKind, kind), arm, note, *model)


def whole(stored: str | float, below: int = LARGEST_COUNT) -> int:
    """To be called while `reading`. A number that cannot be would otherwise fail far from here."""
    if not 0 <= (number := int(stored)) < below:
        raise ValueError(stored)
    return number


milliseconds = partial(whole, below=_LATEST_MS)  # of a time or a duration


def known(look_up: Callable[[str], Any], value: Any) -> Any:
    """Looks up a stored name. One that is not found comes from a later release."""
    try:
        return look_up(value)
    except (KeyError, ValueError):
        raise UnknownFeature if isinstance(value, str) else TypeError from None


def dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
