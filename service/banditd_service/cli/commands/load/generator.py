"""Sends selections and their rewards, and keeps count of what was acknowledged."""

import asyncio
import random
import time
from array import array
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import count
from typing import NamedTuple

import grpc

from banditd._errors import from_item
from banditd.v1 import banditd_pb2 as pb
from banditd_service.cli.commands.load.callers import Caller

_WORTH_RESENDING = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "RESOURCE_EXHAUSTED"}
_RESEND_SECONDS = 15  # well inside the minute for which a request id is remembered
_RESEND_PAUSE_SECONDS = 0.1
_VALUES = [f"value-{number}" for number in range(5)]  # of each attribute
_STORED = (pb.OUTCOME_RECORDED, pb.OUTCOME_DUPLICATE)


@dataclass(frozen=True, slots=True)
class Workload:
    experiment: str
    means: Mapping[str, float]
    seconds: float
    batch_size: int
    rate: float | None  # decisions a second; None sends the next call when one returns
    reward_delay: float
    seed: int
    units: int | None  # how many there are to draw from
    attributes: Sequence[str]


@dataclass(slots=True)
class Acknowledged:
    sticky: int = 0
    pulls: Counter[str] = field(default_factory=Counter)
    observations: Counter[str] = field(default_factory=Counter)
    successes: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)  # failed tries, by status
    select_seconds: "array[float]" = field(default_factory=lambda: array("f"))
    reward_seconds: "array[float]" = field(default_factory=lambda: array("f"))
    seconds: float = 0.0


class _Owed(NamedTuple):
    due: float
    request: pb.BatchRequest
    are_pulls: Sequence[bool]  # by report


class Generator:
    """Every answer gets a report, but only a pull's is counted. A unit that returns reports the
    same reward again, so the totals are the same whichever of its reports arrives first."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._chance = random.Random(workload.seed)
        self._blank = [pb.SelectArmRequest(experiment=workload.experiment)] * workload.batch_size
        self._numbers = count()
        self._owed: deque[_Owed] = deque()
        self._start = time.perf_counter()
        self._acknowledged = Acknowledged(seconds=workload.seconds)

    async def run(self, callers: Sequence[Caller]) -> Acknowledged:
        await asyncio.gather(*map(self._work, callers))
        return self._acknowledged

    async def _work(self, caller: Caller) -> None:
        workload, end = self._workload, self._start + self._workload.seconds
        while (now := time.perf_counter()) < end:
            number = next(self._numbers)
            # Latency counts from the intended start, so a server that falls behind cannot hide it.
            intended = (
                self._start + number * workload.batch_size / workload.rate if workload.rate else now
            )
            if intended >= end:
                break
            if intended > now:
                await asyncio.sleep(intended - now)
            await self._select(caller, number, min(intended, time.perf_counter()))
            while self._owed and self._owed[0].due <= time.perf_counter():
                await self._reward(caller, self._owed.popleft())
        while self._owed:
            owed = self._owed.popleft()
            await asyncio.sleep(owed.due - time.perf_counter())
            await self._reward(caller, owed)

    async def _select(self, caller: Caller, number: int, intended: float) -> None:
        workload, acknowledged = self._workload, self._acknowledged
        request = self._selections(number)
        answer = await self._send(caller, request)
        now = time.perf_counter()
        acknowledged.select_seconds.append(now - intended)
        acknowledged.seconds = max(acknowledged.seconds, now - self._start)
        rewards, are_pulls = pb.BatchRequest(), []
        for sent, result in zip(request.selects, answer.selects, strict=False):
            if not (arm := (decision := result.response).arm):
                continue
            are_pulls.append(is_pull := decision.reason != pb.REASON_STICKY)
            if is_pull:
                acknowledged.pulls[arm] += 1
            else:
                acknowledged.sticky += 1
            rewards.rewards.add(
                experiment=workload.experiment,
                decision_id=decision.decision_id,
                reward=self._luck(sent.unit) < workload.means[arm],
            )
        if are_pulls:
            self._owed.append(_Owed(now + workload.reward_delay, rewards, are_pulls))

    def _selections(self, number: int) -> pb.BatchRequest:
        request = pb.BatchRequest(selects=self._blank, request_id=f"s{number}")
        if units := self._workload.units:
            for select in request.selects:
                select.unit = f"unit-{self._chance.randrange(units)}"
        for attribute in self._workload.attributes:
            for select in request.selects:
                select.context[attribute] = self._chance.choice(_VALUES)
        return request

    def _luck(self, unit: str) -> float:
        """Uniform from 0 to 1, and for a unit the same at every visit."""
        if not unit:
            return self._chance.random()
        digest = blake2b(f"{self._workload.seed} {unit}".encode(), digest_size=6).digest()
        return int.from_bytes(digest) / 2**48

    async def _reward(self, caller: Caller, owed: _Owed) -> None:
        started, acknowledged = time.perf_counter(), self._acknowledged
        answer = await self._send(caller, owed.request)
        acknowledged.reward_seconds.append(time.perf_counter() - started)
        if not answer.rewards and started > self._start + self._workload.seconds:
            self._owed.clear()  # the service is gone, and the test is to end
        for sent, is_pull, result in zip(
            owed.request.rewards, owed.are_pulls, answer.rewards, strict=False
        ):
            if is_pull and result.response.outcome in _STORED:
                acknowledged.observations[result.response.arm] += 1
                acknowledged.successes[result.response.arm] += int(sent.reward)

    async def _send(self, caller: Caller, request: pb.BatchRequest) -> pb.BatchResponse:
        """A call that failed may have taken effect, so it is sent again until that is known."""
        give_up, answer = time.perf_counter() + _RESEND_SECONDS, pb.BatchResponse()
        while True:
            try:
                answer = await caller.send(request)
                results: Sequence[pb.SelectResult | pb.RewardResult]
                results = answer.selects or answer.rewards
                codes = {from_item(r.error).code for r in results if r.HasField("error")}
            except grpc.aio.AioRpcError as error:
                codes = {error.code().name}
            self._acknowledged.errors.update(codes)
            if not codes & _WORTH_RESENDING or time.perf_counter() > give_up:
                return answer
            await asyncio.sleep(_RESEND_PAUSE_SECONDS)
