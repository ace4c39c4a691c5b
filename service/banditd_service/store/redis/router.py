"""Sends each script to the server that holds its keys."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from redis.crc import key_slot
from redis.exceptions import AskError, MovedError, NoScriptError, RedisError, TryAgainError

from banditd_service.store.redis.connection import Address, Command, SharedConnection
from banditd_service.store.redis.topology import Slots, topology_of
from banditd_service.store.redis.url import RedisUrl

_REFRESH_SECONDS = 0.5
_MOST_TRIES = 40
_MIGRATION_PAUSE_SECONDS = 0.025


@dataclass(frozen=True, slots=True)
class Script:
    source: str
    sha: str
    places: tuple[str, ...]  # the file and line that each line of the source came from

    def with_places(self, error: str) -> str:
        """Redis's error, with files and their lines in place of the lines of the source."""
        places = {str(number): place for number, place in enumerate(self.places, 1)}
        return re.sub(r"@?user_script:(\d+)", lambda line: places.get(line[1], line[0]), error)


@dataclass(frozen=True, slots=True)
class Keys:
    """The keys that one script call declares. They share a hash tag."""

    tag: str
    names: tuple[bytes, ...]
    slot: int

    @classmethod
    def tagged(cls, tag: str, names: Sequence[str]) -> "Keys":
        return cls(tag, tuple(name.encode() for name in names), key_slot(tag.encode()))


class Router:
    """Its methods raise RedisError."""

    def __init__(self, url: RedisUrl, wait_replicas: int = 0) -> None:
        self.url = url
        self._wait_replicas = wait_replicas
        self._connections: dict[Address, SharedConnection] = {}
        self._topology = topology_of(url, self.connection)

    @property
    def primaries(self) -> list[Address]:
        return self._topology.primaries

    @property
    def shards(self) -> dict[Address, Slots]:
        return self._topology.shards

    def address(self, keys: Keys) -> Address:
        return self._topology.address(keys.slot)

    def connection(self, address: Address) -> SharedConnection:
        """For commands that concern one server and no key."""
        if address not in self._connections:
            self._connections[address] = SharedConnection(
                self.url.connect(address), self._wait_replicas
            )
        return self._connections[address]

    async def refresh(self) -> None:
        await self._topology.refresh()

    async def follow_failovers(self) -> None:
        """While no guide answers, the primaries that were last known stay in use."""
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            with suppress(RedisError):
                await self._topology.refresh()

    async def run(
        self, script: Script, keys: Keys, args: Sequence[str | int], *, durable: bool
    ) -> Any:
        """Tries again only after the replies that say the script did not run."""
        arguments = (len(keys.names), *keys.names, *args)
        barrier = keys.names[0] + b":barrier" if durable and self._wait_replicas else None
        call: Command = ("EVALSHA", script.sha)
        asked: Address | None = None
        for _ in range(_MOST_TRIES):
            address = asked or self._topology.address(keys.slot)
            commands = (("ASKING",), call + arguments) if asked else (call + arguments,)
            try:
                return await self.connection(address).send(*commands, barrier=barrier)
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
        raise TryAgainError("the keys' slot is still migrating")

    async def close(self) -> None:
        await self._topology.close()
        for connection in self._connections.values():
            await connection.close()
