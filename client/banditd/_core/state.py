"""A client's options and its state in each process."""

import asyncio
import os
import time

from banditd._core.batches.buffer import RewardBuffer
from banditd._core.batches.canceller import Canceller
from banditd._core.batches.task_merger import TaskMerger
from banditd._core.batches.thread_merger import ThreadMerger
from banditd._core.breaker import Breaker
from banditd._core.calls.replicas import Replicas
from banditd._core.calls.retries import Retrier
from banditd._core.calls.transport import BlockingTransport, Channels, Transport
from banditd._core.counting import Counting
from banditd._core.options import Options
from banditd._core.sticky_cache import StickyCache


class ProcessState:
    """All that changes in a client. Locks, threads and connections do not survive a fork."""

    def __init__(self, options: Options, transport: type[Transport]) -> None:
        self.counting = Counting()
        self.breaker = Breaker()
        self.channels = Channels(options)
        self.replicas = Replicas(options, self.channels)
        self.retrier = Retrier(transport(self.channels), self.replicas, self.counting)
        blocking = Retrier(BlockingTransport(self.channels), self.replicas, self.counting)
        self.buffer = RewardBuffer(blocking, options, self.counting)
        self.canceller = Canceller(blocking)
        self.thread_merger = ThreadMerger(blocking, self.canceller.add)
        seconds = options.sticky_cache.total_seconds()
        self.sticky_cache = StickyCache(seconds) if seconds else None
        self._patience = options.timeout
        self._task_mergers: dict[asyncio.AbstractEventLoop, TaskMerger] = {}

    def task_merger(self) -> TaskMerger:
        """That of the running event loop."""
        loop = asyncio.get_running_loop()
        merger = self._task_mergers.get(loop)
        if merger is None:
            for old in self._task_mergers.copy():
                if old.is_closed():
                    self._task_mergers.pop(old, None)
            merger = self._task_mergers[loop] = TaskMerger(self.retrier, self.canceller.add)
        return merger

    def flush(self, timeout: float) -> bool:
        """Says whether the rewards were sent. Cancels get the time that those leave."""
        end = time.monotonic() + timeout
        is_sent = self.buffer.flush(timeout)
        self.canceller.flush(end - time.monotonic(), self._patience)
        return is_sent

    def close(self, timeout: float) -> None:
        end = time.monotonic() + timeout
        self.buffer.close(timeout)
        self.canceller.flush(end - time.monotonic(), self._patience)
        self.channels.close()
        if self.sticky_cache:
            self.sticky_cache.forget()


class Core:
    def __init__(self, options: Options, transport: type[Transport]) -> None:
        self.options = options
        self.transport = transport
        self._states: dict[int, ProcessState] = {}

    def state(self) -> ProcessState:
        """A forked child starts afresh. It keeps its parent's state, as freeing that is unsafe."""
        pid = os.getpid()
        return self._states.get(pid) or self._states.setdefault(
            pid, ProcessState(self.options, self.transport)
        )
