"""Callers that wait for an experiment's turn share a script call, and each keeps its answers."""

import asyncio

import pytest

from banditd_service.store.serving.turns import Job, Turns


class Script:
    """Answers so many jobs in each call with their memos, once the test lets it."""

    def __init__(self):
        self.calls, self.reach, self.failure = [], None, None
        self.open, self._turns = asyncio.Event(), Turns()

    async def _send(self, jobs):
        self.calls.append("".join(job.memo for job in jobs))
        await self.open.wait()
        if self.failure and len(self.calls) == 2:
            raise self.failure
        return [job.memo for job in jobs[: self.reach]]

    async def start(self, *callers, items=1):
        """Each letter is a job."""
        lists = ([Job("select", memo, "", ["-"] * items) for memo in each] for each in callers)
        tasks = [asyncio.create_task(self._turns.run(jobs, self._send)) for jobs in lists]
        await asyncio.sleep(0)
        return tasks

    async def finish(self, tasks):
        self.open.set()
        answers = await asyncio.gather(*tasks, return_exceptions=True)
        return ["".join(each) if isinstance(each, list) else type(each) for each in answers]


@pytest.fixture
def script():
    return Script()


async def test_those_who_wait_go_together_in_order_while_there_is_room(script):
    tasks = await script.start("a", "bc", "d", "e", "f", items=50)
    assert await script.finish(tasks) == ["a", "bc", "d", "e", "f"]
    assert script.calls == ["a", "bcde", "f"]


async def test_those_whom_the_script_did_not_reach_go_first_in_the_next_call(script):
    script.reach = 2
    assert await script.finish(await script.start(*"ab", "cd", *"ef")) == list("abcef")
    assert script.calls == ["a", "bcdef", "ef"]


async def test_a_caller_who_leaves_is_not_sent_and_strands_nobody(script):
    tasks = await script.start(*"abc")
    tasks[0].cancel()
    tasks[1].cancel()
    await asyncio.sleep(0)
    assert await script.finish(tasks) == [asyncio.CancelledError] * 2 + ["c"]
    assert script.calls == ["a", "c"]


async def test_a_failure_reaches_those_who_shared_the_call_and_no_later_one(script):
    script.failure = OSError()
    assert await script.finish(await script.start(*"abcd", items=100)) == ["a", *[OSError] * 2, "d"]
    assert await script.finish(await script.start("e")) == ["e"]
