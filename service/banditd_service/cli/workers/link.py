"""Calls between the parent and a worker, in both directions, over a pair of sockets.

No other process can reach the pair, so messages are pickled. It closes when either process ends,
however that happens, which is how each learns of the other's end.
"""

import asyncio
import logging
import pickle
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple, Self

log = logging.getLogger(__name__)

Handlers = Mapping[str, Callable[..., Awaitable[object]]]

_LENGTH = struct.Struct("!I")


class LinkError(Exception):
    """The other process has ended, or its handler has failed."""


class _Call(NamedTuple):
    number: int
    name: str
    arguments: tuple[object, ...]


class _Reply(NamedTuple):
    number: int
    value: object


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[object]] = {}

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    @property
    def is_open(self) -> bool:
        return not self._writer.is_closing()

    async def call(self, name: str, *arguments: object) -> Any:
        """Runs the other end's handler of that name. Both ends must be in `serve`."""
        if not self.is_open:
            raise LinkError
        number = next(self._numbers)
        reply = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            self._send(_Call(number, name, arguments))
            if isinstance(value := await reply, LinkError):
                raise value
            return value
        finally:
            del self._waiting[number]

    async def serve(self, handlers: Handlers) -> None:
        """Answers calls and takes replies, until the other process ends."""
        answering: set[asyncio.Task[None]] = set()
        try:
            while message := await self._receive():
                if isinstance(message, _Reply):
                    self._settle(*message)
                else:
                    answering.add(task := asyncio.create_task(self._answer(message, handlers)))
                    task.add_done_callback(answering.remove)
        finally:
            self._writer.close()
            for number in self._waiting:
                self._settle(number, LinkError())

    async def _answer(self, call: _Call, handlers: Handlers) -> None:
        try:
            value = await handlers[call.name](*call.arguments)
        except Exception:
            log.exception("a call for %s between the parent and a worker failed", call.name)
            value = LinkError()
        self._send(_Reply(call.number, value))

    def _settle(self, number: int, value: object) -> None:
        if (reply := self._waiting.get(number)) and not reply.done():
            reply.set_result(value)

    def _send(self, message: _Call | _Reply) -> None:
        if self.is_open:
            body = pickle.dumps(message)
            self._writer.write(_LENGTH.pack(len(body)) + body)

    async def _receive(self) -> _Call | _Reply | None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            message: _Call | _Reply = pickle.loads(await self._reader.readexactly(length))
            return message
        return None
