"""What the two clients share: their settings, their state and the calls that never wait."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, ClassVar

import grpc

from banditd import _checks, _items
from banditd._breaker import Breaker
from banditd._buffer import RewardBuffer
from banditd._channels import Channels
from banditd._decisions import Decision, Unit
from banditd._items import Item
from banditd._link import Link
from banditd._merger import Merger
from banditd._replicas import Replicas
from banditd._settings import Settings, parse_targets
from banditd._tally import Counters, Tally
from banditd._transport import BlockingTransport, Transport


class ProcessState:
    """All that changes in a client. Locks, threads and connections do not survive a fork."""

    def __init__(self, settings: Settings, transport: Callable[[Channels], Transport]) -> None:
        self.tally = Tally()
        self.breaker = Breaker()
        self.channels = Channels(settings)
        self.replicas = Replicas(settings, self.channels)
        self.link = Link(transport(self.channels), self.replicas, self.tally)
        background = Link(BlockingTransport(self.channels), self.replicas, self.tally)
        self.buffer = RewardBuffer(background, settings.buffer_size, self.tally)
        self.mergers: dict[asyncio.AbstractEventLoop, Merger] = {}

    def close(self, timeout: float) -> None:
        self.buffer.close(timeout)
        self.channels.close()


class Core(ABC):
    _transport: ClassVar[type[Transport]]

    def __init__(
        self,
        target: str | Iterable[str] = "localhost:50051",
        *,
        token: str | Callable[[], str] | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float = 0.25,
        management_timeout: float = 30.0,
        buffer_size: int = 10_000,
    ) -> None:
        """Makes a client. It connects at its first call.

        Args:
            target: HOST:PORT, or several replicas as a list or with commas between them.
            token: A bearer token, or a quick function that gives the current one for each call.
            credentials: For TLS, from `grpc.ssl_channel_credentials`.
            timeout: The default deadline in seconds for selections and rewards, retries included.
            management_timeout: The default deadline for every other call.
            buffer_size: How many rewards `report_later` holds before it drops new ones.
        """
        self._settings = Settings(
            parse_targets(target),
            token,
            credentials,
            _checks.timeout("timeout", timeout),
            _checks.timeout("management_timeout", management_timeout),
            buffer_size,
        )
        self._states: dict[int, ProcessState] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({','.join(self._settings.targets)!r})"

    @property
    def counters(self) -> Counters:
        """Fallbacks, retries and buffered rewards so far, in this process."""
        return self._state().tally.snapshot()

    def report_later(
        self, decision: Decision | str, reward: float, *, experiment: str | None = None
    ) -> None:
        """Like `report`, but returns at once and sends the reward in the background.

        The reward is retried through an outage. If it has to be dropped, that is counted and
        logged.
        """
        if item := _items.decision_reward(decision, reward, experiment):
            self._state().buffer.add(item)

    def report_unit_later(self, experiment: str, unit: Unit, reward: float) -> None:
        """Like `report_unit`, but returns at once. See `report_later`."""
        self._state().buffer.add(_items.unit_reward(experiment, unit, reward))

    def _state(self) -> ProcessState:
        """A forked child starts afresh. It keeps its parent's state, as freeing that is unsafe."""
        pid = os.getpid()
        return self._states.get(pid) or self._states.setdefault(
            pid, ProcessState(self._settings, self._transport)
        )

    @abstractmethod
    def _send(self, state: ProcessState, item: Item, deadline: float) -> Awaitable[Any]:
        """Sends one selection or reward. Gives its result, or returns its error."""
