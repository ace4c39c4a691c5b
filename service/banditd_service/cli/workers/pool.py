"""Keeping a number of workers running."""

import asyncio
import logging
import random
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from banditd_service.app.config import Config
from banditd_service.cli.output.service_log import LogFormat
from banditd_service.cli.workers.process import WorkerProcess
from banditd_service.cli.workers.totals import Totals
from banditd_service.cli.workers.worker import Assignment
from banditd_service.domain import limits
from banditd_service.domain.errors import CannotStart

log = logging.getLogger(__name__)

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0  # before a replacement
_RECOVERED_SECONDS = 30.0  # a run this long ends a spell of trouble
_READING_PATIENCE_SECONDS = 1.0  # then a worker's last reading stands
_STOPPING_SECONDS = 3 * limits.SHUTDOWN_GRACE_SECONDS  # for each port's calls, and to exit


class Pool:
    def __init__(
        self,
        config: Config,
        log_format: LogFormat,
        totals: Totals,
        page: Callable[[], Awaitable[bytes]],
    ) -> None:
        self._config = config
        self._log_format = log_format
        self._totals = totals
        self._page = page
        self._seeds = random.Random(config.seed)
        self._workers: dict[int, WorkerProcess] = {}  # those that run, by number
        self._keepers: list[asyncio.Task[None]] = []
        self._started = asyncio.get_running_loop().create_future()
        self._stopping = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enters once all workers serve. On the way out it kills any that are left."""
        numbers = range(1, self._config.workers + 1)
        self._keepers = [asyncio.create_task(self._keep(number)) for number in numbers]
        try:
            await self._started
            yield
        finally:
            for keeper in self._keepers:
                keeper.cancel()
            await asyncio.wait(self._keepers)

    async def drain(self, received: signal.Signals) -> None:
        self._stopping.set()
        for worker in self._workers.values():
            worker.stop(received)
        await asyncio.wait(self._keepers, timeout=self._config.drain_seconds + _STOPPING_SECONDS)
        for number in self._workers:
            log.error("worker %d has not stopped, and is killed", number)

    async def read(self) -> None:
        """Brings the totals up to date."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_READING_PATIENCE_SECONDS):
                await asyncio.gather(*(worker.read() for worker in self._workers.values()))

    async def _keep(self, number: int) -> None:
        pause = _SHORTEST_PAUSE_SECONDS
        while not self._stopping.is_set():
            began = time.monotonic()
            try:
                ending = await self._run(number)
            except CannotStart as error:
                if not self._started.done():
                    self._started.set_exception(error)
                    self._stopping.set()
                ending = f"worker {number} cannot start: {error}"
            if self._stopping.is_set():
                return
            if time.monotonic() > began + _RECOVERED_SECONDS:
                pause = _SHORTEST_PAUSE_SECONDS
            log.error("%s; it is replaced in %g s", ending, pause)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _run(self, number: int) -> str:
        """Says how the worker ended."""
        seed = None if self._config.seed is None else self._seeds.getrandbits(64)
        config = replace(self._config, is_worker=True, seed=seed)
        try:
            worker = WorkerProcess(Assignment(number, config, self._log_format), self._totals)
            self._workers[number] = worker
            how = await worker.run(lambda: self._note_serving(number, worker), self._page)
        except OSError as error:
            raise CannotStart(f"cannot run a worker process: {error.strerror}") from None
        finally:
            self._workers.pop(number, None)
        ending = f"worker {number} (process {worker.pid}) {how}"
        if worker.fault or not self._started.done():
            raise CannotStart(worker.fault or f"{ending} while banditd was starting")
        return ending

    def _note_serving(self, number: int, worker: WorkerProcess) -> None:
        if self._started.done():
            log.info("worker %d (process %d) is serving", number, worker.pid)
        elif sum(each.is_serving for each in self._workers.values()) == self._config.workers:
            self._started.set_result(None)
