"""Whether Redis takes writes wherever they may go, and if not, where and why."""

import asyncio
from typing import NamedTuple

from banditd_service.domain import limits
from banditd_service.domain.errors import BanditError
from banditd_service.store.redis.connection import Address, describe
from banditd_service.store.redis.router import Keys, Slots
from banditd_service.store.redis.url import Layout
from banditd_service.store.registry import Registry
from banditd_service.store.scripts import Scripts

# A Redis that ends when its disk is full comes back looking well, until it has to write again.
_PROOF_BYTES = 64 * 1024
_RANGES_SHOWN = 3


class Outage(NamedTuple):
    slots: str  # the shard's, as in "0-5460"; empty unless Redis is a Cluster
    message: str  # for the log, as it may have addresses


class Probe:
    def __init__(self, scripts: Scripts, registry: Registry) -> None:
        self._scripts = scripts
        self._registry = registry
        self._proven: set[Address] = set()  # they have taken a real write, and not failed since

    async def outages(self) -> list[Outage]:
        """One for each failing shard that holds experiments, or the list of them."""
        shards = self._scripts.router.shards
        errors = await asyncio.gather(*(self._try(*shard) for shard in shards.items()))
        failing = {address: error for address, error in zip(shards, errors, strict=True) if error}
        if not failing:
            return []
        if self._scripts.router.url.layout is not Layout.CLUSTER:
            return [Outage("", str(error)) for error in failing.values()]
        needed = await self._needed_among({shards[address] for address in failing})
        return [
            _of_shard(address, shards[address], error)
            for address, error in failing.items()
            if shards[address] in needed
        ]

    async def _try(self, address: Address, slots: Slots) -> BanditError | None:
        keys = self._scripts.key_space.probe_in(slots)
        try:
            await self._scripts.probe(keys, durable=True)
            if address not in self._proven:
                await self._scripts.probe(keys, write_bytes=_PROOF_BYTES)
        except BanditError as error:
            self._proven.discard(address)
            return error
        self._proven.add(address)
        return None

    async def _needed_among(self, failing: set[Slots]) -> set[Slots]:
        """The failing shards that hold an experiment; all, if the list of those cannot be read.

        It goes by slots, as a shard may have moved to another address since it was tried.
        """
        key_space = self._scripts.key_space

        def holding(keys: Keys) -> set[Slots]:
            return {slots for slots in failing if any(keys.slot in each for each in slots)}

        if holding(key_space.registry):
            return failing
        needed: set[Slots] = set()
        after = ""
        try:
            while needed != failing and (
                names := await self._registry.names_after(after, limits.DEFAULT_PAGE_SIZE)
            ):
                needed = needed.union(*(holding(key_space.common(name)) for name in names))
                after = names[-1]
        except BanditError:
            return failing
        return needed


def _of_shard(address: Address, slots: Slots, error: BanditError) -> Outage:
    ranges = [f"{each[0]}-{each[-1]}" for each in slots[:_RANGES_SHOWN]]
    shown = ", ".join(ranges + ["…"] * (len(slots) > _RANGES_SHOWN))
    return Outage(shown, f"the shard at {describe(address)}, with slots {shown}: {error}")
