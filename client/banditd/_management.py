"""The calls that define, steer and read experiments. They are methods of both clients."""

import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from datetime import timedelta
from typing import Any

from google.protobuf.field_mask_pb2 import FieldMask
from google.protobuf.message import Message

from banditd import _checks, _encode
from banditd._audits import Audit
from banditd._core import Core
from banditd._decode import decode, decode_event
from banditd._errors import invalid
from banditd._events import LogEvent
from banditd._experiments import Arm, AutoConclude, Experiment, Policy
from banditd.v1 import banditd_pb2 as pb

_PAGE_SIZE = 1000
_MAX_REQUEST_BYTES = 4 * 1024 * 1024


async def create(
    self: Core,
    name: str,
    arms: Iterable[str | Arm] | Mapping[str, str],
    *,
    policy: Policy | str = Policy.UCB1,
    control: str | None = None,
    alpha: float | None = None,
    reward_min: float | None = None,
    reward_max: float | None = None,
    sigma: float | None = None,
    default_reward: float | None = None,
    reward_window: timedelta | float | None = None,
    unit_ttl: timedelta | float | None = None,
    log_retention: timedelta | float | None = None,
    uniform_share: float | None = None,
    auto_conclude: AutoConclude | bool | None = None,
    timeout: float | None = None,
) -> Experiment:
    """Creates an experiment. Repeating the same definition succeeds and undoes no later change.

    `arms` is names or Arms, or a mapping from name to payload. Durations are timedeltas or
    seconds. A setting left as None takes the service's default, as given in the proto file.
    """
    experiment = _encode.experiment(
        name,
        arms=arms,
        policy=policy,
        control=control,
        alpha=alpha,
        reward_min=reward_min,
        reward_max=reward_max,
        sigma=sigma,
        default_reward=default_reward,
        reward_window=reward_window,
        unit_ttl=unit_ttl,
        log_retention=log_retention,
        uniform_share=uniform_share,
        auto_conclude=auto_conclude,
    )
    return await _experiment(self, pb.CreateExperimentRequest(experiment=experiment), timeout)


async def get(self: Core, name: str, *, timeout: float | None = None) -> Experiment:
    """Returns an experiment as it now stands."""
    return await _experiment(self, pb.GetExperimentRequest(name=_name(name)), timeout)


async def list_all(self: Core, *, timeout: float | None = None) -> list[Experiment]:
    """Returns every experiment, by name and without its arms."""
    deadline = time.monotonic() + _seconds(self, timeout)
    experiments: list[Experiment] = []
    request = pb.ListExperimentsRequest(page_size=_PAGE_SIZE)
    while True:
        page = await _call(self, request, deadline - time.monotonic())
        experiments += [decode(Experiment, one) for one in page.experiments]
        if not page.next_page_token:
            return experiments
        request.page_token = page.next_page_token


async def update(
    self: Core,
    name: str,
    *,
    payloads: Mapping[str, str] | None = None,
    control: str | None = None,
    uniform_share: float | None = None,
    auto_conclude: AutoConclude | bool | None = None,
    log_retention: timedelta | float | None = None,
    etag: str | None = None,
    timeout: float | None = None,
) -> Experiment:
    """Changes the settings that are passed, and no others.

    `auto_conclude=False` switches that off. With `etag`, raises Conflict if the experiment has
    changed since it had that etag.
    """
    if not isinstance(payloads, Mapping | None):
        raise _checks.wrong_type("payloads", "a mapping from arm to payload", payloads)
    changes = {
        "arms": payloads,
        "control": control,
        "uniform_share": uniform_share,
        "auto_conclude": auto_conclude,
        "log_retention": log_retention,
    }
    mask = FieldMask(paths=[field for field, value in changes.items() if value is not None])
    if not mask.paths:
        raise invalid("There is nothing to update. Give at least one setting to change.")
    experiment = _encode.experiment(name, **changes)
    if etag is not None:
        experiment.etag = _checks.name("etag", etag)
    request = pb.UpdateExperimentRequest(experiment=experiment, update_mask=mask)
    return await _experiment(self, request, timeout)


async def add_arm(
    self: Core, name: str, arm: str | Arm, *, timeout: float | None = None
) -> Experiment:
    """Adds an arm, or brings a retired one back with its history."""
    return await _experiment(
        self, pb.AddArmRequest(name=_name(name), arm=_encode.arm(arm)), timeout
    )


async def retire_arm(
    self: Core, name: str, arm: str, *, timeout: float | None = None
) -> Experiment:
    """Stops serving an arm. Its history stays, and its pending rewards still count."""
    request = pb.RetireArmRequest(name=_name(name), arm=_checks.name("arm", arm))
    return await _experiment(self, request, timeout)


async def pause(self: Core, name: str, *, timeout: float | None = None) -> Experiment:
    """The kill switch: everyone gets the control."""
    return await _experiment(self, pb.PauseExperimentRequest(name=_name(name)), timeout)


async def resume(
    self: Core, name: str, *, reopen: bool = False, timeout: float | None = None
) -> Experiment:
    """Undoes a pause or, with `reopen`, a conclusion."""
    request = pb.ResumeExperimentRequest(name=_name(name), reopen=_checks.flag("reopen", reopen))
    return await _experiment(self, request, timeout)


async def conclude(
    self: Core, name: str, winner: str, *, timeout: float | None = None
) -> Experiment:
    """Ends the learning: everyone gets the winner."""
    request = pb.ConcludeExperimentRequest(name=_name(name), winner=_checks.name("winner", winner))
    return await _experiment(self, request, timeout)


async def delete(self: Core, name: str, *, timeout: float | None = None) -> None:
    """Removes an experiment and all its state for good."""
    await _call(self, pb.DeleteExperimentRequest(name=_name(name)), timeout)


async def audit(
    self: Core,
    name: str,
    *,
    confidence: float | None = None,
    tolerance: float = 0.0,
    true_means: Mapping[str, float] | None = None,
    include_timeline: bool = False,
    timeout: float | None = None,
) -> Audit:
    """Says what learning has cost and whether an arm has won. It may be read as often as wanted.

    Args:
        name: The experiment's name.
        confidence: The chance that all intervals hold at all times. Default 0.95.
        tolerance: By how much a winner may be worse than the best arm.
        true_means: For simulations: every arm's true mean. Gives `true_regret`.
        include_timeline: Whether to fill `timeline`.
        timeout: Seconds, in place of the client's.
    """
    request = pb.AuditRegretRequest(
        name=_name(name),
        confidence=None if confidence is None else _checks.number("confidence", confidence),
        tolerance=_checks.number("tolerance", tolerance),
        true_means=None if true_means is None else _encode.means(true_means),
        include_timeline=_checks.flag("include_timeline", include_timeline),
    )
    return decode(Audit, await _call(self, request, timeout))


async def export(
    self: Core, name: str, *, after: str | None = None, timeout: float | None = None
) -> AsyncGenerator[LogEvent, None]:
    """Yields the retained log in constant memory: a Checkpoint, the events, then the Totals.

    To resume, pass the last event's `cursor` as `after`. `timeout` bounds each wait for the
    service, not the whole export.
    """
    cursor = "" if after is None else _checks.text("after", after)
    request = pb.ExportLogRequest(name=_name(name), after=cursor)
    pages = self._state().link.stream("ExportLog", request, _seconds(self, timeout))
    async with aclosing(pages):
        async for page in pages:
            for event in page.events:
                yield decode_event(name, event)


def _name(name: str) -> str:
    return _checks.name("name", name)


def _seconds(core: Core, timeout: float | None) -> float:
    if timeout is None:
        return core._settings.management_timeout
    return _checks.timeout("timeout", timeout)


async def _call(core: Core, request: Message, timeout: float | None) -> Any:
    # gRPC's own refusal of a large message would read as an overload.
    if request.ByteSize() > _MAX_REQUEST_BYTES:
        raise invalid("The request is over 4 MiB. Use fewer arms or shorter payloads.")
    method = type(request).__name__.removesuffix("Request")
    deadline = time.monotonic() + _seconds(core, timeout)
    return await core._state().link.call(method, request, deadline)


async def _experiment(core: Core, request: Message, timeout: float | None) -> Experiment:
    return decode(Experiment, (await _call(core, request, timeout)).experiment)
