"""ExperimentService: management, the log and the audit."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from google.protobuf.message import Message

from banditd.v1 import banditd_pb2 as pb
from banditd_service import heavy
from banditd_service.app.gate import actor
from banditd_service.app.management import Listed
from banditd_service.app.service import Service
from banditd_service.domain import lifecycle
from banditd_service.domain.audit import Audit
from banditd_service.domain.changes import RecordedChange
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Snapshot
from banditd_service.rpc import export
from banditd_service.rpc.messages import requests
from banditd_service.rpc.messages.writing import write
from banditd_service.store.definitions import FEW_ARMS, is_large

# So many are written in about a millisecond.
_FEW_LISTED, _FEW_FIELDS = 25, 300


class ExperimentService:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._management = service.management

    async def create_experiment(self, request: pb.CreateExperimentRequest) -> Message:
        is_long = len(request.experiment.arms) > FEW_ARMS
        asked = await heavy.run_if(is_long, requests.read_experiment, request.experiment)
        return await self._respond(request, await self._management.create(asked, actor.get()))

    async def get_experiment(self, request: pb.GetExperimentRequest) -> Message:
        return await self._respond(request, await self._management.get(request.name))

    async def list_experiments(self, request: pb.ListExperimentsRequest) -> Message:
        page, token = await self._management.page(request.page_size, request.page_token)
        return await heavy.run_if(len(page) > _FEW_LISTED, _listing, page, token)

    async def update_experiment(self, request: pb.UpdateExperimentRequest) -> Message:
        asked = request.experiment
        is_long = max(len(asked.arms), len(request.update_mask.paths)) > FEW_ARMS
        update = await heavy.run_if(is_long, requests.read_update, request)
        edit = partial(lifecycle.update, new=update)
        changed = await self._management.change(
            asked.name, edit, actor.get(), asked.etag, is_long=is_long
        )
        return await self._respond(request, changed)

    async def add_arm(self, request: pb.AddArmRequest) -> Message:
        arm = requests.read_arm(request.arm)
        return await self._change(request, partial(lifecycle.add_arm, arm=arm))

    async def retire_arm(self, request: pb.RetireArmRequest) -> Message:
        return await self._change(request, partial(lifecycle.retire_arm, name=request.arm))

    async def pause_experiment(self, request: pb.PauseExperimentRequest) -> Message:
        return await self._change(request, lifecycle.pause)

    async def resume_experiment(self, request: pb.ResumeExperimentRequest) -> Message:
        return await self._change(request, partial(lifecycle.resume, reopen=request.reopen))

    async def conclude_experiment(self, request: pb.ConcludeExperimentRequest) -> Message:
        return await self._change(request, partial(lifecycle.conclude, winner=request.winner))

    async def delete_experiment(self, request: pb.DeleteExperimentRequest) -> Message:
        await self._management.delete(request.name, actor.get())
        return pb.DeleteExperimentResponse()

    async def list_changes(self, request: pb.ListChangesRequest) -> Message:
        changes, token = await self._management.changes(
            request.name, request.page_size, request.page_token
        )
        is_long = sum(len(change.fields) for change in changes) > _FEW_FIELDS
        return await heavy.run_if(is_long, _history, changes, token)

    def export_log(self, request: pb.ExportLogRequest) -> AsyncIterator[Message]:
        return export.export_log(self._service, request)

    async def audit_regret(self, request: pb.AuditRegretRequest) -> Message:
        is_long = len(request.true_means) > FEW_ARMS
        options = await heavy.run_if(is_long, requests.read_audit_options, request)
        return await self._service.audits.audit(request.name, _audit, options)

    async def _change(self, request: Any, edit: lifecycle.Edit) -> Message:
        etag = getattr(request, "etag", "")
        changed = await self._management.change(request.name, edit, actor.get(), etag)
        return await self._respond(request, changed)

    async def _respond(self, request: Message, experiment: Experiment) -> Message:
        """The response type that goes with the request, holding just the experiment."""
        response_type = getattr(pb, type(request).__name__.replace("Request", "Response"))
        return await heavy.run_if(is_large(experiment), _holding, response_type, experiment)


def _holding(response_type: Callable[..., Message], experiment: Experiment) -> Message:
    return response_type(experiment=write(pb.Experiment, experiment))


def _history(changes: list[RecordedChange], token: str) -> Message:
    written = [write(pb.Change, each) for each in changes]
    return pb.ListChangesResponse(changes=written, next_page_token=token)


def _audit(_: Snapshot, audit: Audit) -> Message:
    return write(pb.AuditRegretResponse, audit)


def _listing(page: list[Listed], token: str) -> Message:
    experiments = [
        pb.Experiment(name=each) if isinstance(each, str) else write(pb.Experiment, each)
        for each in page
    ]
    return pb.ListExperimentsResponse(experiments=experiments, next_page_token=token)
