"""One gRPC call, blocking or with asyncio. Only the client's own errors come out of here.

Everything above this module is written once, as coroutines. Those of the blocking transport never
suspend, so `finish` runs any coroutine built on it to its end without an event loop.

The asyncio transport waits on ordinary channels too. `grpc.aio` keeps one polling thread for the
whole process, which a forked child lacks, and ties each channel to one event loop.
"""

import asyncio
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import grpc

from banditd import _errors
from banditd._core.calls.forks import fork_lock
from banditd._core.calls.greenlets import cooperate_with_gevent
from banditd._core.calls.proxies import proxy_options
from banditd._core.options import Options
from banditd.v1 import banditd_pb2 as pb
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


class Channels:
    """One for each target."""

    def __init__(self, options: Options) -> None:
        self.closed = False
        self._pid = os.getpid()
        self._options = options
        self._channels: dict[str, grpc.Channel] = {}
        self._methods: dict[str, dict[str, Any]] = {}
        cooperate_with_gevent()
        for target in options.targets:
            settings = _OPTIONS + proxy_options(target)
            if options.credentials is None:
                channel = grpc.insecure_channel(target, settings)
            else:
                channel = grpc.secure_channel(target, options.credentials, settings)
            self._channels[target] = channel
            stubs = BanditServiceStub(channel), ExperimentServiceStub(channel)
            self._methods[target] = vars(stubs[0]) | vars(stubs[1])

    def call(self, target: str, method: str, request: object, timeout: float, **flags: bool) -> Any:
        """Makes a unary call and waits for its response."""
        if os.getpid() != self._pid:
            # Under gevent a thread is a greenlet, and outlives a fork. Its work is the parent's.
            threading.Event().wait()
        send, metadata = self._methods[target][method], self._options.metadata()
        fork_lock.enter()
        try:
            return send(request, metadata=metadata, timeout=timeout, **flags)
        except (grpc.RpcError, ValueError):
            with self.translated(target):  # only now, since entering it takes microseconds
                raise
        finally:
            fork_lock.leave()

    def await_connection(self, target: str, seconds: float) -> None:
        """Sleeps, but no longer than until the target answers.

        Older gRPC gets on with connecting only while a call waits, and ordinary calls to a target
        that was lost do not: they fail at once.
        """
        end = time.monotonic() + seconds
        try:
            self.call(target, "Batch", pb.BatchRequest(), seconds, wait_for_ready=True)
        except _errors.BanditError:
            time.sleep(max(end - time.monotonic(), 0))

    def start(self, target: str, method: str, request: object, timeout: float) -> Any:
        """Starts a unary call, and returns gRPC's future of it."""
        start, metadata = self._methods[target][method].future, self._options.metadata()
        fork_lock.enter()
        try:
            with self.translated(target):
                call = start(request, metadata=metadata, timeout=timeout)
        except BaseException:
            fork_lock.leave()
            raise
        call.add_done_callback(lambda _: fork_lock.leave())
        return call

    def open(self, target: str, method: str, request: object) -> Any:
        """Starts a stream, and returns gRPC's iterator of it."""
        with self.translated(target):
            return self._methods[target][method](request, metadata=self._options.metadata())

    @contextmanager
    def translated(self, target: str) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise _errors.closed() if self.closed else _errors.from_call(error, target) from None
        except ValueError:
            # How gRPC refuses a call on a closed channel.
            if self.closed:
                raise _errors.closed() from None
            raise

    def adopt(self, fresh: "Channels") -> None:
        """Takes over channels. gRPC closes those that they replace once their calls have ended."""
        self._channels |= fresh._channels
        self._methods |= fresh._methods
        if self.closed:
            fresh.close()

    def close(self) -> None:
        """Disconnects. Calls in flight fail."""
        self.closed = True
        for channel in list(self._channels.values()):
            channel.close()


def finish(awaitable: Awaitable[T]) -> T:
    """Runs a coroutine that is built on the blocking transport."""
    try:
        next(awaitable.__await__())
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise RuntimeError("a blocking call tried to suspend")


class Transport(ABC):
    def __init__(self, channels: Channels) -> None:
        self._channels = channels

    @abstractmethod
    async def call(self, target: str, method: str, request: object, timeout: float) -> Any:
        """Makes one unary call."""

    @abstractmethod
    async def run(self, blocking: Callable[[], T]) -> T:
        """Calls a function that may block."""

    @abstractmethod
    async def sleep(self, seconds: float, lost: str | None) -> None:
        """Waits between attempts. `lost` is the target, if the last could not reach it."""

    async def stream(
        self, target: str, method: str, request: object, timeout: float
    ) -> AsyncGenerator[Any, None]:
        """Yields a stream's messages. The timeout is for each, so a reader may take its time."""
        call = self._channels.open(target, method, request)

        def read() -> Any:
            began = time.monotonic()
            watchdog = threading.Timer(timeout, call.cancel)
            watchdog.start()
            try:
                with self._channels.translated(target):
                    return next(call, None)
            except _errors.BanditError:
                if time.monotonic() - began >= timeout:
                    raise _errors.too_slow(target) from None
                raise
            finally:
                watchdog.cancel()

        try:
            while (message := await self.run(read)) is not None:
                yield message
        finally:
            call.cancel()


class BlockingTransport(Transport):
    async def call(self, target: str, method: str, request: object, timeout: float) -> Any:
        return self._channels.call(target, method, request, timeout)

    async def run(self, blocking: Callable[[], T]) -> T:
        return blocking()

    async def sleep(self, seconds: float, lost: str | None) -> None:
        if lost:  # The probe does this too, but only where its thread runs.
            self._channels.await_connection(lost, seconds)
        else:
            time.sleep(seconds)


class AsyncioTransport(Transport):
    async def call(self, target: str, method: str, request: object, timeout: float) -> Any:
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake(_: object) -> None:
            # The loop may have been closed since its caller was cancelled.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(ended.set)

        call = self._channels.start(target, method, request, timeout)
        call.add_done_callback(wake)
        try:
            await ended.wait()
        finally:
            call.cancel()
        with self._channels.translated(target):
            return call.result()

    async def run(self, blocking: Callable[[], T]) -> T:
        return await asyncio.to_thread(blocking)

    async def sleep(self, seconds: float, lost: str | None) -> None:
        await asyncio.sleep(seconds)
