"""Background tasks that must not end."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

log = logging.getLogger(__name__)

Chore = Callable[[], Awaitable[None]]

_RESTART_SECONDS = 1.0


@asynccontextmanager
async def in_background(*chores: Chore) -> AsyncIterator[None]:
    """Runs the chores beside the block. One that raises is logged and started again."""
    tasks = [asyncio.create_task(_keep_running(chore)) for chore in chores]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


async def _keep_running(chore: Chore) -> None:
    while True:
        try:
            return await chore()
        except Exception:
            log.exception("the background task %s failed and is restarted", chore.__qualname__)
        await asyncio.sleep(_RESTART_SECONDS)
