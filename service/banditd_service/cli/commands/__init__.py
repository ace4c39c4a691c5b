"""The commands, by subject. What is slow to import waits inside the function that needs it."""

import asyncio
import signal
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_async(main: Coroutine[Any, Any, T]) -> T:
    """On uvloop, which Windows lacks. Commands that only call a server must load there too."""
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)


def run_interruptibly(main: Coroutine[Any, Any, T]) -> T:
    """SIGTERM and SIGHUP unwind the command as Ctrl-C does, so that it cleans up."""

    async def watched() -> T:
        task = asyncio.create_task(main)
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        try:
            return await task
        except asyncio.CancelledError:
            raise SystemExit(130) from None

    return run_async(watched())
