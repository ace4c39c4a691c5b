"""Looking units up and erasing them. Neither is traffic, so neither wakes an experiment."""

from collections.abc import Sequence

from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.damage import reading
from banditd_service.store.ids import Signer
from banditd_service.store.lua import script
from banditd_service.store.scripts import Scripts

_UNITS_PER_CALL = 500


async def rounds_of(units: Sequence[str], stored: StoredExperiment) -> list[int]:
    rounds: list[int] = []
    for start in range(0, max(len(units), 1), _UNITS_PER_CALL):
        some = units[start : start + _UNITS_PER_CALL]
        hashes = map(stored.signer.digest, some)
        rounds += await stored.run(
            script("read"), ("units", stored.experiment.unit_ttl_ms, *hashes)
        )
    return rounds


async def forget(scripts: Scripts, name: str, unit: str) -> bool:
    """Whether the experiment held it. It goes through every experiment, so it reads no definition,
    which would push those in use out of the cache."""
    (secret,) = await scripts.read_meta(name, "secret")
    with reading(name, "meta"):
        its_hash = Signer(bytes.fromhex(secret)).digest(unit)
    keys = scripts.key_space.common(name)
    (removed,) = await scripts.run(script("forget"), keys, (its_hash,), durable=True)
    return bool(removed)
