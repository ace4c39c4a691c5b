"""Creating, reading, changing and deleting stored experiments."""

import asyncio
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from banditd_service import heavy
from banditd_service.domain.changes import Authorship
from banditd_service.domain.events import Change, ChangeKind
from banditd_service.domain.experiment import Experiment, State
from banditd_service.domain.limits import MAX_CHANGES_KEPT
from banditd_service.stats.verification import handover
from banditd_service.store import changes, codec
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.damage import reading
from banditd_service.store.lua import script
from banditd_service.store.scripts import Scripts
from banditd_service.store.serving import protocol
from banditd_service.store.serving.ids import Signer

_BYTES_PER_ARM_OBJECT = 300
_BYTES_PER_EXPERIMENT = 4000
_LONG_ARMS = 10_000  # characters, which take about a millisecond to decode


class Created(NamedTuple):
    """The experiment that holds the name after a create, whether or not that create made it."""

    origin: Experiment  # as it was created
    current: Experiment
    is_new: bool


class Activity(NamedTuple):
    state: State
    latest_ms: int  # of its decisions, reports and changes


class Definitions:
    def __init__(self, scripts: Scripts) -> None:
        self._scripts = scripts
        self._keys = scripts.key_space
        self._opener = ThreadPoolExecutor(1)  # which does not rest: selections wait for it

    async def create(self, experiment: Experiment, authorship: Authorship) -> Created:
        """Stores it unless the name is taken."""
        name, encoded = experiment.name, await heavy.run(codec.encode, experiment)
        args = (
            *(etag := _new_etag(), secrets.token_hex(32)),
            *(encoded.settings, encoded.arms, f"{encoded.settings}\n{encoded.arms}"),
            codec.encode_change(Change(ChangeKind.CREATED)),
            "".join("0" if arm.retired else "1" for arm in experiment.arms),
            experiment.half_life_ms or 0,
            changes.encode(ChangeKind.CREATED, authorship),
        )
        keys = self._keys.used_by(experiment)
        origin, *now = await self._scripts.run(script("create"), keys, args, durable=True)
        settings, _, arms = str(origin).partition("\n")
        first = await heavy.run(codec.decode_origin, name, settings, arms)
        return Created(first, await heavy.run(codec.decode, name, *now), now[0] == etag)

    async def load(self, name: str) -> StoredExperiment:
        fields = await self._read(name, "arms", "secret")
        if len(fields[-2] or "") < _LONG_ARMS:
            return self._open(name, *fields)
        return await asyncio.wrap_future(self._opener.submit(self._open, name, *fields))

    def _open(self, name: str, *stored: str) -> StoredExperiment:
        *fields, secret = stored
        experiment = codec.decode(name, *fields)
        with reading(name, "meta"):
            signer, settings = Signer(bytes.fromhex(secret)), protocol.settings(experiment)
            largest_arm = max(arm.size for arm in experiment.arms)
        size = (
            _BYTES_PER_EXPERIMENT + len(fields[-1]) + _BYTES_PER_ARM_OBJECT * len(experiment.arms)
        )
        keys = self._keys.used_by(experiment)
        return StoredExperiment(
            experiment, signer, keys, self._scripts, settings, size, largest_arm
        )

    async def load_without_arms(self, name: str) -> Experiment:
        return codec.decode(name, *await self._read(name))

    async def load_activity(self, name: str) -> Activity:
        *fields, clock = await self._read(name, "clock")
        return Activity(codec.decode(name, *fields).state, int(float(clock)))

    async def change(
        self,
        stored: StoredExperiment,
        changed: Experiment,
        change: Change,
        authorship: Authorship,
        noise: float | None,
    ) -> Experiment:
        """`noise` is that of the rewards so far. Give it if the change makes the model need it."""
        old, changed = stored.experiment, replace(changed, etag=_new_etag())
        encoded = await heavy.run(codec.encode, changed)
        turn = await heavy.run(_turn, old, changed, noise)
        if "steering" in turn:
            logged = handover.steering_of(changed) | {"noise": noise}
            change = replace(change, model=handover.write(logged))
        both = enumerate(zip(old.arms, changed.arms, strict=False), 1)
        edited_arms = [arm for arm, (was, now) in both if was.payload != now.payload]
        new_metrics = range(len(old.metrics) + 1, len(changed.metrics) + 1)
        is_reshared = bool(old.segment_by) and changed.uniform_share != old.uniform_share
        args: list[str | int] = [
            *(old.etag, len(stored.keys.names), len(old.arms)),
            *(changed.etag, encoded.settings, encoded.arms),
            codec.encode_change(change),
            " ".join(map(str, edited_arms)),
            " ".join(map(str, new_metrics)),
            json.dumps(turn) if turn else "",
            int(is_reshared),
            *(changes.encode(change.kind, authorship), MAX_CHANGES_KEPT),
        ]
        for added in changed.arm_changes[len(old.arm_changes) :]:
            args += added.arm + 1, int(added.active)
        keys = self._keys.used_by(old, changed)
        await self._scripts.run(script("change"), keys, args, durable=True)
        return changed

    async def delete(self, name: str) -> None:
        await self._scripts.run(script("delete"), self._keys.possible(name), durable=True)

    async def _read(self, name: str, *more: str) -> Any:
        """The fields of the meta key that every definition needs, and then these."""
        args = ("", "meta", "etag", "created", "settings", *more)
        return await self._scripts.run(script("read"), self._keys.common(name), args)


def _turn(old: Experiment, new: Experiment, noise: float | None) -> dict[str, object]:
    """What lua/modules/steer.lua takes. Empty if the change leaves the model alone."""
    turn: dict[str, object] = {}
    if (steering := handover.steering_of(new)) != handover.steering_of(old):
        turn |= {"steering": handover.write(steering), "starts": new.fades and not old.fades}
    if noise is not None:
        turn["noise"] = noise
    if new.fades and len(new.arms) > len(old.arms):
        turn["new_arm"] = len(new.arms)
    if turn:
        turn["settings"] = protocol.settings_table(new) | {"arms": len(old.arms)}
        turn["half_life"] = new.half_life_ms or 0
    return turn


def _new_etag() -> str:
    """Random: a counter could repeat, for another definition, after a failover lost a change."""
    return secrets.token_hex(8)
