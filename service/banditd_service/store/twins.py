"""Finding an experiment that has been in step with another.

Where no reward is outstanding and nothing is left to chance, a policy's choices follow from its
counts. Two such experiments with the same counts give each shared visitor the same arm, so either
one's effect shows in both. The serving script notes the counts of such an experiment each time
that its rounds have doubled, and twins are those whose notes agree.
"""

import asyncio
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from banditd_service.domain.errors import ExperimentNotFound, FormatTooNew, StateDamaged
from banditd_service.domain.limits import DEFAULT_PAGE_SIZE, SECOND_MS
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.damage import reading
from banditd_service.store.lua import script
from banditd_service.store.registry import Registry
from banditd_service.store.scripts import Scripts

_LATEST_NOTES = 4  # before these lies an eighth of the decisions at most
_SAME_TIME_MS = 60 * SECOND_MS


class _Note(NamedTuple):
    began_ms: int  # the experiment's decisions
    time_ms: int
    digest: int

    def agrees_with(self, other: "_Note") -> bool:
        earlier_ms, later_ms = sorted((self.time_ms, other.time_ms))
        both_ran = max(self.began_ms, other.began_ms) < earlier_ms
        return self.digest == other.digest and both_ran and later_ms - earlier_ms < _SAME_TIME_MS


# A search reads every experiment, so its result stands for as long as the notes do.
_found: WeakKeyDictionary[StoredExperiment, tuple[dict[str, _Note], str]] = WeakKeyDictionary()


async def find_twin(stored: StoredExperiment, rounds: int) -> str:
    """Its name, or "" if there is none."""
    latest = (rounds - 1).bit_length()
    fields = [f"counts:{2**power}" for power in range(max(latest - _LATEST_NOTES, 0), latest)]
    if not (notes := await _read_notes(stored.scripts, stored.experiment.name, fields)):
        return ""
    if stored not in _found or _found[stored][0] != notes:
        _found[stored] = notes, await _search(stored, notes)
    return _found[stored][1]


async def _search(stored: StoredExperiment, notes: dict[str, _Note]) -> str:
    registry, last = Registry(stored.scripts), ""
    while names := await registry.names_after(last, DEFAULT_PAGE_SIZE):
        reads = (_read_notes(stored.scripts, name, list(notes)) for name in names)
        for last, theirs in zip(names, await asyncio.gather(*reads), strict=True):
            agrees = any(note.agrees_with(notes[field]) for field, note in theirs.items())
            if agrees and last != stored.experiment.name:
                return last
    return ""


async def _read_notes(scripts: Scripts, name: str, fields: list[str]) -> dict[str, _Note]:
    with suppress(ExperimentNotFound, FormatTooNew, StateDamaged):
        args = ("", "meta", "first_decision", *fields)
        began, *texts = await scripts.run(script("read"), scripts.key_space.common(name), args)
        with reading(name, "meta"):
            noted = zip(fields, texts, strict=True)
            return {at: _Note(int(began), *map(int, text.split())) for at, text in noted if text}
    return {}
