"""Concurrent single calls share script calls, and each keeps its own answer."""

import asyncio

import pytest

from banditd_service.app.gathering import Gatherer


class Store:
    """Answers each item with its double, once the test lets it."""

    def __init__(self):
        self.lists, self.failure = [], None
        self.open = asyncio.Event()
        self.gatherer = Gatherer(self._serve)

    async def _serve(self, name, items):
        self.lists.append((name, list(items)))
        await self.open.wait()
        if self.failure and len(self.lists) > 1:
            raise self.failure
        return [2 * item for item in items]

    async def start(self, items, name="shop"):
        async def call(item):
            return await self.gatherer.submit(name, item)

        calls = [asyncio.create_task(call(item)) for item in items]
        await asyncio.sleep(0)
        return calls


@pytest.fixture
def store():
    return Store()


async def test_a_lone_call_is_sent_at_once_and_so_is_the_next(store):
    for item in (1, 2):
        store.open.clear()
        (call,) = await store.start([item])
        assert store.lists[-1] == ("shop", [item])
        store.open.set()
        assert await call == 2 * item


async def test_calls_that_come_meanwhile_go_together_in_order_a_hundred_at_most(store):
    calls = await store.start(range(251))
    store.open.set()
    assert await asyncio.gather(*calls) == [2 * item for item in range(251)]
    assert [len(items) for _, items in store.lists] == [1, 100, 100, 50]


async def test_one_experiment_does_not_wait_for_another(store):
    calls = await store.start([1, 2]) + await store.start([3], "other")
    assert store.lists == [("shop", [1]), ("other", [3])]
    store.open.set()
    assert await asyncio.gather(*calls) == [2, 4, 6]


async def test_a_cancelled_call_is_not_sent_and_holds_up_nobody(store):
    first, gone, last = await store.start([1, 2, 3])
    gone.cancel()
    first.cancel()
    store.open.set()
    assert await last == 6
    assert store.lists == [("shop", [1]), ("shop", [3])]


async def test_a_failure_reaches_each_call_of_its_list_and_no_later_one(store):
    store.failure = failure = RuntimeError("broken")
    calls = await store.start([1, 2, 3])
    store.open.set()
    assert await asyncio.gather(*calls, return_exceptions=True) == [2, failure, failure]
    store.failure = None
    assert await store.gatherer.submit("shop", 4) == 8


async def test_callers_who_are_expected_back_are_not_waited_for_for_ever(store):
    calls = await store.start(range(40))
    store.open.set()
    await asyncio.gather(*calls)
    assert await store.gatherer.submit("shop", 50) == 100
    assert store.lists[-1] == ("shop", [50])


async def test_calls_to_many_experiments_are_held_for_a_moment_and_none_is_left_behind(store):
    async def call(number):
        return await store.gatherer.submit(f"shop-{number}", number)

    calls = [asyncio.create_task(call(number)) for number in range(20)]
    await asyncio.sleep(0)
    assert len(store.lists) == 3
    calls += [asyncio.create_task(call(number)) for number in range(20, 40)]
    calls.pop(5).cancel()
    store.open.set()
    assert await asyncio.gather(*calls) == [2 * number for number in range(40) if number != 5]
    assert len(store.lists) == 39
