"""Feeds the client's log events to a replay."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace
from datetime import datetime, timedelta
from typing import Any

import banditd
from banditd import ChangeKind
from banditd_service.domain import kinds
from banditd_service.domain.errors import FormatTooNew
from banditd_service.domain.events import (
    ArmCounts,
    Cancelled,
    MetricCounts,
    Origin,
    Reward,
    Workings,
)
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.settings import settings_of
from banditd_service.stats.policies import POLICIES
from banditd_service.stats.verification.replay import Replay, Verified


def replay_log(
    experiment: banditd.Experiment,
    changes: Sequence[banditd.Change],
    events: Iterator[banditd.LogEvent],
) -> Verified:
    start, share_since_ms = next(events), _share_since_ms(changes)
    if experiment.policy is banditd.Policy.UNKNOWN or not isinstance(start, banditd.Checkpoint):
        raise _too_new()
    defined = replace(
        _in_domain(Experiment, experiment), create_time_ms=_ms(experiment.create_time)
    )
    replay = Replay(defined, start.rounds, _arms(start.arms), start.model)
    for event in events:
        match event:
            case banditd.LoggedDecision():
                origin = Origin(_ms(event.time), event.context)
                replay.decision(
                    event.round,
                    event.arm,
                    origin,
                    uniform=event.reason is banditd.Reason.UNIFORM,
                    excluded=event.exclude_arms,
                    propensity=event.propensity if origin.time_ms > share_since_ms else None,
                )
            case banditd.LoggedReward():
                replay.reward(*_report(event, event.reward, "", _origin(event)))
            case banditd.LoggedMetric():
                replay.reward(*_report(event, event.value, event.metric, None))
            case banditd.LoggedCancel():
                replay.cancel(Cancelled(event.round, event.arm, _origin(event)), _ms(event.time))
            case banditd.LoggedChange(kind=ChangeKind.ARM_ADDED):
                replay.add_arm(event.arm, _ms(event.time))
            case banditd.LoggedChange(kind=ChangeKind.ARM_RETIRED):
                replay.retire_arm(event.arm)
            case banditd.LoggedChange(kind=ChangeKind.PAUSED):
                replay.pause()
            case banditd.LoggedChange(kind=ChangeKind.CONCLUDED):
                replay.conclude()
            case banditd.LoggedChange(kind=ChangeKind.RESUMED):
                replay.resume()
            case banditd.LoggedChange(kind=ChangeKind.CREATED | ChangeKind.UPDATED):
                if event.model:
                    replay.steer(event.model, _ms(event.time))
            case banditd.Totals():
                return replay.finish(event.rounds, _arms(event.arms), event.model)
            case _:
                break
    raise _too_new()


def _share_since_ms(changes: Sequence[banditd.Change]) -> float:
    """After when the uniform share is known to be the present one. The log does not give it."""
    for change in reversed(changes):
        if change.kind is ChangeKind.CREATED:
            return -math.inf
        if change is changes[0] or any(field.name == "uniform_share" for field in change.fields):
            return _ms(change.time)
    return math.inf


def _in_domain(of: type, settings: object) -> Any:
    """The service's own value for one of the client's. Unchecked: what is stored is replayed."""
    return of(
        **{
            each.attribute: _value(each.kind, getattr(settings, each.name))
            for each in settings_of(of)
        }
    )


def _value(kind: kinds.Kind, value: Any) -> Any:
    match kind:
        case kinds.Duration():
            return None if value is None else value // timedelta(milliseconds=1)
        case kinds.Choice(members):
            return value and members(value)
        case kinds.PolicyChoice():
            return POLICIES[value.name.lower()]
        case kinds.Group(of):
            return value and _in_domain(of, value)
        case kinds.GroupList(of):
            return tuple(_in_domain(of, item) for item in value)
    return value


def _arms(arms: Iterable[banditd.ArmCounts]) -> list[ArmCounts]:
    return [
        replace(
            ArmCounts(*astuple(arm)), metrics=tuple(MetricCounts(*astuple(m)) for m in arm.metrics)
        )
        for arm in arms
    ]


def _report(
    event: banditd.LoggedReward | banditd.LoggedMetric,
    value: float,
    metric: str,
    origin: Origin | None,
) -> tuple[Reward, int]:
    how = Workings(*astuple(event.report)) if event.report else None
    return Reward(event.round, event.arm, value, metric, how, origin), _ms(event.time)


def _origin(event: banditd.LoggedReward | banditd.LoggedCancel) -> Origin | None:
    return Origin(_ms(event.decision_time), event.context) if event.decision_time else None


def _ms(time: datetime) -> int:
    return round(time.timestamp() * 1000)


def _too_new() -> FormatTooNew:
    return FormatTooNew("the log holds something that this release does not know; upgrade banditd")
