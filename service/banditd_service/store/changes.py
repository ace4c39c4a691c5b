"""The history of changes. It lies in fields of `meta`.

recorded      how many changes have been recorded
recorded:N    TIME [KIND,ACTOR,[[FIELD,BEFORE,AFTER],…]], for each of the latest, from 1
"""

import json
from dataclasses import astuple
from typing import NamedTuple

from banditd_service.domain.changes import Authorship, FieldChange, RecordedChange
from banditd_service.domain.events import ChangeKind
from banditd_service.domain.limits import MAX_CHANGES_KEPT
from banditd_service.store import codec
from banditd_service.store.catalog import StoredExperiment
from banditd_service.store.lua import script


class ChangePage(NamedTuple):
    changes: list[RecordedChange]
    numbers: range  # of these changes
    kept: range  # the numbers of all changes that are still kept


def encode(kind: ChangeKind, authorship: Authorship) -> str:
    return codec.dump([kind, *astuple(authorship)])


async def read_changes(stored: StoredExperiment, count: int, after: int | None) -> ChangePage:
    """Up to `count` changes, oldest first: those after a number or, without one, the latest."""
    (recorded,) = await stored.run(script("read"), ("meta", "recorded"))
    with stored.reading("meta"):
        kept = range(1, int(recorded or 0) + 1)[-MAX_CHANGES_KEPT:]
    numbers = (
        kept[-count:] if after is None else range(max(after + 1, kept.start), kept.stop)[:count]
    )
    if not numbers:
        return ChangePage([], numbers, kept)
    # The etag is still the same, so none of these has been dropped since.
    texts = await stored.run(script("read"), ("meta", *(f"recorded:{n}" for n in numbers)))
    with stored.reading("meta"):
        return ChangePage(list(map(_decode, texts)), numbers, kept)


def _decode(text: str) -> RecordedChange:
    time_ms, _, rest = text.partition(" ")
    kind, actor, fields = json.loads(rest)
    changed = tuple(FieldChange(*map(str, each)) for each in fields)
    return RecordedChange(int(time_ms), codec.known(ChangeKind, kind), str(actor), changed)
