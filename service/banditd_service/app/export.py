"""An export of the log, page by page."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from itertools import islice

from banditd_service.domain.events import Event
from banditd_service.store import log
from banditd_service.store.catalog import Catalog, StoredExperiment

_EVENTS_PER_MESSAGE = 100  # about a millisecond of work


async def export(catalog: Catalog, name: str, after: str) -> AsyncIterator[list[Event]]:
    async def page(stored: StoredExperiment) -> Iterator[Event]:
        return await log.read_page(stored, cursor, totals.cursor)

    checkpoint, totals = await catalog.use(name, log.read_ends)
    cursor = after or checkpoint.cursor
    if not after:
        yield [checkpoint]
    previous = None
    while cursor not in (totals.cursor, previous):  # a log that was tampered with may end early
        previous, events = cursor, await catalog.use(name, page)
        while chunk := list(islice(events, _EVENTS_PER_MESSAGE)):
            cursor = chunk[-1].cursor
            yield chunk
            await asyncio.sleep(0)
    yield [totals]
