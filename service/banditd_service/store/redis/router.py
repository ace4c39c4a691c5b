"""Sends each script to the server that holds its keys, and follows those servers as they change.

A server that is cut off from the rest goes on answering with what it last knew, so no single answer
is trusted. redis-py's own Sentinel and Cluster clients re-send commands and cannot put a WAIT on
the connection that ran a script, so the routing is here.
"""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import (
    AskError,
    MovedError,
    NoScriptError,
    RedisError,
    ResponseError,
    TryAgainError,
)
from redis.exceptions import ConnectionError as RedisConnectionError

from banditd_service.store.redis.connection import Address, Command, SharedConnection, describe
from banditd_service.store.redis.url import Connector, Layout, RedisUrl

Slots = tuple[range, ...]
View = TypeVar("View")

_REFRESH_SECONDS, _COMPARE_SECONDS, _ASK_SECONDS = 0.5, 3.0, 1.0
_MOST_TRIES, _MIGRATION_PAUSE_SECONDS = 40, 0.025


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

    def is_in(self, slots: Slots) -> bool:
        return any(self.slot in each for each in slots)


class Router:
    """For a single server that stays where it is. Its methods raise RedisError."""

    def __init__(self, url: RedisUrl, wait_replicas: int) -> None:
        self.url = url
        self.primaries: list[Address] = [url.seeds[0]]
        self._wait_replicas = wait_replicas
        self._connections: dict[Address, SharedConnection] = {}

    @property
    def shards(self) -> dict[Address, Slots]:
        """Where the calls for each slot go."""
        return {self.primaries[0]: (range(REDIS_CLUSTER_HASH_SLOTS),)}

    def address(self, keys: Keys) -> Address:
        return self.primaries[0]

    def connection(self, address: Address) -> SharedConnection:
        """The one that calls go by."""
        if address not in self._connections:
            dial = self.url.connect(address)
            self._connections[address] = SharedConnection(dial, self._wait_replicas)
        return self._connections[address]

    async def run(
        self, script: Script, keys: Keys, args: Sequence[str | int], *, durable: bool
    ) -> Any:
        """Tries again only after the replies that say the script did not run."""
        arguments = (len(keys.names), *keys.names, *args)
        barrier = keys.names[0] + b":barrier" if durable and self._wait_replicas else None
        call: Command = ("EVALSHA", script.sha)
        asked: Address | None = None
        for _ in range(_MOST_TRIES):
            address = asked or self.address(keys)
            commands = (("ASKING",), call + arguments) if asked else (call + arguments,)
            try:
                return await self.connection(address).send(*commands, barrier=barrier)
            except NoScriptError:
                call = ("EVAL", script.source)
            except MovedError as redirect:
                self._moved(keys.slot, (redirect.host or address[0], redirect.port))
                asked = None
            except AskError as redirect:
                asked = (redirect.host or address[0], redirect.port)
            except TryAgainError:
                asked = None
                await asyncio.sleep(_MIGRATION_PAUSE_SECONDS)
        raise TryAgainError("the keys' slot is still migrating")

    def _moved(self, slot: int, address: Address) -> None:
        raise RedisConnectionError("it is a Cluster; use a redis+cluster:// URL")

    async def refresh(self) -> None:
        """Asks where the primaries are now."""

    async def follow_failovers(self) -> None:
        """While no guide answers, the primaries that were last known stay in use."""
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            with suppress(RedisError):
                await self.refresh()

    async def close(self) -> None:
        for connection in self._connections.values():
            await connection.close()


class _OneAddress(Router):
    """A DNS name or a proxy may be pointed at a new primary while the old one still takes writes.

    Only a new connection shows that.
    """

    def __init__(self, url: RedisUrl, wait_replicas: int) -> None:
        super().__init__(url, wait_replicas)
        self._compared = time.monotonic()

    async def refresh(self) -> None:
        if time.monotonic() < self._compared + _COMPARE_SECONDS:
            return
        self._compared, address = time.monotonic(), self.primaries[0]
        old, new = self.connection(address), SharedConnection(self.url.connect(address))
        try:
            with suppress(RedisError):
                there, here = await new.info(), await old.info()
                if there.get("role") == "master" and there.get("run_id") != here.get("run_id"):
                    old.redial()
        finally:
            await new.close()


class _SentinelView(NamedTuple):
    epoch: int  # every failover raises it, and only a majority can
    primary: Address
    sentinels: list[Address]


class _Sentinel(Router):
    def __init__(self, url: RedisUrl, wait_replicas: int) -> None:
        super().__init__(url, wait_replicas)
        self._guides = _Guides(url.seeds, url.connect_sentinel or url.connect, self._read_view)
        self._epoch = 0

    async def refresh(self) -> None:
        view = await self._latest_view()
        if await self._guides.keep(view.sentinels):
            view = await self._latest_view()
        if view.epoch < self._epoch:
            # Only those who missed the last failover have answered, or they were all set up anew.
            with suppress(RedisError):
                if await self._is_primary(self.primaries[0]):
                    return
        if view.primary != self.primaries[0] and not await self._is_primary(view.primary):
            raise RedisConnectionError(
                f"the sentinels name {describe(view.primary)}, which is not a primary"
            )
        self.primaries, self._epoch = [view.primary], view.epoch

    async def close(self) -> None:
        await self._guides.close()
        await super().close()

    async def _latest_view(self) -> _SentinelView:
        views = await self._guides.ask_all()
        votes = Counter(view.primary for view in views)
        return max(views, key=lambda view: (view.epoch, votes[view.primary]))

    async def _read_view(self, guide: Address, sentinel: SharedConnection) -> _SentinelView:
        name, epoch, others = self.url.master_name, 0, []
        with suppress(ResponseError):  # where an ACL forbids these two, votes alone decide
            # Before the address, so that the address is at least as new.
            epoch = int(_fields(await sentinel.send(("SENTINEL", "MASTER", name)))["config-epoch"])
            others = list(map(_fields, await sentinel.send(("SENTINEL", "SENTINELS", name))))
        if not (named := await sentinel.send(("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name))):
            raise RedisConnectionError(f"the sentinel knows no primary named {name}")
        sentinels = [guide, *((other["ip"], int(other["port"])) for other in others)]
        return _SentinelView(epoch, (named[0], int(named[1])), sentinels)

    async def _is_primary(self, address: Address) -> bool:
        """By INFO, as the documented ACL lacks ROLE. Raises if the server cannot be reached."""
        try:
            return (await self.connection(address).info()).get("role") != "slave"
        except ResponseError:
            return True


def _fields(reply: list[str]) -> dict[str, str]:
    return dict(zip(reply[::2], reply[1::2], strict=True))


class _ClusterView(NamedTuple):
    owners: frozenset[tuple[range, Address]]
    nodes: set[Address]
    is_from_primary: bool


class _Cluster(Router):
    """One node is asked at a time, and all of them when its answer is not the known one."""

    def __init__(self, url: RedisUrl, wait_replicas: int) -> None:
        super().__init__(url, wait_replicas)
        self._guides = _Guides(url.seeds, url.connect, self._read_view)
        self._owners = [url.seeds[0]] * REDIS_CLUSTER_HASH_SLOTS
        self._shards = super().shards
        self._agreed: _ClusterView | None = None

    @property
    def shards(self) -> dict[Address, Slots]:
        return self._shards

    def address(self, keys: Keys) -> Address:
        return self._owners[keys.slot]

    def _moved(self, slot: int, address: Address) -> None:
        self._owners[slot], self._agreed = address, None

    async def refresh(self) -> None:
        view = await self._guides.ask_next() if self._agreed else None
        if view and self._agreed and view[:2] == self._agreed[:2]:
            return
        view = await self._majority_view()
        if await self._guides.keep(view.nodes):
            view = await self._majority_view()
        self._adopt(view)

    async def close(self) -> None:
        await self._guides.close()
        await super().close()

    async def _majority_view(self) -> _ClusterView:
        """It is the primaries who elect in a Cluster, so the other nodes only break a tie."""
        views = await self._guides.ask_all()
        primaries = Counter(view.owners for view in views if view.is_from_primary)
        nodes = Counter(view.owners for view in views)
        return max(views, key=lambda view: (primaries[view.owners], nodes[view.owners]))

    async def _read_view(self, guide: Address, node: SharedConnection) -> _ClusterView:
        owners, nodes = set(), set()
        for first, last, *members in await node.send(("CLUSTER", "SLOTS")):
            addresses = [(host or guide[0], port) for host, port, *_ in members]
            owners.add((range(first, last + 1), addresses[0]))
            nodes.update(addresses)
        if not owners:
            raise RedisConnectionError("CLUSTER SLOTS names no primary")
        return _ClusterView(frozenset(owners), nodes, any(guide == owner for _, owner in owners))

    def _adopt(self, view: _ClusterView) -> None:
        """A slot that nobody serves stays with its last owner."""
        for slots, owner in view.owners:
            self._owners[slots.start : slots.stop] = [owner] * len(slots)
        self._shards, start = {}, 0
        for owner, run in groupby(self._owners):
            slots = range(start, start + len(list(run)))
            self._shards[owner], start = (*self._shards.get(owner, ()), slots), slots.stop
        self.primaries, self._agreed = sorted({owner for _, owner in view.owners}), view


def router_for(url: RedisUrl, wait_replicas: int) -> Router:
    _, port = url.seeds[0]
    kinds = {Layout.SENTINEL: _Sentinel, Layout.CLUSTER: _Cluster}
    return kinds.get(url.layout, _OneAddress if port else Router)(url, wait_replicas)


class _Guides(Generic[View]):
    """The servers that are asked where the primaries are: sentinels, or a Cluster's nodes. They are
    the URL's own, and the others that those name. `read` gets one guide's view."""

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
