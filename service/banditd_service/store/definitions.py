"""Creating, reading, changing and deleting stored experiments.

The history of their changes lies in fields of `meta`:

    recorded      how many changes have been recorded
    recorded:N    TIME [KIND,ACTOR,[[FIELD,BEFORE,AFTER],…]], for each of the latest, from 1
"""

import json
import math
import secrets
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial
from typing import NamedTuple

from banditd_service.domain.changes import (
    Authorship,
    Change,
    ChangeKind,
    FieldChange,
    RecordedChange,
)
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.limits import MAX_CHANGES_KEPT
from banditd_service.stats import handover
from banditd_service.store import codec, protocol
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.damage import reading
from banditd_service.store.ids import Signer
from banditd_service.store.lua import script
from banditd_service.store.scripts import Scripts

_DEFINITION = "etag", "created", "settings"  # the fields of `meta` that it needs besides its arms
_BYTES_PER_ARM_OBJECT = 300
_BYTES_PER_EXPERIMENT = 4000
# Up to these, checking, encoding or comparing a definition takes about a millisecond.
FEW_ARMS, _SHORT_CHARACTERS = 100, 50_000


class Write(NamedTuple):
    """A create or a change, prepared for its script. With many arms that is heavy work."""

    kind: ChangeKind
    authorship: Authorship
    etag: str  # the new one
    args: list[str | int]


class Summary(NamedTuple):
    experiment: Experiment  # without its arms
    latest_ms: int  # of its decisions, reports and changes


class ChangePage(NamedTuple):
    changes: list[RecordedChange]
    numbers: range  # of these changes
    kept: range  # the numbers of all changes that are still kept


async def create(
    scripts: Scripts, experiment: Experiment, write: Write
) -> tuple[bool, Callable[[], tuple[Experiment, Experiment]]]:
    """Stores it unless the name is taken, and says whether it did. The function decodes the
    experiment that holds the name: as it was created, and as it is now."""
    keys = scripts.key_space.used_by(experiment)
    origin, *now = await scripts.run(script("create"), keys, write.args, durable=True)
    return now[0] == write.etag, partial(_decode_both, experiment.name, str(origin), *now)


async def load(scripts: Scripts, name: str) -> StoredExperiment:
    """It decodes on the event loop: selections wait for it anyway, and to unpickle the result from
    `heavy` would still take half as long."""
    *fields, secret = await scripts.read_meta(name, *_DEFINITION, "arms", "secret")
    experiment = codec.decode(name, *fields)
    with reading(name, "meta"):
        signer, settings = Signer(bytes.fromhex(secret)), codec.dump(protocol.settings(experiment))
        largest_arm = max(arm.size for arm in experiment.arms)
    size = _BYTES_PER_EXPERIMENT + len(fields[-1]) + _BYTES_PER_ARM_OBJECT * len(experiment.arms)
    keys = scripts.key_space.used_by(experiment)
    return StoredExperiment(experiment, signer, keys, scripts, settings, size, largest_arm)


async def summarize(scripts: Scripts, name: str) -> Summary:
    *fields, clock = await scripts.read_meta(name, *_DEFINITION, "clock")
    with reading(name, "meta"):
        return Summary(codec.decode(name, *fields), codec.milliseconds(float(clock)))


async def change(stored: StoredExperiment, changed: Experiment, write: Write) -> None:
    args = (stored.experiment.etag, len(stored.keys.names), *write.args)
    keys = stored.scripts.key_space.used_by(stored.experiment, changed)
    await stored.scripts.run(script("change"), keys, args, durable=True)


async def delete(scripts: Scripts, name: str) -> None:
    await scripts.run(script("delete"), scripts.key_space.possible(name), durable=True)


def is_large(experiment: Experiment) -> bool:
    """Whether going through its arms is heavy work."""
    arms = experiment.arms
    return len(arms) > FEW_ARMS or sum(len(arm.payload) for arm in arms) > _SHORT_CHARACTERS


def prepare_create(experiment: Experiment, actor: str) -> Write:
    kind, authorship = ChangeKind.CREATED, Authorship.of(actor, None, experiment)
    etag, (settings, arms) = _new_etag(), codec.encode(experiment)
    args: list[str | int] = [
        *(etag, secrets.token_hex(32)),
        *(settings, arms, f"{settings}\n{arms}"),
        codec.encode_change(Change(kind)),
        "".join("0" if arm.retired else "1" for arm in experiment.arms),
        experiment.half_life_ms or 0,
        _for_history(kind, authorship),
    ]
    return Write(kind, authorship, etag, args)


def _decode_both(name: str, origin: str, *now: str) -> tuple[Experiment, Experiment]:
    settings, _, arms = origin.partition("\n")
    return codec.decode_origin(name, settings, arms), codec.decode(name, *now)


def prepare_change(
    old: Experiment, changed: Experiment, change: Change, actor: str, noise: float | None
) -> Write:
    """`noise` is that of the rewards so far. Give it if the change makes the model need it."""
    etag, authorship = _new_etag(), Authorship.of(actor, old, changed)
    effects, logged = _effects(old, changed, noise), change
    if "steering" in effects:
        model = handover.steering_of(changed) | {"noise": noise}
        logged = replace(change, model=handover.write(model))
    args: list[str | int] = [
        *(len(old.arms), etag, *codec.encode(changed)),
        *map(codec.encode_change, (logged, change)),
        _for_history(change.kind, authorship),
        json.dumps(effects),
    ]
    return Write(change.kind, authorship, etag, args)


def _effects(old: Experiment, new: Experiment, noise: float | None) -> dict[str, object]:
    """What change.lua has to do beside storing the definition. Arms and metrics count from 1, and
    what does not apply is left out."""
    both = list(zip(old.arms, new.arms, strict=False))
    factors = [now.weight / was.weight for was, now in both if not was.retired]
    steering = handover.steering_of(new)
    effects: dict[str, object] = {
        "edited": [str(n) for n, (was, now) in enumerate(both, 1) if was.payload != now.payload],
        "new_metrics": [str(n + 1) for n in range(len(old.metrics), len(new.metrics))],
        "reshared": old.segment_by and new.uniform_share != old.uniform_share,
        "reweighed": not math.isclose(min(factors), max(factors)),
        "raised_from": new.traffic_share > old.traffic_share and repr(old.traffic_share),
        "steering": steering != handover.steering_of(old) and handover.write(steering),
        "model": _model_change(old, new, noise),
    }
    for each in new.arm_changes[len(old.arm_changes) :]:
        effects["added" if each.active else "retired"] = each.arm + 1
    return {name: effect for name, effect in effects.items() if effect}


def _model_change(old: Experiment, new: Experiment, noise: float | None) -> dict[str, object]:
    """What lua/modules/steer.lua takes. Empty if the change leaves the model alone."""
    change: dict[str, object] = {}
    if handover.policy_of(new) != handover.policy_of(old):
        change |= {"steers": True, "starts": new.fades and not old.fades}
    if noise is not None:
        change["noise"] = noise
    if new.fades and len(new.arms) > len(old.arms):
        change["new_arm"] = len(new.arms)
    if change:
        change["settings"] = protocol.settings(new) | {"arms": len(old.arms)}
        change["half_life"] = new.half_life_ms or 0
    return change


def _new_etag() -> str:
    """Random: a counter could repeat, for another definition, after a failover lost a change."""
    return secrets.token_hex(8)


def _for_history(kind: ChangeKind, authorship: Authorship) -> str:
    return codec.dump([kind, *astuple(authorship)])


async def read_changes(stored: StoredExperiment, count: int, after: int | None) -> ChangePage:
    """Up to `count` changes, oldest first: those after a number or, without one, the latest."""
    (recorded,) = await stored.run(script("read"), ("meta", "recorded"))
    with stored.reading("meta"):
        kept = range(1, int(recorded or 0) + 1)[-MAX_CHANGES_KEPT:]
    numbers = (
        kept[-count:] if after is None else range(max(after + 1, kept.start), kept.stop)[:count]
    )
    if not numbers:
        return ChangePage([], numbers, kept)
    # The etag is still the same, so none of these has been dropped since.
    texts = await stored.run(script("read"), ("meta", *(f"recorded:{n}" for n in numbers)))
    with stored.reading("meta"):
        return ChangePage(list(map(_from_history, texts)), numbers, kept)


def _from_history(text: str) -> RecordedChange:
    time_ms, _, rest = text.partition(" ")
    kind, actor, fields = json.loads(rest)
    changed = tuple(FieldChange(*map(str, each)) for each in fields)
    time = codec.milliseconds(time_ms)
    return RecordedChange(time, codec.known(ChangeKind, kind), str(actor), changed)
