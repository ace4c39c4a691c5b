"""What the two clients have in common: their arguments, and the calls that never wait."""

from collections.abc import Callable, Iterable
from typing import ClassVar

import grpc

from banditd._core import Core, Management, Options, Serving, Transport, parse_targets
from banditd._decisions import Counters, Decision, EventId, Unit
from banditd._experiments import Duration
from banditd._messages import checks, items


class BaseClient:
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
        actor: str | None = None,
        sticky_cache: Duration | None = None,
    ) -> None:
        """Makes a client. It connects at its first call.

        Args:
            target: HOST:PORT, or several replicas as a list or with commas between them.
            token: A bearer token, or a quick function that gives the current one for each call.
            credentials: For TLS, from `grpc.ssl_channel_credentials`.
            timeout: The default deadline in seconds for selections and rewards, retries included.
            management_timeout: The default deadline for every other call.
            buffer_size: How many rewards `report_later` holds before it drops new ones.
            actor: Who makes the changes, for the experiments' history.
            sticky_cache: For how long a unit's repeat selections are answered from memory, as
                seconds, a timedelta or text such as "30s"; at most a day. A pause or any other
                change made elsewhere reaches that unit up to that much later. Off by default.
        """
        options = Options(
            parse_targets(target),
            token,
            credentials,
            checks.timeout("timeout", timeout),
            checks.timeout("management_timeout", management_timeout),
            buffer_size,
            None if actor is None else checks.name("actor", actor),
            checks.duration("sticky_cache", 0 if sticky_cache is None else sticky_cache),
        )
        self._core = Core(options, self._transport)
        self._serving, self._management = Serving(self._core), Management(self._core)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({','.join(self._core.options.targets)!r})"

    @property
    def counters(self) -> Counters:
        """Fallbacks, retries and buffered rewards so far, in this process."""
        return self._core.state().counting.snapshot()

    def report_later(
        self,
        decision: Decision | str,
        reward: float,
        *,
        experiment: str | None = None,
        metric: str | None = None,
        event_id: EventId | None = None,
    ) -> None:
        """Like `report`, but returns at once and sends the reward in the background.

        The reward is retried through an outage. If it has to be dropped, that is counted and
        logged.
        """
        item = items.decision_reward(decision, reward, experiment, metric, event_id)
        self._serving.report_later(item)

    def report_unit_later(
        self,
        experiment: str,
        unit: Unit,
        reward: float,
        *,
        metric: str | None = None,
        event_id: EventId | None = None,
    ) -> None:
        """Like `report_unit`, but returns at once. See `report_later`."""
        self._serving.report_later(items.unit_reward(experiment, unit, reward, metric, event_id))
