"""The service against a plain Python model of it, under any order of calls."""

from dataclasses import dataclass
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from banditd.v1 import banditd_pb2 as pb
from tests.support.api import refused
from tests.support.textbook import ucb1_choice

ARMS = st.sampled_from("abcd")
UNITS = st.sampled_from(["ann", "bob", "cy"])
REWARDS = st.sampled_from([0.0, 0.25, 1.0, 2.0])


@dataclass
class Pull:
    arm: str
    round: int
    rewarded: bool = False


class Refused(Exception):
    """Its argument is the status code."""


class Model:
    def __init__(self):
        self.pulls, self.observations, self.sums = ({"a": 0, "b": 0} for _ in range(3))
        self.retired, self.payloads = set(), {}
        self.control, self.paused, self.winner = "a", False, ""
        self.units, self.requests = {}, {}

    def check_active(self, arm, if_retired="FAILED_PRECONDITION"):
        if arm not in self.pulls:
            raise Refused("INVALID_ARGUMENT")
        if arm in self.retired:
            raise Refused(if_retired)

    def select(self, unit, request_id, force_arm):
        """The arm, the reason and the pull behind it."""
        if request_id in self.requests:
            arguments, answer = self.requests[request_id]
            if arguments != (unit, force_arm):
                raise Refused("INVALID_ARGUMENT")
            return answer
        answer = self._decide(unit, force_arm)
        if request_id:
            self.requests[request_id] = (unit, force_arm), answer
        return answer

    def _decide(self, unit, force_arm):
        if force_arm:
            self.check_active(force_arm)
            return force_arm, pb.REASON_FORCED, None
        if self.paused:
            return self.control, pb.REASON_PAUSED, None
        if self.winner:
            return self.winner, pb.REASON_CONCLUDED, None
        if (pull := self.units.get(unit)) and pull.arm not in self.retired:
            return pull.arm, pb.REASON_STICKY, pull
        active = [arm for arm in self.pulls if arm not in self.retired]
        arm = ucb1_choice(self.pulls, self.sums, arms=active)
        self.pulls[arm] += 1
        pull = Pull(arm, sum(self.pulls.values()))
        if unit:
            self.units[unit] = pull
        return arm, pb.REASON_POLICY, pull

    def report(self, pull, reward):
        if reward > 1:
            raise Refused("INVALID_ARGUMENT")
        if pull is None:
            return pb.OUTCOME_IGNORED
        if pull.rewarded:
            return pb.OUTCOME_DUPLICATE
        pull.rewarded = True
        self.observations[pull.arm] += 1
        self.sums[pull.arm] += reward
        return pb.OUTCOME_RECORDED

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
    def __init__(self, apis, name):
        super().__init__()
        self._apis, self._turns = apis, count()
        self.name, self.model, self.decisions = name, Model(), []
        self.api.create(name)

    @property
    def api(self):
        """Another replica for each call."""
        return self._apis[next(self._turns) % len(self._apis)]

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
        request_id=st.sampled_from(["", "", "", "r1", "r2"]),
        force_arm=st.sampled_from(["", "", "", "", "b", "c"]),
    )
    def select(self, **fields):
        results = self.both(
            lambda: self.model.select(**fields), lambda: self.api.select(self.name, **fields)
        )
        if results:
            (arm, reason, pull), got = results
            assert (got.arm, got.reason, got.round) == (arm, reason, pull.round if pull else 0)
            assert got.payload == self.model.payloads.get(arm, "")
            self.decisions.append((got, pull))

    @rule(units=st.lists(st.just("") | UNITS, max_size=6))
    def select_in_a_batch(self, units):
        selects = [{"experiment": self.name, "unit": unit} for unit in units]
        for unit, got in zip(units, self.api.call("Batch", selects=selects).selects, strict=True):
            arm, reason, pull = self.model.select(unit, "", "")
            assert (got.response.arm, got.response.reason) == (arm, reason)
            self.decisions.append((got.response, pull))

    @precondition(lambda self: self.decisions)
    @rule(choice=st.integers(0), reward=REWARDS)
    def report(self, choice, reward):
        decision, pull = self.decisions[choice % len(self.decisions)]
        self.check_report(pull, reward, decision_id=decision.decision_id)

    @rule(unit=UNITS, reward=REWARDS)
    def report_unit(self, unit, reward):
        self.check_report(self.model.units.get(unit), reward, unit=unit)

    def check_report(self, pull, reward, **target):
        results = self.both(
            lambda: self.model.report(pull, reward),
            lambda: self.api.call("ReportReward", experiment=self.name, reward=reward, **target),
        )
        if results:
            outcome, got = results
            assert got.outcome == outcome
            if pull:
                assert (got.arm, got.observations) == (pull.arm, self.model.observations[pull.arm])
                assert got.mean == self.model.sums[pull.arm] / self.model.pulls[pull.arm]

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
        self.api.call("DeleteExperiment", name=self.name)


def test_no_order_of_calls_tells_the_service_from_the_model(replicas, name):
    apis = [replica.api for replica in replicas]
    run_state_machine_as_test(
        lambda: Machine(apis, name), settings=settings(max_examples=30, stateful_step_count=40)
    )
