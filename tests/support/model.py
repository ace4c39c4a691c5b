"""A plain Python model of one experiment: what the service must answer to each call."""

from collections import defaultdict
from dataclasses import dataclass, field

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.textbook import ucb1_choice, ucb1_near_ties

NO_IDS = ["undefined", " ", "[object Object]"]


@dataclass
class Pull:
    arm: str
    round: int
    measures: set  # those that there were when it was made
    holders: int = 1
    cancelled: bool = False
    sums: dict = field(default_factory=dict)  # by metric
    events: set = field(default_factory=set)
    is_reassigned: bool = False  # its person's earlier arm was retired


@dataclass(eq=False)
class Person:
    ids: set
    hashed: object  # the id that decides whether they are within the traffic share
    pull: Pull | None = None
    tracked: set = field(default_factory=set)  # of metric and event id

    @property
    def counted(self):
        return self.pull if self.pull and not self.pull.cancelled else None


class Refused(Exception):
    """Its argument is the status code."""


class Model:
    def __init__(self, rule):
        self.rules, self.made, self.withdrawn = {"": rule}, [], set()
        self.weights, self.uniform_share, self.traffic_share = defaultdict(lambda: 1), 0, 1
        self.hashes = defaultdict(lambda: [0, 1])  # the bounds that answers so far put on each
        self.pulls, self.observations, self.sums = ({"a": 0, "b": 0} for _ in range(3))
        self.retired, self.payloads = set(), {}
        self.control, self.paused, self.winner = "a", False, ""
        self.people, self.requests = {}, {}

    def person(self, unit):
        return self.people.setdefault(unit, Person({unit}, unit))

    def check_active(self, arm, if_retired="FAILED_PRECONDITION"):
        if arm not in self.pulls:
            raise Refused("INVALID_ARGUMENT")
        if arm in self.retired:
            raise Refused(if_retired)

    def select(self, served, unit, request_id="", force_arm="", exclude_arms=(), lookup_only=False):
        """The arm, the reason and the pull behind it. `served()` tells how a draw came out."""
        arguments = unit, force_arm, exclude_arms, lookup_only
        if lookup_only and not unit:
            raise Refused("INVALID_ARGUMENT")
        if request_id in self.requests:
            if self.requests[request_id][0] != arguments:
                raise Refused("INVALID_ARGUMENT")
            return self.requests[request_id][1]
        answer = self._decide(served, *arguments)
        if request_id and answer[1] != pb.REASON_NOT_ENROLLED:
            self.requests[request_id] = arguments, answer
        if request_id in self.withdrawn:
            self._let_go(answer[2])
        return answer

    def _decide(self, served, unit, force_arm, excluded, lookup_only):
        if force_arm:
            self.check_active(force_arm)
            return force_arm, pb.REASON_FORCED, None
        eligible = [arm for arm in self.pulls if arm not in {*self.retired, *excluded}]
        if not eligible:
            raise Refused("FAILED_PRECONDITION")
        default = self.control if self.control in eligible else eligible[0]
        stand_in = default, pb.REASON_EXCLUDED, None
        if self.paused:
            return stand_in if self.control in excluded else (self.control, pb.REASON_PAUSED, None)
        if self.winner:
            return stand_in if self.winner in excluded else (self.winner, pb.REASON_CONCLUDED, None)
        person = self.person(unit) if unit else Person(set(), object())
        if (pull := person.counted) and pull.arm not in self.retired:
            if pull.arm in excluded:
                return stand_in
            pull.holders += 1
            return pull.arm, pb.REASON_STICKY, pull
        if lookup_only or unit in NO_IDS or not (pull or self._enters(served, person)):
            return default, pb.REASON_NOT_ENROLLED, None
        arm = self._check_draw(served(), eligible)
        self.pulls[arm] += 1
        person.pull = Pull(arm, len(self.made) + 1, set(self.rules), is_reassigned=bool(pull))
        self.made.append(person.pull)
        return arm, served().reason, person.pull

    def _enters(self, served, person):
        """The hash is secret, so any answer will do that agrees with the earlier ones."""
        bounds = self.hashes[person.hashed]
        if bounds[0] < self.traffic_share < bounds[1]:
            bounds[served().reason != pb.REASON_NOT_ENROLLED] = self.traffic_share
        return self.traffic_share >= bounds[1]

    def _check_draw(self, got, eligible):
        due = [ucb1_choice(self.pulls, self.sums, arms=eligible)]
        if self.pulls != self.observations:
            due = ucb1_near_ties(self.pulls, self.sums, arms=eligible)
        assert got.arm in eligible
        by_weight = self.weights[got.arm] / sum(self.weights[arm] for arm in eligible)
        chances = {
            pb.REASON_UNIFORM: self.uniform_share * by_weight,
            pb.REASON_POLICY: (1 - self.uniform_share) * (got.arm in due) / len(due),
        }
        assert chances.get(got.reason)
        assert got.propensity == pytest.approx(sum(chances.values()), rel=1e-12)
        return got.arm

    def report(self, pull, reward, metric, event_id):
        rule = self.rules.get(metric)
        if not rule or (reward > 1 and not rule.get("clip", True)):
            raise Refused("INVALID_ARGUMENT")
        if pull is None or pull.cancelled or metric not in pull.measures:
            return pb.OUTCOME_IGNORED
        is_sum = rule.get("aggregation") != pb.AGGREGATION_FIRST
        stands = metric in pull.sums and (pull.sums[metric] or not reward)  # a 0 gives way
        if (event_id and (metric, event_id) in pull.events) if is_sum else stands:
            return pb.OUTCOME_DUPLICATE
        pull.events.add((metric, event_id))
        pull.sums[metric] = pull.sums.get(metric, 0) + min(reward, 1)
        self.observations[pull.arm], self.sums[pull.arm] = self.figures(pull.arm, "")
        return pb.OUTCOME_RECORDED

    def track(self, unit, event, value, event_id):
        """The metric, outcome and arm of each report that it comes to."""
        person = self.person(unit)
        for metric, rules in self.rules.items():
            if rules.get("event") != event or not (pull := person.counted):
                continue
            if event_id and (metric, event_id) in person.tracked and metric in pull.measures:
                yield metric, pb.OUTCOME_DUPLICATE, pull.arm
                continue
            outcome = self.report(pull, 1 if value is None else value, metric, event_id)
            if outcome == pb.OUTCOME_RECORDED:
                person.tracked.add((metric, event_id))
            yield metric, outcome, pull.arm

    def link(self, unit, alias):
        ours, theirs = self.person(unit), self.person(alias)
        if ours is theirs:
            return
        linked = [each for each in (ours, theirs) if len(each.ids) > 1]
        # Between two people who both have links, the API leaves open whose hash counts.
        hashed = object() if len(linked) == 2 else [*linked, theirs][0].hashed
        pulls = [each.counted for each in (ours, theirs) if each.counted]
        pull = min(pulls, key=lambda each: (each.arm in self.retired, each.round), default=None)
        for each in pulls:
            pull.events |= each.events
            pull.is_reassigned |= each.is_reassigned
        person = Person(ours.ids | theirs.ids, hashed, pull, ours.tracked | theirs.tracked)
        self.people |= dict.fromkeys(person.ids, person)

    def forget(self, unit):
        person = self.person(unit)
        for each in person.ids:
            del self.people[each]
        return person

    def figures(self, arm, metric):
        """Its observations and their sum."""
        pulls = (each for each in self.made if each.arm == arm and metric in each.sums)
        worths = [min(each.sums[metric], 1) for each in pulls]
        return len(worths), sum(worths)

    def cancel(self, pull):
        if pull and not (pull.sums or pull.cancelled):
            pull.cancelled = True
            self.pulls[pull.arm] -= 1
            for person in self.people.values():
                if person.pull is pull:  # a cancel forgets its unit
                    person.tracked = set()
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

    def weigh(self, arm, weight):
        if arm not in self.pulls:
            raise Refused("INVALID_ARGUMENT")
        self.weights[arm] = weight

    def pause(self):
        self.paused = True

    def resume(self, reopen):
        if self.winner and not (reopen or self.paused):
            raise Refused("FAILED_PRECONDITION")
        self.paused, self.winner = False, "" if reopen else self.winner

    def conclude(self, winner):
        self.check_active(winner)
        self.paused, self.winner = False, winner
