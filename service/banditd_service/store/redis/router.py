"""Sends each script to the server that holds its keys, and follows those servers as they change.

A server that is cut off from the rest goes on answering with what it last knew, so no single answer
is trusted. redis-py's own Sentinel and Cluster clients re-send commands and cannot put a WAIT on
the connection that ran a script, so the routing is here.
"""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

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
from banditd_service.store.redis.url import Layout, RedisUrl

Slots = tuple[range, ...]

_ALL_SLOTS = range(REDIS_CLUSTER_HASH_SLOTS)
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
        self.shards: dict[Address, Slots] = {url.seeds[0]: (_ALL_SLOTS,)}
        self._owners = [url.seeds[0]] * len(_ALL_SLOTS)  # by slot
        self._wait_replicas = wait_replicas
        self._connections: dict[Address, SharedConnection] = {}

    def address(self, keys: Keys) -> Address:
        return self._owners[keys.slot]

    def connection(self, address: Address) -> SharedConnection:
        """The one that carries the calls to this server."""
        if address not in self._connections:
            connection = SharedConnection(self.url.dial, address, self._wait_replicas)
            self._connections[address] = connection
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

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()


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
        old, new = self.connection(address), SharedConnection(self.url.dial, address)
        try:
            with suppress(RedisError):
                there, here = await new.info(), await old.info()
                if there.get("role") == "master" and there.get("run_id") != here.get("run_id"):
                    old.redial()
        finally:
            new.close()


class _View(NamedTuple):
    """What one guide says."""

    owners: frozenset[tuple[range, Address]]  # the primary of each range of slots
    guides: set[Address]
    epoch: int = 0  # of a sentinel. Every failover raises it, and only a majority can
    is_from_primary: bool = False  # of a Cluster's node


class _Guided(Router, ABC):
    """Asks *guides* where the primaries are: sentinels, or a Cluster's nodes. They are the URL's
    own, and the others that those name."""

    def __init__(self, url: RedisUrl, wait_replicas: int) -> None:
        super().__init__(url, wait_replicas)
        self._guides: dict[Address, SharedConnection] = {}
        self._keep_guides(())

    def close(self) -> None:
        super().close()
        for connection in self._guides.values():
            connection.close()

    @abstractmethod
    async def _read_view(self, guide: Address, connection: SharedConnection) -> _View: ...

    async def _best_view(self) -> _View:
        """Asks again if the first answer names new guides, who may know better."""
        view = await self._vote()
        return await self._vote() if self._keep_guides(view.guides) else view

    async def _vote(self) -> _View:
        """The latest epoch wins, and then the majority. It is the primaries who elect in a Cluster,
        so its other nodes only break a tie. Raises if no guide answers."""
        answers = await asyncio.gather(*map(self._ask, self._guides))
        if not (views := [each for each in answers if isinstance(each, _View)]):
            raise RedisConnectionError(str(answers[0]))
        electors = Counter(view.owners for view in views if view.is_from_primary)
        everyone = Counter(view.owners for view in views)
        return max(views, key=lambda v: (v.epoch, electors[v.owners], everyone[v.owners]))

    async def _ask(self, guide: Address) -> _View | RedisError:
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                return await self._read_view(guide, self._guides[guide])
        except RedisError as error:
            return error
        except TimeoutError:
            return RedisConnectionError("no reply")

    def _keep_guides(self, named: Collection[Address]) -> bool:
        """Keeps these and the URL's own, and no others. Says whether any is new."""
        wanted = dict.fromkeys((*self.url.seeds, *named))
        for address in self._guides.keys() - wanted:
            self._guides.pop(address).close()
        new = [address for address in wanted if address not in self._guides]
        dial = self.url.dial_sentinel or self.url.dial
        self._guides |= {each: SharedConnection(dial, each) for each in new}
        return bool(new)

    def _adopt(self, view: _View) -> None:
        """A slot that nobody serves stays with its last owner."""
        for slots, owner in view.owners:
            self._owners[slots.start : slots.stop] = [owner] * len(slots)
        self.shards, start = {}, 0
        for owner, run in groupby(self._owners):
            slots = range(start, start + len(list(run)))
            self.shards[owner], start = (*self.shards.get(owner, ()), slots), slots.stop
        self.primaries = sorted({owner for _, owner in view.owners})


class _Sentinel(_Guided):
    _epoch = 0

    async def refresh(self) -> None:
        view = await self._best_view()
        if view.epoch < self._epoch:
            # Only those who missed the last failover have answered, or they were all set up anew.
            with suppress(RedisError):
                if await self._is_primary(self.primaries[0]):
                    return
        ((_, primary),) = view.owners
        if primary != self.primaries[0]:
            if not await self._is_primary(primary):
                raise RedisConnectionError(
                    f"the sentinels name {describe(primary)}, which is not a primary"
                )
            self._adopt(view)
        self._epoch = view.epoch

    async def _read_view(self, guide: Address, connection: SharedConnection) -> _View:
        def ask(question: str) -> Awaitable[Any]:
            return connection.send(("SENTINEL", question, self.url.master_name))

        epoch, others = 0, []
        with suppress(ResponseError):  # where an ACL forbids these two, votes alone decide
            # Before the address, so that the address is at least as new.
            epoch = int(_fields(await ask("MASTER"))["config-epoch"])
            others = list(map(_fields, await ask("SENTINELS")))
        if not (named := await ask("GET-MASTER-ADDR-BY-NAME")):
            raise RedisConnectionError(
                f"the sentinel knows no primary named {self.url.master_name}"
            )
        sentinels = {guide, *((other["ip"], int(other["port"])) for other in others)}
        return _View(frozenset([(_ALL_SLOTS, (named[0], int(named[1])))]), sentinels, epoch)

    async def _is_primary(self, address: Address) -> bool:
        """By INFO, as the documented ACL lacks ROLE. Raises if the server cannot be reached."""
        try:
            return (await self.connection(address).info()).get("role") != "slave"
        except ResponseError:
            return True


def _fields(reply: list[str]) -> dict[str, str]:
    return dict(zip(reply[::2], reply[1::2], strict=True))


class _Cluster(_Guided):
    """One node is asked at a time, and all of them when its answer is not the known one."""

    _agreed: _View | None = None
    _turn = 0

    async def refresh(self) -> None:
        if self._agreed:
            self._turn = (self._turn + 1) % len(self._guides)
            view = await self._ask(list(self._guides)[self._turn])
            if isinstance(view, _View) and self._agreed and view[:2] == self._agreed[:2]:
                return
        self._agreed = await self._best_view()
        self._adopt(self._agreed)

    def _moved(self, slot: int, address: Address) -> None:
        self._owners[slot], self._agreed = address, None

    async def _read_view(self, guide: Address, connection: SharedConnection) -> _View:
        owners, nodes = set(), set()
        for first, last, *members in await connection.send(("CLUSTER", "SLOTS")):
            addresses = [(host or guide[0], port) for host, port, *_ in members]
            owners.add((range(first, last + 1), addresses[0]))
            nodes.update(addresses)
        if not owners:
            raise RedisConnectionError("CLUSTER SLOTS names no primary")
        is_primary = any(guide == owner for _, owner in owners)
        return _View(frozenset(owners), nodes, is_from_primary=is_primary)


def router_for(url: RedisUrl, wait_replicas: int) -> Router:
    _, port = url.seeds[0]
    kinds: dict[Layout, type[Router]] = {Layout.SENTINEL: _Sentinel, Layout.CLUSTER: _Cluster}
    return kinds.get(url.layout, _OneAddress if port else Router)(url, wait_replicas)
