"""The servers that are asked where the primaries are: sentinels, or a Cluster's nodes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, TypeVar

from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError

from banditd_service.store.redis.connection import Address, SharedConnection
from banditd_service.store.redis.url import Connector

View = TypeVar("View")

_ASK_SECONDS = 1.0


class Guides(Generic[View]):
    """The URL's own, and the others that they name. `read` gets one guide's view."""

    def __init__(
        self,
        seeds: Iterable[Address],
        connect: Connector,
        read: Callable[[Address, SharedConnection], Awaitable[View]],
    ) -> None:
        self._connect = connect
        self._read = read
        self._connections = {address: SharedConnection(connect(address)) for address in seeds}
        self._seeds = set(self._connections)
        self._turn = 0

    async def ask_next(self) -> View | None:
        """They take turns. None if this one has no answer."""
        self._turn = (self._turn + 1) % len(self._connections)
        view = await self._ask(list(self._connections)[self._turn])
        return None if isinstance(view, RedisError) else view

    async def ask_all(self) -> list[View]:
        """The views of those that answer. Raises if none does."""
        answers = await asyncio.gather(*map(self._ask, self._connections))
        if views := [each for each in answers if not isinstance(each, RedisError)]:
            return views
        raise RedisConnectionError(str(answers[0]))

    async def keep(self, named: Iterable[Address]) -> bool:
        """Keeps these and the seeds, and no others. Says whether any is new."""
        wanted, known = self._seeds.union(named), set(self._connections)
        for address in wanted - known:
            self._connections[address] = SharedConnection(self._connect(address))
        for address in known - wanted:
            await self._connections.pop(address).close()
        return not wanted <= known

    async def close(self) -> None:
        for connection in list(self._connections.values()):
            await connection.close()

    async def _ask(self, address: Address) -> View | RedisError:
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                return await self._read(address, self._connections[address])
        except RedisError as error:
            return error
        except TimeoutError:
            return RedisConnectionError("no reply")
