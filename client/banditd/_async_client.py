"""The asyncio client."""

import asyncio
from collections.abc import Awaitable
from typing import Any, Self

from banditd import _management, _serving
from banditd._core import Core, ProcessState
from banditd._items import Item
from banditd._merger import Merger
from banditd._transport import AsyncioTransport

# When more experiments than this are in trouble the cause is common to them, and a batch for each
# would add to it.
_MAX_LANES = 16
_SHARED_LANE = "~"


class AsyncClient(Core):
    """The same as Client, with await. It merges concurrent selections and rewards into batches.

    It may be made before there is an event loop, and used on several.
    """

    _transport = AsyncioTransport

    select = _serving.select
    report = _serving.report
    report_unit = _serving.report_unit
    select_many = _serving.select_many
    report_many = _serving.report_many
    flush = _serving.flush
    close = _serving.close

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

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _send(self, state: ProcessState, item: Item, deadline: float) -> Awaitable[Any]:
        loop = asyncio.get_running_loop()
        merger = state.mergers.get(loop)
        if merger is None:
            for old in state.mergers.copy():
                if old.is_closed():
                    state.mergers.pop(old, None)
            merger = state.mergers[loop] = Merger(state.link)
        # A batch is as slow as its slowest item, so an experiment in trouble travels alone.
        troubled, lane = state.breaker.troubled, ""
        if item["experiment"] in troubled:
            lane = item["experiment"] if len(troubled) <= _MAX_LANES else _SHARED_LANE
        return merger.submit(item, deadline, lane)
