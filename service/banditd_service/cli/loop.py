"""Running a command on the fastest event loop that this platform has."""

import asyncio
import signal
from collections.abc import Awaitable, Coroutine
from importlib.util import find_spec
from typing import Any, TypeVar

T = TypeVar("T")


async def interruptible(main: Awaitable[T]) -> T:
    """Makes SIGTERM and SIGHUP unwind a command as Ctrl-C does, so that it cleans up."""
    task = asyncio.ensure_future(main)
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        return await task
    except asyncio.CancelledError:
        raise SystemExit(130) from None


def run(main: Coroutine[Any, Any, T]) -> T:
    if find_spec("uvloop") is None:
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)
