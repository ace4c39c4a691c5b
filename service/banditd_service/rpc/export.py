"""ExportLog's messages."""

from collections.abc import AsyncIterator, Iterable

from banditd.v1 import banditd_pb2 as pb
from banditd_service.app.export import export
from banditd_service.app.service import Service
from banditd_service.domain.events import Cancelled, Change, Checkpoint, Event, Origin, Reward
from banditd_service.domain.traffic import Decision
from banditd_service.rpc.messages.writing import REASONS, write


async def export_log(
    service: Service, request: pb.ExportLogRequest
) -> AsyncIterator[pb.ExportLogResponse]:
    async for events in export(service.catalog, request.name, request.after):
        yield write_events(events)


def write_events(events: Iterable[Event]) -> pb.ExportLogResponse:
    response = pb.ExportLogResponse()
    for cursor, time_ms, body in events:
        event = response.events.add(cursor=cursor)
        event.time.seconds, event.time.nanos = time_ms // 1000, time_ms % 1000 * 1_000_000
        if isinstance(body, Decision):
            decision = event.decision
            decision.round, decision.arm, decision.decision_id = body.round, body.arm.name, body.id
            decision.reason = REASONS[body.reason]
            if body.propensity is not None:
                decision.propensity = body.propensity
            if body.exclude_arms:
                decision.exclude_arms.extend(body.exclude_arms)
            if body.context:
                decision.context.update(body.context)
        elif isinstance(body, Reward):
            _write_report(event, body)
        elif isinstance(body, Cancelled):
            event.cancel.round, event.cancel.arm = body.round, body.arm
            _write_origin(event.cancel, body.origin)
        elif isinstance(body, Change):
            event.change.CopyFrom(write(pb.LoggedChange, body))
        else:
            counts = event.checkpoint if isinstance(body, Checkpoint) else event.totals
            counts.CopyFrom(write(pb.Counts, body))
    return response


def _write_report(event: pb.LogEvent, report: Reward) -> None:
    round_, arm, value, metric, workings, origin = report
    if metric:
        event.metric.round, event.metric.arm, event.metric.value = round_, arm, value
        event.metric.metric = metric
    else:
        event.reward.round, event.reward.arm, event.reward.reward = round_, arm, value
        _write_origin(event.reward, origin)
    if workings:
        logged = event.metric if metric else event.reward
        logged.report.SetInParent()
        logged.report.MergeFrom(write(pb.LoggedReport, workings))


def _write_origin(logged: pb.LoggedReward | pb.LoggedCancel, origin: Origin | None) -> None:
    if origin:
        logged.decision_time.FromMilliseconds(origin.time_ms)
        logged.context.update(origin.context)
