"""Replays an exported log, and checks each event against those before it and the totals."""

import json
import math
from array import array
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import chain, zip_longest
from typing import NoReturn

import banditd
from banditd import ArmCounts, ChangeKind, Checkpoint, LogEvent, LoggedChange, MetricCounts, Totals
from banditd._protobuf import decode_event
from banditd.v1 import banditd_pb2 as pb
from banditd_service.cli.definitions import from_client
from banditd_service.domain import limits
from banditd_service.domain.errors import FormatTooNew, quote
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.rewards import Measure
from banditd_service.stats import handover
from banditd_service.stats.verification import ChoiceChecker, Mismatch, Origin

# Two bytes are kept of each round: its arm's index, which is below limits.MAX_ARMS, and its state.
# A reward that equals the default has a state of its own, since a later report may replace it.
_DEFAULTED, _REWARDED, _CANCELLED, _STATE, _ARM = 0x4000, 0x8000, 0xC000, 0xC000, 0x3FFF
_EARLY_ROUNDS = 4096  # in one array, of those before the checkpoint
_NO_ORIGIN: Origin = 0, {}
_MOST_TRIES = 5

_Step = Callable[[int, int, float], None]  # takes an event's round, time and value
_WithOrigin = pb.LoggedReward | pb.LoggedCancel
_WithReport = pb.LoggedReward | pb.LoggedMetric


@dataclass(frozen=True, slots=True)
class Verified:
    """What a sound log held."""

    first_round: int
    last_round: int
    decisions: int
    recomputed: int  # decisions whose arm was confirmed to be the policy's choice or a near tie
    rewards: int  # reports of any kind
    cancelled: int = 0


@dataclass(slots=True)
class _Reported:
    """A decision's sums and metrics, which are remembered for one window."""

    first_ms: int
    reports: dict[str | None, int] = field(default_factory=dict)  # by tracked metric, or None
    sums: dict[str, float] = field(default_factory=dict)  # by metric
    events: set[str] = field(default_factory=set)


def replay_live(client: banditd.Client, name: str) -> tuple[banditd.Experiment, Verified]:
    """Starts again if the log is trimmed faster than it is read."""
    for _ in range(_MOST_TRIES - 1):
        try:
            return _fetch_and_replay(client, name)
        except banditd.BanditError as error:
            if error.reason != "CURSOR_EXPIRED":
                raise
    return _fetch_and_replay(client, name)


def _fetch_and_replay(client: banditd.Client, name: str) -> tuple[banditd.Experiment, Verified]:
    # The policy is read before the log, which records any later change of it. The rest is read
    # after the log's end is fixed, so that it has every arm and metric that the log has.
    steering = handover.steering_of(from_client(client.get(name)))
    first = next(pages := client._log_pages(name))
    live = client.get(name)
    experiment = handover.steered(from_client(live), steering)
    return live, replay(experiment, chain([first], pages), _share_since_ms(client.changes(name)))


def _share_since_ms(changes: Sequence[banditd.Change]) -> float:
    """Since when the uniform share has surely been the present one. The log does not record it."""
    for change in reversed(changes):
        if change.kind is ChangeKind.CREATED:
            return -math.inf
        if change is changes[0] or any(each.name == "uniform_share" for each in change.fields):
            return round(change.time.timestamp() * 1000)
    return math.inf


def replay(
    experiment: Experiment, pages: Iterable[pb.LogColumns], share_since_ms: float = -math.inf
) -> Verified:
    """Raises Mismatch for the first round that differs.

    Propensities are checked after `share_since_ms`, when the uniform share was the experiment's.
    """
    log = None
    for page in pages:
        log = log or _Replay(experiment, page.templates[page.template_indexes[0]], share_since_ms)
        steps = [log.step_for(template) for template in page.templates]
        columns = page.template_indexes, page.rounds, page.times_ms, page.values
        for index, round, time_ms, value in zip(*columns, strict=True):
            steps[index](round, time_ms, value)
    if not (log and log.result):
        raise _too_new()
    return log.result


def _too_new() -> FormatTooNew:
    return FormatTooNew("the log holds something that this release does not know; upgrade banditd")


class _Replay:
    """Starts from what a checkpoint holds, and keeps two to six bytes for each later round."""

    def __init__(self, experiment: Experiment, first: pb.LogEvent, share_since_ms: float) -> None:
        if not isinstance(checkpoint := decode_event(experiment.name, first), Checkpoint):
            raise _too_new()
        arms = checkpoint.arms
        start = json.loads(checkpoint.model or "{}") or handover.steering_of(experiment)
        counts = {a.name: (not a.retired, (a.pulls, a.observations, a.reward_sum)) for a in arms}
        self.result: Verified | None = None
        self._choices = ChoiceChecker(handover.steered(experiment, start), counts, start)
        self._index = self._choices.index  # grows as arms are added
        self._measures = {each.metric: each for each in experiment.measures}
        self._window_ms, self._share_since_ms = experiment.reward_window_ms, share_since_ms
        self._start = self._rounds = checkpoint.rounds
        self._stopped = ""
        self._report_count = self._cancel_count = 0
        self._cancelled = Counter({arm.name: arm.cancelled for arm in arms})
        self._clipped = Counter({arm.name: arm.clipped for arm in arms})
        self._metrics = {(arm.name, each.name): each for arm in arms for each in arm.metrics}
        self._reported: OrderedDict[int, _Reported] = OrderedDict()
        self._decided = array("H")
        self._origins = array("I")  # checksums of the latest rounds' origins, where needed
        # Of the decisions before the checkpoint: how many may still be rewarded, and their states.
        self._unrewarded = {arm.name: arm.pulls - arm.observations for arm in arms}
        self._early: dict[int, array[int]] = defaultdict(lambda: array("H", [0]) * _EARLY_ROUNDS)
        if (pulls := sum(arm.pulls + arm.cancelled for arm in arms)) != self._start:
            raise Mismatch(self._start, f"the checkpoint's pulls add up to {pulls}")

    def step_for(self, template: pb.LogEvent) -> _Step:
        """What to do for each event of this template."""
        match template.WhichOneof("event"):
            case "decision":
                return self._step_for_decision(template.decision)
            case "reward":
                return partial(self._reward, template.reward)
            case "metric":
                return partial(self._metric, template.metric)
            case "cancel":
                return partial(self._cancel, template.cancel)
        event = decode_event(self._choices.experiment.name, template)
        return lambda _round, time_ms, _value: self._other(event, time_ms)

    def _step_for_decision(self, event: pb.LoggedDecision) -> _Step:
        """Reads the message only once, since most of a log is decisions."""
        arm, excluded, context = event.arm, event.exclude_arms[:], dict(event.context)
        stated = event.propensity if event.HasField("propensity") else math.nan
        by_policy = event.reason != pb.REASON_UNIFORM

        def step(round: int, time_ms: int, _value: float) -> None:
            if round != (due := self._rounds + 1):
                self._fail(due, f"it is missing, and the log has round {round} in its place")
            if self._stopped:
                self._fail(round, f"it was decided while the experiment was {self._stopped}")
            index = self._index.get(arm)
            if index is None or not self._choices.active[index]:
                self._fail(round, f"it gave {quote(arm)}, which was not an active arm")
            if arm in excluded:
                self._fail(round, f"it gave {quote(arm)}, which was excluded")
            left_out = [self._index[a] for a in excluded if a in self._index] if excluded else ()
            self._rounds, origin = round, (time_ms, context)
            self._decided.append(index)
            if self._choices.weighs_origins:
                self._origins.append(_checksum(origin))
            propensity = stated if time_ms > self._share_since_ms else math.nan
            self._choices.pull(round, index, origin, left_out, propensity, by_policy)

        return step

    def _reward(self, event: pb.LoggedReward, round: int, time_ms: int, value: float) -> None:
        records, place = self._pull_of(round, arm := event.arm, "reward")
        state, measure, earlier = records[place] & _STATE, self._measures[""], None
        rewards = measure.rewards
        if event.HasField("report") or measure.is_sum or not rewards.low <= value <= rewards.high:
            earlier, is_clipped = self._check_report(measure, event, round, time_ms, value)
            self._clipped[arm] += is_clipped
        if earlier is None:
            if state:
                self._fail(round, "it was rewarded twice")
            if round <= self._start:
                self._claim(round, arm, "reward")
        elif not measure.is_sum and state != _DEFAULTED and (state or round > self._start):
            self._fail(round, "its reward replaced one that was not the default")
        records[place] += (_DEFAULTED if value == rewards.default else _REWARDED) - state
        self._report_count += 1
        origin = self._origin(event, "reward", round, time_ms)
        self._choices.reward(self._index[arm], origin, time_ms, value, earlier)

    def _metric(self, event: pb.LoggedMetric, round: int, time_ms: int, value: float) -> None:
        arm, name = event.arm, event.metric
        self._pull_of(round, arm, "reward")
        if not (measure := self._measures.get(name)):
            what = f"the metric {quote(name)}"
            self._fail(round, f"it has {what}, which the experiment does not measure")
        earlier, is_clipped = self._check_report(measure, event, round, time_ms, value)
        self._report_count += 1
        was = self._metrics.get((arm, name)) or MetricCounts(name, 0, 0.0, 0)
        observations = was.observations + (earlier is None)
        total = was.sum + (value - (earlier or 0.0))
        self._metrics[arm, name] = MetricCounts(name, observations, total, was.clipped + is_clipped)

    def _cancel(self, event: pb.LoggedCancel, round: int, time_ms: int, _value: float) -> None:
        records, place = self._pull_of(round, arm := event.arm, "cancel")
        if records[place] & _STATE or round in self._reported:
            self._fail(round, "it was cancelled though it had a report")
        if round <= self._start:
            self._claim(round, arm, "cancel")
        records[place] |= _CANCELLED
        self._cancel_count += 1
        self._cancelled[arm] += 1
        origin = self._origin(event, "cancel", round, time_ms)
        self._choices.cancel(self._index[arm], origin, time_ms)

    def _other(self, event: LogEvent, time_ms: int) -> None:
        choices = self._choices
        match event:
            case LoggedChange(kind=ChangeKind.ARM_ADDED, arm=arm):
                if arm not in self._index and len(self._index) == len(choices.active):
                    self._fail(self._rounds, f"after it {quote(arm)} was added, which is no arm")
                choices.add_arm(arm, time_ms)
            case LoggedChange(kind=ChangeKind.ARM_RETIRED, arm=arm):
                if arm not in self._index:
                    self._fail(self._rounds, f"after it {quote(arm)} was retired, which is no arm")
                choices.set_active(self._index[arm], False)
            case LoggedChange(kind=ChangeKind.PAUSED | ChangeKind.CONCLUDED):
                self._stopped = event.kind
            case LoggedChange(kind=ChangeKind.RESUMED):
                self._stopped = ""
            case LoggedChange(kind=ChangeKind.CREATED | ChangeKind.UPDATED) | Checkpoint():
                pass
            case Totals():
                self.result = self._compare_with(event)
            case _:
                raise _too_new()
        if isinstance(event, LoggedChange) and event.model:
            choices.steer(json.loads(event.model), time_ms)

    def _compare_with(self, totals: Totals) -> Verified:
        """Sums were added in the same order as in Redis, so they must be equal."""
        choices, last, rounds = self._choices, self._rounds, totals.rounds
        choices.check()
        if rounds != last:
            self._fail(min(rounds, last) + 1, f"the log has {last} rounds, the totals {rounds}")
        for ours, stored in zip_longest(map(self._counts_of, self._index), totals.arms):
            if ours is None or stored is None:
                arms = len(self._index)
                self._fail(last, f"the log has {arms} arms, the totals {len(totals.arms)}")
            for name in (each.name for each in fields(ours)):
                if (logged := getattr(ours, name)) != (total := getattr(stored, name)):
                    difference = f"{quote(ours.name)} {name} = {logged!r}, the totals {total!r}"
                    self._fail(last, f"by then the log gives {difference}")
        if totals.model and not choices.has_model(json.loads(totals.model)):
            self._fail(last, "by then the log gives the policy another model than the totals do")
        return Verified(
            first_round=self._start + 1,
            last_round=last,
            decisions=last - self._start,
            recomputed=choices.confirmed,
            rewards=self._report_count,
            cancelled=self._cancel_count,
        )

    def _counts_of(self, arm: str) -> ArmCounts:
        index, found = self._index[arm], (self._metrics.get((arm, m)) for m in self._measures)
        counts = *self._choices.counts[index], self._cancelled[arm], self._clipped[arm]
        return ArmCounts(arm, not self._choices.active[index], *counts, tuple(filter(None, found)))

    def _pull_of(self, round: int, arm: str, noun: str) -> tuple["array[int]", int]:
        """Where the decision that an event names is kept. It must be a pull of that arm."""
        if not 1 <= round <= self._rounds:
            self._fail(round, f"it has a {noun} but no decision before that")
        if round > self._start:
            records, place = self._decided, round - self._start - 1
        else:
            records, place = self._early[round // _EARLY_ROUNDS], round % _EARLY_ROUNDS
        if records[place] >= _CANCELLED:
            self._fail(round, f"it has a {noun} after it was cancelled")
        if round > self._start and (given := self._choices.names[records[place] & _ARM]) != arm:
            self._fail(round, f"it gave {quote(given)}, but its {noun} went to {quote(arm)}")
        if arm not in self._index:
            self._claim(round, arm, noun)  # fails, since an unknown arm has no open pull
        return records, place

    def _claim(self, round: int, arm: str, noun: str) -> None:
        """A first reward, or a cancel, uses up a pull that was open at the checkpoint."""
        if self._unrewarded.get(arm, 0) <= 0:
            self._fail(round, f"its {noun} went to {quote(arm)}, which had no pull awaiting one")
        self._unrewarded[arm] -= 1

    def _origin(self, event: _WithOrigin, noun: str, round: int, time_ms: int) -> Origin:
        """The origin that an event gives, checked against its decision's if that was seen."""
        if not self._choices.weighs_origins:
            return _NO_ORIGIN
        origin = event.decision_time.ToMilliseconds(), dict(event.context)
        if not event.HasField("decision_time") or origin[0] > time_ms:
            self._fail(round, f"its {noun} does not say when it was decided")
        since = self._rounds - round
        if since < len(self._origins) and self._origins[-1 - since] != _checksum(origin):
            self._fail(round, f"its {noun} has another time or context than it had")
        return origin

    def _check_report(
        self, measure: Measure, event: _WithReport, round: int, time_ms: int, worth: float
    ) -> tuple[float | None, bool]:
        """Checks that the reports come to this worth. Gives the worth before this one, if there was
        any, and whether this one was clipped."""
        what = f"metric {quote(measure.metric)}" if measure.metric else "reward"
        report = event.report if event.HasField("report") else pb.LoggedReport(value=worth)
        sent, earlier = report.value, report.earlier_sum if report.HasField("earlier_sum") else None
        counted = measure.held(sent)
        if counted != sent and not measure.clip:
            self._fail(round, f"its {what} of {sent!r} is outside the range")
        replaces = earlier is not None and not measure.is_sum
        if replaces and not earlier == measure.rewards.default != counted:
            self._fail(round, f"its {what} was reported twice")
        total = counted if replaces else (earlier or 0.0) + counted
        if worth != measure.held(total):
            self._fail(round, f"its {what} is {worth!r}, but its reports come to {total!r}")
        if measure.is_sum or measure.metric:
            so_far = self._reported_of(round, time_ms)
            known = so_far.sums.get(measure.metric)
            if known not in (None, earlier) and not measure.is_sum:
                self._fail(round, f"its {what} was reported twice")
            # Reports before the checkpoint are taken on trust.
            if known != earlier and (known is not None or round > self._start):
                self._fail(round, f"its {what} was added to {earlier!r}, not to {known!r}")
            if report.event_hash in so_far.events:
                self._fail(round, f"an event counted twice towards its {what}")
            if report.event_hash:
                so_far.events.add(report.event_hash)
            counter = measure.metric if measure.event else None
            so_far.reports[counter] = so_far.reports.get(counter, 0) + 1
            if so_far.reports[counter] > limits.MAX_REPORTS_PER_DECISION:
                self._fail(round, "it took too many reports")
            so_far.sums[measure.metric] = total
        return None if earlier is None else measure.held(earlier), counted != sent or worth != total

    def _reported_of(self, round: int, time_ms: int) -> _Reported:
        reported = self._reported
        while reported and next(iter(reported.values())).first_ms + self._window_ms < time_ms:
            reported.popitem(last=False)
        return reported.setdefault(round, _Reported(time_ms))

    def _fail(self, round: int, problem: str) -> NoReturn:
        self._choices.check()  # an earlier decision that is still waiting may be wrong too
        raise Mismatch(round, problem)


def _checksum(origin: Origin) -> int:
    time_ms, context = origin
    return hash((time_ms, frozenset(context.items()))) & 0xFFFFFFFF
