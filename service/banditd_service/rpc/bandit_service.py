"""BanditService: selections, rewards, tracks, links and cancels, from their messages and back."""

from collections.abc import AsyncIterator, Iterable, Iterator
from hashlib import blake2b
from typing import Any

from banditd.v1 import banditd_pb2 as pb
from banditd_service.app.dispatcher import check_batch_size
from banditd_service.app.service import Service
from banditd_service.domain.errors import ShuttingDown
from banditd_service.domain.limits import MAX_EXCLUDED_ARMS
from banditd_service.domain.traffic import (
    ANYONE,
    Batch,
    BatchId,
    Cancel,
    Cancellation,
    Decision,
    Receipt,
    Report,
    Select,
    Track,
    Tracked,
)
from banditd_service.rpc.messages import OUTCOMES, REASONS, write_item_error


class BanditService:
    def __init__(self, service: Service) -> None:
        self._dispatcher = service.dispatcher
        self._people = service.people
        self._health = service.health

    async def select_arm(self, request: pb.SelectArmRequest) -> pb.SelectArmResponse:
        decision: Any = await self._dispatcher.serve_one(*_select(request))
        _write_decision(response := pb.SelectArmResponse(), decision)
        return response

    async def report_reward(self, request: pb.ReportRewardRequest) -> pb.ReportRewardResponse:
        receipt: Any = await self._dispatcher.serve_one(*_report(request))
        _write_receipt(response := pb.ReportRewardResponse(), receipt)
        return response

    async def track(self, request: pb.TrackRequest) -> pb.TrackResponse:
        _write_tracked(response := pb.TrackResponse(), await self._people.track(_track(request)))
        return response

    async def link_units(self, request: pb.LinkUnitsRequest) -> pb.LinkUnitsResponse:
        linked = await self._people.link(request.unit, request.alias, request.experiments)
        return pb.LinkUnitsResponse(experiment_count=linked)

    async def cancel_decision(self, request: pb.CancelDecisionRequest) -> pb.CancelDecisionResponse:
        cancellation: Any = await self._dispatcher.serve_one(*_cancel(request))
        return pb.CancelDecisionResponse(cancelled=cancellation.cancelled)

    async def batch(self, request: pb.BatchRequest) -> pb.BatchResponse:
        await self._serve_batch(request, response := pb.BatchResponse())
        return response

    async def stream(
        self, requests: AsyncIterator[pb.StreamRequest]
    ) -> AsyncIterator[pb.StreamResponse]:
        async for request in requests:
            if self._health.is_stopping:  # or the stream would keep the replica from stopping
                raise ShuttingDown
            response = pb.StreamResponse(batch=pb.BatchResponse())
            await self._serve_batch(request.batch, response.batch)
            yield response

    async def _serve_batch(self, request: pb.BatchRequest, response: pb.BatchResponse) -> None:
        batch = _batch(request)
        if request.tracks:
            check_batch_size(batch.size)  # before they are read
            results = await self._people.serve_batch(batch, list(map(_track, request.tracks)))
        else:
            results = await self._dispatcher.serve_batch(batch)
        tracks, receipts, cancels, decisions = results
        for tracked in tracks:
            if isinstance(tracked, list):
                _write_tracked(response.tracks.add(response={}).response, tracked)
            else:
                response.tracks.add(error=write_item_error(tracked))
        add_reward, add_select = response.rewards.add, response.selects.add
        for receipt in receipts:
            if isinstance(receipt, Receipt):
                _write_receipt(add_reward().response, receipt)
            else:
                add_reward(error=write_item_error(receipt))
        for cancel in cancels:
            if isinstance(cancel, Cancellation):
                response.cancels.add(response={"cancelled": cancel.cancelled})
            else:
                response.cancels.add(error=write_item_error(cancel))
        for decision in decisions:
            if isinstance(decision, Decision):
                _write_decision(add_select().response, decision)
            else:
                add_select(error=write_item_error(decision))


def _batch(request: pb.BatchRequest) -> Batch:
    rewards, cancels, selects = request.rewards, request.cancels, request.selects
    size = len(rewards) + len(cancels) + len(selects) + len(request.tracks)
    batch = Batch(size, map(_report, rewards), map(_cancel, cancels), _selects(selects))
    if request.request_id:
        fingerprint = blake2b(request.SerializeToString(deterministic=True), digest_size=8)
        batch.id = BatchId(request.request_id, fingerprint.hexdigest())
    return batch


def _selects(requests: Iterable[pb.SelectArmRequest]) -> Iterator[tuple[str, Select]]:
    """Selections with no unit often repeat, and to compare two costs less than to read one."""
    for_anyone = None
    for request in requests:
        if request != for_anyone:
            named = _select(request)
            for_anyone = request if named[1] is ANYONE else None
        yield named


def _select(request: pb.SelectArmRequest) -> tuple[str, Select]:
    unit, request_id, force_arm = request.unit, request.request_id, request.force_arm
    excluded, context = request.exclude_arms, request.context
    if excluded or context or request.lookup_only:
        # A request has room for millions of names. One over the limit is enough to be refused.
        names = excluded[: MAX_EXCLUDED_ARMS + 1] if excluded else ()
        return request.experiment, Select(
            unit, request_id, force_arm, names, context, request.lookup_only
        )
    select = Select(unit, request_id, force_arm) if unit or request_id or force_arm else ANYONE
    return request.experiment, select


def _report(request: pb.ReportRewardRequest) -> tuple[str, Report]:
    reward = request.reward or (0.0 if request.HasField("reward") else None)
    return request.experiment, Report(
        request.decision_id,
        request.unit,
        reward,
        request.request_id,
        request.metric,
        request.event_id,
        request.age.ToNanoseconds() / 1e6 if request.HasField("age") else 0,
    )


def _track(request: pb.TrackRequest) -> Track:
    value = request.value if request.HasField("value") else 1
    age_ms = request.age.ToNanoseconds() / 1e6
    return Track(request.unit, request.event, value, request.event_id, age_ms, request.also_by_name)


def _cancel(request: pb.CancelDecisionRequest) -> tuple[str, Cancel]:
    target = request.decision_id, request.unit, request.request_id
    return request.experiment, Cancel(*target, request.if_given_once)


def _write_decision(response: pb.SelectArmResponse, decision: Decision) -> None:
    arm = decision.arm
    response.arm = arm.name
    response.decision_id = decision.id
    response.round = decision.round
    response.reason = REASONS[decision.reason]
    if arm.payload:
        response.payload = arm.payload
    if decision.propensity is not None:
        response.propensity = decision.propensity


def _write_tracked(response: pb.TrackResponse, tracked: Iterable[Tracked]) -> None:
    add = response.reports.add
    for name, metric, result in tracked:
        if isinstance(result, Receipt):
            add(experiment=name, metric=metric, outcome=OUTCOMES[result.outcome], arm=result.arm)
        else:
            add(experiment=name, metric=metric, error=write_item_error(result))


def _write_receipt(response: pb.ReportRewardResponse, receipt: Receipt) -> None:
    response.outcome = OUTCOMES[receipt.outcome]
    response.arm = receipt.arm
    response.observations = receipt.observations
    response.mean = receipt.mean
