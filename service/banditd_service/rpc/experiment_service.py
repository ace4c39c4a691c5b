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
from banditd_service.domain.experiment import Experiment
from banditd_service.rpc import export
from banditd_service.rpc.messages import requests
from banditd_service.rpc.messages.writing import write


class ExperimentService:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._management = service.management

    async def create_experiment(self, request: pb.CreateExperimentRequest) -> Message:
        asked = await heavy.run(requests.read_experiment, request.experiment)
        return await self._respond(request, await self._management.create(asked, actor.get()))

    async def get_experiment(self, request: pb.GetExperimentRequest) -> Message:
        return await self._respond(request, await self._management.get(request.name))

    async def list_experiments(self, request: pb.ListExperimentsRequest) -> Message:
        page, token = await self._management.page(request.page_size, request.page_token)
        return await heavy.run(_listing, page, token)

    async def update_experiment(self, request: pb.UpdateExperimentRequest) -> Message:
        edit = partial(lifecycle.update, new=await heavy.run(requests.read_update, request))
        return await self._change(request, edit, named_by=request.experiment)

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
        written = await heavy.run(lambda: [write(pb.Change, each) for each in changes])
        return pb.ListChangesResponse(changes=written, next_page_token=token)

    def export_log(self, request: pb.ExportLogRequest) -> AsyncIterator[Message]:
        return export.export_log(self._service, request)

    async def audit_regret(self, request: pb.AuditRegretRequest) -> Message:
        options = await heavy.run(requests.read_audit_options, request)
        _, audit = await self._service.audits.audit(request.name, options)
        return await heavy.run(write, pb.AuditRegretResponse, audit)

    async def _change(self, request: Any, edit: lifecycle.Edit, named_by: Any = None) -> Message:
        """The request, or else `named_by`, has the experiment's name and may have its etag."""
        target = request if named_by is None else named_by
        name, etag = target.name, getattr(target, "etag", "")
        return await self._respond(
            request, await self._management.change(name, edit, actor.get(), etag)
        )

    async def _respond(self, request: Message, experiment: Experiment) -> Message:
        """The response type that goes with the request, holding just the experiment."""
        name = type(request).__name__.replace("Request", "Response")
        response_type: Callable[..., Message] = getattr(pb, name)
        return response_type(experiment=await heavy.run(write, pb.Experiment, experiment))


def _listing(page: list[Listed], token: str) -> Message:
    experiments = [
        pb.Experiment(name=each) if isinstance(each, str) else write(pb.Experiment, each)
        for each in page
    ]
    return pb.ListExperimentsResponse(experiments=experiments, next_page_token=token)
