"""The asyncio client."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Self, Unpack

from banditd._audits import Audit
from banditd._base_client import BaseClient
from banditd._core import FLUSH_TIMEOUT, AsyncioTransport
from banditd._decisions import Context, Decision, EventId, Receipt, Selection, Unit
from banditd._errors import BanditError
from banditd._events import Change, LogEvent
from banditd._experiments import Arm, ChangeableSettings, Experiment, Settings
from banditd._messages import items


class AsyncClient(BaseClient):
    """The same as Client, with await. It merges the calls of concurrent tasks into batches.

    It may be made before there is an event loop, and used on several.
    """

    _transport = AsyncioTransport

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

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
        timeout: float | None = None,
    ) -> Decision:
        """Chooses an arm. See `Client.select`."""
        return await self._serving.select(
            experiment, unit, fallback, force_arm, request_id, exclude_arms, context, timeout
        )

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

        See `Client.report`.
        """
        return await self._serving.report(
            items.decision_reward(decision, reward, experiment, metric, event_id), timeout
        )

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
        item = items.unit_reward(experiment, unit, reward, metric, event_id)
        return await self._serving.report(item, timeout)

    async def cancel(
        self,
        decision: Decision | str | None = None,
        *,
        experiment: str | None = None,
        unit: Unit | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> bool:
        """Takes back a decision that nobody saw, or that went to a bot. See `Client.cancel`."""
        item = items.cancel(decision, experiment, unit, request_id)
        return await self._serving.cancel(item, timeout)

    async def select_many(
        self, selections: Iterable[Selection | str], *, timeout: float | None = None
    ) -> list[Decision | BanditError]:
        """Makes many selections, in order. Each is a Selection or just an experiment's name.

        See `Client.select_many`.
        """
        return await self._serving.select_many(selections, timeout)

    async def report_many(
        self,
        rewards: Iterable[tuple[Decision | str, float] | tuple[str, Unit, float]],
        *,
        metric: str | None = None,
        event_id: EventId | None = None,
        timeout: float | None = None,
    ) -> list[Receipt | BanditError]:
        """Reports many rewards, each as (decision, reward) or as (experiment, unit, reward).

        See `Client.report_many`.
        """
        return await self._serving.report_many(rewards, metric, event_id, timeout)

    async def flush(self, *, timeout: float = FLUSH_TIMEOUT) -> bool:
        """Waits for the rewards buffered so far. Returns False if some are still unsent."""
        return await self._serving.flush(timeout)

    async def close(self, *, timeout: float = FLUSH_TIMEOUT) -> None:
        """Flushes the buffer, drops what is left after `timeout`, and disconnects."""
        await self._serving.close(timeout)

    async def create(
        self,
        name: str,
        arms: Iterable[str | Arm] | Mapping[str, str],
        *,
        timeout: float | None = None,
        **settings: Unpack[Settings],
    ) -> Experiment:
        """Creates an experiment. The same definition again succeeds, and undoes no later change.

        See `Client.create`.
        """
        return await self._management.create(name, arms, settings, timeout)

    async def get(self, name: str, *, timeout: float | None = None) -> Experiment:
        """Returns an experiment as it now stands."""
        return await self._management.get(name, timeout)

    async def update(
        self,
        name: str,
        *,
        payloads: Mapping[str, str] | None = None,
        etag: str | None = None,
        timeout: float | None = None,
        **settings: Unpack[ChangeableSettings],
    ) -> Experiment:
        """Changes the payloads and settings that are passed, and no others.

        See `Client.update`.
        """
        return await self._management.update(name, payloads, settings, etag, timeout)

    async def add_arm(
        self, name: str, arm: str | Arm, *, etag: str | None = None, timeout: float | None = None
    ) -> Experiment:
        """Adds an arm, or brings a retired one back with its history. `etag` is as in `update`."""
        return await self._management.add_arm(name, arm, etag, timeout)

    async def retire_arm(
        self, name: str, arm: str, *, etag: str | None = None, timeout: float | None = None
    ) -> Experiment:
        """Stops serving an arm. Its history stays, and its pending rewards still count.

        `etag` is as in `update`.
        """
        return await self._management.retire_arm(name, arm, etag, timeout)

    async def pause(self, name: str, *, timeout: float | None = None) -> Experiment:
        """The kill switch: everyone gets the control."""
        return await self._management.pause(name, timeout)

    async def resume(
        self, name: str, *, reopen: bool = False, timeout: float | None = None
    ) -> Experiment:
        """Undoes a pause or, with `reopen`, a conclusion."""
        return await self._management.resume(name, reopen, timeout)

    async def conclude(self, name: str, winner: str, *, timeout: float | None = None) -> Experiment:
        """Ends the learning: everyone gets the winner."""
        return await self._management.conclude(name, winner, timeout)

    async def delete(self, name: str, *, timeout: float | None = None) -> None:
        """Removes an experiment and all its state for good."""
        await self._management.delete(name, timeout)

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

        See `Client.audit`.
        """
        return await self._management.audit(
            name, confidence, tolerance, true_means, include_timeline, include_pending, timeout
        )

    async def export(
        self, name: str, *, after: str | None = None, timeout: float | None = None
    ) -> AsyncGenerator[LogEvent, None]:
        """Yields the retained log in constant memory: a Checkpoint, the events, the Totals.

        See `Client.export`.
        """
        async with aclosing(self._management.export(name, after, timeout)) as events:
            async for event in events:
                yield event

    async def changes(self, name: str, *, timeout: float | None = None) -> list[Change]:
        """Returns the last 1,000 changes, oldest first: who made each, when, and what it did."""
        return await self._management.changes(name, timeout)

    async def list(self, *, timeout: float | None = None) -> list[Experiment]:
        """Returns every experiment, by name and without its arms."""
        return await self._management.list(timeout)
