"""The service against a plain Python model of it, under any order of calls."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused
from tests.support.server import verified
from tests.support.textbook import ucb1_choice, ucb1_near_ties

ARMS = st.sampled_from("abcd")
UNITS = st.sampled_from(["ann", "bob", "cy"])
REWARDS = st.sampled_from([0.0, 0.25, 1.0, 2.0])
REQUEST_IDS = st.sampled_from(["r1", "r2", "r3"])
EXCLUSIONS = st.sampled_from(["", "", "", "a", "b", "ab", "bc", "abcd"])
# How the reward, or a metric, takes its reports.
RULES = st.fixed_dictionaries(
    {
        "aggregation": st.sampled_from([pb.AGGREGATION_FIRST, pb.AGGREGATION_SUM]),
        "clip": st.booleans(),
    }
)
REPORTS = {
    "reward": REWARDS,
    "metric": st.sampled_from(["", "", "m"]),
    "event_id": st.sampled_from(["", "e1", "e2"]),
}


@dataclass
class Pull:
    arm: str
    round: int
    measures: set  # those that there were when it was made
    holders: int = 1
    cancelled: bool = False
    sums: dict = field(default_factory=dict)  # by metric
    events: set = field(default_factory=set)


class Refused(Exception):
    """Its argument is the status code."""


class Model:
    def __init__(self, rule):
        self.rules, self.made, self.withdrawn = {"": rule}, [], set()
        self.pulls, self.observations, self.sums = ({"a": 0, "b": 0} for _ in range(3))
        self.retired, self.payloads = set(), {}
        self.control, self.paused, self.winner = "a", False, ""
        self.units, self.requests = {}, {}

    def check_active(self, arm, if_retired="FAILED_PRECONDITION"):
        if arm not in self.pulls:
            raise Refused("INVALID_ARGUMENT")
        if arm in self.retired:
            raise Refused(if_retired)

    def select(self, served, unit, request_id="", force_arm="", exclude_arms=()):
        """The arm, the reason and the pull behind it. `served()` tells how a draw came out."""
        if request_id in self.requests:
            arguments, answer = self.requests[request_id]
            if arguments != (unit, force_arm, exclude_arms):
                raise Refused("INVALID_ARGUMENT")
            return answer
        answer = self._decide(served, unit, force_arm, exclude_arms)
        if request_id:
            self.requests[request_id] = (unit, force_arm, exclude_arms), answer
        if request_id in self.withdrawn:
            self._let_go(answer[2])
        return answer

    def _decide(self, served, unit, force_arm, excluded):
        if force_arm:
            self.check_active(force_arm)
            return force_arm, pb.REASON_FORCED, None
        eligible = [arm for arm in self.pulls if arm not in {*self.retired, *excluded}]
        if not eligible:
            raise Refused("FAILED_PRECONDITION")
        stand_in = (
            self.control if self.control in eligible else eligible[0],
            pb.REASON_EXCLUDED,
            None,
        )
        if self.paused:
            return stand_in if self.control in excluded else (self.control, pb.REASON_PAUSED, None)
        if self.winner:
            return stand_in if self.winner in excluded else (self.winner, pb.REASON_CONCLUDED, None)
        if (pull := self.units.get(unit)) and pull.arm not in self.retired and not pull.cancelled:
            if pull.arm in excluded:
                return stand_in
            pull.holders += 1
            return pull.arm, pb.REASON_STICKY, pull
        due = [ucb1_choice(self.pulls, self.sums, arms=eligible)]
        if self.pulls != self.observations:
            due = ucb1_near_ties(self.pulls, self.sums, arms=eligible)
        arm = served().arm
        assert arm in due
        assert served().propensity == 1 / len(due)
        self.pulls[arm] += 1
        self.made.append(pull := Pull(arm, len(self.made) + 1, set(self.rules)))
        if unit:
            self.units[unit] = pull
        return arm, pb.REASON_POLICY, pull

    def report(self, pull, reward, metric, event_id):
        if metric not in self.rules or (reward > 1 and not self.rules[metric]["clip"]):
            raise Refused("INVALID_ARGUMENT")
        if pull is None or pull.cancelled or metric not in pull.measures:
            return pb.OUTCOME_IGNORED
        is_sum = self.rules[metric]["aggregation"] == pb.AGGREGATION_SUM
        stands = metric in pull.sums and (pull.sums[metric] or not reward)  # a 0 gives way
        if (event_id and (metric, event_id) in pull.events) if is_sum else stands:
            return pb.OUTCOME_DUPLICATE
        pull.events.add((metric, event_id))
        pull.sums[metric] = pull.sums.get(metric, 0) + min(reward, 1)
        self.observations[pull.arm], self.sums[pull.arm] = self.figures(pull.arm, "")
        return pb.OUTCOME_RECORDED

    def figures(self, arm, metric):
        """Its observations and their sum."""
        pulls = (each for each in self.made if each.arm == arm and metric in each.sums)
        worths = [min(each.sums[metric], 1) for each in pulls]
        return len(worths), sum(worths)

    def cancel(self, pull):
        if pull and not (pull.sums or pull.cancelled):
            pull.cancelled = True
            self.pulls[pull.arm] -= 1
        return bool(pull and pull.cancelled)

    def withdraw(self, request_id):
        _, (_, _, pull) = self.requests.get(request_id, (None, [None] * 3))
        if request_id not in self.withdrawn:
            self.withdrawn.add(request_id)
            self._let_go(pull)
        return bool(pull and pull.cancelled)

    def _let_go(self, pull):
        if pull:
            pull.holders -= 1
            self.cancel(pull if pull.holders == 0 else None)

    def add_metric(self, rule):
        if self.rules.setdefault("m", rule) != rule:
            raise Refused("INVALID_ARGUMENT")

    def add_arm(self, arm):
        self.retired.discard(arm)
        for counts in (self.pulls, self.observations, self.sums):
            counts.setdefault(arm, 0)

    def retire_arm(self, arm):
        if arm not in self.pulls:
            raise Refused("NOT_FOUND")
        if arm in (self.control, self.winner):
            raise Refused("FAILED_PRECONDITION")
        self.retired.add(arm)

    def update(self, control, payload):
        self.check_active(control, if_retired="INVALID_ARGUMENT")
        self.control, self.payloads[control] = control, payload

    def pause(self):
        self.paused = True

    def resume(self, reopen):
        if self.winner and not (reopen or self.paused):
            raise Refused("FAILED_PRECONDITION")
        self.paused, self.winner = False, "" if reopen else self.winner

    def conclude(self, winner):
        self.check_active(winner)
        self.paused, self.winner = False, winner


class Machine(RuleBasedStateMachine):
    def __init__(self, replicas, name):
        super().__init__()
        self._replicas, self._turns = replicas, count()
        self.name, self.model, self.decisions = name, None, []

    @initialize(rule=RULES)
    def create(self, rule):
        self.model = Model(rule)
        self.api.create(self.name, **rule)

    @property
    def api(self):
        """Another replica for each call."""
        return self._replicas[next(self._turns) % len(self._replicas)].api

    def both(self, modelled, real):
        """The two results, or None if both refused alike."""
        try:
            expected = modelled()
        except Refused as refusal:
            with refused(*refusal.args):
                real()
            return None
        return expected, real()

    def manage(self, modelled, method, **fields):
        self.both(
            lambda: modelled(*fields.values()),
            lambda: self.api.call(method, name=self.name, **fields),
        )

    @rule(
        unit=st.just("") | UNITS,
        request_id=st.just("") | REQUEST_IDS,
        exclude_arms=EXCLUSIONS.map(list),
        force_arm=st.sampled_from(["", "", "", "", "b", "c"]),
    )
    def select(self, **fields):
        served = cache(lambda: self.api.select(self.name, **fields))
        results = self.both(lambda: self.model.select(served, **fields), served)
        if results:
            (arm, reason, pull), got = results
            assert (got.arm, got.reason, got.round) == (arm, reason, pull.round if pull else 0)
            assert got.payload == self.model.payloads.get(arm, "")
            self.decisions.append((got, pull))

    @rule(units=st.lists(st.just("") | UNITS, max_size=6))
    def select_in_a_batch(self, units):
        selects = [{"experiment": self.name, "unit": unit} for unit in units]
        for unit, got in zip(units, self.api.call("Batch", selects=selects).selects, strict=True):
            arm, reason, pull = self.model.select(lambda got=got: got.response, unit)
            assert (got.response.arm, got.response.reason) == (arm, reason)
            self.decisions.append((got.response, pull))

    @precondition(lambda self: self.decisions)
    @rule(
        choice=st.integers(0),
        reports=st.lists(st.fixed_dictionaries(REPORTS), min_size=1, max_size=3),
    )
    def report(self, choice, reports):
        decision, pull = self.decisions[choice % len(self.decisions)]
        for report in reports:
            self.check_report(pull, report, decision_id=decision.decision_id)

    @rule(unit=UNITS, **REPORTS)
    def report_unit(self, unit, **report):
        self.check_report(self.model.units.get(unit), report, unit=unit)

    def check_report(self, pull, report, **target):
        results = self.both(
            lambda: self.model.report(pull, **report),
            lambda: self.api.call("ReportReward", experiment=self.name, **report, **target),
        )
        if results:
            outcome, got = results
            assert got.outcome == outcome
            if pull:
                observations, total = self.model.figures(pull.arm, report["metric"])
                assert (got.arm, got.observations) == (pull.arm, observations)
                if not report["metric"]:
                    assert got.mean == total / max(self.model.pulls[pull.arm], 1)

    @precondition(lambda self: self.decisions)
    @rule(choice=st.integers(0))
    def cancel(self, choice):
        decision, pull = self.decisions[choice % len(self.decisions)]
        assert self.api.cancel(self.name, decision) == self.model.cancel(pull)

    @rule(units=st.lists(UNITS, min_size=1, max_size=2))
    def cancel_units_in_a_batch(self, units):
        cancels = [{"experiment": self.name, "unit": unit} for unit in units]
        for unit, got in zip(units, self.api.call("Batch", cancels=cancels).cancels, strict=True):
            assert got.response.cancelled == self.model.cancel(self.model.units.get(unit))

    @rule(request_id=REQUEST_IDS)
    def cancel_request(self, request_id):
        assert self.api.cancel(self.name, request_id=request_id) == self.model.withdraw(request_id)

    @rule(rule=RULES)
    def add_metric(self, rule):
        self.both(
            lambda: self.model.add_metric(rule),
            lambda: self.api.update(self.name, metrics=[{"name": "m", **rule}]),
        )

    @rule(arm=ARMS)
    def add_arm(self, arm):
        self.manage(lambda _: self.model.add_arm(arm), "AddArm", arm={"name": arm})

    @rule(arm=ARMS)
    def retire_arm(self, arm):
        self.manage(self.model.retire_arm, "RetireArm", arm=arm)

    @rule(arm=ARMS, payload=st.text(max_size=3))
    def update(self, arm, payload):
        self.both(
            lambda: self.model.update(arm, payload),
            lambda: self.api.update(
                self.name, control=arm, arms=[{"name": arm, "payload": payload}]
            ),
        )

    @rule(halt=st.sampled_from(["", "", *"abc"]))
    def pause_or_conclude(self, halt):
        if halt:
            self.manage(self.model.conclude, "ConcludeExperiment", winner=halt)
        else:
            self.manage(self.model.pause, "PauseExperiment")

    @rule(reopen=st.sampled_from([True, True, False]))
    def resume(self, reopen):
        self.manage(self.model.resume, "ResumeExperiment", reopen=reopen)

    @invariant()
    def the_totals_agree(self):
        model = self.model
        assert self.api.totals(self.name) == {
            arm: (model.pulls[arm], model.observations[arm], model.sums[arm]) for arm in model.pulls
        }

    def teardown(self):
        if not self.model:
            return
        cancelled = Counter(pull.arm for pull in self.model.made if pull.cancelled)
        for arm in self.api.audit(self.name, include_timeline=True).arms:
            assert arm.cancelled == cancelled[arm.name]
            measured = [p for p in self.model.made if p.arm == arm.name and "m" in p.measures]
            pulls = sum(not pull.cancelled for pull in measured)
            for metric in arm.metrics:
                observations, total = self.model.figures(arm.name, "m")
                assert (metric.observations, metric.mean) == (observations, total / max(pulls, 1))
        assert verified(self._replicas[0], self.name)["ok"]
        self.api.call("DeleteExperiment", name=self.name)


def test_no_order_of_calls_tells_the_service_from_the_model(replicas, name):
    run_state_machine_as_test(
        lambda: Machine(replicas, name), settings=settings(max_examples=20, stateful_step_count=50)
    )
