"""BanditService: the request path."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from hashlib import blake2b
from typing import Any

from banditd.v1 import banditd_pb2 as pb
from banditd_service.app.service import Service
from banditd_service.domain import checks, limits
from banditd_service.domain.errors import BanditError, BatchTooLarge, ShuttingDown
from banditd_service.domain.traffic import (
    ANYONE,
    BatchId,
    Decision,
    Outcome,
    Receipt,
    Report,
    Select,
)
from banditd_service.rpc.enums import OUTCOMES, REASONS
from banditd_service.rpc.errors import CODES, ITEM_ERROR_BYTES, item_error

_DECISION_BYTES = 100  # all of a decision's answer but its arm's name and payload
_LARGEST_DECISION = limits.MAX_ARM_NAME_BYTES + limits.MAX_PAYLOAD_BYTES + _DECISION_BYTES
_ANSWER_BUDGET = limits.MAX_MESSAGE_BYTES - 16  # a stream wraps the answer


class BanditService:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._traffic = service.traffic
        self._metrics = service.metrics
        self._outcomes = {outcome: self._metrics.rewards.labels(outcome) for outcome in Outcome}

    async def select_arm(self, request: pb.SelectArmRequest) -> pb.SelectArmResponse:
        result: Any = await self._traffic.serve_one(request.experiment, _select(request))
        if isinstance(result, BanditError):
            raise result
        response = pb.SelectArmResponse()
        _write_decision(response, result)
        return response

    async def report_reward(self, request: pb.ReportRewardRequest) -> pb.ReportRewardResponse:
        result: Any = await self._traffic.serve_one(request.experiment, _report(request))
        if isinstance(result, BanditError):
            raise result
        self._outcomes[result.outcome].inc()
        response = pb.ReportRewardResponse()
        _write_receipt(response, result)
        return response

    async def batch(self, request: pb.BatchRequest) -> pb.BatchResponse:
        response = pb.BatchResponse()
        await self._serve_batch(request, response)
        return response

    async def stream(
        self, requests: AsyncIterator[pb.StreamRequest]
    ) -> AsyncIterator[pb.StreamResponse]:
        async for request in requests:
            if self._service.health.stopping:
                raise ShuttingDown("the replica is stopping; open the stream on another")
            response = pb.StreamResponse(batch=pb.BatchResponse())
            await self._serve_batch(request.batch, response.batch)
            yield response

    async def _serve_batch(self, request: pb.BatchRequest, response: pb.BatchResponse) -> None:
        size = len(request.rewards) + len(request.selects)
        if size > limits.MAX_BATCH_ITEMS:
            raise BatchTooLarge(
                f"the batch has {size:,} items; send at most {limits.MAX_BATCH_ITEMS:,} at once"
            )
        batch_id = _batch_id(request)
        with self._service.admission.holding(size):
            if size * _LARGEST_DECISION > _ANSWER_BUDGET:
                await self._check_answer_fits(request)
            self._metrics.batch_items.observe(size)

            items: dict[str, list[Report | Select]] = defaultdict(list)
            reward_owners, select_owners = [], []
            for reward in request.rewards:
                reward_owners.append(name := reward.experiment)
                items[name].append(_report(reward))
            for select in request.selects:
                select_owners.append(name := select.experiment)
                items[name].append(_select(select))
            served = await self._traffic.serve_many(items, batch_id)

        results = {name: iter(of_experiment) for name, of_experiment in served.items()}
        self._write_results(response, results, reward_owners, select_owners)

    def _write_results(
        self,
        response: pb.BatchResponse,
        results: dict[str, Iterator[Any]],
        reward_owners: list[str],
        select_owners: list[str],
    ) -> None:
        outcomes = dict.fromkeys(Outcome, 0)
        add_reward, add_select = response.rewards.add, response.selects.add
        for name in reward_owners:
            if isinstance(result := next(results[name]), Receipt):
                outcomes[result.outcome] += 1
                _write_receipt(add_reward().response, result)
            else:
                add_reward(error=self._failed(result))
        for name in select_owners:
            if isinstance(result := next(results[name]), Decision):
                _write_decision(add_select().response, result)
            else:
                add_select(error=self._failed(result))
        for outcome, count in outcomes.items():
            if count:
                self._outcomes[outcome].inc(count)

    def _failed(self, error: BanditError) -> pb.Error:
        self._metrics.batch_item_errors.labels(CODES[type(error)].name).inc()
        return item_error(error)

    async def _check_answer_fits(self, request: pb.BatchRequest) -> None:
        most = len(request.rewards) * ITEM_ERROR_BYTES
        for name, count in Counter(select.experiment for select in request.selects).items():
            largest = await self._traffic.largest_arm(name) + _DECISION_BYTES
            most += count * max(largest, ITEM_ERROR_BYTES)
        if most > _ANSWER_BUDGET:
            raise BatchTooLarge(
                f"the answer might take {most:,} bytes and a message holds "
                f"{limits.MAX_MESSAGE_BYTES:,}; send fewer selects at once"
            )


def _batch_id(request: pb.BatchRequest) -> BatchId | None:
    if not request.request_id:
        return None
    checks.check_size("request_id", request.request_id, limits.MAX_REQUEST_ID_BYTES)
    fingerprint = blake2b(request.SerializeToString(deterministic=True), digest_size=8)
    return BatchId(request.request_id, fingerprint.hexdigest())


def _select(request: pb.SelectArmRequest) -> Select:
    unit, request_id, force_arm = request.unit, request.request_id, request.force_arm
    return Select(unit, request_id, force_arm) if unit or request_id or force_arm else ANYONE


def _report(request: pb.ReportRewardRequest) -> Report:
    reward = request.reward or (0.0 if request.HasField("reward") else None)
    return Report(request.decision_id, request.unit, reward, request.request_id)


def _write_decision(response: pb.SelectArmResponse, decision: Decision) -> None:
    response.arm = decision.arm.name
    response.decision_id = decision.id
    response.round = decision.round
    response.reason = REASONS[decision.reason]
    if decision.arm.payload:
        response.payload = decision.arm.payload
    if decision.propensity is not None:
        response.propensity = decision.propensity


def _write_receipt(response: pb.ReportRewardResponse, receipt: Receipt) -> None:
    response.outcome = OUTCOMES[receipt.outcome]
    response.arm = receipt.arm
    response.observations = receipt.observations
    response.mean = receipt.mean
