"""Concurrent callers that retry until they are answered, and write down every answer."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import grpc

from banditd.v1 import banditd_pb2 as pb
from tests.support.server import verified
from tests.support.waiting import wait_for

_TRANSIENT = {"UNAVAILABLE", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "CANCELLED"}
_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}
_SETTINGS = {
    "aggregation": pb.AGGREGATION_SUM,
    "clip": True,
    "metrics": [{"name": "refund", "clip": True}],
}
_REPORTS = [("", "first order"), ("", "second order"), ("refund", "")]
_CALLERS = 6
_LONGEST_SECONDS = 120


def _results(batch):
    return [*batch.selects, *batch.rewards, *batch.cancels]


class Ledger:
    """Sends traffic while it is entered. `failures` counts the tries that had to be repeated.

    Traffic that `is_plain` has only selections and first rewards, as the first release knows them.
    """

    def __init__(self, servers, name, *, seed=1, request_ids=True, is_plain=False):
        self._servers, self._apis = servers, [server.api for server in servers]
        self._seed, self._request_ids, self._numbers = seed, request_ids, count()
        self.name, self._is_plain = name, is_plain
        self.decisions, self.reports, self.cancels = {}, [], set()  # each with its decision's id
        self.answers, self.not_found = Counter(), set()
        self.failures = Counter()
        self.cancelling = False

    def __enter__(self):
        self._apis[0].create(
            self.name, "abcd", uniform_share=0.1, **({} if self._is_plain else _SETTINGS)
        )
        self._stop_at = self._give_up_at = time.monotonic() + _LONGEST_SECONDS
        self._pool = ThreadPoolExecutor(_CALLERS)
        self._callers = [self._pool.submit(self._visit, index) for index in range(_CALLERS)]
        return self

    def __exit__(self, error, *_):
        self._stop_at = 0
        self._give_up_at = 0 if error else self._give_up_at
        self._pool.shutdown()
        for caller in self._callers if not error else ():
            caller.result()

    def wait_for_traffic(self, decisions=100):
        goal = len(self.decisions) + decisions

        def flowing():
            for caller in self._callers:
                assert not caller.done(), caller.result()
            return len(self.decisions) >= goal

        wait_for(flowing, "traffic to flow")

    def wait_for_failures(self, failures=3):
        goal = self.failures.total() + failures
        wait_for(lambda: self.failures.total() >= goal, "callers to notice the fault")

    def _visit(self, index):
        chance = random.Random(f"{self._seed}-{index}")
        while time.monotonic() < self._stop_at:
            key, item = str(next(self._numbers)), {"experiment": self.name}
            once = {"request_id": key} if self._request_ids else {}
            excluded = 0 if self._is_plain else chance.choice([0, 0, 1, 2])
            asked = item | {"exclude_arms": chance.sample("abcd", excluded)}
            kind = chance.choice(["request", "unit", "batch"])
            if kind == "batch":
                answer = self._call(chance, "Batch", selects=[asked] * 20, **once)
                decisions = [result.response for result in answer.selects]
            else:
                fields = {"unit": key} if kind == "unit" else once
                decisions = [self._call(chance, "SelectArm", **asked, **fields)]
            for decision in decisions:
                assert decision.arm not in asked["exclude_arms"]
                self.decisions[decision.decision_id] = (decision.round, decision.arm)
                self.answers[decision.decision_id] += 1
            ids = [decision.decision_id for decision in decisions]
            if chance.random() < 0.1 and (kind == "unit" or once) and not self._is_plain:
                target = {"unit": key} if kind == "unit" else once
                if self._call(chance, "CancelDecision", **item, **target).cancelled:
                    self.cancels.update(ids)
                else:
                    self.not_found.update(ids)
            else:
                self._follow_up(chance, ids)

    def _follow_up(self, chance, ids):
        """Cancels some decisions, and gives the others up to two orders and a refund."""
        cancels, reports = [], []
        for each in ids:
            target = {"experiment": self.name, "decision_id": each}
            if self._is_plain:
                reports.append(target | {"metric": "", "reward": chance.randrange(5) / 4})
            elif chance.random() < 0.1:
                cancels.append(target)
            else:
                reports += [
                    target
                    | {"metric": metric, "event_id": event, "reward": chance.randrange(6) / 4}
                    for metric, event in chance.sample(_REPORTS, chance.randrange(4))
                ]
        answer = self._call(chance, "Batch", rewards=reports, cancels=cancels)
        for sent, result in zip(reports + cancels, [*answer.rewards, *answer.cancels], strict=True):
            if result.error.reason == "DECISION_NOT_FOUND":
                self.not_found.add(sent["decision_id"])
            elif "reward" in sent:
                assert result.response.outcome in (pb.OUTCOME_RECORDED, pb.OUTCOME_DUPLICATE)
                self.reports.append((sent["decision_id"], sent["metric"], sent["reward"]))
            else:
                assert result.response.cancelled
                self.cancels.add(sent["decision_id"])

    def _call(self, chance, method, **fields):
        while time.monotonic() < self._give_up_at:
            call = chance.choice(self._apis).start(method, 5, **fields)
            if self.cancelling and chance.random() < 0.5:
                time.sleep(chance.uniform(0, 0.003))
                call.cancel()
            try:
                answer = call.result()
                results = _results(answer) if method == "Batch" else []
                codes = {_CODE_NAMES[result.error.code] for result in results} - {"OK", "NOT_FOUND"}
            except grpc.FutureCancelledError:
                codes = {"CANCELLED"}
            except grpc.RpcError as error:
                codes = {error.code().name}
            if not codes:
                return answer
            assert codes <= _TRANSIENT, codes
            self.failures.update(codes)
            time.sleep(0.02)
        raise AssertionError("the service never answered")

    def _logged(self):
        decisions, ids, reports, cancels = {}, {}, Counter(), Counter()
        for event in self._apis[0].export(self.name):
            body = getattr(event, kind := event.WhichOneof("event"))
            if kind == "decision":
                decisions[body.decision_id] = (body.round, body.arm)
                ids[body.round] = body.decision_id
            elif kind in ("reward", "metric"):
                metric, worth = (body.metric, body.value) if kind == "metric" else ("", body.reward)
                sent = body.report.value if body.HasField("report") else worth
                reports[ids[body.round], metric, sent] += 1
            elif kind == "cancel":
                cancels[ids[body.round]] += 1
        return decisions, reports, cancels

    def losses(self):
        """How many acknowledged decisions the log lacks, and how many reports and cancels.

        Nothing else may differ.
        """
        decisions, reports, cancels = self._logged()
        assert decisions.items() <= self.decisions.items(), "a decision counted twice"
        assert reports <= Counter(self.reports), "a report was doubled, or went to another decision"
        assert cancels <= Counter(self.cancels), "a cancel was doubled, or went to another decision"
        assert set(self.answers.values()) == {1}, "two requests got the same decision"
        assert not self.not_found & decisions.keys()

        sums = {"": Counter(), "refund": Counter()}
        for each, metric, value in reports.elements():
            sums[metric][each] += min(value, 1)
        audit = self._apis[-1].audit(self.name, include_timeline=True)
        for arm in audit.arms:
            made = {each for each, (_, name) in decisions.items() if name == arm.name}
            pulls = made - cancels.keys()
            assert (arm.pulls, arm.cancelled) == (len(pulls), len(made - pulls))
            for audited, by_decision in zip((arm, *arm.metrics), sums.values(), strict=False):
                worths = [min(by_decision[each], 1) for each in pulls & by_decision.keys()]
                assert audited.observations == len(worths)
                assert audited.mean == sum(worths) / max(len(pulls), 1)
        assert verified(self._servers[0], self.name)["recomputed"]
        others = len(self.reports) + len(self.cancels) - reports.total() - cancels.total()
        return len(self.decisions) - len(decisions), others
