"""One gRPC call to one replica. Only the client's own errors come out of here.

asyncio waits on ordinary channels too. `grpc.aio` keeps one polling thread for the whole process,
which a forked child lacks, and ties each channel to one event loop.
"""

import asyncio
import math
import os
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import DecodeError, Message
from grpc.experimental import ChannelOptions

from banditd import _errors
from banditd._arguments import Options
from banditd._errors import BanditError, Unavailable
from banditd._gevent import cooperate_with_gevent
from banditd._tracing import channel_for
from banditd.v1 import banditd_pb2 as pb

_CHANNEL_OPTIONS = (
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
    # Or a thread of gRPC's would be busy with a stream between reads, and so during a fork.
    (ChannelOptions.SingleThreadedUnaryStream, 1),
    # An audit of 10,000 arms with long names passes the default of 4 MiB.
    ("grpc.max_receive_message_length", 64 * 1024 * 1024),
)
_METHODS = [
    method for service in pb.DESCRIPTOR.services_by_name.values() for method in service.methods
]
_PARSERS = {method.name: getattr(pb, method.output_type.name).FromString for method in _METHODS}
_SCHEME = re.compile(r"^(dns:(//[^/]*/)?(?!\d+$)|ipv[46]:)")

_RENEWAL_INTERVAL = 5.0  # the least time between two new channels
# A channel that fails after lying unused for this long, as in a suspension, is renewed at once.
_UNUSED = 0.2
_RETIRE_PAUSES = (0.05, 0.1, 2.0, 30.0)  # the last lets the channel's blocking calls end
# Longer than a probe or a batch of the outbox takes to time out.
_MAX_FORK_WAIT = 2.5
_MAX_CHANNEL_WAIT = 0.02  # how long the making of a channel waits for a fork
_FORK_POLL = 0.001

# gRPC survives a fork only while it is idle: a child that inherits another thread's place in the
# poller can abort. The client has threads of its own, so its user could not see to this. These two
# take no lock, which an interrupted caller might leave held.
_in_flight: dict[object, float] = {}  # each call's deadline
_forks: list[None] = []  # an entry for each that is under way


def _before_fork() -> None:
    _forks.append(None)
    end = time.monotonic() + _MAX_FORK_WAIT
    while _in_flight and time.monotonic() < end:
        time.sleep(_FORK_POLL)


def _start_afresh() -> None:
    _in_flight.clear()
    _forks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_forks.pop, after_in_child=_start_afresh
    )


def _yields_to_fork(deadline: float) -> bool:
    """Whether a call must wait for a fork. It need not if a call in flight ends later anyway."""
    return bool(_forks) and time.monotonic() < deadline > max(_in_flight.copy().values(), default=0)


def _register(call: object, deadline: float) -> None:
    """Counts a call as in flight, once no fork is in its way."""
    _in_flight[call] = 0.0  # first, so that a fork which begins from here on waits for it
    while _forks and _yields_to_fork(deadline):
        del _in_flight[call]
        time.sleep(_FORK_POLL)
        _in_flight[call] = 0.0
    if time.monotonic() >= deadline:
        raise _errors.too_slow()
    _in_flight[call] = deadline


class _Channel:
    """Its methods take and give bytes. gRPC would catch whatever a signal handler raised while it
    ran a serializer, and fail the call with it."""

    def __init__(self, target: str, credentials: grpc.ChannelCredentials | None) -> None:
        cooperate_with_gevent()
        settings = _CHANNEL_OPTIONS + proxy_options(target)
        try:
            # gRPC imports modules here. A child would wait for ever for one that was half imported.
            with suppress(BanditError):
                _register(self, time.monotonic() + _MAX_CHANNEL_WAIT)
            if credentials is None:
                channel = grpc.insecure_channel(target, settings)
            else:
                channel = grpc.secure_channel(target, credentials, settings)
        finally:
            _in_flight.pop(self, None)
        self.close = channel.close
        self.worked_at = math.inf
        self.is_broken = False
        self.waiters: set[Callable[[object], None]] = set()  # each wakes a task
        self.methods: dict[str, Any] = {}
        for method in _METHODS:
            own = channel_for(method.name, channel)
            make = own.unary_stream if method.server_streaming else own.unary_unary
            self.methods[method.name] = make(
                f"/{method.containing_service.full_name}/{method.name}"
            )

    def retire(self) -> None:
        """Winds down a channel on which gRPC was interrupted as it began a task's call.

        gRPC may have counted the call without starting the thread that serves all tasks. Then their
        calls never end, and closing or freeing the channel blocks for ever. So this has its own
        thread. It wakes the waiting tasks, which retry elsewhere, and then closes the channel.
        """
        for pause in _RETIRE_PAUSES:
            time.sleep(pause)
            for wake in self.waiters.copy():
                wake(None)
        self.close()


class Replica:
    """One of the client's targets."""

    def __init__(self, target: str, options: Options) -> None:
        self.closed = False
        self._target = target
        self._options = options
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._channel = _Channel(target, options.credentials)
        self._spare: _Channel | None = None
        self._renews_at = 0.0

    def call(self, method: str, request: Message, deadline: float, *, waits: bool = False) -> Any:
        """Makes a unary call. With `waits`, it waits for a connection instead of failing."""
        if os.getpid() != self._pid:
            # Under gevent a thread is a greenlet, and outlives a fork. Its work is the parent's.
            threading.Event().wait()
        data, metadata = request.SerializeToString(), self._options.metadata()
        channel, key, began = self._channel, object(), time.monotonic()
        try:
            _register(key, deadline)
            send = channel.methods[method]
            answer = send(data, deadline - time.monotonic(), metadata, None, waits or None)
            return self._parse(channel, began, method, answer)
        except BaseException:
            # Entered only on failure, since a context manager costs microseconds.
            with self._translated(channel, None if waits else began):
                raise
        finally:
            _in_flight.pop(key, None)

    async def call_async(self, method: str, request: Message, deadline: float) -> Any:
        while _yields_to_fork(deadline):
            await asyncio.sleep(_FORK_POLL)
        data, metadata = request.SerializeToString(), self._options.metadata()
        channel, loop, ended = self._channel, asyncio.get_running_loop(), asyncio.Event()
        began = time.monotonic()

        def wake(_: object) -> None:
            _in_flight.pop(ended, None)
            channel.waiters.discard(wake)
            # The loop may have been closed since its caller was cancelled.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(ended.set)

        with self._translated(channel, began):
            try:
                _register(ended, deadline)
                channel.waiters.add(wake)
                call = channel.methods[method].future(data, deadline - time.monotonic(), metadata)
                call.add_done_callback(wake)
            except BaseException as error:
                _in_flight.pop(ended, None)
                if not isinstance(error, BanditError) and not self.closed:
                    channel.is_broken = True
                    self._switch_channel(channel)
                    threading.Thread(None, channel.retire, "banditd-retire", daemon=True).start()
                raise
            # gRPC's own timeout may come only after the caller's next call, on the same channel.
            timer = loop.call_later(deadline - time.monotonic(), ended.set)
            try:
                await ended.wait()
            finally:
                timer.cancel()
                call.cancel()
            if call.cancelled() and channel.is_broken:
                raise Unavailable("The call was held up by one that a signal interrupted.")
            if call.cancelled():
                self._switch_after_failure(channel, began)
                raise _errors.too_slow(self._target)
            return self._parse(channel, began, method, call.result())

    def open(
        self, method: str, request: Message, timeout: float
    ) -> tuple[Callable[[], Any], Callable[[], object]]:
        """Starts a stream. Returns a function that waits for its next message, for `timeout` at
        most, and gives None at the end; and a function that cancels it."""
        data, metadata = request.SerializeToString(), self._options.metadata()
        channel, key = self._channel, object()
        try:
            with self._translated(channel, None):
                _register(key, time.monotonic() + timeout)
                call = channel.methods[method](data, None, metadata)
        finally:
            _in_flight.pop(key, None)

        def read() -> Any:
            began, watchdog = time.monotonic(), threading.Timer(timeout, call.cancel)
            watchdog.start()
            try:
                with self._translated(channel, began):
                    _register(key, began + timeout)
                    answer = next(call, None)
                    return None if answer is None else self._parse(channel, began, method, answer)
            except BanditError:
                if time.monotonic() - began < timeout:
                    raise
                self._switch_channel(channel)
                raise _errors.too_slow(self._target) from None
            finally:
                _in_flight.pop(key, None)
                watchdog.cancel()

        return read, call.cancel

    def await_connection(self, seconds: float) -> None:
        """Sleeps, but no longer than until the replica answers.

        Older gRPC gets on with connecting only while a call waits, and ordinary calls to a target
        that was lost do not: they fail at once.
        """
        end = time.monotonic() + seconds
        try:
            self.call("Batch", pb.BatchRequest(), end, waits=True)
        except BanditError:
            time.sleep(max(end - time.monotonic(), 0))

    def renew_after(self, lost_seconds: float) -> None:
        """If the process stood still, the network may have forgotten even a new connection."""
        if lost_seconds > _UNUSED:
            self._renews_at = 0.0
            self._switch_channel(self._channel)

    def close(self) -> None:
        """Disconnects. Calls in flight fail."""
        with self._lock:
            self.closed = True
        for channel in (self._channel, self._spare):
            if channel and not channel.is_broken:
                channel.close()

    def _parse(self, channel: _Channel, began: float, method: str, answer: bytes) -> Any:
        channel.worked_at = began  # not now, which may be after a suspension
        if channel is self._channel:
            self._spare = None  # gRPC disconnects it once its calls have ended
        return _PARSERS[method](answer)

    def _switch_after_failure(self, channel: _Channel, began: float) -> None:
        if began - channel.worked_at > _UNUSED and channel is self._channel:
            self._renews_at, channel.worked_at = 0.0, math.inf
        self._switch_channel(channel)

    def _switch_channel(self, failed: _Channel) -> None:
        """Has the next call go on another channel, and keeps this one until that has answered.

        A new channel looks the name up at once, where gRPC would back off for up to two minutes,
        and uses only the addresses that finish a handshake. So it also leaves out a hung address,
        or a connection that the network forgot during a suspension, long before keepalive would.
        """
        with self._lock:
            if self.closed or failed is not self._channel:
                return
            is_broken = failed.is_broken or (self._spare and self._spare.is_broken)
            if is_broken or time.monotonic() >= self._renews_at:
                self._spare = _Channel(self._target, self._options.credentials)
                self._renews_at = time.monotonic() + _RENEWAL_INTERVAL
            if spare := self._spare:
                self._channel, self._spare = spare, None if failed.is_broken else failed

    @contextmanager
    def _translated(self, channel: _Channel, began: float | None) -> Iterator[None]:
        """`began` is None for a call whose failure says nothing about the channel."""
        try:
            yield
        except grpc.RpcError as failure:
            error = _errors.closed() if self.closed else _errors.from_call(failure, self._target)
            if began is not None and _errors.blames_replica(error):
                self._switch_after_failure(channel, began)
            raise error from None
        except DecodeError:
            raise BanditError(f"{self._target} gave a malformed answer.", code="INTERNAL") from None
        except BaseException as error:
            if self.closed and isinstance(error, ValueError):  # how gRPC refuses the call then
                raise _errors.closed() from None
            _release_locks(error)
            raise


def _release_locks(interruption: BaseException) -> None:
    """Frees the locks that gRPC was left holding by an exception from a signal handler.

    gRPC guards each channel with a Condition, whose `__enter__` and `__exit__` are Python code and
    can be interrupted with the lock held. Every other thread would then wait for it for ever.
    """
    for frame, _ in traceback.walk_tb(interruption.__traceback__):
        if frame.f_code.co_name in ("__enter__", "__exit__"):
            if isinstance(guard := frame.f_locals.get("self"), threading.Condition):
                with suppress(RuntimeError):  # it was not held
                    guard.release()
            elif generator := getattr(guard, "gen", None):
                generator.close()  # a @contextmanager, in which gRPC holds a process-wide lock
            return


def proxy_options(target: str) -> tuple[tuple[str, int], ...]:
    """Channel options that take a target past the environment's HTTP proxy, if it should go so.

    Left alone, gRPC sends even loopback through `http_proxy`, and reads `no_proxy` only in lower
    case.
    """
    # gRPC's own variable takes the place of the general ones, and gRPC reads it itself.
    names = () if "no_grpc_proxy" in os.environ else ("no_proxy", "NO_PROXY")
    entries = ",".join(os.environ.get(name, "") for name in names).lower().replace(",", " ").split()
    direct = all(_is_direct(address, entries) for address in _SCHEME.sub("", target).split(","))
    return (("grpc.enable_http_proxy", 0),) if direct else ()


def _is_direct(address: str, entries: list[str]) -> bool:
    try:
        host = (urlsplit(f"//{address}").hostname or "").rstrip(".")
    except ValueError:  # gRPC says what is wrong with it
        return False
    with suppress(ValueError):
        if ip_address(host).is_loopback or ip_address(host).is_unspecified:
            return True
    return any(
        entry in ("*", address.lower()) or _covers(entry, host) for entry in ("localhost", *entries)
    )


def _covers(entry: str, host: str) -> bool:
    """An entry is an address, a network, or a name that stands for those under it too."""
    try:
        address = ip_address(host)
    except ValueError:
        return f".{host}".endswith("." + entry.lstrip("*.").rstrip("."))
    with suppress(ValueError):
        return address in ip_network(entry.strip("[]"), strict=False)
    return False
