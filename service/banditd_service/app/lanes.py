"""Joins concurrent unary calls to one experiment into a list, to share script calls.

A script call costs about as much as a gRPC call, and gRPC hands calls over one at a time, so under
load a lane lets company gather: as many callers as it has just seen, while they keep coming. A
lone caller waits for nobody.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from banditd_service.domain.traffic import Report, Select
from banditd_service.store.exchange import Result

Item = Report | Select
Serve = Callable[[str, Sequence[Item]], Awaitable[list[Result]]]
_Caller = tuple[Item, asyncio.Future[Result]]

_MOST_CALLERS = 100
_ENOUGH_CALLERS = 32  # more would save too little to wait for
_GROWTH = 3
_LULL_SECONDS = 0.002
_MOST_LULLS = 5


class Lanes:
    def __init__(self, serve: Serve) -> None:
        self._serve = serve
        self._busy: dict[str, _Lane] = {}

    def submit(self, name: str, item: Item) -> Awaitable[Result]:
        """Cancelling drops an item that has not been sent."""
        lane = self._busy.get(name)
        return lane.join(item) if lane else self._serve_alone(name, item)

    async def _serve_alone(self, name: str, item: Item) -> Result:
        lane = self._busy[name] = _Lane()
        try:
            return (await self._serve(name, (item,)))[0]
        finally:
            if lane.queue:
                lane.worker = asyncio.create_task(self._work(name, lane))
            else:
                del self._busy[name]

    async def _work(self, name: str, lane: "_Lane") -> None:
        try:
            while callers := lane.take():
                await self._serve_together(name, callers)
                await lane.gather(len(callers))
        finally:
            del self._busy[name]

    async def _serve_together(self, name: str, callers: list[_Caller]) -> None:
        try:
            results = await self._serve(name, [item for item, _ in callers])
        except Exception as error:
            for _, answer in callers:
                if not answer.done():
                    answer.set_exception(error)
        else:
            for (_, answer), result in zip(callers, results, strict=True):
                if not answer.done():
                    answer.set_result(result)


class _Lane:
    __slots__ = ("_expected", "_gathered", "_loop", "queue", "worker")
    worker: asyncio.Task[None]  # the event loop holds a task only weakly

    def __init__(self) -> None:
        self.queue: deque[_Caller] = deque()
        self._loop = asyncio.get_running_loop()
        self._expected = 0
        self._gathered: asyncio.Future[None] | None = None

    def join(self, item: Item) -> asyncio.Future[Result]:
        answer = self._loop.create_future()
        self.queue.append((item, answer))
        if len(self.queue) == self._expected:
            self._wake()
        return answer

    def take(self) -> list[_Caller]:
        """The next callers, without those who have gone."""
        callers: list[_Caller] = []
        while self.queue and len(callers) < _MOST_CALLERS:
            if not (caller := self.queue.popleft())[1].done():
                callers.append(caller)
        return callers

    async def gather(self, served: int) -> None:
        # Those just served will be back, and each who came meanwhile stands for a few more.
        seen = served + len(self.queue) * min(served, _GROWTH)
        self._expected = min(seen, _ENOUGH_CALLERS) if served > 1 else 0
        for lull in range(_MOST_LULLS):
            if (waiting := len(self.queue)) >= self._expected:
                return
            self._gathered = self._loop.create_future()
            timer = self._loop.call_later(_LULL_SECONDS, self._wake)
            await self._gathered
            timer.cancel()
            if lull and len(self.queue) == waiting:  # the first is spent on sending answers
                return

    def _wake(self) -> None:
        if self._gathered and not self._gathered.done():
            self._gathered.set_result(None)
