"""The one place where work runs that would hold up the event loop: a child process.

A thread would not do: while one computes, the event loop must wait for the interpreter's lock after
every system call, some twenty times a decision.

The child starts with the first job, and again with the first job after it has died. It is killed
if its heartbeat stops or the event loop ends, and exits by itself when its socket closes. A
ProcessPoolExecutor would instead outlive a kill, and make an exit wait for its job.
"""

import asyncio
import gc
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar, TypeVarTuple, cast

from banditd_service.domain.errors import Internal

log = logging.getLogger(__name__)

Args = TypeVarTuple("Args")
T = TypeVar("T")
Kind = Callable[..., Any] | str

# On a core that it shares with a busy service, Linux then gives the child a quarter. Guardrails and
# automatic conclusions wait for it, so it must get a share however many others are busy.
_NICENESS = 5
_LENGTH_BYTES = 8
_LOG, _HEARTBEAT = "log", "heartbeat"  # in place of a kind of job
_BEAT_SECONDS, _MOST_MISSED_BEATS = 1, 10


async def run(job: Callable[[*Args], T], *args: *Args, kind: Kind | None = None) -> T:
    """What the job returns or raises in the child. It and its arguments must pickle, and cheaply.

    Jobs of one kind take turns, and kinds run side by side, so that a short job never waits for a
    long one of another kind. A kind is a name or a function: by default, the job's own.
    """
    kind = kind or job
    kind = kind.func if isinstance(kind, partial) else kind
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"
    result, error = await _child_of(asyncio.get_running_loop()).run(name, job, args)
    if error:
        raise error
    return cast(T, result)


async def run_if(is_large: bool, job: Callable[[*Args], T], *args: *Args) -> T:
    """Runs a small job right here, where it takes less time than its trip would."""
    return await run(job, *args) if is_large else job(*args)


async def wait_for_turn(kind: str) -> None:
    """Until the jobs of this kind that are running or waiting now have been done."""
    async with _child_of(asyncio.get_running_loop()).turns[kind]:
        pass


class _Child:
    """The service's side. Each message, either way, is a kind and a pickle."""

    def __init__(self) -> None:
        self.turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._answers: dict[str, asyncio.Future[bytes]] = {}  # of the jobs that are running
        self._outbox: asyncio.Queue[bytes] | None = None  # while there is a process
        self._life: asyncio.Task[None] | None = None
        self._missed_beats = 0

    async def run(self, kind: str, job: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        async with self.turns[kind]:
            if abandoned := self._answers.get(kind):  # a job runs on when its caller has gone
                await asyncio.shield(abandoned)
            message = _message(kind, (job, args))
            if self._outbox is None:
                self._outbox = asyncio.Queue()
                self._life = asyncio.create_task(self._live(self._outbox))
            self._outbox.put_nowait(message)
            answer = self._answers[kind] = asyncio.Future()
            return pickle.loads(await asyncio.shield(answer))

    async def _live(self, outbox: asyncio.Queue[bytes]) -> None:
        """From the start of a process to its end, at which its jobs fail."""
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs, _start(theirs) as process:
                theirs.close()
                try:
                    await self._converse(ours, outbox)
                finally:
                    process.kill()  # one that is already ending keeps its status
            status = process.returncode
            end = f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"
            if self._missed_beats >= _MOST_MISSED_BEATS:
                end = f"was silent for {_BEAT_SECONDS * _MOST_MISSED_BEATS} s, and was killed"
        except OSError as error:
            end = f"could not start ({error.strerror})"
        finally:
            answers, self._answers, self._outbox = self._answers, {}, None
        problem = f"the process for audits and other heavy work {end}"
        log.error("%s; the next job starts another. Its jobs: %s", problem, list(answers))
        for answer in answers.values():
            answer.set_result(pickle.dumps((None, Internal(f"{problem}; try again"))))

    async def _converse(self, connection: socket.socket, outbox: asyncio.Queue[bytes]) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection)

        async def send_all() -> None:
            while (message := await outbox.get()) and not writer.is_closing():
                writer.write(message)
                del message  # or its megabytes would stay until the next job

        async def hang_up_when_silent() -> None:
            """Counts missed beats, since a timeout would also fire after this process paused."""
            self._missed_beats = 0
            while self._missed_beats < _MOST_MISSED_BEATS:
                await asyncio.sleep(_BEAT_SECONDS)
                self._missed_beats += 1
            writer.transport.abort()

        tasks = asyncio.create_task(send_all()), asyncio.create_task(hang_up_when_silent())
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
                    self._receive(*pickle.loads(await reader.readexactly(length)))
        finally:
            for task in tasks:
                task.cancel()
            writer.transport.abort()

    def _receive(self, kind: str, content: bytes) -> None:
        self._missed_beats = 0
        if kind == _LOG:
            name, level, text = pickle.loads(content)
            logging.getLogger(name).log(level, "%s", text)
        elif kind != _HEARTBEAT:
            self._answers.pop(kind).set_result(content)


@cache
def _child_of(_: asyncio.AbstractEventLoop) -> _Child:
    return _Child()


def _start(connection: socket.socket) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # this very code
        stdin=connection.fileno(),
        # Out of reach of Ctrl-C. Not a new session, since Linux may share out the CPU among
        # sessions first, whatever their niceness.
        process_group=0,
    )


def _message(kind: str, content: object) -> bytes:
    """The content is pickled by itself, so that a failure to unpickle it is only its job's."""
    body = pickle.dumps((kind, pickle.dumps(content)))
    return len(body).to_bytes(_LENGTH_BYTES) + body


class _Parent(logging.Handler):
    """The child's side. What jobs log goes to the service's log."""

    def __init__(self) -> None:
        super().__init__()
        self._connection = socket.socket(fileno=sys.stdin.fileno())
        self._sending = threading.Lock()

    def serve(self) -> None:
        """Until the service has gone."""
        threading.Thread(target=self._beat).start()
        incoming = self._connection.makefile("rb")
        with suppress(EOFError, pickle.UnpicklingError, ConnectionError):
            while incoming.read(_LENGTH_BYTES):
                threading.Thread(target=self._answer, args=pickle.load(incoming)).start()

    def emit(self, record: logging.LogRecord) -> None:
        self._send(_message(_LOG, (record.name, record.levelno, self.format(record))))

    def _beat(self) -> None:
        while True:
            self._send(_message(_HEARTBEAT, None))
            time.sleep(_BEAT_SECONDS)

    def _answer(self, kind: str, content: bytes) -> None:
        try:
            job, args = pickle.loads(content)
            message = _message(kind, (job(*args), None))
        except Exception as error:
            error.add_note(f"In the process for heavy work:\n{traceback.format_exc()}")
            message = _message(kind, (None, error))
        self._send(message)

    def _send(self, message: bytes) -> None:
        with self._sending, suppress(ConnectionError):
            self._connection.sendall(message)


def _crash(failure: threading.ExceptHookArgs) -> None:
    """A job that could not even send its error would be waited for without end."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def _main() -> None:
    os.nice(_NICENESS)
    for number in (signal.SIGINT, signal.SIGTERM):  # systemd signals all, and the service drains
        signal.signal(number, signal.SIG_IGN)
    gc.set_threshold(20_000)  # one job makes far more objects than the default
    threading.excepthook = _crash
    parent = _Parent()
    logging.getLogger().addHandler(parent)
    logging.captureWarnings(True)
    parent.serve()
    os._exit(0)  # without waiting for the jobs


if __name__ == "__main__":
    _main()
