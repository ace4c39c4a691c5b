"""The asyncio client."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any, Self

from banditd import _checks, _errors, _management, _serving
from banditd._buffer import FLUSH_TIMEOUT
from banditd._core import Core, ProcessState
from banditd._items import Item
from banditd._link import Link
from banditd._merger import Merger
from banditd._transport import AsyncioTransport


class AsyncClient(Core):
    """The same as Client, with await. It merges concurrent selections and rewards into batches.

    It may be made before there is an event loop, and used on several.
    """

    select = _serving.select
    report = _serving.report
    report_unit = _serving.report_unit
    select_many = _serving.select_many
    report_many = _serving.report_many

    create = _management.create
    get = _management.get
    list = _management.list_all
    update = _management.update
    add_arm = _management.add_arm
    retire_arm = _management.retire_arm
    pause = _management.pause
    resume = _management.resume
    conclude = _management.conclude
    delete = _management.delete
    audit = _management.audit
    export = _management.export

    async def flush(self, *, timeout: float = FLUSH_TIMEOUT) -> bool:
        """Waits for the rewards buffered so far. Returns False if some are still unsent."""
        return await asyncio.to_thread(
            self._state().buffer.flush, _checks.timeout("timeout", timeout)
        )

    async def close(self, *, timeout: float = FLUSH_TIMEOUT) -> None:
        """Flushes the buffer, drops what is left after `timeout`, and disconnects."""
        state = self._state()
        try:
            await asyncio.to_thread(state.buffer.close, _checks.timeout("timeout", timeout))
        finally:
            if closing := self._disconnect().get(asyncio.get_running_loop()):
                await asyncio.wrap_future(closing)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _disconnect(self) -> dict[asyncio.AbstractEventLoop, Future[None]]:
        """Has each running event loop close its own connections."""
        state = self._state()
        with state.lock:
            self._closed = True
            mergers, state.mergers = state.mergers, {}
        return {
            loop: asyncio.run_coroutine_threadsafe(merger.close(), loop)
            for loop, merger in mergers.items()
            if loop.is_running()
        }

    def _merger(self, state: ProcessState) -> Merger:
        loop = asyncio.get_running_loop()
        if merger := state.mergers.get(loop):
            return merger
        with state.lock:
            if self._closed:
                raise _errors.closed()
            merger = Merger(Link(self._settings, AsyncioTransport(self._settings), state.tally))
            alive = {old: kept for old, kept in state.mergers.items() if not old.is_closed()}
            state.mergers = alive | {loop: merger}
            return merger

    def _link(self, state: ProcessState) -> Link:
        return self._merger(state).link

    def _send(self, state: ProcessState, item: Item, deadline: float) -> Awaitable[Any]:
        if self._closed:
            return asyncio.sleep(0, _errors.closed())
        # A batch is as slow as its slowest item, so an experiment in trouble travels alone.
        experiment = item["experiment"]
        lane = experiment if experiment in state.breaker.troubled else ""
        return self._merger(state).submit(item, deadline, lane)
