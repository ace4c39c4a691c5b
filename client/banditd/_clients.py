"""The two clients. Each call is written once, as a coroutine of AsyncClient, and Client runs it."""

import builtins  # for annotations in a class whose method `list` hides the type
import inspect
import os
import time
from collections.abc import (
    AsyncGenerator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import aclosing
from typing import Any, ClassVar, Concatenate, ParamSpec, Self, TypeVar, Unpack, cast

import grpc
from google.protobuf.message import Message

from banditd import _arguments, _protobuf
from banditd._arguments import Options
from banditd._audits import Audit
from banditd._calls import finish, tracked_reports
from banditd._decisions import (
    Context,
    Counters,
    Decision,
    EventId,
    Receipt,
    Selection,
    TrackedReport,
    Unit,
)
from banditd._errors import BanditError, Conflict, invalid
from banditd._events import Change, LogEvent
from banditd._experiments import Arm, ChangeableSettings, Duration, Experiment, Settings
from banditd._outbox import FLUSH_TIMEOUT
from banditd._protobuf import decode
from banditd._serving import Serving
from banditd._tracing import traced
from banditd.v1 import banditd_pb2 as pb

P = ParamSpec("P")
T = TypeVar("T")

_PAGE_SIZE = 1000
_DEFAULT_CONFIDENCE = 0.95
_MAX_REQUEST_BYTES = 4 * 1024 * 1024
_MAX_UNITS_LOOKED_UP = 10_000


class BaseClient:
    """What both clients share: arguments, the calls that never wait, and the calls' helpers."""

    _is_async: ClassVar[bool]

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
            timeout: The default deadline in seconds on the request path, retries included.
            management_timeout: The default deadline for every other call.
            buffer_size: How many rewards and tracks may wait to be sent. Any more are dropped.
            actor: Who makes the changes, for the experiments' history.
            sticky_cache: For how long a unit's repeat selections are answered from memory, as
                seconds, a timedelta or text such as "30s"; at most a day. A pause or any other
                change made elsewhere reaches that unit up to that much later; this client's own
                take effect at once. Hits do not extend the time, and only decisions whose reason is
                POLICY, UNIFORM or STICKY are kept. Off by default.
        """
        self._options = Options(
            _arguments.parse_targets(target),
            token,
            credentials,
            _arguments.timeout("timeout", timeout),
            _arguments.timeout("management_timeout", management_timeout),
            buffer_size,
            None if actor is None else _arguments.name("actor", actor),
            _arguments.duration("sticky_cache", 0 if sticky_cache is None else sticky_cache),
        )
        self._processes: dict[int, Serving] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.target!r})"

    @property
    def target(self) -> str:
        """The service's address, as another client takes it. Replicas have commas between them."""
        return ",".join(self._options.targets)

    @property
    def counters(self) -> Counters:
        """Fallbacks, retries and buffered rewards so far, in this process."""
        return self._serving().counters()

    @traced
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
        if item := _arguments.decision_reward(decision, reward, experiment, metric, event_id):
            self._serving().outbox.add_reward(item)

    @traced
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
        item = _arguments.unit_reward(experiment, unit, reward, metric, event_id)
        self._serving().outbox.add_reward(item)

    @traced
    def track_later(
        self, unit: Unit, event: str, value: float = 1, *, event_id: EventId | None = None
    ) -> None:
        """Like `track`, but returns at once. See `report_later`."""
        self._serving().outbox.add_reward(_arguments.track(unit, event, value, event_id))

    def _serving(self) -> Serving:
        """A forked child starts afresh. It keeps its parent's state, as freeing that is unsafe."""
        pid = os.getpid()
        return self._processes.get(pid) or self._processes.setdefault(
            pid, Serving(self._options, is_async=self._is_async)
        )

    def _seconds(self, timeout: float | None) -> float:
        """The timeout of a management call."""
        if timeout is None:
            return self._options.management_timeout
        return _arguments.timeout("timeout", timeout)

    async def _call(self, request: Message, timeout: float | None) -> Any:
        # gRPC's own refusal of a large message would read as an overload.
        if request.ByteSize() > _MAX_REQUEST_BYTES:
            raise invalid("The request is over 4 MiB. Use fewer arms or shorter payloads.")
        method = type(request).__name__.removesuffix("Request")
        deadline = time.monotonic() + self._seconds(timeout)
        return await self._serving().caller.call(method, request, deadline)

    async def _change(self, name: str, request: Message, timeout: float | None) -> Experiment:
        try:
            return decode(Experiment, (await self._call(request, timeout)).experiment)
        finally:  # a call that fails may yet count
            self._uncache(name)

    def _uncache(self, experiment: str | None) -> None:
        if cache := self._serving().cache:
            cache.forget(experiment)

    async def _pages(self, request: Any, timeout: float | None) -> list[Any]:
        deadline, pages = time.monotonic() + self._seconds(timeout), []
        while True:
            pages.append(page := await self._call(request, deadline - time.monotonic()))
            if not page.next_page_token:
                return pages
            request.page_token = page.next_page_token

    async def _stream_log(
        self, name: str, after: str | None, timeout: float | None
    ) -> AsyncGenerator[pb.LogColumns, None]:
        cursor = "" if after is None else _arguments.text("after", after)
        request = pb.ExportLogRequest(name=_name(name), after=cursor, in_columns=True)
        stream = self._serving().caller.stream("ExportLog", request, self._seconds(timeout))
        async with aclosing(stream) as pages:
            async for page in pages:
                if page.events:
                    message = "The service is of an earlier release than this client; upgrade it."
                    raise Conflict(message, "WRONG_STATE", "FAILED_PRECONDITION")
                yield page.columns


class AsyncClient(BaseClient):
    """A client of banditd for asyncio. It merges the calls of concurrent tasks into batches.

    It may be made before there is an event loop, and used on several.
    """

    _is_async = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @traced
    async def select(
        self,
        experiment: str,
        *,
        unit: Unit | None = None,
        fallback: str | Arm | None = None,
        force_arm: str | None = None,
        request_id: str | None = None,
        exclude_arms: Iterable[str] | None = None,
        context: Context | None = None,
        lookup_only: bool = False,
        timeout: float | None = None,
    ) -> Decision:
        """Chooses an arm.

        Args:
            experiment: The experiment's name.
            unit: Who the decision is for, such as a user's id. A unit keeps its arm. An empty
                one is an error.
            fallback: The arm to return if the service gives none. With it, only InvalidArgument
                is raised, and the answer comes at once while the service is known to be down.
                Pass an Arm to give it a payload.
            force_arm: Returns this arm without counting a pull, for previews.
            request_id: For retries of your own: a repeat within a minute gets the first answer.
            exclude_arms: Arms that this request cannot show, such as those out of stock.
            context: Who is asking, such as {"device": "phone"}, for an experiment with
                `segment_by`. Values count as text: 2.0 as "2", and True as "true". Any type but
                text, a number, a UUID, a boolean or None is refused, in whichever attribute.
            lookup_only: Makes no decision: a unit that has none gets the control, as NOT_ENROLLED.
            timeout: Seconds, in place of the client's.
        """
        item = _arguments.selection(
            experiment, unit, fallback, force_arm, request_id, exclude_arms, context, lookup_only
        )
        return await self._serving().select(item, fallback, timeout)

    @traced
    async def report(
        self,
        decision: Decision | str,
        reward: float,
        *,
        experiment: str | None = None,
        metric: str | None = None,
        event_id: EventId | None = None,
        timeout: float | None = None,
    ) -> Receipt:
        """Credits a decision with its reward or a metric. Does nothing for a fallback.

        `decision` is a Decision or its `id`. `experiment` is needed only with a bare id that some
        other program had from the gRPC API. The first report counts, unless the experiment or the
        metric sums them: then each `event_id`, such as an order number, counts once.
        """
        item = _arguments.decision_reward(decision, reward, experiment, metric, event_id)
        return await self._serving().report(item, timeout) if item else _arguments.IGNORED

    @traced
    async def report_unit(
        self,
        experiment: str,
        unit: Unit,
        reward: float,
        *,
        metric: str | None = None,
        event_id: EventId | None = None,
        timeout: float | None = None,
    ) -> Receipt:
        """Credits the unit's latest counted decision, even if it has since seen a fallback."""
        item = _arguments.unit_reward(experiment, unit, reward, metric, event_id)
        receipt: Receipt = await self._serving().report(item, timeout)
        return receipt

    @traced
    async def track(
        self,
        unit: Unit,
        event: str,
        value: float = 1,
        *,
        event_id: EventId | None = None,
        timeout: float | None = None,
    ) -> builtins.list[TrackedReport]:
        """Reports an event to every reward and metric that names it, where the unit has a decision.

        Each `event_id`, such as an order number, counts once. After Unavailable some experiments
        may have taken it, so call again only with the same id.
        """
        item = _arguments.track(unit, event, value, event_id)
        return tracked_reports(await self._serving().report(item, timeout))

    async def link(
        self,
        unit: Unit,
        *,
        alias: Unit,
        experiments: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> int:
        """Makes two ids one person, such as an account and its cookie. It is safe to repeat.

        Returns how many experiments have the link: those given, or all that are not concluded.
        While the service is known to be down, it raises Unavailable at once.
        """
        return await self._serving().link(_protobuf.encode_link(unit, alias, experiments), timeout)

    async def cancel(
        self,
        decision: Decision | str | None = None,
        *,
        experiment: str | None = None,
        unit: Unit | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> bool:
        """Takes back a decision that nobody saw, or that went to a bot: it stops being a pull.

        Give a Decision or its `id`, or else the `experiment` with a `unit` or with the `request_id`
        of a selection. Returns whether the decision now is cancelled, which it is not once it has
        a report or its window has closed. Never cancel because of the outcome: that biases the
        result.
        """
        item = _arguments.cancel(decision, experiment, unit, request_id)
        return await self._serving().cancel(item, timeout) if item else False

    async def select_many(
        self, selections: Iterable[Selection | str], *, timeout: float | None = None
    ) -> builtins.list[Decision | BanditError]:
        """Makes many selections, in order. Each is a Selection or just an experiment's name.

        An item that fails has its error in its place. The items travel 200 at a time; `timeout`
        is for all of them, and without it each batch has the client's.
        """
        listed = _arguments.listed("selections", selections)
        asked = [_arguments.listed_selection(one) for one in listed]
        return await self._serving().select_many(asked, timeout)

    async def report_many(
        self,
        rewards: Iterable[tuple[Decision | str, float] | tuple[str, Unit, float]],
        *,
        metric: str | None = None,
        event_id: EventId | None = None,
        timeout: float | None = None,
    ) -> builtins.list[Receipt | BanditError]:
        """Reports many rewards, each as (decision, reward) or as (experiment, unit, reward).

        `metric` and `event_id` hold for all of them. Errors and `timeout` are as in `select_many`.
        """
        listed = _arguments.listed("rewards", rewards)
        slots = [_arguments.listed_reward(one, metric, event_id) for one in listed]
        return await self._serving().report_many(slots, timeout)

    async def flush(self, *, timeout: float = FLUSH_TIMEOUT) -> bool:
        """Waits for the rewards buffered so far. Returns False if some are still unsent.

        Call it at the end of a serverless invocation, after which no thread runs.
        It also tries once to send the cancels that the client has waiting.
        """
        serving, seconds = self._serving(), _arguments.timeout("timeout", timeout)
        return await serving.caller.run(lambda: serving.outbox.flush(seconds))

    async def close(self, *, timeout: float | None = None) -> None:
        """Flushes the buffer, drops what is left, and disconnects.

        It waits for `timeout`, or else until no reward has got through for 5 s.
        """
        serving, seconds = self._serving(), None if timeout is None else self._seconds(timeout)
        await serving.cancel_abandoned()
        await serving.caller.run(lambda: serving.close(seconds))

    async def create(
        self,
        name: str,
        arms: Iterable[str | Arm] | Mapping[str, str],
        *,
        timeout: float | None = None,
        **settings: Unpack[Settings],
    ) -> Experiment:
        """Creates an experiment. The same definition again succeeds, and undoes no later change.

        `arms` is names or Arms, or a mapping from name to payload. The settings are the fields of
        Experiment, such as `policy`, `reward_max`, `reward_window` and `uniform_share`. Durations
        are timedeltas, seconds or text such as "1h". What is left out or None takes its default in
        the proto file.
        """
        _refuse_unknown("create", settings, Settings)
        experiment = _protobuf.encode_experiment(name, {"arms": arms, **settings})
        return await self._change(name, pb.CreateExperimentRequest(experiment=experiment), timeout)

    async def get(self, name: str, *, timeout: float | None = None) -> Experiment:
        """Returns an experiment as it now stands."""
        response = await self._call(pb.GetExperimentRequest(name=_name(name)), timeout)
        return decode(Experiment, response.experiment)

    async def update(
        self,
        name: str,
        *,
        payloads: Mapping[str, str] | None = None,
        weights: Mapping[str, float] | None = None,
        etag: str | None = None,
        timeout: float | None = None,
        **settings: Unpack[ChangeableSettings],
    ) -> Experiment:
        """Changes the arms' payloads and weights and the settings that are passed, and no others.

        The settings are those that may change, such as `policy` and `uniform_share`. False
        switches `auto_conclude`, `half_life` or `log_retention` off. `metrics` adds those that are
        new, and changes one that is given as a whole Metric, not by name alone. With `etag`, raises
        Conflict if the experiment has changed since it had that etag.
        """
        _refuse_unknown("update", settings, ChangeableSettings)
        for field, given in ("payload", payloads), ("weight", weights):
            if not isinstance(given, Mapping | None):
                raise _arguments.wrong_type(f"{field}s", f"a mapping from arm to {field}", given)
        deadline = time.monotonic() + self._seconds(timeout)
        changes: dict[str, Any] = {"arms": payloads, "arms.weight": weights, **settings}
        if not (paths := [field for field, value in changes.items() if value is not None]):
            raise invalid("There is nothing to update. Give at least one setting to change.")
        if (metrics := changes.get("metrics")) is not None:
            changes["metrics"] = metrics = list(_arguments.listed("metrics", metrics))
        # Two cases read the experiment first, to keep what the caller left out. A metric given by
        # name alone would be reset to the defaults, which switches a guardrail off. And with both
        # payloads and weights in the mask, the service sets both for every arm that is listed.
        has_bare_name = any(isinstance(one, str) for one in metrics or ())
        reads = has_bare_name or None not in (payloads, weights)
        get, stored = pb.GetExperimentRequest(name=_name(name)), pb.Experiment()
        while True:
            if reads:
                stored = (await self._call(get, deadline - time.monotonic())).experiment
            experiment = _protobuf.encode_update(name, changes, stored)
            experiment.etag = _etag(etag) or stored.etag
            request = pb.UpdateExperimentRequest(experiment=experiment)
            request.update_mask.paths.extend(paths)
            try:
                return await self._change(name, request, deadline - time.monotonic())
            except Conflict as error:
                if etag or not reads or error.reason != "CONCURRENT_CHANGE":
                    raise

    async def add_arm(
        self, name: str, arm: str | Arm, *, etag: str | None = None, timeout: float | None = None
    ) -> Experiment:
        """Adds an arm, or brings a retired one back with its history. `etag` is as in `update`."""
        request = pb.AddArmRequest(
            name=_name(name), arm=_protobuf.encode_arm(arm), etag=_etag(etag)
        )
        return await self._change(name, request, timeout)

    async def retire_arm(
        self, name: str, arm: str, *, etag: str | None = None, timeout: float | None = None
    ) -> Experiment:
        """Stops serving an arm. Its history stays, and its pending rewards still count.

        `etag` is as in `update`.
        """
        request = pb.RetireArmRequest(name=_name(name), arm=_name(arm, "arm"), etag=_etag(etag))
        return await self._change(name, request, timeout)

    async def pause(self, name: str, *, timeout: float | None = None) -> Experiment:
        """The kill switch: everyone gets the control."""
        return await self._change(name, pb.PauseExperimentRequest(name=_name(name)), timeout)

    async def resume(
        self, name: str, *, reopen: bool = False, timeout: float | None = None
    ) -> Experiment:
        """Undoes a pause or, with `reopen`, a conclusion."""
        reopen = _arguments.flag("reopen", reopen)
        request = pb.ResumeExperimentRequest(name=_name(name), reopen=reopen)
        return await self._change(name, request, timeout)

    async def conclude(self, name: str, winner: str, *, timeout: float | None = None) -> Experiment:
        """Ends the learning: everyone gets the winner."""
        request = pb.ConcludeExperimentRequest(name=_name(name), winner=_name(winner, "winner"))
        return await self._change(name, request, timeout)

    async def delete(self, name: str, *, timeout: float | None = None) -> None:
        """Removes an experiment and all its state for good."""
        try:
            await self._call(pb.DeleteExperimentRequest(name=_name(name)), timeout)
        finally:
            self._uncache(name)

    async def forget(self, unit: Unit, *, timeout: float | None = None) -> builtins.list[str]:
        """Erases an id from every experiment, with the ids linked to it there. Returns those that
        held it.

        It flushes first, since a buffered reward would afterwards find no decision.
        """
        request = pb.ForgetUnitRequest(unit=_arguments.identifier("unit", unit))
        serving, seconds = self._serving(), self._seconds(timeout)
        deadline = time.monotonic() + seconds
        await serving.caller.run(lambda: serving.outbox.flush(min(FLUSH_TIMEOUT, seconds / 2)))
        try:
            return list((await self._call(request, deadline - time.monotonic())).experiments)
        finally:
            self._uncache(None)  # only the service knows every id of that person

    async def look_up(
        self, name: str, units: Iterable[Unit], *, timeout: float | None = None
    ) -> builtins.list[int]:
        """Returns the round of each unit's decision, or 0, for a join with the log.

        The units travel up to 10,000 at a time, and `timeout` is for each such call.
        """
        ids = [_arguments.identifier("A unit", one) for one in _arguments.listed("units", units)]
        longest = max((len(one.encode()) for one in ids), default=1)
        size = min(_MAX_UNITS_LOOKED_UP, _MAX_REQUEST_BYTES // 2 // longest)
        rounds: list[int] = []
        for start in range(0, len(ids) or 1, size):
            request = pb.LookUpUnitsRequest(name=_name(name), units=ids[start : start + size])
            rounds += (await self._call(request, timeout)).rounds
        return rounds

    async def audit(
        self,
        name: str,
        *,
        confidence: float | None = None,
        tolerance: float | None = None,
        true_means: Mapping[str, float] | None = None,
        include_timeline: bool = False,
        include_pending: bool = False,
        timeout: float | None = None,
    ) -> Audit:
        """Says which arm won, by how much, and what learning has cost. Read it at any time.

        Given neither a confidence nor a tolerance, it uses those of `auto_conclude`, if that is on.

        Args:
            name: The experiment's name.
            confidence: The chance that the intervals hold at all times. Default 0.95.
            tolerance: By how much a winner may be worse than the best arm. Default 0.
            true_means: For simulations: every arm's true mean. Gives `true_regret`.
            include_timeline: Whether to fill `timeline`.
            include_pending: For an early look: differences and lifts from the rewards so far.
            timeout: Seconds, in place of the client's.
        """
        if tolerance == 0 and confidence is None:  # on the wire, 0 alone is no tolerance at all
            confidence = _DEFAULT_CONFIDENCE
        request = pb.AuditRegretRequest(
            name=_name(name),
            confidence=None if confidence is None else _arguments.number("confidence", confidence),
            tolerance=0 if tolerance is None else _arguments.number("tolerance", tolerance),
            true_means=None if true_means is None else _protobuf.encode_means(true_means),
            include_timeline=_arguments.flag("include_timeline", include_timeline),
            include_pending=_arguments.flag("include_pending", include_pending),
        )
        return decode(Audit, await self._call(request, timeout))

    async def export(
        self, name: str, *, after: str | None = None, timeout: float | None = None
    ) -> AsyncGenerator[LogEvent, None]:
        """Yields the retained log in constant memory: a Checkpoint, the events, the Totals.

        To resume, pass the last event's `cursor` as `after`. `timeout` bounds each wait for the
        service, not the whole export.
        """
        async with aclosing(self._stream_log(name, after, timeout)) as pages:
            async for page in pages:
                for event in _protobuf.decode_events(name, page):
                    yield event

    async def changes(self, name: str, *, timeout: float | None = None) -> builtins.list[Change]:
        """Returns the last 1,000 changes, oldest first: who made each, when, and what it did."""
        pages = await self._pages(pb.ListChangesRequest(name=_name(name)), timeout)
        return [decode(Change, one) for page in pages for one in page.changes]

    async def list(self, *, timeout: float | None = None) -> builtins.list[Experiment]:
        """Returns every experiment, by name and without its arms."""
        pages = await self._pages(pb.ListExperimentsRequest(page_size=_PAGE_SIZE), timeout)
        return [decode(Experiment, one) for page in pages for one in page.experiments]


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    """A method of AsyncClient as one of Client, for which its coroutine never suspends."""

    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self, *args, **kwargs))

    # Not `functools.wraps`: unittest.mock follows `__wrapped__`, and would mock a coroutine.
    call.__name__, call.__qualname__ = method.__name__, f"Client.{method.__name__}"
    call.__doc__, vars(call)["__signature__"] = method.__doc__, inspect.signature(method)
    return call


class Client(BaseClient):
    """A client of banditd. Make one and share it: it is safe across threads and forks.

    It merges the selections and rewards of concurrent threads into batches. AsyncClient has the
    same calls, and their documentation.
    """

    _is_async = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    select = _blocking(AsyncClient.select)
    report = _blocking(AsyncClient.report)
    report_unit = _blocking(AsyncClient.report_unit)
    track = _blocking(AsyncClient.track)
    link = _blocking(AsyncClient.link)
    cancel = _blocking(AsyncClient.cancel)
    select_many = _blocking(AsyncClient.select_many)
    report_many = _blocking(AsyncClient.report_many)
    flush = _blocking(AsyncClient.flush)
    close = _blocking(AsyncClient.close)
    create = _blocking(AsyncClient.create)
    get = _blocking(AsyncClient.get)
    update = _blocking(AsyncClient.update)
    add_arm = _blocking(AsyncClient.add_arm)
    retire_arm = _blocking(AsyncClient.retire_arm)
    pause = _blocking(AsyncClient.pause)
    resume = _blocking(AsyncClient.resume)
    conclude = _blocking(AsyncClient.conclude)
    delete = _blocking(AsyncClient.delete)
    forget = _blocking(AsyncClient.forget)
    look_up = _blocking(AsyncClient.look_up)
    audit = _blocking(AsyncClient.audit)
    changes = _blocking(AsyncClient.changes)
    list = _blocking(AsyncClient.list)

    def export(
        self, name: str, *, after: str | None = None, timeout: float | None = None
    ) -> Generator[LogEvent, None, None]:
        """Yields the retained log in constant memory. See `AsyncClient.export`."""
        return _iterate(AsyncClient.export(cast(Any, self), name, after=after, timeout=timeout))

    def _log_pages(self, name: str, after: str | None = None) -> Iterator[pb.LogColumns]:
        """For `banditd export` and `verify`, which read the columns themselves, for speed."""
        return _iterate(self._stream_log(name, after, None))


def _iterate(values: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while (value := finish(anext(values, None))) is not None:
            yield value
    finally:
        finish(values.aclose())


def _name(name: str, field: str = "name") -> str:
    return _arguments.name(field, name)


def _etag(etag: str | None) -> str:
    return "" if etag is None else _name(etag, "etag")


def _refuse_unknown(method: str, settings: Mapping[str, object], known: Any) -> None:
    for name in settings:
        if name not in known.__optional_keys__:
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}")
