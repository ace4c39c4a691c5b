"""One connection to one Redis server, shared by all callers.

Commands that arrive while others are in flight go out together as the next pipeline. That saves
system calls and fsyncs, lets one WAIT cover many writes, and means that a caller who gives up
never closes the connection under the rest.
"""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import hiredis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError, ResponseError

Command = tuple[str | bytes | int, ...]

_TIMEOUT_SECONDS = 3.0
_WAIT_MS = 1000
_LONGEST_PIPELINE = 64


class Unconfirmed(RedisError):
    """A command ran, but too few replicas said in time that they have its writes."""


class _Request(NamedTuple):
    commands: tuple[Command, ...]
    barrier: bytes | None
    reply: asyncio.Future[Any]


class Wire:
    def __init__(self, connection: AbstractConnection, wait_replicas: int = 0) -> None:
        self._connection = connection
        self._wait_replicas = wait_replicas
        self._queue: deque[_Request] = deque()
        self._pump: asyncio.Task[None] | None = None

    def send(self, *commands: Command, barrier: bytes | None = None) -> asyncio.Future[Any]:
        """Sends commands back to back, once, and gives the reply to the last.

        With `barrier`, a key on this server that may be written for an instant, the reply waits
        for the replicas. WAIT covers only this connection's writes, but a retry that writes
        nothing must not confirm what an earlier try wrote; hence a write of our own before it.
        """
        reply = asyncio.get_running_loop().create_future()
        self._queue.append(_Request(commands, barrier, reply))
        if self._pump is None:
            self._pump = asyncio.create_task(self._drain())
        return reply

    async def close(self) -> None:
        if self._pump:
            await self._pump
        await self._connection.disconnect(nowait=True)

    async def _drain(self) -> None:
        while self._queue:
            taken = [self._queue.popleft() for _ in range(min(len(self._queue), _LONGEST_PIPELINE))]
            requests = [request for request in taken if not request.reply.done()]
            try:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    replies = await self._exchange(requests) if requests else []
            except Exception as error:
                await self._connection.disconnect(nowait=True)
                reason = str(error) or f"no reply within {_TIMEOUT_SECONDS:g} s"
                requests += self._queue  # they would only wait as long again
                self._queue.clear()
                replies = [RedisConnectionError(reason) for _ in requests]
            for request, reply in zip(requests, replies, strict=True):
                if request.reply.done():
                    continue
                if isinstance(reply, Exception):
                    request.reply.set_exception(reply)
                else:
                    request.reply.set_result(reply)
        self._pump = None

    async def _drop_if_closed(self) -> None:
        """Notices that Redis hung up while we were idle, before anything is put at risk."""
        with suppress(RedisConnectionError):
            if not (self._connection.is_connected and await self._connection.can_read()):
                return
        await self._connection.disconnect(nowait=True)

    async def _exchange(self, requests: list[_Request]) -> list[Any]:
        await self._drop_if_closed()
        commands = [command for request in requests for command in request.commands]
        barrier = next((request.barrier for request in requests if request.barrier), None)
        if barrier:
            commands += [("SET", barrier, "", "PX", 1), ("WAIT", self._wait_replicas, _WAIT_MS)]
        # redis-py's own packing checks each argument in Python, at five times the cost.
        packed = b"".join(map(hiredis.pack_command, commands))
        await self._connection.send_packed_command(packed, check_health=False)
        replies = [await self._read(len(request.commands)) for request in requests]
        if barrier:
            confirmed = await self._read(2)
            if not isinstance(confirmed, int) or confirmed < self._wait_replicas:
                return [
                    Unconfirmed(f"fewer than {self._wait_replicas} replicas confirmed the write")
                    if request.barrier and not isinstance(reply, Exception)
                    else reply
                    for request, reply in zip(requests, replies, strict=True)
                ]
        return replies

    async def _read(self, count: int) -> Any:
        for _ in range(count):
            try:
                reply = await self._connection.read_response()
            except ResponseError as error:
                reply = error
        return reply
