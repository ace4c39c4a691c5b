"""A Redis of the service's own, for when no URL is given, or the embedded store in its place."""

import asyncio
import fcntl
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import quote

from redis.exceptions import RedisError

from banditd_service.domain.errors import CannotStart
from banditd_service.store.redis.connection import Dialler, SharedConnection
from banditd_service.store.redis.data_files import DataFiles

log = logging.getLogger(__name__)

_LOCK_WAIT_SECONDS = 3.0
_POLL_SECONDS = 0.02
_CHECK_SECONDS = 0.5
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 4.0  # before a restart
_RECOVERED_SECONDS = 10.0  # a run this long ends a spell of trouble
_LONGEST_TMPDIR_BYTES = 75  # a socket's path may have 103 on macOS, and we add 28
_LINES_KEPT, _LINES_SHOWN = 50, 3  # of its output

# Runs Redis until standard input closes, and ends when Redis does. Its first argument is the
# socket's folder, which is not to outlive Redis. With XFSZ ignored, a limit on the size of files
# fails a write as a full disk does, and Redis can take back the part that it wrote. A Redis that
# is suspended acts on no signal until it is continued.
_GUARDIAN = """
trap '' HUP PIPE XFSZ
umask 077
folder=$1; shift
exec 3<&0
"$@" </dev/null & redis=$!
(read -r _ <&3; kill $redis; kill -CONT $redis) & reader=$!
trap '' TERM
wait $redis; status=$?
kill $reader 2>/dev/null
command -p rm -rf "$folder"
exit $status
"""

INSTALL_REDIS = "install Redis or Valkey 7 or later (apt install redis-server, brew install redis)"


class _Program(NamedTuple):
    name: str
    command: tuple[str, ...]
    stopping_seconds: float = 5.0  # then it is killed, and Redis loses nothing by that


_EMBEDDED = _Program(
    "the embedded store", (sys.executable, "-P", "-m", f"{__package__}.embedded"), 120.0
)


def find_redis() -> str | None:
    return next((program.name for program in _programs()), None)


def _programs() -> list[_Program]:
    paths = filter(None, map(shutil.which, ("redis-server", "valkey-server")))
    return [_Program(Path(path).name, (path,)) for path in paths if not _is_too_old(path)]


def _is_too_old(path: str) -> bool:
    """Before 7.0, Redis rejects the embedded store's file and advises a repair that empties it."""
    with suppress(OSError, subprocess.TimeoutExpired):  # which its start will report
        asked = subprocess.run([path, "--version"], capture_output=True, timeout=5, check=False)
        return bool(re.search(rb" v=[0-6]\.", asked.stdout))
    return False


@asynccontextmanager
async def private_redis(data_dir: Path) -> AsyncIterator["PrivateRedis"]:
    """Yields a running Redis that keeps its data in `data_dir`."""
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        files = DataFiles(data_dir.resolve())
        files.make_private()
        lock = files.lock.open("w")
    except OSError as error:
        raise CannotStart(
            f"cannot use {data_dir} for data ({error.strerror}); pass another --data-dir"
        ) from None
    with lock:
        await _acquire(lock, data_dir)
        child = PrivateRedis(files, lock)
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


class _RedisProcess:
    """One run of Redis, which ends with the service however that ends. Its output passes through
    the service, as a full disk would keep the cause out of a file."""

    def __init__(self, program: _Program, socket: Path, log_file: Path, lock: IO[str]) -> None:
        self.program = program
        options = {
            "port": 0,
            "unixsocket": socket,
            "dir": log_file.parent,
            "save": "",
            "appendonly": "yes",
            "appendfsync": "always",
        }
        command = ["/bin/sh", "-c", _GUARDIAN, "sh", str(socket.parent), *program.command]
        command += [part for name, value in options.items() for part in (f"--{name}", str(value))]
        self._guardian = subprocess.Popen(
            command,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # this very code
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[lock.fileno()],
            start_new_session=True,  # so that Ctrl-C leaves it up while the service drains
        )
        self._lines: deque[bytes] = deque(maxlen=_LINES_KEPT)
        self._copier = threading.Thread(
            target=self._copy, args=(self._guardian.stdout, log_file), daemon=True
        )
        self._copier.start()

    @property
    def is_running(self) -> bool:
        return self._guardian.poll() is None

    @property
    def lines(self) -> list[str]:
        """The last of its output, without the "PID:ROLE DAY MONTH YEAR TIME LEVEL" of log lines."""
        lines = (line.decode(errors="replace").strip() for line in self._lines.copy())
        return [line.split(maxsplit=6)[-1] if line[0].isdigit() else line for line in lines if line]

    def stop(self) -> int:
        """Blocks until Redis has ended, even if its guardian was killed. Gives the exit status."""
        assert self._guardian.stdin
        self._guardian.stdin.close()
        self._copier.join(self.program.stopping_seconds)
        if self._copier.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self._guardian.pid, signal.SIGKILL)
            self._copier.join()
        return self._guardian.wait()

    def _copy(self, output: IO[bytes], log_file: Path) -> None:
        with output:
            for line in output:
                self._lines.append(line)
                with suppress(OSError), log_file.open("ab") as file:
                    file.write(line)


class PrivateRedis:
    def __init__(self, files: DataFiles, lock: IO[str]) -> None:
        self._socket = _new_socket_path()
        self.url = f"unix://{quote(str(self._socket))}"
        self._connection = SharedConnection(Dialler(), (str(self._socket), 0))
        self._files = files
        self._lock = lock
        self._process: _RedisProcess | None = None

    async def start(self) -> str:
        """Returns once Redis has loaded its data, or else with the reason why it has not."""
        try:
            return await asyncio.to_thread(self._files.refusal) or await self._start_any()
        except OSError as error:
            return str(error)

    async def _start_any(self) -> str:
        programs, faults = await asyncio.to_thread(_programs), []
        if programs:
            await asyncio.to_thread(self._files.adopt_backup)
        elif self._files.need_redis():
            faults.append(
                f"{self._files.lock.parent} has a real Redis's data, but PATH has no redis-server "
                f"or valkey-server for it; {INSTALL_REDIS}, or pass another --data-dir"
            )
        else:
            programs = [_EMBEDDED]
        for program in programs:  # one may read files that the other cannot
            process = self._process = self._launch(program)
            if await self._has_loaded(process):
                if any("aof-load-truncated" in line for line in process.lines):
                    log.warning("the private Redis's file was cut off in a write, which is dropped")
                return ""
            faults.append(await self._stop(process))
        return "; ".join([*faults, *self._files.origin()])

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
            # The last line of output names the cause; those before it vary, with times and sizes.
            if (cause := fault.rpartition(" | ")[2]) not in logged:
                log.error("the private Redis is down and is being restarted: %s", fault)
                logged.add(cause)
            await asyncio.sleep(pause)
            fault, pause = await self.start(), min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def close(self) -> None:
        fault = ""
        if process := self._process:
            must_save = await self._remember_sizes() and process.program is _EMBEDDED
            if await asyncio.to_thread(process.stop) and must_save:
                fault = await self._stop(process)
        self._connection.close()
        shutil.rmtree(self._socket.parent, ignore_errors=True)  # if no guardian has
        if fault:
            raise CannotStart(f"what changed since the last save is lost: {fault}")

    def _launch(self, program: _Program) -> _RedisProcess:
        folder = self._socket.parent
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise OSError(f"another user has taken {folder}; restart banditd")
        self._socket.unlink(missing_ok=True)
        return _RedisProcess(program, self._socket, self._files.log, self._lock)

    async def _has_loaded(self, process: _RedisProcess) -> bool:
        while process.is_running and not self._socket.exists():
            await asyncio.sleep(_POLL_SECONDS)
        while process.is_running and self._socket.exists():
            if await self._takes("PING"):
                return True
            await asyncio.sleep(_POLL_SECONDS)
        if process.is_running:
            return False
        # On a full disk a caller's write may end it before it answers, though it read its files.
        await asyncio.to_thread(process.stop)
        return any("ready to accept connections" in line.lower() for line in process.lines)

    async def _watch(self, process: _RedisProcess) -> str:
        """Returns once Redis is down, with the reason."""
        mended = ""
        while process.is_running and self._socket.exists():
            loss = await asyncio.to_thread(self._files.loss)
            if loss and loss != mended and await self._takes("BGREWRITEAOF"):
                log.error("%s; the private Redis is writing its data out again", mended := loss)
            await self._remember_sizes()
            await asyncio.sleep(_CHECK_SECONDS)
        return await self._stop(process)

    async def _remember_sizes(self) -> bool:
        """Gives whether Redis answered. Once it has, the write that it was making is on disk."""
        sizes = await asyncio.to_thread(self._files.sizes)
        if answered := await self._takes("PING"):
            await asyncio.to_thread(self._files.remember, sizes)
        return answered

    async def _stop(self, process: _RedisProcess) -> str:
        """Stops a Redis that has failed, and says how it failed."""
        lost_socket = process.is_running and not self._socket.exists()
        status = await asyncio.to_thread(process.stop)
        if lost_socket and status == 0:
            return f"its socket, {self._socket}, was removed"
        tail = " | ".join(process.lines[-_LINES_SHOWN:]) or "nothing"
        return f"{process.program.name} ended with status {status} after saying: {tail}"

    async def _takes(self, command: str) -> bool:
        try:
            await self._connection.send((command,))
        except RedisError:
            return False
        return True
