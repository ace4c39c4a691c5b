"""Replays a log through the numpy policies and checks it against the stored totals.

Feed a `Replay` the log's events in order, then call `finish`. Any call may raise `Mismatch`, which
names the first round that differs, though that round may have been fed some calls earlier.
"""

import json
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import zip_longest
from typing import NoReturn
from zlib import crc32

from banditd_service.domain.errors import quote
from banditd_service.domain.events import ArmCounts, Cancelled, MetricCounts, Origin, Reward
from banditd_service.domain.experiment import Experiment
from banditd_service.stats.verification import handover
from banditd_service.stats.verification.choices import ChoiceChecker
from banditd_service.stats.verification.learnt import LearntChecker
from banditd_service.stats.verification.reports import Effect, ReportChecker, WrongReport

# What is known of a round: its arm's index, which is below limits.MAX_ARMS, and any of three
# states. One whose reward is so far the default may get another.
_DEFAULTED, _REWARDED, _CANCELLED, _STATE, _ARM = 0x4000, 0x8000, 0xC000, 0xC000, 0x3FFF
_PAGE_ROUNDS = 4096
_NO_ORIGIN = Origin(0, {})


@dataclass(frozen=True, slots=True)
class Verified:
    """What a sound log held."""

    first_round: int
    last_round: int
    decisions: int
    recomputed: int  # decisions with no chance in them but a lot's, each confirmed
    rewards: int  # reports of any kind
    cancelled: int = 0


class Mismatch(Exception):
    """The log is not what the policy and the totals imply."""

    def __init__(self, round: int, problem: str) -> None:
        super().__init__(f"round {round}: {problem}")
        self.round = round
        self.problem = problem


@dataclass(slots=True)
class _Extras:
    cancelled: int = 0
    clipped: int = 0
    metrics: dict[str, MetricCounts] = field(default_factory=dict)

    def add(self, report: Reward, effect: Effect) -> None:
        if not report.metric:
            self.clipped += effect.is_clipped
            return
        was = self.metrics.get(report.metric) or MetricCounts(report.metric)
        self.metrics[report.metric] = MetricCounts(
            report.metric,
            was.observations + (effect.earlier is None),
            was.sum + (report.value - (effect.earlier or 0.0)),
            was.clipped + effect.is_clipped,
        )


class Replay:
    """Starts from what a checkpoint holds, and keeps two to six bytes for each later round."""

    def __init__(
        self, experiment: Experiment, rounds: int, arms: Sequence[ArmCounts], model: str = ""
    ) -> None:
        self._metrics = [metric.name for metric in experiment.metrics]
        self._reports = ReportChecker(experiment, rounds)
        self._start = self._rounds = rounds
        self._names = [arm.name for arm in arms]
        self._index = {name: index for index, name in enumerate(self._names)}
        start = json.loads(model) if model else handover.steering_of(experiment)
        self._experiment = handover.steered(experiment, start)
        self._checker = _checker_for(self._experiment, start)
        for arm in arms:
            self._checker.append_arm(not arm.retired, arm.pulls, arm.observations, arm.reward_sum)
        self._extras: dict[str, _Extras] = defaultdict(_Extras)
        for arm in arms:
            metrics = {each.name: each for each in arm.metrics}
            self._extras[arm.name] = _Extras(arm.cancelled, arm.clipped, metrics)
        self._stopped = ""
        self._reward_count = self._cancel_count = 0
        self._decided = array("H")
        self._origins = array("I")  # a checksum for each of the latest rounds whose model needs it
        # Of the decisions before the checkpoint: how many may still be rewarded, and their states.
        self._unrewarded = {arm.name: arm.pulls - arm.observations for arm in arms}
        self._early: dict[int, array[int]] = defaultdict(lambda: array("H", [0]) * _PAGE_ROUNDS)
        if (pulls := sum(arm.pulls + arm.cancelled for arm in arms)) != rounds:
            raise Mismatch(rounds, f"the checkpoint's pulls add up to {pulls}")

    def decision(
        self,
        round: int,
        arm: str,
        origin: Origin,
        *,
        uniform: bool,
        excluded: Sequence[str] = (),
        propensity: float | None = None,  # if it followed from the experiment's uniform share
    ) -> None:
        due = self._rounds + 1
        if round != due:
            self._fail(due, f"it is missing, and the log has round {round} in its place")
        if self._stopped:
            self._fail(round, f"it was decided while the experiment was {self._stopped}")
        index = self._index.get(arm)
        if index is None or not self._checker.active[index]:
            self._fail(round, f"it gave {quote(arm)}, which was not an active arm")
        if arm in excluded:
            self._fail(round, f"it gave {quote(arm)}, which was excluded")
        self._rounds = round
        self._decided.append(index)
        left_out = [self._index[name] for name in excluded if name in self._index]
        if self._experiment.weighs_origins:
            self._origins.append(_checksum(origin))
        self._checker.pull(round, index, left_out, origin, propensity, by_policy=not uniform)
        self._check_if_full()

    def reward(self, report: Reward, time_ms: int) -> None:
        """A report of the reward or a metric. Its decision may precede the checkpoint."""
        round, arm = report.round, report.arm
        state = self._state(round, arm, "reward")
        try:
            effect = self._reports.check(report, time_ms)
        except WrongReport as wrong:
            self._fail(round, str(wrong))
        self._reward_count += 1
        self._extras[arm].add(report, effect)
        if report.metric:
            return
        reward = self._experiment.measures[0]
        if effect.earlier is None:
            if state:
                self._fail(round, "it was rewarded twice")
            self._claim(round, arm, "reward")
        elif not reward.is_sum and state != _DEFAULTED and (state or round > self._start):
            self._fail(round, "its reward replaced one that was not the default")
        self._mark(round, _DEFAULTED if report.value == reward.rewards.default else _REWARDED)
        origin = self._origin(round, report.origin, "reward", time_ms)
        self._checker.reward(self._index[arm], report.value, effect.earlier, origin, time_ms)
        self._check_if_full()

    def cancel(self, cancelled: Cancelled, time_ms: int) -> None:
        round, arm = cancelled.round, cancelled.arm
        if self._state(round, arm, "cancel") or self._reports.has_any(round):
            self._fail(round, "it was cancelled though it had a report")
        self._claim(round, arm, "cancel")
        self._mark(round, _CANCELLED)
        self._cancel_count += 1
        self._extras[arm].cancelled += 1
        origin = self._origin(round, cancelled.origin, "cancel", time_ms)
        self._checker.cancel(self._index[arm], origin, time_ms)
        self._check_if_full()

    def add_arm(self, arm: str, time_ms: int) -> None:
        """Adds a new arm, or brings a retired one back."""
        self._check_choices()
        if arm in self._index:
            self._checker.active[self._index[arm]] = True
        else:
            self._index[arm] = len(self._names)
            self._names.append(arm)
            self._checker.append_arm(True, 0, 0, 0.0)
            if isinstance(self._checker, LearntChecker):
                self._checker.start_prior(time_ms)

    def steer(self, model: str, time_ms: int) -> None:
        """For a change of the policy, a parameter or the half-life."""
        self._check_choices()
        turn, old, checker = json.loads(model), self._experiment, self._checker
        new = self._experiment = handover.steered(old, turn)
        if not (_is_learnt(old) and _is_learnt(new)):
            self._checker = _checker_for(new, {})
            self._checker.confirmed = checker.confirmed
            for active, counts in zip(checker.active, checker.counts, strict=True):
                self._checker.append_arm(active, *counts)
        if isinstance(self._checker, LearntChecker):
            self._checker.steer(old, new, turn["noise"], time_ms)

    def retire_arm(self, arm: str) -> None:
        self._check_choices()
        if arm not in self._index:
            self._fail(self._rounds, f"after it {quote(arm)} was retired, which is no arm")
        self._checker.active[self._index[arm]] = False

    def pause(self) -> None:
        self._stopped = "paused"

    def conclude(self) -> None:
        self._stopped = "concluded"

    def resume(self) -> None:
        self._stopped = ""

    def finish(self, rounds: int, arms: Sequence[ArmCounts], model: str = "") -> Verified:
        """Compares the log with the totals. Sums were added in the same order, so must be equal."""
        self._check_choices()
        last = self._rounds
        if rounds != last:
            self._fail(min(rounds, last) + 1, f"the log has {last} rounds, the totals {rounds}")
        for ours, stored in zip_longest(self._arms(), arms):
            if ours is None or stored is None:
                self._fail(last, f"the log has {len(self._names)} arms, the totals {len(arms)}")
            if ours != stored:
                self._fail(last, _difference(ours, stored))
        if model and not self._has_model(json.loads(model)):
            self._fail(last, "by then the log gives the policy another model than the totals do")
        return Verified(
            first_round=self._start + 1,
            last_round=last,
            decisions=last - self._start,
            recomputed=self._checker.confirmed,
            rewards=self._reward_count,
            cancelled=self._cancel_count,
        )

    def _has_model(self, stored: handover.Handover) -> bool:
        steering, checker = handover.steering_of(self._experiment), self._checker
        return steering == {name: stored[name] for name in steering} and (
            isinstance(checker, ChoiceChecker) or checker.has_model(stored)
        )

    def _origin(self, round: int, logged: Origin | None, event: str, time_ms: int) -> Origin:
        """The origin that an event gives, checked against its decision's if that was seen."""
        if not self._experiment.weighs_origins:
            return _NO_ORIGIN
        if logged is None or logged.time_ms > time_ms:
            self._fail(round, f"its {event} does not say when it was decided")
        since = self._rounds - round
        if since < len(self._origins) and self._origins[-1 - since] != _checksum(logged):
            self._fail(round, f"its {event} has another time or context than it had")
        return logged

    def _arms(self) -> list[ArmCounts]:
        arms, checker = [], self._checker
        for name, active, counts in zip(self._names, checker.active, checker.counts, strict=True):
            extras = self._extras[name]
            metrics = tuple(
                extras.metrics[each] for each in self._metrics if each in extras.metrics
            )
            arms.append(
                ArmCounts(name, not active, *counts, extras.cancelled, extras.clipped, metrics)
            )
        return arms

    def _record(self, round: int) -> tuple["array[int]", int]:
        """Where what is known of a round is kept."""
        if round > self._start:
            return self._decided, round - self._start - 1
        return self._early[round // _PAGE_ROUNDS], round % _PAGE_ROUNDS

    def _state(self, round: int, arm: str, event: str) -> int:
        """The state of the decision that an event names, which must be a pull of that arm."""
        if not 1 <= round <= self._rounds:
            self._fail(round, f"it has a {event} but no decision before that")
        records, place = self._record(round)
        if records[place] & _STATE == _CANCELLED:
            self._fail(round, f"it has a {event} after it was cancelled")
        if round > self._start and (given := self._names[records[place] & _ARM]) != arm:
            self._fail(round, f"it gave {quote(given)}, but its {event} went to {quote(arm)}")
        if arm not in self._index:
            self._fail_without_pull(round, arm, event)
        return records[place] & _STATE

    def _claim(self, round: int, arm: str, event: str) -> None:
        """A decision's first reward, or its cancel, uses up one of its arm's open pulls."""
        if round <= self._start:
            if self._unrewarded.get(arm, 0) <= 0:
                self._fail_without_pull(round, arm, event)
            self._unrewarded[arm] -= 1

    def _mark(self, round: int, state: int) -> None:
        records, place = self._record(round)
        records[place] = records[place] & _ARM | state

    def _check_if_full(self) -> None:
        if self._checker.is_full:
            self._check_choices()

    def _check_choices(self) -> None:
        if wrong := self._checker.check():
            given = quote(self._names[wrong.given])
            due = " or ".join(quote(self._names[arm]) for arm in wrong.due)
            raise Mismatch(wrong.round, f"it gave {given}, but the policy chooses {due}{wrong.why}")

    def _fail_without_pull(self, round: int, arm: str, event: str) -> NoReturn:
        self._fail(round, f"its {event} went to {quote(arm)}, which had no pull awaiting one")

    def _fail(self, round: int, problem: str) -> NoReturn:
        self._check_choices()  # an earlier decision that is still waiting may be wrong too
        raise Mismatch(round, problem)


def _is_learnt(experiment: Experiment) -> bool:
    return experiment.has_memory or experiment.has_priors


def _checker_for(experiment: Experiment, start: handover.Handover) -> ChoiceChecker | LearntChecker:
    return LearntChecker(experiment, start) if _is_learnt(experiment) else ChoiceChecker(experiment)


def _checksum(origin: Origin) -> int:
    return crc32(repr((origin.time_ms, sorted(origin.context.items()))).encode())


def _difference(ours: ArmCounts, stored: ArmCounts) -> str:
    return next(
        f"by then the log gives {quote(ours.name)} {each.name} = {logged!r}, the totals {total!r}"
        for each in fields(ours)
        if (logged := getattr(ours, each.name)) != (total := getattr(stored, each.name))
    )
