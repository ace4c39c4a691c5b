"""Sending the outbox's messages to the operator's webhook, as Standard Webhooks describes.

Its address is a secret, so it is never logged.
"""

import asyncio
import base64
import hmac
import json
import logging
import re
import time
from contextlib import suppress

from aiohttp import ClientError, ClientSession, ClientTimeout

from banditd_service.app.config import Webhook
from banditd_service.app.health import Health
from banditd_service.domain.errors import BanditError
from banditd_service.domain.limits import MAX_MESSAGE_AGE_MS
from banditd_service.store.damage import log_once_a_minute
from banditd_service.store.outbox import Message, Outbox, Unsent

_POLL_SECONDS = 1.0
_AT_ONCE = 8  # each of another experiment
_PATIENCE_SECONDS, _LEASE_MS = 30, 40_000
# A message that fails waits for a share of its age, within these bounds.
_SHARE_OF_AGE, _SOONEST_MS, _LATEST_MS = 0.25, 1000, 300_000
# Mattermost takes `type` for the kind of post, and refuses any but its own and "custom_…".
_MATTERMOST = re.compile(r".*/hooks/[a-z0-9]{26}/?")


class Sender:
    def __init__(self, webhook: Webhook, outbox: Outbox, health: Health) -> None:
        self._webhook, self._outbox, self._health = webhook, outbox, health
        self._quiet_until = 0.0  # a chat's Retry-After is for all of its messages

    async def run(self) -> None:
        """A replica that is stopping starts no message, which it might leave half sent."""
        session = ClientSession(timeout=ClientTimeout(_PATIENCE_SECONDS), trust_env=True)
        sending: set[asyncio.Task[None]] = set()
        async with session, asyncio.TaskGroup() as tasks:
            while not self._health.is_stopping:
                room = (_AT_ONCE - len(sending)) * (time.monotonic() >= self._quiet_until)
                with suppress(BanditError):  # the health check reports an outage
                    for unsent in await self._outbox.claim(room, _LEASE_MS):
                        sending.add(tasks.create_task(self._deliver(session, unsent)))
                if sending:
                    _, sending = await asyncio.wait(
                        sending, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED
                    )
                else:
                    await asyncio.sleep(_POLL_SECONDS)

    async def _deliver(self, session: ClientSession, unsent: Unsent) -> None:
        if is_done := unsent.age_ms > MAX_MESSAGE_AGE_MS:
            log_once_a_minute(f"dropped a message on {unsent.experiment}, unsent after a day")
        else:
            is_done = await self._post(session, unsent.message)
        while True:  # retry until Redis is back, since otherwise the message is sent twice
            with suppress(BanditError):
                if is_done:
                    return await self._outbox.remove(unsent)
                asked_ms = 1000 * (self._quiet_until - time.monotonic())
                delay_ms = max(_SHARE_OF_AGE * unsent.age_ms, _SOONEST_MS, asked_ms)
                return await self._outbox.postpone(unsent, int(min(delay_ms, _LATEST_MS)))
            await asyncio.sleep(_POLL_SECONDS)

    async def _post(self, session: ClientSession, message: Message) -> bool:
        """Says whether it was taken."""
        url, body, wait = self._webhook.url, message.body, ""
        if _MATTERMOST.fullmatch(url):
            fields = json.loads(body)
            body = json.dumps(fields | {"type": f"custom_{fields['type']}"})
        headers = self._headers(message.id, body)
        try:
            async with session.post(url, data=body, headers=headers, allow_redirects=False) as got:
                if 200 <= got.status < 300:
                    return True
                problem, wait = f"status {got.status}", got.headers.get("Retry-After", "")
        except TimeoutError:
            problem = f"no answer in {_PATIENCE_SECONDS} s"
        except (ClientError, ValueError) as error:
            problem = getattr(error, "strerror", None) or type(error).__name__
        log_once_a_minute(f"the webhook failed ({problem}); retrying for a day", logging.WARNING)
        if re.fullmatch("[0-9]{1,9}", wait):
            self._quiet_until = time.monotonic() + min(int(wait), _LATEST_MS / 1000)
        return False

    def _headers(self, id_: str, body: str) -> dict[str, str]:
        now = str(int(time.time()))
        headers = {"Content-Type": "application/json", "webhook-id": id_, "webhook-timestamp": now}
        if key := self._webhook.key:
            digest = hmac.digest(key, f"{id_}.{now}.{body}".encode(), "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
        return headers
