"""Calls on a schedule that does not wait for answers, as many independent users make them."""

import json
import math
import random
import re
import resource
import select
import socket
import struct
import time
from collections import deque
from contextlib import ExitStack, closing
from itertools import takewhile
from typing import NamedTuple

from tests.support import frames

DEADLINE_SECONDS = 0.25
_LONGEST_SECONDS = 300
_HEAD = re.compile(rb"HTTP/1.1 (\d+).*?content-length: (\d+).*?\r\n\r\n", re.I | re.S)


class Offered(NamedTuple):
    calls: int  # that fell due
    sent: int  # of those, the ones that were written to a connection
    seconds: float
    latencies: list[float]  # of those answered in time, from when each was due

    @property
    def goodput(self):
        return len(self.latencies) / self.seconds


class _Caller:
    """One connection. As a gRPC client does, it queues the calls that the server has no room for,
    and cancels a call at its deadline."""

    def __init__(self, connection, method, request, is_answer):
        self.connection, self.fileno = connection, connection.fileno
        self._body, self._is_answer = frames.message(request), is_answer
        self._heads = [frames.headers(method, ms) for ms in range(int(DEADLINE_SECONDS * 1000) + 2)]
        self.queued = deque()
        self.started = 0
        self.sent = {}  # stream → when it was due, and what has come; oldest first

    def send(self, now):
        while self.sent and now > self.sent[oldest := next(iter(self.sent))][0] + DEADLINE_SECONDS:
            self.connection.cancel(oldest)
            del self.sent[oldest]
        while self.queued and len(self.sent) < self.connection.max_streams:
            if (left := (due := self.queued.popleft()) + DEADLINE_SECONDS - now) > 0:
                stream = self.connection.start(self._heads[math.ceil(left * 1000)], self._body)
                self.sent[stream] = due, bytearray()
                self.started += 1
        self.connection.flush()

    def receive(self):
        """The latency of each call that has now been answered in time."""
        arrived, now = self.connection.read(), time.perf_counter()
        for kind, flags, stream, payload in arrived:
            if stream not in self.sent:
                continue
            due, answer = self.sent[stream]
            if kind == frames.DATA:
                answer += payload
            elif kind == frames.RESET or flags & frames.END_STREAM:
                del self.sent[stream]
                if now - due <= DEADLINE_SECONDS and self._is_answer(bytes(answer[5:])):
                    yield now - due


def offer(address, method, request, rate, until, connections=16, is_answer=bool):
    """Poisson arrivals at `rate` a second, until `until(seconds so far)`.

    A call that fails brings no message. `is_answer` can ask more of one, given its bytes.
    """
    chance, calls, latencies = random.Random(1), 0, []
    with ExitStack() as stack:
        opened = [stack.enter_context(frames.Connection(address)) for _ in range(connections)]
        callers = [_Caller(each, method, request, is_answer) for each in opened]
        started = due = time.perf_counter()
        seconds = None
        while seconds is None or any(caller.sent or caller.queued for caller in callers):
            now = time.perf_counter()
            while seconds is None and due <= now:
                callers[calls % connections].queued.append(due)
                calls, due = calls + 1, due + chance.expovariate(rate)
            if seconds is None and (until(now - started) or now - started > _LONGEST_SECONDS):
                seconds = now - started
            for caller in callers:
                caller.send(now)
            time.sleep(0.001)  # which leaves most of this core to the service
            for caller in select.select(callers, [], [], 0)[0]:
                latencies += caller.receive()
    return Offered(calls, sum(caller.started for caller in callers), seconds, latencies)


class _Pool:
    """HTTP/1.1 connections, each with at most one call. As an HTTP client does, it closes the
    connection of a call that is past its deadline, and opens another."""

    _RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # or TIME_WAIT would use up the local ports

    def __init__(self, address, request, size):
        host, port = address.split(":")
        self._address, self._request = (host, int(port)), request
        self._epoll, self._sockets, self._connecting = select.epoll(), {}, set()
        self.idle = deque()
        self.calls = {}  # descriptor → when it was due, and what has come; oldest first
        deadline = time.perf_counter() + 30
        for _ in range(size):
            self._connect()
            while self._connecting:  # one by one, so as not to overflow the listener's backlog
                assert time.perf_counter() < deadline, "the service accepts no more connections"
                self.receive(1)

    def _connect(self):
        new = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        new.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, self._RESET_ON_CLOSE)
        new.connect_ex(self._address)
        self._sockets[new.fileno()] = new
        self._connecting.add(new.fileno())
        self._epoll.register(new, select.EPOLLOUT)

    def _replace(self, descriptor):
        if self.calls.pop(descriptor, None) is None:
            self.idle.remove(descriptor)
        self._sockets.pop(descriptor).close()
        self._connect()

    def send(self, due):
        descriptor = self.idle.pop()
        self.calls[descriptor] = due, b""
        try:
            self._sockets[descriptor].send(self._request)
        except ConnectionError:
            self._replace(descriptor)

    def give_up(self, now):
        overdue = takewhile(lambda each: now > self.calls[each][0] + DEADLINE_SECONDS, self.calls)
        for descriptor in list(overdue):
            self._replace(descriptor)

    def receive(self, wait=0):
        """The latency of each call that has now succeeded in time, in all of its items."""
        ready, latencies = self._epoll.poll(wait, len(self._sockets)), []
        for descriptor, _ in ready:
            if descriptor in self._connecting:
                self._connecting.remove(descriptor)
                self._epoll.modify(descriptor, select.EPOLLIN)
                self.idle.append(descriptor)
                continue
            try:
                arrived = self._sockets[descriptor].recv(4096)
            except ConnectionError:
                arrived = b""
            if not arrived or descriptor not in self.calls:
                self._replace(descriptor)
                continue
            due, answer = self.calls[descriptor]
            answer += arrived
            head = _HEAD.match(answer)
            if not head or len(answer) < head.end() + int(head[2]):
                self.calls[descriptor] = due, answer
                continue
            del self.calls[descriptor]
            self.idle.append(descriptor)
            latency = time.perf_counter() - due
            if head[1] == b"200" and b'"error"' not in answer and latency <= DEADLINE_SECONDS:
                latencies.append(latency)
        return latencies

    def close(self):
        for each in (self._epoll, *self._sockets.values()):
            each.close()


def offer_http(address, method, request, rate, seconds, connections=1500):
    """Poisson arrivals of a JSON request. One that finds every connection busy is lost: in a queue
    it would spend its deadline on this side, and the figure would say nothing of the service."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    body = json.dumps(request)
    text = (
        f"POST /banditd.v1.BanditService/{method} HTTP/1.1\r\nhost: {address}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
        f"connect-timeout-ms: {DEADLINE_SECONDS * 1000:.0f}\r\n\r\n{body}"
    )
    chance, calls, sent, latencies = random.Random(1), 0, 0, []
    with closing(_Pool(address, text.encode(), connections)) as pool:
        due = time.perf_counter()
        end = due + seconds
        while due < end or pool.calls:
            until = min(time.perf_counter(), end)
            while due < until:
                if pool.idle:
                    pool.send(due)
                    sent += 1
                calls, due = calls + 1, due + chance.expovariate(rate)
            time.sleep(0.001)  # which leaves the rest of this core to the service
            latencies += pool.receive()
            pool.give_up(time.perf_counter())
    return Offered(calls, sent, seconds, latencies)
