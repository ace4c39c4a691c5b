"""One connection to one Redis server, shared by all callers.

It speaks through hiredis alone. redis-py's connections have no public way to check a certificate
against a name other than the address dialled, and by default send a command again when its reply is
lost, which a script must not be.
"""

import asyncio
import math
import ssl
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import hiredis
from redis import exceptions
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import MasterDownError, ReadOnlyError, RedisError, ResponseError

Address = tuple[str, int]  # a Unix socket has its path, and port 0
Command = tuple[str | bytes | int, ...]
# Gets a reply or a RedisError for each command, or one error if the link has failed.
OnReplies = Callable[[list[Any] | RedisError], None]
# An open way to a server, which carries one pipeline at a time.
Link: TypeAlias = "_Socket | MemoryLink"
Dial = Callable[[Address], Awaitable[Link]]

_TIMEOUT_SECONDS = 3.0
_WAIT_MS = 1000
_LONGEST_PIPELINE = 64
_REDIAL_SECONDS = 0.25  # at most this often
_ERRORS: dict[str, type[RedisError]] = {
    "ERR": ResponseError,
    "NOSCRIPT": exceptions.NoScriptError,
    "MOVED": exceptions.MovedError,
    "ASK": exceptions.AskError,
    "TRYAGAIN": exceptions.TryAgainError,
    "OOM": exceptions.OutOfMemoryError,
    "READONLY": ReadOnlyError,
    "MASTERDOWN": MasterDownError,
    "NOPERM": exceptions.NoPermissionError,
    "LOADING": exceptions.BusyLoadingError,
    **dict.fromkeys(("NOAUTH", "WRONGPASS"), exceptions.AuthenticationError),
}


def describe(address: Address) -> str:
    host, port = address
    return f"{host}:{port}" if port else host


@dataclass(frozen=True, slots=True)
class Dialler:
    """How to reach and log in to the servers of one deployment."""

    username: str = ""
    password: str = field(default="", repr=False)
    db: int = 0
    tls: Callable[[], ssl.SSLContext] | None = None  # read for each link, as certificates change
    certified_name: str = ""  # if not the host that is dialled

    async def __call__(self, address: Address) -> Link:
        loop, link, (host, port) = asyncio.get_running_loop(), _Socket(), address
        try:
            if not port:
                await loop.create_unix_connection(lambda: link, host)
            else:
                tls = await asyncio.to_thread(self.tls) if self.tls else None
                name = (self.certified_name or host) if tls else None
                await loop.create_connection(lambda: link, *address, ssl=tls, server_hostname=name)
        except (OSError, ValueError) as error:
            cause = str(error) or "it hung up"
            raise RedisConnectionError(f"cannot reach {describe(address)}: {cause}") from None
        try:
            await self._log_in(link)
        except BaseException:
            link.close()
            raise
        return link

    async def _log_in(self, link: Link) -> None:
        commands: list[Command] = [("SELECT", self.db)] if self.db else []
        if self.username or self.password:
            commands.insert(0, ("AUTH", *filter(None, [self.username]), self.password))
        if commands:
            done = asyncio.Future[list[Any]]()
            link.exchange(commands, partial(_settle, done))
            for reply in await done:
                if isinstance(reply, RedisError):
                    raise RedisConnectionError(str(reply))


class _Socket(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self) -> None:
        # Without "replace", one value that is not UTF-8 would fail every call in its pipeline.
        self._reader = hiredis.Reader(replyError=_read_error, encoding="utf-8", errors="replace")
        self._replies: list[Any] = []
        self._expected = 0
        self._on_replies: OnReplies | None = None

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def exchange(self, commands: Sequence[Command], on_replies: OnReplies) -> None:
        if self.is_closing():
            return on_replies(RedisConnectionError("Connection closed by server"))
        self._replies, self._expected, self._on_replies = [], len(commands), on_replies
        packed = b"".join(map(hiredis.pack_command, commands))  # type: ignore[arg-type]
        return self._transport.write(packed)

    def close(self) -> None:
        """Any pipeline in flight gets no call of its `on_replies`."""
        self._on_replies = None
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while (reply := self._reader.gets()) is not False:
                self._replies.append(reply)
        except hiredis.ProtocolError as error:
            self._transport.abort()
            return self._finish(RedisConnectionError(f"it does not speak as Redis does: {error}"))
        if len(self._replies) > self._expected:  # an unasked reply, as before Redis hangs up
            self._transport.abort()
        if len(self._replies) >= self._expected:
            self._finish(self._replies)
        return None

    def connection_lost(self, error: Exception | None) -> None:
        last = self._replies[-1] if self._replies else None
        cause = last if isinstance(last, RedisError) else error or "Connection closed by server"
        self._finish(RedisConnectionError(str(cause)))

    def _finish(self, outcome: list[Any] | RedisError) -> None:
        on_replies, self._on_replies = self._on_replies, None
        self._replies, self._expected = [], 0
        if on_replies:
            on_replies(outcome)


def _read_error(text: str) -> RedisError:
    code, _, rest = text.partition(" ")
    return _ERRORS[code](rest) if code in _ERRORS else ResponseError(text)


class MemoryLink:
    """To fakeredis, which runs each command in this thread."""

    def __init__(self, *, as_text: bool = True) -> None:
        from fakeredis import FakeRedisConnection, FakeServer

        options: dict[str, Any] = {"decode_responses": as_text, "protocol": 2, "driver_info": None}
        self._connection = FakeRedisConnection(server=FakeServer(version=(7, 0)), **options)

    def is_closing(self) -> bool:
        return False

    def exchange(self, commands: Sequence[Command], on_replies: OnReplies) -> None:
        asyncio.get_running_loop().call_soon(on_replies, list(map(self.run, commands)))

    def close(self) -> None:
        """There is nothing to hang up."""

    def run(self, command: Command) -> Any:
        self._connection.send_command(*command)  # type: ignore[no-untyped-call]
        try:
            return self._connection.read_response()
        except ResponseError as error:
            return error


class _Request(NamedTuple):
    commands: tuple[Command, ...]
    barrier: bytes | None
    reply: asyncio.Future[Any]


class SharedConnection:
    """Commands that come while a pipeline is in flight go out together as the next one. That saves
    system calls and fsyncs, and lets one WAIT cover many writes."""

    def __init__(self, dial: Dial, address: Address, wait_replicas: int = 0) -> None:
        self._dial = partial(dial, address)
        self._wait_replicas = wait_replicas
        self._loop = asyncio.get_running_loop()
        self._link: Link | None = None
        self._dialling: asyncio.Task[None] | None = None
        self._waiting: deque[_Request] = deque()
        self._sent: list[_Request] = []
        self._due: float | None = None  # while dialling or awaiting replies: when to give up
        self._timer: asyncio.TimerHandle | None = None
        self._must_redial, self._redialled = False, -math.inf

    def send(self, *commands: Command, barrier: bytes | None = None) -> Awaitable[Any]:
        """Sends commands back to back, once, and gives the reply to the last.

        With `barrier`, a key on this server that may be written for an instant, the reply waits
        for the replicas. WAIT covers only this connection's writes, but a retry that writes
        nothing must not confirm what an earlier try wrote; hence a write of our own before it.
        """
        self._waiting.append(request := _Request(commands, barrier, self._loop.create_future()))
        if self._due is None:
            self._send_waiting()
        return request.reply

    async def info(self) -> dict[str, str]:
        lines = (await self.send(("INFO",))).splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def redial(self) -> None:
        """The next pipeline goes to wherever the address leads by then. Nothing is sent again."""
        if (now := time.monotonic()) >= self._redialled + _REDIAL_SECONDS:
            self._must_redial, self._redialled = True, now

    def close(self) -> None:
        self._fail(RedisConnectionError("the connection was closed"))

    def _send_waiting(self) -> None:
        if self._link and (self._must_redial or self._link.is_closing()):
            self._link.close()
            self._link = None
        self._must_redial, self._sent, commands = False, [], list[Command]()
        while self._link and self._waiting and len(self._sent) < _LONGEST_PIPELINE:
            if not (request := self._waiting.popleft()).reply.done():  # or its caller has gone
                self._sent.append(request)
                commands += request.commands
        if not (self._sent or self._waiting):
            return
        self._due = time.monotonic() + _TIMEOUT_SECONDS
        self._timer = self._timer or self._loop.call_later(_TIMEOUT_SECONDS, self._check_due)
        if self._link is None:
            self._dialling = asyncio.create_task(self._connect())
            return
        if self._wait_replicas and (barrier := max(each.barrier or b"" for each in self._sent)):
            commands += [("SET", barrier, "", "PX", 1), ("WAIT", self._wait_replicas, _WAIT_MS)]
        self._link.exchange(commands, self._hand_out)

    async def _connect(self) -> None:
        try:
            self._link = await self._dial()
        except RedisError as error:
            self._fail(error)
        else:
            self._hand_out([])

    def _hand_out(self, replies: list[Any] | RedisError) -> None:
        if isinstance(replies, RedisError):
            return self._fail(replies)
        place = -1
        for request in self._sent:
            reply = replies[place := place + len(request.commands)]
            if isinstance(reply, ReadOnlyError | MasterDownError):
                self.redial()  # a demoted primary keeps its clients
            elif request.barrier and not isinstance(reply, RedisError):
                reply = self._unconfirmed(replies[-1]) or reply
            _settle(request.reply, reply)
        self._due = None
        return self._send_waiting()

    def _unconfirmed(self, wait_reply: int | RedisError) -> RedisError | None:
        if isinstance(wait_reply, RedisError):
            return RedisError(f"WAIT was refused: {wait_reply}")
        if wait_reply < self._wait_replicas:
            return RedisError(f"fewer than {self._wait_replicas} replicas confirmed the write")
        return None

    def _check_due(self) -> None:
        """One timer outlives many pipelines, since a timer for each would slow a lone call."""
        self._timer = None
        if self._due and (left := self._due - time.monotonic()) > 0:
            self._timer = self._loop.call_later(left, self._check_due)
        elif self._due:
            self._fail(RedisConnectionError(f"no reply within {_TIMEOUT_SECONDS:g} s"))

    def _fail(self, error: RedisError) -> None:
        """Unsent requests fail too, since they would meet the same trouble after as long again."""
        if self._dialling:
            self._dialling.cancel()
        if self._link:
            self._link.close()
        for request in (*self._sent, *self._waiting):
            _settle(request.reply, RedisConnectionError(str(error)))
        self._link, self._due, self._sent, self._waiting = None, None, [], deque()


def _settle(future: asyncio.Future[Any], outcome: Any) -> None:
    if not future.done():
        (future.set_exception if isinstance(outcome, RedisError) else future.set_result)(outcome)
