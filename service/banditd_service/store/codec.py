"""A definition as it is stored, in JSON. The settings' attributes are part of the storage format.

The settings of format 1 are always written, in the shape that its release reads: by name for the
experiment, and by position within a group such as an arm. A later setting is written by name, and
only if it is not at its default; within a group, in an object after the positions. So an experiment
that uses nothing newer is stored in format 1, and nothing is ever rewritten in bulk.
"""

import json
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from banditd_service.domain import kinds
from banditd_service.domain.events import Change, ChangeKind
from banditd_service.domain.experiment import ArmChange, Experiment, State
from banditd_service.domain.settings import Setting, settings_of
from banditd_service.pacing import paced
from banditd_service.stats.policies import POLICIES
from banditd_service.store.damage import UnknownFeature, reading

_NO_ARMS = '{"arms":[],"changes":[]}'
_REWARDS = ("reward_min", "reward_max", "default_reward", "sigma")  # one list in format 1
_JSON_TYPES: dict[Any, Any] = {
    kinds.Text | kinds.Choice | kinds.PolicyChoice: str,
    kinds.Flag: bool,
    kinds.Number | kinds.Duration: int | float,
    kinds.Names | kinds.Group | kinds.GroupList: list,
}


def _formats(group: type) -> Iterator[int]:
    for each in settings_of(group):
        yield each.since
        if isinstance(each.kind, kinds.Group | kinds.GroupList):
            yield from _formats(each.kind.of)


NEWEST_FORMAT = max(*_formats(Experiment), *(policy.since for policy in POLICIES.values()))


class Encoded(NamedTuple):
    settings: str
    arms: str  # apart from the settings, so that a listing need not read megabytes
    format: int  # the oldest that has all that the experiment uses


def encode(experiment: Experiment) -> Encoded:
    formats = {experiment.policy.since}
    named = _write_named(experiment, settings_of(Experiment), formats)
    del named["name"]
    changes = [[change.arm + 1, change.active] for change in experiment.arm_changes]
    arms = {"arms": named.pop("arms"), "changes": changes}
    *_, default, sigma = map(named.pop, _REWARDS)
    named["rewards"] = [experiment.rewards.low, experiment.rewards.high, default, sigma]
    named |= {"state": experiment.state, "winner": experiment.winner}
    if experiment.had_half_life:
        named["had_half_life"] = True
    return Encoded(dump(named), dump(arms), max(formats))


def _write_named(group: object, declared: tuple[Setting, ...], formats: set[int]) -> dict[str, Any]:
    named = {}
    for each in declared:
        value = getattr(group, each.attribute)
        if each.since > 1 and value == each.default:
            continue
        formats.add(each.since)
        match each.kind:
            case kinds.PolicyChoice():
                value = value.name
            case kinds.Group(of) if value:
                value = _write_row(of, value, formats)
            case kinds.GroupList(of):
                value = [_write_row(of, item, formats) for item in paced(value)]
        named[each.attribute] = value
    return named


def _write_row(of: type, group: object, formats: set[int]) -> list[Any]:
    positional, later = _by_age(of)
    row = [getattr(group, attribute) for attribute in positional]
    return [*row, named] if later and (named := _write_named(group, later, formats)) else row


def decode(name: str, etag: str, created: str, settings: str, arms: str = _NO_ARMS) -> Experiment:
    """Raises StateDamaged or FormatTooNew."""
    with reading(name, "meta"):
        named, listed = json.loads(settings), json.loads(arms)
        state, winner = known(State, named.pop("state")), str(named.pop("winner"))
        had_half_life = bool(named.pop("had_half_life", False))
        named |= {"name": name, "arms": listed["arms"]}
        named |= zip(_REWARDS, named.pop("rewards"), strict=True)
        if named["sigma"] is not None:
            named |= {"reward_min": None, "reward_max": None}
        return Experiment(
            **_read_named(Experiment, dict.fromkeys(_by_age(Experiment)[0], ...) | named),
            state=state,
            winner=winner,
            create_time_ms=int(created),
            etag=etag,
            had_half_life=had_half_life,
            arm_changes=tuple(ArmChange(arm - 1, active) for arm, active in listed["changes"]),
        )


def decode_origin(name: str, settings: str, arms: str = _NO_ARMS) -> Experiment:
    """The definition as it was asked for at its creation, which has no etag and no time."""
    return decode(name, "", "0", settings, arms)


def _read_named(of: type, named: dict[str, Any]) -> dict[str, Any]:
    declared = {each.attribute: each for each in settings_of(of)}
    if not named.keys() <= declared.keys():  # going on would drop them at the next change
        raise UnknownFeature
    for attribute, value in named.items():
        if not isinstance(value, _json_type(each := declared[attribute])):
            raise KeyError(attribute)
        match each.kind:
            case kinds.PolicyChoice():
                named[attribute] = known(POLICIES.__getitem__, value)
            case kinds.Names():
                named[attribute] = tuple(map(str, value))
            case kinds.Choice(members):
                named[attribute] = known(members, value)
            case kinds.Group(part) if value is not None:
                named[attribute] = _read_row(part, value)
            case kinds.GroupList(part):
                named[attribute] = tuple(_read_row(part, row) for row in paced(value))
    return named


def _read_row(of: type, row: list[Any]) -> Any:
    types = _by_age(of)[0].values()
    later = _read_named(of, row.pop()) if len(row) > len(types) else {}
    if len(row) != len(types) or not all(map(isinstance, row, types)):
        raise ValueError(row)
    return of(*row, **later)


@cache
def _by_age(of: type) -> tuple[dict[str, Any], tuple[Setting, ...]]:
    """The JSON type of each attribute that format 1 has, and the later settings."""
    first = {each.attribute: _json_type(each) for each in settings_of(of) if each.since == 1}
    return first, tuple(each for each in settings_of(of) if each.since > 1)


def _json_type(each: Setting) -> Any:
    found = next(found for kind, found in _JSON_TYPES.items() if isinstance(each.kind, kind))
    return found | None if each.default is None else found


def encode_change(change: Change) -> str:
    """The model is left out when it is empty, since format 1 does not know it."""
    return dump([change.kind, change.arm, change.note, *filter(None, [change.model])])


def decode_change(text: str) -> Change:
    """To be called while `reading`."""
    kind, arm, note, *model = json.loads(text)
    return Change(known(ChangeKind, kind), arm, note, *model)


def known(look_up: Callable[[str], Any], value: Any) -> Any:
    """Looks up a stored name. One that is not found comes from a later release."""
    try:
        return look_up(value)
    except (KeyError, ValueError):
        raise UnknownFeature if isinstance(value, str) else TypeError from None


def dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
