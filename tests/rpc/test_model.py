"""The service against a plain Python model of it, under any order of calls."""

from collections import Counter, defaultdict
from contextlib import ExitStack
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
from tests.support.api import refused, responses
from tests.support.calendar import fix_secret
from tests.support.model import NO_IDS, Model, Refused
from tests.support.redis_server import RedisServer
from tests.support.server import Server, verified

ARMS = st.sampled_from("abcd")
NAMES = ["one", "two"]
IDS = ["ann", "bob", "cy", "di"]
UNITS = st.sampled_from(IDS * 6 + NO_IDS)
SHARES = st.sampled_from([1, 1, 1, 0, 0.3, 0.7])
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
EVENTS = st.sampled_from(["order", "order", "order", "refund"])
TRACKED = st.fixed_dictionaries({"event": EVENTS})
TRACKS = st.fixed_dictionaries(
    {
        "unit": UNITS,
        "event": EVENTS,
        "value": st.sampled_from([0.125, 0.125, 0.0, 2.0, None]),
        "event_id": st.sampled_from(["o1", "o2", "o3", ""]),
    }
)
ORDER = {"event": "order", "value": 0.25, "event_id": "o1"}
REPORTS = {
    "reward": REWARDS,
    "metric": st.sampled_from(["", "", "m"]),
    "event_id": st.sampled_from(["", "e1", "e2"]),
}


class Machine(RuleBasedStateMachine):
    """Calls that name an experiment go to `name`, which is either of two."""

    def __init__(self, replicas, redis):
        super().__init__()
        self._replicas, self._redis, self._turns = replicas, redis, count()
        self.name, self.models, self._decisions = NAMES[0], {}, defaultdict(list)
        self.tracks = []  # those with an event id

    @initialize(rules=st.tuples(RULES | TRACKED, TRACKED), metric=st.none() | TRACKED)
    def create(self, rules, metric):
        for name, own in zip(NAMES, rules, strict=True):
            self.models[name] = Model(own)
            self.api.create(name, **({"reward_event": own["event"]} if "event" in own else own))
            fix_secret(self._redis, name)
        if metric:
            self.add_metric(metric)

    @rule()
    def turn_to_the_other_experiment(self):
        self.name = NAMES[1 - NAMES.index(self.name)]

    @property
    def model(self):
        return self.models[self.name]

    @property
    def decisions(self):
        return self._decisions[self.name]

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
        lookup_only=st.sampled_from([False, False, False, True]),
    )
    def select(self, **fields):
        served = cache(lambda: self.api.select(self.name, **fields))
        results = self.both(lambda: self.model.select(served, **fields), served)
        if results:
            (arm, reason, pull), got = results
            assert (got.arm, got.reason, got.round) == (arm, reason, pull.round if pull else 0)
            assert got.payload == self.model.payloads.get(arm, "")
            self.decisions.append((got, pull))

    @rule(units=st.lists(st.just("") | UNITS, max_size=6), names=st.permutations(NAMES))
    def select_in_a_batch(self, units, names):
        selects = [{"experiment": name, "unit": unit} for unit in units for name in names]
        answers = responses(self.api.call("Batch", selects=selects).selects)
        for asked, got in zip(selects, answers, strict=True):
            name = asked["experiment"]
            arm, reason, pull = self.models[name].select(lambda got=got: got, asked["unit"])
            assert (got.arm, got.reason, got.round) == (arm, reason, pull.round if pull else 0)
            self._decisions[name].append((got, pull))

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
        self.check_report(self.model.person(unit).pull, report, unit=unit)

    def check_report(self, pull, report, **target):
        if pull and pull.is_reassigned and report["event_id"]:
            # The API leaves open whether an id that was reported to the retired arm counts again.
            report = report | {"event_id": f"{report['event_id']} for {pull.round}"}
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

    @rule(track=TRACKS)
    def track(self, track):
        self.check_track(track, self.api.call("Track", **track))

    @rule(tracks=st.lists(TRACKS, min_size=1, max_size=5), is_sent_twice=st.booleans())
    def track_in_a_batch(self, tracks, is_sent_twice=False):
        request_id = f"batch-{next(self._turns)}" if is_sent_twice else ""
        answer = self.api.call("Batch", tracks=tracks, request_id=request_id)
        for track, got in zip(tracks, responses(answer.tracks), strict=True):
            self.check_track(track, got)
        if is_sent_twice:
            assert self.api.call("Batch", tracks=tracks, request_id=request_id) == answer

    @precondition(lambda self: self.tracks)
    @rule()
    def send_the_tracks_again(self):
        self.track_in_a_batch(self.tracks[-20:])

    def check_track(self, track, got):
        if track["event_id"] and track not in self.tracks:
            self.tracks.append(track)
        expected = [
            (name, *report)
            for name, model in self.models.items()
            for report in model.track(**track)
        ]
        assert expected == [
            (each.experiment, each.metric, each.outcome, each.arm)
            for each in got.reports
            # A cancelled decision may be listed or not.
            if each.outcome != pb.OUTCOME_IGNORED
            or self.models[each.experiment].person(track["unit"]).counted
        ]

    @rule(unit=UNITS, alias=UNITS, names=st.sampled_from([[], [], NAMES, NAMES[:1], NAMES[1:]]))
    def link(self, unit, alias, names):
        if {unit, alias} & {*NO_IDS}:
            with refused("INVALID_ARGUMENT"):
                self.api.link(unit, alias, *names)
            return
        reached = names or [name for name, model in self.models.items() if not model.winner]
        assert self.api.link(unit, alias, *names) == len(reached)
        for name in reached:
            self.models[name].link(unit, alias)

    @rule(ids=st.permutations(IDS), visits=st.integers(1, 4), track=TRACKS)
    def visit_order_and_log_in(self, ids, visits, track):
        """A run of calls that chance alone seldom puts together."""
        self.select_in_a_batch(ids[:visits], NAMES)
        self.track_in_a_batch([track | {"unit": ids[1]}])
        self.link(*sorted(ids[:2]), [])
        self.track_in_a_batch([track | {"unit": ids[0]}])

    @rule(unit=UNITS)
    def forget(self, unit):
        held = self.api.forget(unit)
        for name, model in self.models.items():
            person = model.forget(unit)
            if person.counted or len(person.ids) > 1:
                assert name in held
            elif not person.pull:  # an id may outlast its cancelled decision
                assert name not in held

    @rule(traffic_share=SHARES, uniform_share=st.sampled_from([0, 0.5, 1]))
    def set_shares(self, **shares):
        vars(self.model).update(shares)
        self.api.update(self.name, **shares)

    @rule(shares=st.lists(SHARES, min_size=2, max_size=4), units=st.lists(UNITS, max_size=4))
    def ramp(self, shares, units):
        for share in shares:
            self.set_shares(traffic_share=share)
            self.select_in_a_batch(units, [self.name])

    @rule(arm=ARMS, weight=st.sampled_from([1, 9, 0.25]))
    def weigh(self, arm, weight):
        experiment = {"name": self.name, "arms": [{"name": arm, "weight": weight}]}
        self.both(
            lambda: self.model.weigh(arm, weight),
            lambda: self.api.call(
                "UpdateExperiment", experiment=experiment, update_mask={"paths": ["arms.weight"]}
            ),
        )

    @precondition(lambda self: self.decisions)
    @rule(choice=st.integers(0))
    def cancel(self, choice):
        decision, pull = self.decisions[choice % len(self.decisions)]
        assert self.api.cancel(self.name, decision) == self.model.cancel(pull)

    @rule(units=st.lists(UNITS, min_size=1, max_size=2))
    def cancel_units_in_a_batch(self, units):
        cancels = [{"experiment": self.name, "unit": unit} for unit in units]
        for unit, got in zip(units, self.api.call("Batch", cancels=cancels).cancels, strict=True):
            assert got.response.cancelled == self.model.cancel(self.model.person(unit).pull)

    @rule(request_id=REQUEST_IDS)
    def cancel_request(self, request_id):
        assert self.api.cancel(self.name, request_id=request_id) == self.model.withdraw(request_id)

    @rule(rule=RULES | TRACKED)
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

    @rule(units=st.permutations(IDS))
    def retire_an_arm_under_its_buyers(self, units):
        self.add_arm("b")
        self.visit_order_and_log_in(units, 4, ORDER)
        self.retire_arm("b")
        self.select_in_a_batch(units, NAMES)
        self.send_the_tracks_again()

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
    def the_totals_and_the_units_agree(self):
        for name, model in self.models.items():
            assert self.api.totals(name) == {
                arm: (pulls, model.observations[arm], model.sums[arm])
                for arm, pulls in model.pulls.items()
            }
            pulls = [model.person(unit).counted for unit in IDS + NO_IDS]
            rounds = [pull.round if pull else 0 for pull in pulls]
            assert self.api.rounds(name, *IDS, *NO_IDS) == rounds

    def teardown(self):
        try:
            for name, model in self.models.items():
                self.check_the_audit(name, model)
                assert verified(self._replicas[0], name)["ok"]
        finally:
            for name in self.models:
                self.api.call("DeleteExperiment", name=name)

    def check_the_audit(self, name, model):
        cancelled = Counter(pull.arm for pull in model.made if pull.cancelled)
        for arm in self.api.audit(name, include_timeline=True).arms:
            assert arm.cancelled == cancelled[arm.name]
            measured = [p for p in model.made if p.arm == arm.name and "m" in p.measures]
            pulls = sum(not pull.cancelled for pull in measured)
            for metric in arm.metrics:
                observations, total = model.figures(arm.name, "m")
                assert (metric.observations, metric.mean) == (observations, total / max(pulls, 1))


def test_no_order_of_calls_tells_the_service_from_the_model(tmp_path):
    # A Redis of its own, since a link or an erasure reaches every experiment.
    with RedisServer(tmp_path) as redis, ExitStack() as stack:
        replicas = [stack.enter_context(Server(redis.url, "--seed", seed)) for seed in (1, 2, 3)]
        run_state_machine_as_test(
            lambda: Machine(replicas, redis.client),
            settings=settings(max_examples=30, stateful_step_count=50),
        )
