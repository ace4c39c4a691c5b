"""The blocking client."""

import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from banditd import _errors, _ids, _items, _management, _serving
from banditd._core import Core, ProcessState
from banditd._items import Item
from banditd._transport import BlockingTransport, finish
from banditd.v1 import banditd_pb2 as pb

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    call: Callable[Concatenate[Core, P], Awaitable[T]],
) -> Callable[Concatenate[Core, P], T]:
    @functools.wraps(call)
    def method(self: Core, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(call(self, *args, **kwargs))

    return method


def _blocking_generator(
    call: Callable[Concatenate[Core, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Core, P], Generator[T, None, None]]:
    @functools.wraps(call)
    def method(self: Core, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        values = call(self, *args, **kwargs)
        try:
            while True:
                yield finish(anext(values))
        except StopAsyncIteration:
            return
        finally:
            finish(values.aclose())

    return method


class Client(Core):
    """A client of banditd. Make one and share it: it is safe across threads and forks."""

    _transport = BlockingTransport

    select = _blocking(_serving.select)
    report = _blocking(_serving.report)
    report_unit = _blocking(_serving.report_unit)
    select_many = _blocking(_serving.select_many)
    report_many = _blocking(_serving.report_many)
    flush = _blocking(_serving.flush)
    close = _blocking(_serving.close)

    create = _blocking(_management.create)
    get = _blocking(_management.get)
    list = _blocking(_management.list_all)
    update = _blocking(_management.update)
    add_arm = _blocking(_management.add_arm)
    retire_arm = _blocking(_management.retire_arm)
    pause = _blocking(_management.pause)
    resume = _blocking(_management.resume)
    conclude = _blocking(_management.conclude)
    delete = _blocking(_management.delete)
    audit = _blocking(_management.audit)
    export = _blocking_generator(_management.export)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _send(self, state: ProcessState, item: Item, deadline: float) -> Any:
        try:
            if _items.is_reward(item):
                reward = pb.ReportRewardRequest(**item)
                return _items.receipt(item, await state.link.call("ReportReward", reward, deadline))
            selection = pb.SelectArmRequest(**item)
            if not (selection.unit or selection.request_id):
                selection.request_id = _ids.new_request_id()
            return _items.decision(item, await state.link.call("SelectArm", selection, deadline))
        except _errors.BanditError as error:
            return error
