"""Checks that each logged report gives its decision the worth that the log says."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from banditd_service.domain import limits
from banditd_service.domain.errors import quote
from banditd_service.domain.events import Reward, Workings
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.rewards import Measure


class WrongReport(Exception):
    """Its text is the problem, said of the report's decision."""


class Effect(NamedTuple):
    earlier: float | None  # the worth that it replaces
    is_clipped: bool


_AS_SENT = Effect(None, is_clipped=False)


@dataclass(slots=True)
class _Reported:
    first_ms: int
    reports: int = 0
    sums: dict[str, float] = field(default_factory=dict)  # by metric
    events: set[str] = field(default_factory=set)


class ReportChecker:
    """Remembers a decision's sums and metrics for one window."""

    def __init__(self, experiment: Experiment, checkpoint_round: int) -> None:
        self._measures = {each.metric: each for each in experiment.measures}
        self._reward = experiment.measures[0]
        self._window_ms, self._start = experiment.reward_window_ms, checkpoint_round
        self._open: OrderedDict[int, _Reported] = OrderedDict()

    def has_any(self, round: int) -> bool:
        return round in self._open

    def check(self, report: Reward, time_ms: int) -> Effect:
        is_plain = not (report.metric or report.workings or self._reward.is_sum)
        if is_plain and self._reward.rewards.low <= report.value <= self._reward.rewards.high:
            return _AS_SENT
        what = f"metric {quote(report.metric)}" if report.metric else "reward"
        if (measure := self._measures.get(report.metric)) is None:
            raise WrongReport(f"it has the {what}, which the experiment does not measure")
        workings = report.workings or Workings(report.value)
        sent, earlier = workings.value, workings.earlier_sum
        counted = measure.held(sent)
        if counted != sent and not measure.clip:
            raise WrongReport(f"its {what} of {sent!r} is outside the range")
        replaces = earlier is not None and not measure.is_sum
        if replaces and not earlier == measure.rewards.default != counted:
            raise WrongReport(f"its {what} was reported twice")
        total = counted if replaces else (earlier or 0.0) + counted
        if report.value != measure.held(total):
            raise WrongReport(f"its {what} is {report.value!r}, but its reports come to {total!r}")
        if measure.is_sum or report.metric:
            so_far = self._remember(report.round, measure, workings, time_ms, what)
            so_far.sums[report.metric] = total
        was = None if earlier is None else measure.held(earlier)
        return Effect(was, counted != sent or report.value != total)

    def _remember(
        self, round: int, measure: Measure, workings: Workings, time_ms: int, what: str
    ) -> _Reported:
        while self._open and next(iter(self._open.values())).first_ms + self._window_ms < time_ms:
            self._open.popitem(last=False)
        so_far = self._open.setdefault(round, _Reported(time_ms))
        known = so_far.sums.get(measure.metric)
        if known not in (None, workings.earlier_sum) and not measure.is_sum:
            raise WrongReport(f"its {what} was reported twice")
        # Reports before the checkpoint are taken on trust.
        if known != workings.earlier_sum and (known is not None or round > self._start):
            raise WrongReport(f"its {what} was added to {workings.earlier_sum!r}, not to {known!r}")
        if workings.event_hash in so_far.events:
            raise WrongReport(f"an event counted twice towards its {what}")
        if workings.event_hash:
            so_far.events.add(workings.event_hash)
        so_far.reports += 1
        if so_far.reports > limits.MAX_REPORTS_PER_DECISION:
            raise WrongReport("it took too many reports")
        return so_far
