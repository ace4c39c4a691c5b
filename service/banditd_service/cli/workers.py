"""`banditd serve --workers N`: one replica as a parent process and N workers that share its ports.

The parent serves no calls. It holds the ports and the private Redis, replaces workers that end or
hang, and writes the metrics page. It has two pipes to each worker: on one it asks for a reading of
the worker's instruments, and on the other the worker asks for the page when it is scraped.
"""

import asyncio
import logging
import multiprocessing
import operator
import os
import random
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from multiprocessing.connection import Connection
from typing import Any

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from banditd_service.__main__ import prepare_interpreter
from banditd_service.app.config import Config, Endpoint
from banditd_service.app.metrics import Metrics
from banditd_service.app.service import Service, open_storage, with_redis
from banditd_service.cli import hosting
from banditd_service.cli.commands import run_async
from banditd_service.domain import limits
from banditd_service.domain.errors import CannotStart
from banditd_service.web.metrics import MetricsPage

log = logging.getLogger(__name__)

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0  # before a replacement
_RECOVERED_SECONDS = 30.0  # after a run this long, the pause is the shortest again
_READING_SECONDS = 1.0  # between readings, and the longest that a scrape waits for one
_HUNG_SECONDS, _STARTING_SECONDS = 15, 120  # with no reading for so long, a worker is killed
_STOPPING_SECONDS = 3 * limits.SHUTDOWN_GRACE_SECONDS  # for each port's calls, and to exit
_PIPE_CLOSED = EOFError, OSError

# How the processes' gauges become the replica's. All else is added up.
_COMBINE: dict[str, Callable[[float, float], float]] = {
    "banditd_redis_up": min,
    "process_start_time_seconds": min,
    "process_open_fds": max,  # the limit is for each process, so compare it with the fullest
    "process_max_fds": min,
}


async def run_parent(config: Config, log_format: str) -> None:
    """Runs workers until a signal, and then drains them. It first tries the tokens, Redis and the
    ports itself, so that a fault or a warning is reported once and not by each worker."""
    if sys.platform != "linux":
        raise CannotStart(
            "--workers needs Linux, which shares a port's connections out among processes; "
            "leave it out, and run more replicas"
        )
    access, metrics = hosting.prepare(config), Metrics()
    os.environ["PYTHONSAFEPATH"] = "1"  # or a worker would import from the current folder
    async with AsyncExitStack() as stack:
        config = await stack.enter_async_context(with_redis(config))
        scripts = await stack.enter_async_context(
            open_storage(config, metrics.redis_seconds.observe)
        )
        config = replace(
            config,
            listen=stack.enter_context(hold_port(config.listen, "--listen", dual_stack=True)),
            http=config.http and stack.enter_context(hold_port(config.http, "--http")),
        )
        await _Supervisor(Service(config, access, metrics, scripts), config, log_format).run()


class _Supervisor(Collector):
    """Keeps the workers running, and collects their metrics. Its own service takes no calls and
    does no upkeep: it reads the experiments' figures, so that every worker's page has the same."""

    def __init__(self, service: Service, config: Config, log_format: str) -> None:
        self._config, self._log_format = config, log_format
        self._seeds = random.Random(config.seed)
        self._workers: dict[int, _Worker] = {}  # those that run, by number
        self._started = asyncio.get_running_loop().create_future()
        self._stopping = asyncio.Event()
        self._own = service.metrics.registry
        self._of_ended: list[Metric] = []  # the counts of workers that are gone
        self._of_all: list[Metric] = []
        self._page = MetricsPage(service, self)

    async def run(self) -> None:
        config = self._config
        keepers = [asyncio.create_task(self._keep(index + 1)) for index in range(config.workers)]
        try:
            await self._started
            received = await hosting.until_signal(config)
            self._stopping.set()
            for worker in self._workers.values():
                worker.stop(received)
            await asyncio.wait(keepers, timeout=config.drain_seconds + _STOPPING_SECONDS)
            for number in self._workers:
                log.error("worker %d has not stopped, and is killed", number)
        finally:
            for keeper in keepers:
                keeper.cancel()
            await asyncio.wait(keepers)

    async def _keep(self, number: int) -> None:
        pause = _SHORTEST_PAUSE_SECONDS
        while not self._stopping.is_set():
            began = time.monotonic()
            try:
                ending = await self._run_once(number)
                fault = CannotStart(f"{ending} while banditd was starting")
            except CannotStart as error:
                ending, fault = f"worker {number} cannot start: {error}", error
            if not self._started.done():
                self._started.set_exception(fault)
                self._stopping.set()
            if self._stopping.is_set():
                return
            if time.monotonic() > began + _RECOVERED_SECONDS:
                pause = _SHORTEST_PAUSE_SECONDS
            log.error("%s; it is replaced in %g s", ending, pause)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _run_once(self, number: int) -> str:
        """Says how the worker ended."""
        seed = None if self._config.seed is None else self._seeds.getrandbits(64)
        config = replace(self._config, is_worker=True, seed=seed)
        try:
            worker = self._workers[number] = _Worker(number, config, self._log_format)
        except OSError as error:
            raise CannotStart(f"cannot run a worker process: {error.strerror}") from None
        try:
            return f"{worker.name} {await worker.follow(self._note_serving, self._write_page)}"
        finally:  # its counts outlive it, so that no total falls; its gauges do not
            del self._workers[number]
            counts = [family for family in worker.reading if family.type != "gauge"]
            self._of_ended = _combined(self._of_ended + counts)

    def _note_serving(self, name: str) -> None:
        if self._started.done():
            log.info("%s is serving", name)
        elif sum(bool(each.reading) for each in self._workers.values()) == self._config.workers:
            self._started.set_result(None)

    async def _write_page(self) -> bytes:
        """For a worker that does not answer in time, its last reading stands."""
        workers = self._workers.values()
        with suppress(TimeoutError):
            async with asyncio.timeout(_READING_SECONDS):
                reads = (each.read() for each in workers if each.reading)
                await asyncio.gather(*reads, return_exceptions=True)
        readings = (each.reading for each in workers)
        self._of_all = _combined(chain(self._own.collect(), self._of_ended, *readings))
        return await self._page.write()

    def collect(self) -> list[Metric]:
        return self._of_all


class _Worker:
    """One run of a worker, as its parent sees it."""

    def __init__(self, number: int, config: Config, log_format: str) -> None:
        self.reading: list[Metric] = []  # empty until it serves
        self._seconds_left = _STARTING_SECONDS
        readings, its_readings = multiprocessing.Pipe()
        self._pages, its_pages = multiprocessing.Pipe()
        self._ask_for_reading = _asker(readings)
        # A new interpreter, since gRPC does not survive a fork.
        self._process = multiprocessing.get_context("spawn").Process(
            target=_worker_main, args=(number, config, log_format, its_readings, its_pages)
        )
        # The worker inherits this, so that Ctrl-C cannot raise in the middle of its imports.
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            with its_readings, its_pages:
                self._process.start()
        finally:
            signal.signal(signal.SIGINT, on_interrupt)
        self.name = f"worker {number} (process {self._process.pid})"

    async def follow(
        self, on_serving: Callable[[str], None], write_page: Callable[[], Awaitable[bytes]]
    ) -> str:
        """Takes readings and sends pages until it ends, and says how. Cancelling kills it."""
        answering = asyncio.create_task(_answer(self._pages, write_page))
        watchdog = asyncio.create_task(self._kill_if_hung())
        try:
            with suppress(*_PIPE_CLOSED):
                await self.read()  # it answers once it serves, or else with CannotStart
                on_serving(self.name)
                while True:
                    await asyncio.wait([answering], timeout=_READING_SECONDS)
                    await self.read()
            await asyncio.to_thread(self._process.join)
        finally:
            answering.cancel()
            watchdog.cancel()
            self._process.kill()
            await asyncio.to_thread(self._process.join)
        if not self._seconds_left:
            return "hung, and was killed"
        if (status := self._process.exitcode or 0) < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"ended with status {status}"

    async def read(self) -> None:
        self.reading = await self._ask_for_reading()
        self._seconds_left = _HUNG_SECONDS

    def stop(self, received: signal.Signals) -> None:
        """A worker that is still starting ignores SIGINT, so it gets SIGTERM."""
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, received if self.reading else signal.SIGTERM)

    async def _kill_if_hung(self) -> None:
        """Counts sleeps, not clock time, or suspending the whole replica would kill its workers."""
        while self._seconds_left:
            await asyncio.sleep(1)
            self._seconds_left -= 1
        self._process.kill()


def _worker_main(
    number: int, config: Config, log_format: str, readings: Connection, pages: Connection
) -> None:
    os.setsid()  # Ctrl-C reaches the parent alone, which passes it on
    prepare_interpreter()
    hosting.configure_logs(log_format, worker=number)
    try:
        run_async(_serve_as_worker(config, readings, pages))
    except CannotStart as error:
        readings.send(error)


async def _serve_as_worker(config: Config, readings: Connection, pages: Connection) -> None:
    parent = multiprocessing.parent_process()
    assert parent
    # If the parent ends first it was killed, and a kill is for the whole replica.
    asyncio.get_running_loop().add_reader(parent.sentinel, os._exit, 1)
    metrics = Metrics(page_from_parent=_asker(pages))

    async def read() -> list[Metric]:
        return list(metrics.registry.collect())

    async with hosting.host(config, hosting.prepare(config), metrics) as hosted:
        answering = asyncio.create_task(_answer(readings, read))
        await hosting.serve_until_signal(hosted)
    answering.cancel()


def _asker(pipe: Connection) -> Callable[[], Awaitable[Any]]:
    """Gives a function that gets a value from the `_answer` at the other end. One thread makes the
    exchanges, in turn, so neither a frozen process nor a cancelled caller upsets them."""
    thread = ThreadPoolExecutor(1)

    def exchange() -> Any:
        pipe.send(None)
        if isinstance(value := pipe.recv(), Exception):
            raise value
        return value

    return lambda: asyncio.wrap_future(thread.submit(exchange))


async def _answer(pipe: Connection, produce: Callable[[], Awaitable[object]]) -> None:
    """Sends a value, or the exception in its place, for each request until the other process ends.
    It waits on the event loop, so an answer also shows that the loop is running."""
    loop = asyncio.get_running_loop()
    with suppress(*_PIPE_CLOSED):
        while True:
            asked = asyncio.Event()
            loop.add_reader(pipe, asked.set)
            try:
                await asked.wait()
            finally:
                loop.remove_reader(pipe)
            os.set_blocking(pipe.fileno(), True)  # uvloop leaves it otherwise
            pipe.recv()
            (value,) = await asyncio.gather(produce(), return_exceptions=True)
            await asyncio.to_thread(pipe.send, value)


def _combined(families: Iterable[Metric]) -> list[Metric]:
    """prometheus_client's multiprocess mode would write every count to a file, which outlasts a
    kill. So each process counts in its own memory, and the parent adds their readings up."""
    totals: dict[str, Metric] = {}
    values: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for family in families:
        totals.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        combine = _COMBINE.get(family.name, operator.add)
        for sample in family.samples:
            key = family.name, sample.name, tuple(sample.labels.items())
            values[key] = combine(values[key], sample.value) if key in values else sample.value
    for (family_name, name, labels), value in values.items():
        totals[family_name].add_sample(name, dict(labels), value)
    return list(totals.values())


@contextmanager
def hold_port(listen: Endpoint, flag: str, *, dual_stack: bool = False) -> Iterator[Endpoint]:
    """Yields where, with port 0 settled. With `dual_stack`, either wildcard stands for both.

    Workers listen with SO_REUSEPORT, which would as gladly share the port with another server of
    the same user. So the parent first takes it as a lone server would, and keeps it with a socket
    that does not listen. That gets no connections, but the port is in use even with no worker up.
    """
    everywhere = dual_stack and listen.ip and listen.ip.is_unspecified
    hosts = ("0.0.0.0", "::") if everywhere and socket.has_dualstack_ipv6() else (listen.host,)
    port = listen.port
    with ExitStack() as stack:
        try:
            for host in hosts:
                for family, (ip, _, *scope) in replace(listen, host=host).addresses():
                    holder = stack.enter_context(socket.socket(family))
                    port = _take(holder, (ip, port, *scope))
        except OSError as error:
            raise listen.unavailable(flag, error) from None
        yield replace(listen, port=port)


def _take(holder: socket.socket, address: tuple[Any, ...]) -> int:
    """SO_REUSEADDR gets past an earlier run's closed connections, and lets the trial listener in.
    It is taken off while that still has the port, so of two servers that start together one fails.
    """
    if holder.family == socket.AF_INET6:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    holder.bind(address)
    with socket.create_server(holder.getsockname(), family=holder.family):
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
    return int(holder.getsockname()[1])
