"""Whether Redis allows the commands that the store uses.

A script that meets a forbidden one stops half-way through its writes, so they are tried at start.
"""

import asyncio
import re
from contextlib import suppress

from banditd_service.domain.errors import BanditError, CannotStart
from banditd_service.store.lua import script
from banditd_service.store.redis.connection import Address
from banditd_service.store.redis.topology import Slots
from banditd_service.store.redis.url import Layout
from banditd_service.store.scripts import Scripts, redis_failures

# Redis's and Valkey's words for a command that is gone, or that an ACL forbids.
_REFUSAL = re.compile(r"unknown (redis )?command|can't run this|no permissions to run", re.I)


async def check_commands(scripts: Scripts) -> None:
    if scripts.router.url.layout is Layout.MEMORY:
        return
    shards = scripts.router.shards.items()
    found = await asyncio.gather(*(_failures(scripts, *shard) for shard in shards))
    if refused := {name for each in found for name, error in each if _REFUSAL.search(error)}:
        raise CannotStart(
            f"Redis refuses commands that banditd needs; allow {', '.join(sorted(refused))}"
        )


async def _failures(scripts: Scripts, address: Address, slots: Slots) -> list[tuple[str, str]]:
    failures = []
    with suppress(BanditError):  # a shard that is down is for the health check to report
        failures += await scripts.run(script("try_commands"), scripts.key_space.probe_in(slots))
    try:
        with redis_failures():
            await scripts.router.connection(address).send(("SCAN", 0, "COUNT", 1))
    except BanditError as error:
        failures.append(("SCAN", str(error)))
    return failures
