"""gRPC channels, blocking and asyncio, behind one interface of coroutines.

Everything above this module is written once, as coroutines. Those of the blocking transport never
suspend, so `finish` runs any coroutine built on it to its end without an event loop.
"""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Coroutine
from typing import Any, TypeVar

import grpc

from banditd import _errors
from banditd._settings import Settings
from banditd.v1.banditd_pb2_grpc import BanditServiceStub, ExperimentServiceStub

T = TypeVar("T")

_OPTIONS = (
    # Use every address of a name, and look the name up again soon after losing one.
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
    # A restarted replica must be back in use within one deadline, as the next may stop at once.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 150),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 3000),
    # Drop a connection that has gone silent. The service allows a ping every 5 s.
    ("grpc.keepalive_time_ms", 6000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # The process-wide pool would hand a forked child its parent's connections.
    ("grpc.use_local_subchannel_pool", 1),
    # An audit of 10,000 arms with long names passes the default of 4 MiB.
    ("grpc.max_receive_message_length", 64 * 1024 * 1024),
)


def finish(awaitable: Awaitable[T]) -> T:
    """Runs a coroutine that is built on the blocking transport."""
    try:
        next(awaitable.__await__())
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise RuntimeError("a blocking call tried to suspend")


class Transport(ABC):
    """One channel for each target. It raises only the client's own errors."""

    def __init__(self, settings: Settings, api: Any) -> None:
        self.closed = False
        self._settings = settings
        self._channels: list[Any] = []
        self._methods: dict[str, dict[str, Any]] = {}
        for target in settings.targets:
            if settings.credentials is None:
                channel = api.insecure_channel(target, _OPTIONS)
            else:
                channel = api.secure_channel(target, settings.credentials, _OPTIONS)
            self._channels.append(channel)
            stubs = BanditServiceStub(channel), ExperimentServiceStub(channel)
            self._methods[target] = vars(stubs[0]) | vars(stubs[1])

    def _start(self, target: str, method: str, request: object, **options: object) -> Any:
        metadata = self._settings.metadata()
        try:
            return self._methods[target][method](request, metadata=metadata, **options)
        except (ValueError, grpc.aio.UsageError):
            if self.closed:
                raise _errors.closed() from None
            raise

    def _error(self, error: grpc.RpcError, target: str) -> _errors.BanditError:
        return _errors.closed() if self.closed else _errors.from_call(error, target)

    @abstractmethod
    async def call(self, target: str, method: str, request: object, **options: object) -> Any:
        """Makes one unary call, with gRPC's call options."""

    @abstractmethod
    def stream(
        self, target: str, method: str, request: object, timeout: float
    ) -> AsyncGenerator[Any, None]:
        """Yields a stream's messages. The timeout is for each, so a reader may take its time."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs a coroutine in the background."""

    @abstractmethod
    async def close(self) -> None: ...


class BlockingTransport(Transport):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, grpc)

    async def call(self, target: str, method: str, request: object, **options: object) -> Any:
        try:
            return self._start(target, method, request, **options)
        except grpc.RpcError as error:
            raise self._error(error, target) from None

    async def stream(
        self, target: str, method: str, request: object, timeout: float
    ) -> AsyncGenerator[Any, None]:
        call = self._start(target, method, request)
        try:
            while True:
                began = time.monotonic()
                watchdog = threading.Timer(timeout, call.cancel)
                watchdog.start()
                try:
                    message = next(call, None)
                except grpc.RpcError as error:
                    if time.monotonic() - began >= timeout:
                        raise _errors.too_slow(target) from None
                    raise self._error(error, target) from None
                finally:
                    watchdog.cancel()
                if message is None:
                    return
                yield message
        finally:
            call.cancel()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        threading.Thread(target=finish, args=(work,), name="banditd-probe", daemon=True).start()

    async def close(self) -> None:
        self.closed = True
        for channel in self._channels:
            channel.close()


class AsyncioTransport(Transport):
    """Belongs to the event loop on which it was made."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, grpc.aio)
        self._tasks: set[asyncio.Task[None]] = set()

    async def call(self, target: str, method: str, request: object, **options: object) -> Any:
        return await self._outcome(self._start(target, method, request, **options), target)

    async def stream(
        self, target: str, method: str, request: object, timeout: float
    ) -> AsyncGenerator[Any, None]:
        call = self._start(target, method, request)
        try:
            while True:
                try:
                    async with asyncio.timeout(timeout):
                        message = await self._outcome(call.read(), target)
                except TimeoutError:
                    raise _errors.too_slow(target) from None
                if message is grpc.aio.EOF:
                    return
                yield message
        finally:
            call.cancel()

    async def _outcome(self, call: Awaitable[Any], target: str) -> Any:
        try:
            return await call
        except grpc.RpcError as error:
            raise self._error(error, target) from None
        except asyncio.CancelledError:
            # Closing a channel cancels its calls, which must not look like a cancelled caller.
            task = asyncio.current_task()
            if self.closed and task and not task.cancelling():
                raise _errors.closed() from None
            raise

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        self.closed = True
        for channel in self._channels:
            await channel.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
