"""Results that all viewers share for a moment."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_KEPT_PER_SECOND_SPENT = 10
_LONGEST_SECONDS = 30.0


class BriefCache(Generic[T]):
    """Keeps a result for `seconds`, and a costly one for longer, so that watching stays cheap.

    Callers that miss together share one computation. A failure is not kept.
    """

    def __init__(self, compute: Callable[[str], Awaitable[T]], seconds: float) -> None:
        self._compute = compute
        self._seconds = seconds
        self._results: dict[str, asyncio.Future[T]] = {}

    async def get(self, key: str) -> T:
        if key not in self._results:
            self._start(key)
        return await asyncio.shield(self._results[key])

    def _start(self, key: str) -> None:
        loop = asyncio.get_running_loop()
        started = loop.time()

        def forget_in_time(result: asyncio.Future[T]) -> None:
            if result.cancelled() or result.exception():
                del self._results[key]
                return
            earned = min((loop.time() - started) * _KEPT_PER_SECOND_SPENT, _LONGEST_SECONDS)
            loop.call_later(max(self._seconds, earned), self._results.pop, key)

        self._results[key] = asyncio.ensure_future(self._compute(key))
        self._results[key].add_done_callback(forget_in_time)
