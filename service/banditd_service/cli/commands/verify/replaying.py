"""Feeds the client's log events to a replay."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from datetime import timedelta
from typing import Any

import banditd
from banditd import ChangeKind
from banditd_service.domain import kinds
from banditd_service.domain.errors import FormatTooNew
from banditd_service.domain.events import ArmCounts, MetricCounts, Reward, Workings
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.settings import settings_of
from banditd_service.stats.policies import POLICIES
from banditd_service.stats.verification.replay import Replay, Verified


def replay_log(experiment: banditd.Experiment, events: Iterator[banditd.LogEvent]) -> Verified:
    start = next(events)
    if experiment.policy is banditd.Policy.UNKNOWN or not isinstance(start, banditd.Checkpoint):
        raise _too_new()
    replay = Replay(
        _in_domain(Experiment, experiment), start.rounds, _arms(start.arms), start.model
    )
    for event in events:
        match event:
            case banditd.LoggedDecision():
                uniform = event.reason is banditd.Reason.UNIFORM
                replay.decision(
                    event.round, event.arm, uniform=uniform, excluded=event.exclude_arms
                )
            case banditd.LoggedReward():
                replay.reward(*_report(event, event.reward, ""))
            case banditd.LoggedMetric():
                replay.reward(*_report(event, event.value, event.metric))
            case banditd.LoggedCancel():
                replay.cancel(event.round, event.arm)
            case banditd.LoggedChange(kind=ChangeKind.ARM_ADDED):
                replay.add_arm(event.arm)
            case banditd.LoggedChange(kind=ChangeKind.ARM_RETIRED):
                replay.retire_arm(event.arm)
            case banditd.LoggedChange(kind=ChangeKind.PAUSED):
                replay.pause()
            case banditd.LoggedChange(kind=ChangeKind.CONCLUDED):
                replay.conclude()
            case banditd.LoggedChange(kind=ChangeKind.RESUMED):
                replay.resume()
            case banditd.LoggedChange(kind=ChangeKind.CREATED | ChangeKind.UPDATED):
                pass
            case banditd.Totals():
                return replay.finish(event.rounds, _arms(event.arms), event.model)
            case _:
                break
    raise _too_new()


def _in_domain(of: type, settings: object) -> Any:
    """The service's own value for one of the client's."""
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
    event: banditd.LoggedReward | banditd.LoggedMetric, value: float, metric: str
) -> tuple[Reward, int]:
    how = Workings(*astuple(event.report)) if event.report else None
    return Reward(event.round, event.arm, value, metric, how), round(event.time.timestamp() * 1000)


def _too_new() -> FormatTooNew:
    return FormatTooNew("the log holds something that this release does not know; upgrade banditd")
