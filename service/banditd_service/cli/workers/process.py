"""One run of a worker, as its parent sees it."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

from banditd_service.app.supervision import in_background
from banditd_service.cli.workers.link import Link, LinkError
from banditd_service.cli.workers.totals import Totals
from banditd_service.cli.workers.worker import Assignment

_READING_SECONDS = 1.0  # so much of its counts may end with a worker


class WorkerProcess:
    def __init__(self, assignment: Assignment, totals: Totals) -> None:
        self._assignment = assignment
        self._totals = totals
        self._link: Link | None = None
        self.is_serving = False
        self.fault = ""  # why it could not start, in its own words
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # this very code
                stdin=theirs.fileno(),
                start_new_session=True,  # Ctrl-C reaches the parent alone, which passes it on
            )
        self.pid = self._process.pid

    async def run(
        self, on_serving: Callable[[], None], page: Callable[[], Awaitable[bytes]]
    ) -> str:
        """Answers the worker's calls until it ends, and says how it did. Cancelling kills it."""

        async def assignment() -> Assignment:
            return self._assignment

        async def serving() -> None:
            self.is_serving = True
            on_serving()

        async def cannot_start(fault: str) -> None:
            self.fault = fault

        handlers = {each.__name__: each for each in (assignment, serving, cannot_start)}
        try:
            self._link = await Link.over(self._socket)
            async with in_background(self._read_often):
                await self._link.serve({**handlers, "page": page})
        finally:
            self._process.kill()  # no change to the status of one that is ending
            self._totals.retire(self.pid)
            status = await asyncio.to_thread(self._process.wait)
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"ended with status {status}"

    async def read(self) -> None:
        """Brings its share of the totals up to date. Until it serves, its gauges mean nothing."""
        if self._link and self.is_serving:
            with suppress(LinkError):
                reading = await self._link.call("reading")
                if self._link.is_open:  # or it is retired already, and would count twice
                    self._totals.note(self.pid, reading)

    def stop(self, received: signal.Signals) -> None:
        """To one that is still starting, SIGINT would be an exception."""
        self._process.send_signal(received if self.is_serving else signal.SIGTERM)

    async def _read_often(self) -> None:
        while True:
            await asyncio.sleep(_READING_SECONDS)
            await self.read()
