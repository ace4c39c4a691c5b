"""One queue an experiment, through which concurrent calls share script calls.

A lane has one script call in flight, and a script call is short, so experiments take turns at
Redis whatever their size or traffic.
"""

import asyncio
import random
from collections import deque
from typing import NamedTuple

from banditd_service.store.handle import Handle
from banditd_service.store.serve_jobs import Job, serve

_ITEMS_PER_CALL = 250
# A script call costs about as much as a gRPC call, so under load it pays to let company gather.
_LINGER_SECONDS = 0.002
_LINGER_FROM_CALLERS = 3
_LINGER_BELOW_ITEMS = 50


class _Ticket(NamedTuple):
    jobs: list[Job]
    items: int
    answers: asyncio.Future[list[str]]


class Lanes:
    def __init__(self, seed: int | None) -> None:
        self._random = random.Random(seed)
        self._queues: dict[Handle, deque[_Ticket]] = {}
        self._workers: set[asyncio.Task[None]] = set()

    def submit(self, handle: Handle, jobs: list[Job]) -> asyncio.Future[list[str]]:
        """Answers to at least the first job. Cancelling drops jobs that have not been sent."""
        answers = asyncio.get_running_loop().create_future()
        if handle not in self._queues:
            self._queues[handle] = deque()
            worker = asyncio.create_task(self._work(handle))
            self._workers.add(worker)
            worker.add_done_callback(self._workers.discard)
        self._queues[handle].append(_Ticket(jobs, sum(len(job.items) for job in jobs), answers))
        return answers

    async def _work(self, handle: Handle) -> None:
        queue = self._queues[handle]
        try:
            while queue:
                tickets, items = _take(queue)
                if tickets:
                    queue.extendleft(reversed(await self._serve(handle, tickets)))
                callers = len(tickets) + len(queue)
                if callers >= _LINGER_FROM_CALLERS and max(items, len(queue)) < _LINGER_BELOW_ITEMS:
                    await asyncio.sleep(_LINGER_SECONDS)
        finally:
            del self._queues[handle]

    async def _serve(self, handle: Handle, tickets: list[_Ticket]) -> list[_Ticket]:
        """Returns the tickets that the script call did not reach."""
        jobs = [job for ticket in tickets for job in ticket.jobs]
        try:
            answers = await serve(handle, jobs, self._random.getrandbits(31))
        except Exception as error:
            for ticket in tickets:
                if not ticket.answers.done():
                    ticket.answers.set_exception(error)
            return []
        start = 0
        for index, ticket in enumerate(tickets):
            if start >= len(answers):
                return tickets[index:]
            end = start + len(ticket.jobs)
            if not ticket.answers.done():
                ticket.answers.set_result(answers[start:end])
            start = end
        return []


def _take(queue: deque[_Ticket]) -> tuple[list[_Ticket], int]:
    tickets: list[_Ticket] = []
    items = 0
    while queue and (not tickets or items + queue[0].items <= _ITEMS_PER_CALL):
        ticket = queue.popleft()
        if not ticket.answers.done():
            tickets.append(ticket)
            items += ticket.items
    return tickets, items
