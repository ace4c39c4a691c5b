"""Feeds the client's log events to a replay."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple

import banditd
from banditd import ChangeKind
from banditd_service.domain.errors import FormatTooNew
from banditd_service.domain.events import ArmCounts
from banditd_service.domain.experiment import Policy, Rewards
from banditd_service.stats.replay import Replay, Verified


def replay_log(experiment: banditd.Experiment, events: Iterator[banditd.LogEvent]) -> Verified:
    start = next(events)
    if experiment.policy is banditd.Policy.UNKNOWN or not isinstance(start, banditd.Checkpoint):
        raise _too_new()
    policy = Policy[experiment.policy.name]
    replay = Replay(policy, experiment.alpha, _rewards(experiment), start.rounds, _arms(start.arms))
    for event in events:
        match event:
            case banditd.LoggedDecision():
                uniform = event.reason is banditd.Reason.UNIFORM
                replay.decision(event.round, event.arm, uniform=uniform)
            case banditd.LoggedReward():
                replay.reward(event.round, event.arm, event.reward)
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
                return replay.finish(event.rounds, _arms(event.arms))
            case _:
                break
    raise _too_new()


def _rewards(experiment: banditd.Experiment) -> Rewards:
    default = experiment.default_reward or 0.0
    if experiment.sigma is not None:
        return Rewards.unbounded(experiment.sigma, default)
    return Rewards(experiment.reward_min or 0.0, experiment.reward_max or 0.0, default)


def _arms(arms: Iterable[banditd.ArmCounts]) -> list[ArmCounts]:
    return [ArmCounts(*astuple(arm)) for arm in arms]


def _too_new() -> FormatTooNew:
    return FormatTooNew("the log holds something that this release does not know; upgrade banditd")
