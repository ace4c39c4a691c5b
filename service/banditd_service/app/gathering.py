"""Gathers concurrent single calls to one experiment into a list, so that they share a script call.

A script call costs about as much as a gRPC call, and gRPC hands calls over one at a time. So under
load it pays to wait a moment for more callers. A lone caller waits for nobody.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from banditd_service.app.convoy import Convoy
from banditd_service.domain.traffic import Item, Result

Serve = Callable[[str, Sequence[Item]], Awaitable[list[Result]]]
_Call = tuple[Item, asyncio.Future[Result]]

_MOST_CALLS = 100
_ENOUGH_CALLS = 32  # more would save too little to wait for
_FEW_EXPERIMENTS = 3  # with calls in progress, which is no load yet
_GROWTH = 3
_LULL_SECONDS = 0.002
_MOST_LULLS = 5


class Gatherer:
    def __init__(self, serve: Serve) -> None:
        self._serve = serve
        self._convoy = Convoy()
        self._busy: dict[str, _Queue | None] = {}  # None while a call is alone

    def submit(self, name: str, item: Item) -> Awaitable[Result]:
        """Cancelling drops an item that has not been sent."""
        if name not in self._busy:
            return self._serve_alone(name, item)
        queue = self._busy[name] = self._busy[name] or _Queue()
        return queue.join(item)

    async def _serve_alone(self, name: str, item: Item) -> Result:
        self._busy[name] = None
        try:
            if len(self._busy) > _FEW_EXPERIMENTS:
                await self._convoy.join(len(self._busy))
            return (await self._serve(name, (item,)))[0]
        finally:
            if queue := self._busy[name]:
                queue.worker = asyncio.create_task(self._work(name, queue))
            else:
                del self._busy[name]

    async def _work(self, name: str, queue: "_Queue") -> None:
        try:
            while calls := queue.take():
                await self._serve_together(name, calls)
                await queue.gather(len(calls))
        finally:
            del self._busy[name]

    async def _serve_together(self, name: str, calls: list[_Call]) -> None:
        try:
            results = await self._serve(name, [item for item, _ in calls])
        except Exception as error:
            for _, answer in calls:
                if not answer.done():
                    answer.set_exception(error)
        else:
            for (_, answer), result in zip(calls, results, strict=True):
                if not answer.done():
                    answer.set_result(result)


class _Queue:
    __slots__ = ("_expected", "_gathered", "_loop", "calls", "worker")
    worker: asyncio.Task[None]  # the event loop holds a task only weakly

    def __init__(self) -> None:
        self.calls: deque[_Call] = deque()
        self._loop = asyncio.get_running_loop()
        self._expected = 0
        self._gathered: asyncio.Future[None] | None = None

    def join(self, item: Item) -> asyncio.Future[Result]:
        answer = self._loop.create_future()
        self.calls.append((item, answer))
        if len(self.calls) == self._expected:
            self._wake()
        return answer

    def take(self) -> list[_Call]:
        """The next calls, without those whose caller has gone."""
        calls: list[_Call] = []
        while self.calls and len(calls) < _MOST_CALLS:
            if not (call := self.calls.popleft())[1].done():
                calls.append(call)
        return calls

    async def gather(self, served: int) -> None:
        """Waits until the calls expected have come, or until they stop coming.

        Expect as many as were just served, plus up to three for each that has queued since.
        """
        seen = served + len(self.calls) * min(served, _GROWTH)
        self._expected = min(seen, _ENOUGH_CALLS) if served > 1 else 0
        for lull in range(_MOST_LULLS):
            if (waiting := len(self.calls)) >= self._expected:
                return
            self._gathered = self._loop.create_future()
            timer = self._loop.call_later(_LULL_SECONDS, self._wake)
            await self._gathered
            timer.cancel()
            if lull and len(self.calls) == waiting:  # the first lull goes on sending answers
                return

    def _wake(self) -> None:
        if self._gathered and not self._gathered.done():
            self._gathered.set_result(None)
