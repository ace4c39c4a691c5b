"""The calls that define, steer and read experiments. Client has each call's documentation."""

import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from typing import Any

from google.protobuf.field_mask_pb2 import FieldMask
from google.protobuf.message import Message

from banditd._audits import Audit
from banditd._core.state import Core
from banditd._errors import invalid
from banditd._events import Change, LogEvent
from banditd._experiments import ChangeableSettings, Experiment, Settings
from banditd._messages import checks, encode
from banditd._messages.decode import decode, decode_event
from banditd.v1 import banditd_pb2 as pb

_PAGE_SIZE = 1000
_DEFAULT_CONFIDENCE = 0.95
_MAX_REQUEST_BYTES = 4 * 1024 * 1024

Timeout = float | None


class Management:
    def __init__(self, core: Core) -> None:
        self._core = core

    async def create(
        self, name: str, arms: object, settings: Settings, timeout: Timeout
    ) -> Experiment:
        _refuse_unknown("create", settings, Settings)
        experiment = encode.experiment(name, {"arms": arms, **settings})
        return await self._change(name, pb.CreateExperimentRequest(experiment=experiment), timeout)

    async def get(self, name: str, timeout: Timeout) -> Experiment:
        response = await self._call(pb.GetExperimentRequest(name=_name(name)), timeout)
        return decode(Experiment, response.experiment)

    async def changes(self, name: str, timeout: Timeout) -> list[Change]:
        pages = await self._pages(pb.ListChangesRequest(name=_name(name)), timeout)
        return [decode(Change, one) for page in pages for one in page.changes]

    async def list(self, timeout: Timeout) -> list[Experiment]:
        pages = await self._pages(pb.ListExperimentsRequest(page_size=_PAGE_SIZE), timeout)
        return [decode(Experiment, one) for page in pages for one in page.experiments]

    async def _pages(self, request: Any, timeout: Timeout) -> Sequence[Any]:
        deadline, pages = time.monotonic() + self._seconds(timeout), []
        while True:
            pages.append(page := await self._call(request, deadline - time.monotonic()))
            if not page.next_page_token:
                return pages
            request.page_token = page.next_page_token

    async def update(
        self,
        name: str,
        payloads: object,
        settings: ChangeableSettings,
        etag: str | None,
        timeout: Timeout,
    ) -> Experiment:
        _refuse_unknown("update", settings, ChangeableSettings)
        if not isinstance(payloads, Mapping | None):
            raise checks.wrong_type("payloads", "a mapping from arm to payload", payloads)
        deadline = time.monotonic() + self._seconds(timeout)
        changes = {"arms": payloads, **settings}
        if changes.get("metrics") is not None:
            changes["metrics"] = await self._without_known_names(name, changes["metrics"], timeout)
        mask = FieldMask(paths=[field for field, value in changes.items() if value is not None])
        if not mask.paths:
            raise invalid("There is nothing to update. Give at least one setting to change.")
        experiment = encode.experiment(name, changes)
        experiment.etag = _etag(etag)
        request = pb.UpdateExperimentRequest(experiment=experiment, update_mask=mask)
        return await self._change(name, request, deadline - time.monotonic())

    async def _without_known_names(self, name: str, metrics: object, timeout: Timeout) -> object:
        """A bare name is sent as the default settings, which would switch a guardrail off."""
        listed = list(checks.listed("metrics", metrics))
        if not any(isinstance(metric, str) for metric in listed):
            return listed
        known = [metric.name for metric in (await self.get(name, timeout)).metrics]
        return [metric for metric in listed if metric not in known]

    async def add_arm(
        self, name: str, arm: object, etag: str | None, timeout: Timeout
    ) -> Experiment:
        request = pb.AddArmRequest(name=_name(name), arm=encode.arm(arm), etag=_etag(etag))
        return await self._change(name, request, timeout)

    async def retire_arm(
        self, name: str, arm: str, etag: str | None, timeout: Timeout
    ) -> Experiment:
        request = pb.RetireArmRequest(
            name=_name(name), arm=checks.name("arm", arm), etag=_etag(etag)
        )
        return await self._change(name, request, timeout)

    async def pause(self, name: str, timeout: Timeout) -> Experiment:
        return await self._change(name, pb.PauseExperimentRequest(name=_name(name)), timeout)

    async def resume(self, name: str, reopen: bool, timeout: Timeout) -> Experiment:
        request = pb.ResumeExperimentRequest(name=_name(name), reopen=checks.flag("reopen", reopen))
        return await self._change(name, request, timeout)

    async def conclude(self, name: str, winner: str, timeout: Timeout) -> Experiment:
        request = pb.ConcludeExperimentRequest(
            name=_name(name), winner=checks.name("winner", winner)
        )
        return await self._change(name, request, timeout)

    async def delete(self, name: str, timeout: Timeout) -> None:
        with self._outdating(name):
            await self._call(pb.DeleteExperimentRequest(name=_name(name)), timeout)

    async def audit(
        self,
        name: str,
        confidence: float | None,
        tolerance: float | None,
        true_means: object,
        include_timeline: bool,
        include_pending: bool,
        timeout: Timeout,
    ) -> Audit:
        if tolerance == 0 and confidence is None:  # on the wire, 0 alone is no tolerance at all
            confidence = _DEFAULT_CONFIDENCE
        request = pb.AuditRegretRequest(
            name=_name(name),
            confidence=None if confidence is None else checks.number("confidence", confidence),
            tolerance=0 if tolerance is None else checks.number("tolerance", tolerance),
            true_means=None if true_means is None else encode.means(true_means),
            include_timeline=checks.flag("include_timeline", include_timeline),
            include_pending=checks.flag("include_pending", include_pending),
        )
        return decode(Audit, await self._call(request, timeout))

    def log_pages(
        self, request: pb.ExportLogRequest, timeout: Timeout
    ) -> AsyncGenerator[pb.ExportLogResponse, None]:
        return self._core.state().retrier.stream("ExportLog", request, self._seconds(timeout))

    async def export(
        self, name: str, after: str | None, timeout: Timeout
    ) -> AsyncGenerator[LogEvent, None]:
        cursor = "" if after is None else checks.text("after", after)
        pages = self.log_pages(pb.ExportLogRequest(name=_name(name), after=cursor), timeout)
        async with aclosing(pages):
            async for page in pages:
                for event in page.events:
                    yield decode_event(name, event)

    def _seconds(self, timeout: Timeout) -> float:
        if timeout is None:
            return self._core.options.management_timeout
        return checks.timeout("timeout", timeout)

    async def _call(self, request: Message, timeout: Timeout) -> Any:
        # gRPC's own refusal of a large message would read as an overload.
        if request.ByteSize() > _MAX_REQUEST_BYTES:
            raise invalid("The request is over 4 MiB. Use fewer arms or shorter payloads.")
        method = type(request).__name__.removesuffix("Request")
        deadline = time.monotonic() + self._seconds(timeout)
        return await self._core.state().retrier.call(method, request, deadline)

    async def _change(self, name: str, request: Message, timeout: Timeout) -> Experiment:
        with self._outdating(name):
            return decode(Experiment, (await self._call(request, timeout)).experiment)

    @contextmanager
    def _outdating(self, name: str) -> Iterator[None]:
        """Drops the experiment's cached decisions afterwards. A call that fails may yet count."""
        try:
            yield
        finally:
            if cache := self._core.state().sticky_cache:
                cache.forget(name)


def _name(name: str) -> str:
    return checks.name("name", name)


def _etag(etag: str | None) -> str:
    return "" if etag is None else checks.name("etag", etag)


def _refuse_unknown(method: str, settings: Mapping[str, object], known: Any) -> None:
    for name in settings:
        if name not in known.__optional_keys__:
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}")
