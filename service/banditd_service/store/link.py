"""Runs scripts on the right server, and turns Redis's failures into the service's errors."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from redis.exceptions import (
    AskError,
    MovedError,
    NoScriptError,
    OutOfMemoryError,
    RedisError,
    TryAgainError,
)

from banditd_service.domain.errors import StateDamaged, StoreFull, StoreUnavailable
from banditd_service.store.keys import Keys
from banditd_service.store.scripts import Script
from banditd_service.store.topology import topology_of
from banditd_service.store.url import Address, RedisUrl
from banditd_service.store.wire import Command, Wire

_REFRESH_SECONDS = 0.5
_MOST_TRIES = 40
_MIGRATION_PAUSE_SECONDS = 0.025


class Link:
    def __init__(
        self,
        url: RedisUrl,
        wait_replicas: int = 0,
        on_script: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self.url = url
        self._wait_replicas = wait_replicas
        self._on_script = on_script
        self._topology = topology_of(url)
        self._wires: dict[Address, Wire] = {}

    @property
    def primaries(self) -> list[Address]:
        return self._topology.primaries

    async def refresh(self) -> None:
        with _translated():
            await self._topology.refresh()

    async def follow_failovers(self) -> None:
        """While no guide answers, the primaries that were last known stay in use."""
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            with suppress(RedisError):
                await self._topology.refresh()

    async def run(
        self, script: Script, keys: Keys, args: Sequence[str | int], *, durable: bool = False
    ) -> Any:
        """Runs a script at most once. A `durable` reply waits for the configured replicas."""
        started = time.perf_counter()
        barrier = keys.names[0] + b":barrier" if durable and self._wait_replicas else None
        try:
            return await self._follow(script, keys, (len(keys.names), *keys.names, *args), barrier)
        except RedisError as error:
            raise _translate(error) from None
        finally:
            self._on_script(time.perf_counter() - started)

    async def _follow(
        self, script: Script, keys: Keys, arguments: Command, barrier: bytes | None
    ) -> Any:
        """Tries again only after the replies that say the script did not run."""
        call: Command = ("EVALSHA", script.sha)
        asked: Address | None = None
        for _ in range(_MOST_TRIES):
            address = asked or self._topology.address(keys.slot)
            commands = (("ASKING",), call + arguments) if asked else (call + arguments,)
            try:
                return await self._wire(address).send(*commands, barrier=barrier)
            except NoScriptError:
                call = ("EVAL", script.source)
            except MovedError as redirect:
                self._topology.moved(keys.slot, (redirect.host or address[0], redirect.port))
                asked = None
            except AskError as redirect:
                asked = (redirect.host or address[0], redirect.port)
            except TryAgainError:
                asked = None
                await asyncio.sleep(_MIGRATION_PAUSE_SECONDS)
        raise TryAgainError("the experiment's slot is still migrating")

    async def ask(self, address: Address, *command: str | int) -> Any:
        """Sends a command that concerns one server and no key."""
        with _translated():
            return await self._wire(address).send(command)

    async def close(self) -> None:
        await self._topology.close()
        for wire in self._wires.values():
            await wire.close()

    def _wire(self, address: Address) -> Wire:
        if address not in self._wires:
            self._wires[address] = Wire(self.url.connect(address), self._wait_replicas)
        return self._wires[address]


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        raise _translate(error) from None


def _translate(error: RedisError) -> StoreFull | StateDamaged | StoreUnavailable:
    if isinstance(error, OutOfMemoryError):
        return StoreFull("Redis is full; raise its maxmemory, or delete an experiment")
    detail = str(error).partition(" script: ")[0].rstrip(".")[:200]
    if detail.startswith("WRONGTYPE"):
        return StateDamaged(
            "one of the experiment's keys was overwritten; restore a backup, or delete it"
        )
    return StoreUnavailable(f"Redis is unavailable ({detail})")
