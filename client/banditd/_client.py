"""The blocking client."""

from collections.abc import Generator, Iterable, Mapping
from typing import Self, Unpack

from banditd._audits import Audit
from banditd._base_client import BaseClient
from banditd._core import FLUSH_TIMEOUT, BlockingTransport, finish
from banditd._decisions import Context, Decision, EventId, Receipt, Selection, Unit
from banditd._errors import BanditError
from banditd._events import Change, LogEvent
from banditd._experiments import Arm, ChangeableSettings, Experiment, Settings
from banditd._messages import items
from banditd.v1 import banditd_pb2 as pb


class Client(BaseClient):
    """A client of banditd. Make one and share it: it is safe across threads and forks.

    It merges the selections and rewards of concurrent threads into batches.
    """

    _transport = BlockingTransport

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def select(
        self,
        experiment: str,
        *,
        unit: Unit | None = None,
        fallback: str | Arm | None = None,
        force_arm: str | None = None,
        request_id: str | None = None,
        exclude_arms: Iterable[str] | None = None,
        context: Context | None = None,
        timeout: float | None = None,
    ) -> Decision:
        """Chooses an arm.

        Args:
            experiment: The experiment's name.
            unit: Who the decision is for, such as a user's id. A unit keeps its arm.
            fallback: The arm to return if the service gives none. With it, only InvalidArgument
                is raised, and the answer comes at once while the service is known to be down.
            force_arm: Returns this arm without counting a pull, for previews.
            request_id: For retries of your own: a repeat within a minute gets the first answer.
            exclude_arms: Arms that this request cannot show, such as those out of stock.
            context: Who is asking, such as {"device": "phone"}, for an experiment with
                `segment_by`. Values count as text: 2.0 as "2", and True as "true".
            timeout: Seconds, in place of the client's.
        """
        return finish(
            self._serving.select(
                experiment, unit, fallback, force_arm, request_id, exclude_arms, context, timeout
            )
        )

    def report(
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
        return finish(
            self._serving.report(
                items.decision_reward(decision, reward, experiment, metric, event_id), timeout
            )
        )

    def report_unit(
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
        item = items.unit_reward(experiment, unit, reward, metric, event_id)
        return finish(self._serving.report(item, timeout))

    def cancel(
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
        item = items.cancel(decision, experiment, unit, request_id)
        return finish(self._serving.cancel(item, timeout))

    def select_many(
        self, selections: Iterable[Selection | str], *, timeout: float | None = None
    ) -> list[Decision | BanditError]:
        """Makes many selections, in order. Each is a Selection or just an experiment's name.

        An item that fails has its error in its place. The items travel 200 at a time; `timeout`
        is for all of them, and without it each batch has the client's.
        """
        return finish(self._serving.select_many(selections, timeout))

    def report_many(
        self,
        rewards: Iterable[tuple[Decision | str, float] | tuple[str, Unit, float]],
        *,
        metric: str | None = None,
        event_id: EventId | None = None,
        timeout: float | None = None,
    ) -> list[Receipt | BanditError]:
        """Reports many rewards, each as (decision, reward) or as (experiment, unit, reward).

        `metric` and `event_id` hold for all of them. Errors and `timeout` are as in `select_many`.
        """
        return finish(self._serving.report_many(rewards, metric, event_id, timeout))

    def flush(self, *, timeout: float = FLUSH_TIMEOUT) -> bool:
        """Waits for the rewards buffered so far. Returns False if some are still unsent.

        Call it at the end of a forked job or a serverless invocation, after which no thread runs.
        It also tries once to send the cancels that the client has waiting.
        """
        return finish(self._serving.flush(timeout))

    def close(self, *, timeout: float = FLUSH_TIMEOUT) -> None:
        """Flushes the buffer, drops what is left after `timeout`, and disconnects."""
        finish(self._serving.close(timeout))

    def create(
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
        return finish(self._management.create(name, arms, settings, timeout))

    def get(self, name: str, *, timeout: float | None = None) -> Experiment:
        """Returns an experiment as it now stands."""
        return finish(self._management.get(name, timeout))

    def update(
        self,
        name: str,
        *,
        payloads: Mapping[str, str] | None = None,
        etag: str | None = None,
        timeout: float | None = None,
        **settings: Unpack[ChangeableSettings],
    ) -> Experiment:
        """Changes the payloads and settings that are passed, and no others.

        The settings are those that may change, such as `policy` and `uniform_share`. False
        switches `auto_conclude` or `half_life` off, and `metrics` adds those that are new. With
        `etag`, raises Conflict if the experiment has changed since it had that etag.
        """
        return finish(self._management.update(name, payloads, settings, etag, timeout))

    def add_arm(
        self, name: str, arm: str | Arm, *, etag: str | None = None, timeout: float | None = None
    ) -> Experiment:
        """Adds an arm, or brings a retired one back with its history. `etag` is as in `update`."""
        return finish(self._management.add_arm(name, arm, etag, timeout))

    def retire_arm(
        self, name: str, arm: str, *, etag: str | None = None, timeout: float | None = None
    ) -> Experiment:
        """Stops serving an arm. Its history stays, and its pending rewards still count.

        `etag` is as in `update`.
        """
        return finish(self._management.retire_arm(name, arm, etag, timeout))

    def pause(self, name: str, *, timeout: float | None = None) -> Experiment:
        """The kill switch: everyone gets the control."""
        return finish(self._management.pause(name, timeout))

    def resume(
        self, name: str, *, reopen: bool = False, timeout: float | None = None
    ) -> Experiment:
        """Undoes a pause or, with `reopen`, a conclusion."""
        return finish(self._management.resume(name, reopen, timeout))

    def conclude(self, name: str, winner: str, *, timeout: float | None = None) -> Experiment:
        """Ends the learning: everyone gets the winner."""
        return finish(self._management.conclude(name, winner, timeout))

    def delete(self, name: str, *, timeout: float | None = None) -> None:
        """Removes an experiment and all its state for good."""
        finish(self._management.delete(name, timeout))

    def audit(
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
        return finish(
            self._management.audit(
                name, confidence, tolerance, true_means, include_timeline, include_pending, timeout
            )
        )

    def export(
        self, name: str, *, after: str | None = None, timeout: float | None = None
    ) -> Generator[LogEvent, None, None]:
        """Yields the retained log in constant memory: a Checkpoint, the events, the Totals.

        To resume, pass the last event's `cursor` as `after`. `timeout` bounds each wait for the
        service, not the whole export.
        """
        events = self._management.export(name, after, timeout)
        try:
            while event := finish(anext(events, None)):
                yield event
        finally:
            finish(events.aclose())

    def _log_pages(
        self, request: pb.ExportLogRequest
    ) -> Generator[pb.ExportLogResponse, None, None]:
        """For `banditd export` and `verify`, which have no time to make an object of each event."""
        pages = self._management.log_pages(request, None)
        try:
            while page := finish(anext(pages, None)):
                yield page
        finally:
            finish(pages.aclose())

    def changes(self, name: str, *, timeout: float | None = None) -> list[Change]:
        """Returns the last 1,000 changes, oldest first: who made each, when, and what it did."""
        return finish(self._management.changes(name, timeout))

    def list(self, *, timeout: float | None = None) -> list[Experiment]:
        """Returns every experiment, by name and without its arms."""
        return finish(self._management.list(timeout))
