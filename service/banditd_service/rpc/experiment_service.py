"""ExperimentService: management, the log and the audit. Every response is given as bytes, since a
long one is written in the child process."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from google.protobuf.message import Message

from banditd.v1 import banditd_pb2 as pb
from banditd_service import heavy
from banditd_service.app.gate import actor
from banditd_service.app.service import Service
from banditd_service.domain import lifecycle
from banditd_service.domain.audit import Audit
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Snapshot
from banditd_service.domain.limits import MAX_MESSAGE_BYTES
from banditd_service.rpc import messages
from banditd_service.store.definitions import FEW_ARMS, is_large
from banditd_service.store.log import Page, read_log

# This many experiments, or changed fields, take about a millisecond to write.
_FEW_LISTED, _FEW_FIELDS = 25, 300
_EVENTS_PER_MESSAGE = 100  # this many of the largest decisions fit one message


class ExperimentService:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._management = service.management

    async def create_experiment(self, request: pb.CreateExperimentRequest) -> bytes:
        is_long = len(request.experiment.arms) > FEW_ARMS
        asked = await heavy.run_if(is_long, messages.read_experiment, request.experiment)
        return await _with_experiment(request, await self._management.create(asked, actor.get()))

    async def get_experiment(self, request: pb.GetExperimentRequest) -> bytes:
        return await _with_experiment(request, await self._management.get(request.name))

    async def list_experiments(self, request: pb.ListExperimentsRequest) -> bytes:
        found, token = await self._management.page(request.page_size, request.page_token)
        page = [{"name": each} if isinstance(each, str) else each for each in found]
        is_long = len(page) > _FEW_LISTED
        return await _respond(request, is_long, experiments=page, next_page_token=token)

    async def update_experiment(self, request: pb.UpdateExperimentRequest) -> bytes:
        asked = request.experiment
        is_long = max(len(asked.arms), len(request.update_mask.paths)) > FEW_ARMS
        update = await heavy.run_if(is_long, messages.read_update, request)
        edit = partial(lifecycle.update, new=update)
        changed = await self._management.change(
            asked.name, edit, actor.get(), asked.etag, is_long=is_long
        )
        return await _with_experiment(request, changed)

    async def add_arm(self, request: pb.AddArmRequest) -> bytes:
        arm = messages.read_arm(request.arm)
        return await self._change(request, partial(lifecycle.add_arm, arm=arm))

    async def retire_arm(self, request: pb.RetireArmRequest) -> bytes:
        return await self._change(request, partial(lifecycle.retire_arm, name=request.arm))

    async def pause_experiment(self, request: pb.PauseExperimentRequest) -> bytes:
        return await self._change(request, lifecycle.pause)

    async def resume_experiment(self, request: pb.ResumeExperimentRequest) -> bytes:
        return await self._change(request, partial(lifecycle.resume, reopen=request.reopen))

    async def conclude_experiment(self, request: pb.ConcludeExperimentRequest) -> bytes:
        return await self._change(request, partial(lifecycle.conclude, winner=request.winner))

    async def delete_experiment(self, request: pb.DeleteExperimentRequest) -> bytes:
        await self._management.delete(request.name, actor.get())
        return await _respond(request, is_long=False)

    async def list_changes(self, request: pb.ListChangesRequest) -> bytes:
        changes, token = await self._management.changes(
            request.name, request.page_size, request.page_token
        )
        is_long = sum(len(change.fields) for change in changes) > _FEW_FIELDS
        return await _respond(request, is_long, changes=changes, next_page_token=token)

    async def export_log(self, request: pb.ExportLogRequest) -> AsyncIterator[bytes]:
        encode = _in_columns if request.in_columns else _in_events
        async with aclosing(read_log(self._service.catalog, request.name, request.after)) as pages:
            async for page in pages:
                for message in await heavy.run_if(page.is_large, _transcode, page.decode, encode):
                    yield message

    async def audit_regret(self, request: pb.AuditRegretRequest) -> bytes:
        is_long = len(request.true_means) > FEW_ARMS
        options = await heavy.run_if(is_long, messages.read_audit_options, request)
        return await self._service.audits.audit(request.name, _serialize_audit, options)

    async def look_up_units(self, request: pb.LookUpUnitsRequest) -> bytes:
        rounds = await self._service.people.look_up(request.name, request.units)
        return pb.LookUpUnitsResponse(rounds=rounds).SerializeToString()

    async def forget_unit(self, request: pb.ForgetUnitRequest) -> bytes:
        held = await self._service.people.forget(request.unit)
        return pb.ForgetUnitResponse(experiments=held).SerializeToString()

    async def _change(self, request: Any, edit: lifecycle.Edit) -> bytes:
        etag = getattr(request, "etag", "")
        changed = await self._management.change(request.name, edit, actor.get(), etag)
        return await _with_experiment(request, changed)


async def _with_experiment(request: Message, experiment: Experiment) -> bytes:
    return await _respond(request, is_large(experiment), experiment=experiment)


async def _respond(request: Message, is_long: bool, **fields: object) -> bytes:
    """The response that goes with the request."""
    response_type = getattr(pb, type(request).__name__.replace("Request", "Response"))
    return await heavy.run_if(is_long, _serialize, response_type, fields)


def _serialize(response_type: type[Message], value: object) -> bytes:
    return messages.write(response_type, value).SerializeToString()


def _serialize_audit(_: Snapshot, audit: Audit) -> bytes:
    return _serialize(pb.AuditRegretResponse, audit)


def _transcode(decode: Callable[[], Page], encode: Callable[[Page], list[bytes]]) -> list[bytes]:
    page = decode()
    return encode(page) if page.cursors else []


def _in_columns(page: Page) -> list[bytes]:
    message = pb.ExportLogResponse(columns=pb.LogColumns(**page._asdict())).SerializeToString()
    if len(message) <= MAX_MESSAGE_BYTES or not (half := len(page.cursors) // 2):
        return [message]
    return _in_columns(page.part(slice(half))) + _in_columns(page.part(slice(half, None)))


def _in_events(page: Page) -> list[bytes]:
    templates = [pb.LogEvent(**fields) for fields in page.templates]
    responses: list[pb.ExportLogResponse] = []
    for place, (index, cursor, time_ms, round_, value, id_) in enumerate(
        zip(*page[1:], strict=True)
    ):
        if place % _EVENTS_PER_MESSAGE == 0:
            responses.append(pb.ExportLogResponse())
        event = responses[-1].events.add()
        event.CopyFrom(templates[index])
        event.cursor = cursor
        event.time.seconds, event.time.nanos = time_ms // 1000, time_ms % 1000 * 1_000_000
        match event.WhichOneof("event"):
            case "decision":
                event.decision.round, event.decision.decision_id = round_, id_
            case "reward":
                event.reward.round, event.reward.reward = round_, value
            case "metric":
                event.metric.round, event.metric.value = round_, value
            case "cancel":
                event.cancel.round = round_
    return [each.SerializeToString() for each in responses]
