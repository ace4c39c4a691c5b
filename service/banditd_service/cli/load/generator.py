"""Sends selections and their rewards, and keeps a ledger of what was acknowledged."""

import asyncio
import random
import time
from array import array
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

import grpc

from banditd.v1 import banditd_pb2 as pb
from banditd_service.cli.load.callers import BatchCaller

_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}
_WORTH_RESENDING = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "RESOURCE_EXHAUSTED"}
_RESEND_SECONDS = 15  # well inside the minute for which a request id is remembered
_RESEND_PAUSE_SECONDS = 0.1
_STORED = (pb.OUTCOME_RECORDED, pb.OUTCOME_DUPLICATE)


@dataclass(frozen=True, slots=True)
class Plan:
    experiment: str
    means: Mapping[str, float]
    seconds: float
    batch_size: int
    rate: float | None  # decisions a second; None sends the next call when one returns
    reward_delay: float
    seed: int


@dataclass(slots=True)
class Ledger:
    pulls: Counter[str] = field(default_factory=Counter)
    observations: Counter[str] = field(default_factory=Counter)
    successes: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)  # failed tries, by status
    select_seconds: "array[float]" = field(default_factory=lambda: array("f"))
    reward_seconds: "array[float]" = field(default_factory=lambda: array("f"))
    seconds: float = 0.0


class Generator:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._chance = random.Random(plan.seed)
        self._selects = [pb.SelectArmRequest(experiment=plan.experiment)] * plan.batch_size
        self._numbers = count()
        self._owed: deque[tuple[float, pb.BatchRequest]] = deque()
        self._start = time.perf_counter()
        self._ledger = Ledger(seconds=plan.seconds)

    async def run(self, callers: Sequence[BatchCaller]) -> Ledger:
        await asyncio.gather(*map(self._work, callers))
        return self._ledger

    async def _work(self, caller: BatchCaller) -> None:
        plan, end = self._plan, self._start + self._plan.seconds
        while (now := time.perf_counter()) < end:
            number = next(self._numbers)
            # Latency counts from the intended start, so a server that falls behind cannot hide it.
            intended = self._start + number * plan.batch_size / plan.rate if plan.rate else now
            if intended >= end:
                break
            if intended > now:
                await asyncio.sleep(intended - now)
            await self._select(caller, number, min(intended, time.perf_counter()))
            while self._owed and self._owed[0][0] <= time.perf_counter():
                await self._reward(caller, self._owed.popleft()[1])
        while self._owed:
            due, batch = self._owed.popleft()
            await asyncio.sleep(due - time.perf_counter())
            await self._reward(caller, batch)

    async def _select(self, caller: BatchCaller, number: int, intended: float) -> None:
        plan, ledger = self._plan, self._ledger
        request = pb.BatchRequest(selects=self._selects, request_id=f"s{number}")
        answer = await self._send(caller, request)
        now = time.perf_counter()
        ledger.select_seconds.append(now - intended)
        ledger.seconds = max(ledger.seconds, now - self._start)
        rewards = pb.BatchRequest()
        for result in answer.selects:
            if arm := result.response.arm:
                ledger.pulls[arm] += 1
                rewards.rewards.add(
                    experiment=plan.experiment,
                    decision_id=result.response.decision_id,
                    reward=self._chance.random() < plan.means[arm],
                )
        if rewards.rewards:
            self._owed.append((now + plan.reward_delay, rewards))

    async def _reward(self, caller: BatchCaller, request: pb.BatchRequest) -> None:
        started, ledger = time.perf_counter(), self._ledger
        answer = await self._send(caller, request)
        ledger.reward_seconds.append(time.perf_counter() - started)
        if not answer.rewards and started > self._start + self._plan.seconds:
            self._owed.clear()  # the service is gone, and the test is to end
        for sent, result in zip(request.rewards, answer.rewards, strict=False):
            if result.response.outcome in _STORED:
                ledger.observations[result.response.arm] += 1
                ledger.successes[result.response.arm] += int(sent.reward)

    async def _send(self, caller: BatchCaller, request: pb.BatchRequest) -> pb.BatchResponse:
        """A call that failed may have taken effect, so it is sent again until that is known."""
        give_up, answer = time.perf_counter() + _RESEND_SECONDS, pb.BatchResponse()
        while True:
            try:
                answer = await caller.send(request)
                results: Sequence[pb.SelectResult | pb.RewardResult]
                results = answer.selects or answer.rewards
                codes = {_CODE_NAMES[r.error.code] for r in results if r.HasField("error")}
            except grpc.aio.AioRpcError as error:
                codes = {error.code().name}
            self._ledger.errors.update(codes)
            if not codes & _WORTH_RESENDING or time.perf_counter() > give_up:
                return answer
            await asyncio.sleep(_RESEND_PAUSE_SECONDS)
