"""An experiment's calls of lua/serve.lua, one at a time, so that no experiment starves another.

Callers that wait for their turn share the next call, since much of a call's cost is fixed.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_MOST_ITEMS = 200


@dataclass(slots=True)
class Job:
    """Consecutive items of one kind that are remembered, or not, together."""

    kind: str
    memo: str
    fingerprint: str
    items: list[str]


# Makes one script call, and gives the answers to the jobs that it reached.
Send = Callable[[Sequence[Job]], Awaitable[Sequence[str]]]


class _Caller(NamedTuple):
    jobs: Sequence[Job]
    answers: asyncio.Future[Sequence[str]]


class Turns:
    __slots__ = ("_is_busy", "_waiting", "_worker")
    _worker: asyncio.Task[None]  # the event loop holds a task only weakly

    def __init__(self) -> None:
        self._is_busy = False
        self._waiting: deque[_Caller] = deque()

    async def run(self, jobs: Sequence[Job], send: Send) -> Sequence[str]:
        """Answers to at least the first job. Any caller's `send` must do for the others' jobs."""
        if self._is_busy:
            self._waiting.append(caller := _Caller(jobs, asyncio.Future()))
            return await caller.answers
        self._is_busy = True
        try:
            return await send(jobs)
        finally:
            self._is_busy = bool(self._waiting)
            if self._is_busy:
                self._worker = asyncio.create_task(self._serve_waiting(send))
                await asyncio.sleep(0)  # so that Redis works while this caller reads its answers

    async def _serve_waiting(self, send: Send) -> None:
        try:
            while callers := self._take():
                try:
                    answers = await send([job for caller in callers for job in caller.jobs])
                except Exception as error:
                    for caller in callers:
                        if not caller.answers.done():
                            caller.answers.set_exception(error)
                else:
                    self._hand_out(callers, answers)
        finally:
            self._is_busy = False

    def _take(self) -> list[_Caller]:
        """The next callers, without those that have gone."""
        callers: list[_Caller] = []
        items = 0
        while self._waiting and items < _MOST_ITEMS:
            if not (caller := self._waiting.popleft()).answers.done():
                callers.append(caller)
                items += sum(len(job.items) for job in caller.jobs)
        return callers

    def _hand_out(self, callers: list[_Caller], answers: Sequence[str]) -> None:
        """Callers whose jobs the script did not reach keep their places."""
        for place, caller in enumerate(callers):
            if not answers:
                self._waiting.extendleft(reversed(callers[place:]))
                return
            own, answers = answers[: len(caller.jobs)], answers[len(caller.jobs) :]
            if not caller.answers.done():
                caller.answers.set_result(own)
