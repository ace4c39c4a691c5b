"""Which server holds a slot.

A server that is cut off from the rest goes on answering with what it last knew, so no single answer
is trusted. redis-py's own Sentinel and Cluster clients re-send commands and cannot put a WAIT on
the connection that ran a script, so only its connections are used and the routing is here.
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from redis.crc import REDIS_CLUSTER_HASH_SLOTS
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError, ResponseError

from banditd_service.store.redis.connection import Address, SharedConnection, describe
from banditd_service.store.redis.guides import Guides
from banditd_service.store.redis.url import Connector, Layout, RedisUrl

Slots = tuple[range, ...]
InUse = Callable[[Address], SharedConnection]  # the connection that calls go by

_EVERY_SLOT = range(REDIS_CLUSTER_HASH_SLOTS)
_COMPARE_SECONDS = 3.0


class Topology:
    """A single server that stays where it is."""

    def __init__(self, url: RedisUrl, in_use: InUse) -> None:
        self._url = url
        self._in_use = in_use
        self.primaries: list[Address] = [url.seeds[0]]

    @property
    def shards(self) -> dict[Address, Slots]:
        """Where the calls for each slot go."""
        return {self.primaries[0]: (_EVERY_SLOT,)}

    def address(self, slot: int) -> Address:
        return self.primaries[0]

    def moved(self, slot: int, address: Address) -> None:
        raise RedisConnectionError("it is a Cluster; use a redis+cluster:// URL")

    async def refresh(self) -> None:
        """Asks where the primaries are now."""

    async def close(self) -> None:
        """Hangs up on whoever was asked."""


class _OneAddress(Topology):
    """A DNS name or a proxy may be pointed at a new primary while the old one still takes writes.

    Only a new connection shows that.
    """

    def __init__(self, url: RedisUrl, in_use: InUse) -> None:
        super().__init__(url, in_use)
        self._compared = time.monotonic()

    async def refresh(self) -> None:
        if time.monotonic() < self._compared + _COMPARE_SECONDS:
            return
        self._compared, address = time.monotonic(), self.primaries[0]
        old, new = self._in_use(address), SharedConnection(self._url.connect(address))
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


class _Sentinel(Topology):
    def __init__(self, url: RedisUrl, in_use: InUse, connect: Connector) -> None:
        super().__init__(url, in_use)
        self._guides = Guides(url.seeds, connect, self._read_view)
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

    async def _latest_view(self) -> _SentinelView:
        views = await self._guides.ask_all()
        votes = Counter(view.primary for view in views)
        return max(views, key=lambda view: (view.epoch, votes[view.primary]))

    async def _read_view(self, guide: Address, sentinel: SharedConnection) -> _SentinelView:
        name, epoch, others = self._url.master_name, 0, []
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
            return (await self._in_use(address).info()).get("role") != "slave"
        except ResponseError:
            return True


def _fields(reply: list[str]) -> dict[str, str]:
    return dict(zip(reply[::2], reply[1::2], strict=True))


class _ClusterView(NamedTuple):
    owners: frozenset[tuple[range, Address]]
    nodes: set[Address]
    is_from_primary: bool


class _Cluster(Topology):
    """One node is asked at a time, and all of them when its answer is not the known one."""

    def __init__(self, url: RedisUrl, in_use: InUse) -> None:
        super().__init__(url, in_use)
        self._guides = Guides(url.seeds, url.connect, self._read_view)
        self._owners = [url.seeds[0]] * REDIS_CLUSTER_HASH_SLOTS
        self._shards = super().shards
        self._agreed: _ClusterView | None = None

    @property
    def shards(self) -> dict[Address, Slots]:
        return self._shards

    def address(self, slot: int) -> Address:
        return self._owners[slot]

    def moved(self, slot: int, address: Address) -> None:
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


def topology_of(url: RedisUrl, in_use: InUse) -> Topology:
    if url.layout is Layout.SENTINEL and url.connect_sentinel:
        return _Sentinel(url, in_use, url.connect_sentinel)
    if url.layout is Layout.CLUSTER:
        return _Cluster(url, in_use)
    _, port = url.seeds[0]
    return _OneAddress(url, in_use) if port else Topology(url, in_use)
