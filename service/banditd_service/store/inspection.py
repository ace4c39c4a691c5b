"""Whether a Redis can serve, and whether it is set up to keep what it is given."""

import asyncio

from banditd_service.domain.errors import BanditError, CannotStart, StoreUnavailable
from banditd_service.store.keys import KeySpace
from banditd_service.store.link import Link
from banditd_service.store.scripts import script
from banditd_service.store.url import Address, Layout

_OLDEST_VERSION = (7, 0)
_LOADING_POLL_SECONDS = 0.1


async def probe(link: Link, key_space: KeySpace) -> None:
    """Raises unless Redis takes writes. A full Redis passes, since it can be audited and freed."""
    await link.run(script("probe"), key_space.registry, ())


async def wait_until_ready(link: Link, key_space: KeySpace) -> None:
    """Waits for a Redis that is loading its data, and for no other trouble."""
    while True:
        try:
            await link.refresh()
            return await probe(link, key_space)
        except StoreUnavailable as error:
            if "loading the dataset" not in str(error):
                raise
        await asyncio.sleep(_LOADING_POLL_SECONDS)


async def inspect(link: Link) -> list[str]:
    """Warnings for the operator, from INFO: managed servers often forbid CONFIG."""
    if link.url.layout is Layout.MEMORY:
        return []
    warnings = [warning for address in link.primaries for warning in await _inspect(link, address)]
    return list(dict.fromkeys(warnings))


async def _inspect(link: Link, address: Address) -> list[str]:
    try:
        text = await link.ask(address, "INFO")
    except BanditError:
        return ["Redis refuses INFO; check yourself that it persists and does not evict"]
    info = dict(line.split(":", 1) for line in text.splitlines() if ":" in line)
    version = info.get("redis_version", "7.0")
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_VERSION:
        raise CannotStart(f"Redis is version {version}; use Redis or Valkey 7.0 or later")
    if info.get("cluster_enabled") == "1" and link.url.layout is not Layout.CLUSTER:
        raise CannotStart("Redis is a Cluster; use a redis+cluster:// URL")

    warnings = []
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        warnings.append(
            f"Redis's maxmemory-policy is {policy}, so eviction may destroy experiments; "
            "set it to noeviction"
        )
    if info.get("aof_enabled") == "0":
        warnings.append(
            "Redis has no append-only file, so a crash loses all that no snapshot or replica has; "
            "for persistence set appendonly yes"
        )
    return warnings
