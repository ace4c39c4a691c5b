"""A Redis of the service's own, for when no URL is given."""

import asyncio
import fcntl
import logging
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

from redis.exceptions import RedisError

from banditd_service.domain.errors import CannotStart
from banditd_service.store.redis.connection import SharedConnection
from banditd_service.store.redis.private.files import DataFiles
from banditd_service.store.redis.private.process import RedisProcess
from banditd_service.store.redis.url import parse_url

log = logging.getLogger(__name__)

_LOCK_WAIT_SECONDS = 3.0
_POLL_SECONDS = 0.02
_CHECK_SECONDS = 0.5
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 4.0  # before a restart
_RECOVERED_SECONDS = 10.0  # a run this long ends a spell of trouble
_LONGEST_TMPDIR_BYTES = 75  # a socket's path may have 103 on macOS, and we add 28


def find_redis() -> str | None:
    return next(iter(_programs()), None)


def _programs() -> list[str]:
    return list(filter(None, map(shutil.which, ("redis-server", "valkey-server"))))


@asynccontextmanager
async def private_redis(data_dir: Path) -> AsyncIterator["PrivateRedis"]:
    """Yields a running Redis that keeps its data in `data_dir`."""
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (data_dir / "lock").open("w")
    except OSError as error:
        raise CannotStart(
            f"cannot use {data_dir} for data ({error.strerror}); pass another --data-dir"
        ) from None
    with lock:
        await _acquire(lock, data_dir)
        child = PrivateRedis(data_dir.resolve(), lock)
        try:
            if fault := await child.start():
                raise CannotStart(f"the private Redis did not start: {fault}")
            yield child
        finally:
            await child.close()


async def _acquire(lock: IO[str], data_dir: Path) -> None:
    """Redis inherits the lock, so this also waits out the Redis of a service that was killed."""
    for _ in range(int(_LOCK_WAIT_SECONDS / _POLL_SECONDS)):
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        await asyncio.sleep(_POLL_SECONDS)
    raise CannotStart(f"another banditd is using {data_dir}; stop it, or pass another --data-dir")


def _new_socket_path() -> Path:
    """In a folder of its own, since the data folder's path may be too long for a socket."""
    try:
        fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TMPDIR_BYTES
        return Path(tempfile.mkdtemp(prefix="banditd-", dir=None if fits else "/tmp"), "redis.sock")
    except OSError as error:
        raise CannotStart(
            f"cannot make a temporary folder ({error}); "
            f"set TMPDIR to a folder whose path has at most {_LONGEST_TMPDIR_BYTES} bytes"
        ) from None


class PrivateRedis:
    def __init__(self, data_dir: Path, lock: IO[str]) -> None:
        self._socket = _new_socket_path()
        self.url = f"unix://{quote(str(self._socket))}"
        url = parse_url(self.url)
        self._connection = SharedConnection(url.connect(url.seeds[0]))
        self._files = DataFiles(data_dir)
        self._lock = lock
        self._process: RedisProcess | None = None

    async def start(self) -> str:
        """Returns once Redis has loaded its data, or else with the reason why it has not."""
        if loss := await asyncio.to_thread(self._files.loss):
            return f"{loss}; restore a backup, or delete {self._files.record} to keep what is left"
        fault = "neither redis-server nor valkey-server is on PATH"
        for program in _programs():
            try:
                process = self._process = self._launch(program)
            except OSError as error:
                return str(error)
            if await self._has_loaded(process):
                if "aof-load-truncated" in process.output:
                    log.warning("the private Redis's file was cut off in a write, which is dropped")
                return ""
            fault = await self._stop(process)
            if not self._files.are_foreign(process.output):
                break
        return fault

    async def restart_when_ended(self) -> None:
        """Logs each cause once, however many restarts fail for it."""
        logged: set[str] = set()
        pause, fault = _SHORTEST_PAUSE_SECONDS, ""
        while True:
            if not fault and self._process:
                started = time.monotonic()
                fault = await self._watch(self._process)
                if time.monotonic() > started + _RECOVERED_SECONDS:
                    logged, pause = set(), _SHORTEST_PAUSE_SECONDS
            if fault not in logged:
                log.error("the private Redis is down and is being restarted: %s", fault)
                logged.add(fault)
            await asyncio.sleep(pause)
            fault, pause = await self.start(), min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def close(self) -> None:
        if self._process:
            await self._remember_sizes()
            await asyncio.to_thread(self._process.stop)
        await self._connection.close()
        with suppress(OSError):
            self._socket.parent.rmdir()  # if Redis never ran

    def _launch(self, program: str) -> RedisProcess:
        folder = self._socket.parent
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise OSError(f"another user has taken {folder}; restart banditd")
        self._socket.unlink(missing_ok=True)
        return RedisProcess(program, self._socket, self._files.log, self._lock)

    async def _has_loaded(self, process: RedisProcess) -> bool:
        while process.is_running and not self._socket.exists():
            await asyncio.sleep(_POLL_SECONDS)
        while process.is_running and self._socket.exists():
            if await self._takes("PING"):
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    async def _watch(self, process: RedisProcess) -> str:
        """Returns once Redis is down, with the reason."""
        mended = ""
        while process.is_running and self._socket.exists():
            loss = await asyncio.to_thread(self._files.loss)
            if loss and loss != mended and await self._takes("BGREWRITEAOF"):
                log.error("%s; the private Redis is writing its data out again", mended := loss)
            await self._remember_sizes()
            await asyncio.sleep(_CHECK_SECONDS)
        return await self._stop(process)

    async def _remember_sizes(self) -> None:
        """Once Redis has answered, the write that it was making is whole and on the disk."""
        sizes = await asyncio.to_thread(self._files.sizes)
        if await self._takes("PING"):
            await asyncio.to_thread(self._files.remember, sizes)

    async def _stop(self, process: RedisProcess) -> str:
        """Gives the reason why it was of no more use."""
        lost_socket = process.is_running and not self._socket.exists()
        status = await asyncio.to_thread(process.stop)
        if lost_socket and status == 0:
            return f"its socket, {self._socket}, was removed"
        fault = self._files.fault_in(process.output) or f"it ended with status {status}"
        return f"{fault} (see {self._files.log})"

    async def _takes(self, command: str) -> bool:
        try:
            await self._connection.send((command,))
        except RedisError:
            return False
        return True
