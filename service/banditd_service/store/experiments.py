"""Creating, reading, changing and deleting stored experiments."""

import secrets
from dataclasses import replace
from typing import Any

from banditd_service.domain.events import Change, ChangeKind
from banditd_service.domain.experiment import Experiment
from banditd_service.store import codec
from banditd_service.store.handle import Handle, checked
from banditd_service.store.ids import Signer
from banditd_service.store.keys import KeySpace
from banditd_service.store.link import Link
from banditd_service.store.scripts import script
from banditd_service.store.serve_jobs import serve_settings

_BYTES_PER_ARM_OBJECT = 300
_BYTES_PER_HANDLE = 4000


class Experiments:
    def __init__(self, link: Link, key_space: KeySpace) -> None:
        self._link = link
        self._key_space = key_space

    async def create(self, experiment: Experiment) -> None:
        """Does nothing if the name is taken."""
        args = (
            _new_etag(),
            secrets.token_hex(32),
            codec.encode_settings(experiment),
            codec.encode_arms(experiment),
            codec.encode_origin(experiment),
            codec.encode_change(Change(ChangeKind.CREATED)),
            "".join("0" if arm.retired else "1" for arm in experiment.arms),
        )
        await self._run("create", experiment.name, *args, durable=True)

    async def load(self, name: str) -> Handle:
        fields = ("secret", "etag", "created", "settings", "arms")
        secret, *stored = await self._run("load", name, "", *fields)
        experiment = codec.decode_experiment(name, *stored)
        return Handle(
            experiment,
            Signer(bytes.fromhex(secret)),
            self._key_space.experiment(name),
            self._link,
            serve_settings(experiment),
            size=_BYTES_PER_HANDLE + len(stored[-1]) + _BYTES_PER_ARM_OBJECT * len(experiment.arms),
        )

    async def load_summary(self, name: str) -> Experiment:
        """The experiment without its arms."""
        stored = await self._run("load", name, "", "etag", "created", "settings")
        return codec.decode_experiment(name, *stored)

    async def load_origin(self, name: str) -> Experiment:
        """The definition that the experiment was created with."""
        (origin,) = await self._run("load", name, "", "origin")
        return codec.decode_origin(name, origin)

    async def change(self, handle: Handle, changed: Experiment, change: Change) -> Experiment:
        changed = replace(changed, etag=_new_etag())
        args: list[str | int] = [
            changed.etag,
            codec.encode_settings(changed),
            codec.encode_arms(changed),
            codec.encode_change(change),
        ]
        if change.kind in (ChangeKind.ARM_ADDED, ChangeKind.ARM_RETIRED):
            args += [changed.arm_changes[-1].arm + 1, int(changed.arm_changes[-1].active)]
        await handle.run(script("change"), args, durable=True)
        return changed

    async def delete(self, name: str) -> None:
        await self._run("delete", name, durable=True)

    async def _run(self, lua: str, name: str, *args: str, durable: bool = False) -> list[Any]:
        keys = self._key_space.experiment(name)
        return checked(name, await self._link.run(script(lua), keys, args, durable=durable))


def _new_etag() -> str:
    """Random: a counter could repeat, for another definition, after a failover lost a change."""
    return secrets.token_hex(8)
