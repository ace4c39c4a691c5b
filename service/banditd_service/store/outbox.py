"""The messages that wait for the webhook, which all replicas share. See lua/outbox.lua."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from banditd_service.domain.errors import ConcurrentChange
from banditd_service.domain.limits import MAX_MESSAGE_AGE_MS
from banditd_service.store.lua import script
from banditd_service.store.registry import Registry
from banditd_service.store.scripts import Scripts


class Message(NamedTuple):
    id: str  # without spaces
    body: str


class Unsent(NamedTuple):
    experiment: str
    message: Message
    age_ms: int
    as_stored: str


class Outbox:
    def __init__(self, scripts: Scripts) -> None:
        self._scripts = scripts

    async def told(self, name: str) -> tuple[int, str]:
        """Since when there is a webhook, or 0; and what has been told, if anything."""
        since_ms, text = await self._run("told", name)
        return since_ms, text

    async def tell(self, name: str, before: str, after: str, messages: Sequence[Message]) -> None:
        if await self._run("tell", name, before, after, *map(" ".join, messages)) != [1]:
            raise ConcurrentChange(f"another replica is telling of {name}")

    async def claim(self, count: int, lease_ms: int) -> list[Unsent]:
        """From the first claim until a day after the last, every replica's upkeep adds messages."""
        is_new, now_ms, claimed = await self._run("claim", count, lease_ms, MAX_MESSAGE_AGE_MS)
        if is_new:  # those that sleep may have news, or get some by time alone
            await Registry(self._scripts).wake_all()
        return [_unsent(each, now_ms) for each in claimed]

    async def remove(self, unsent: Unsent) -> None:
        await self._run("release", unsent.experiment, unsent.as_stored)

    async def postpone(self, unsent: Unsent, delay_ms: int) -> None:
        await self._run("release", unsent.experiment, unsent.as_stored, delay_ms)

    async def _run(self, action: str, *args: str | int) -> Any:
        keys = self._scripts.key_space.outbox
        return await self._scripts.run(script("outbox"), keys, (action, *args))


def _unsent(stored: str, now_ms: int) -> Unsent:
    name, _, time_ms, id_, body = stored.split(maxsplit=4)
    return Unsent(name, Message(id_, body), now_ms - int(time_ms), stored)
