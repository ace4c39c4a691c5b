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
_REPORTS = [("", "first order"), ("", "second order"), ("refund", "first order")]
_WEIGHTED = [{"name": "a", "weight": 3}, "b", "c"]
_CALLERS = 6
_LONGEST_SECONDS = 120
_LOOKED_UP_AT_ONCE = 10_000


def _results(batch):
    return [*batch.selects, *batch.rewards, *batch.cancels, *batch.tracks]


class Ledger:
    """Sends traffic while it is entered. `failures` counts the tries that had to be repeated.

    Most of it goes to the experiment `name`. People who log in also come to a second one, whose
    traffic share and weights keep changing, and their orders are tracked to both.
    """

    def __init__(self, servers, name, *, seed=1, request_ids=True, event_ids=True):
        self._servers, self._apis = servers, [server.api for server in servers]
        self._seed, self._numbers = seed, count()
        self._request_ids, self._event_ids = request_ids, event_ids
        self.name, self.names = name, [name, f"{name}-2"]
        self._events = {"": f"order {name}", "refund": f"refund {name}"}  # by metric
        self._shares = iter(range(40, 80, 2))
        self.decisions, self.reports, self.cancels = {}, [], set()  # each with its decision's id
        self._rounds = {each: {} for each in self.names}  # by id: what it should be looked up as
        self._superseded = set()  # decisions that gave way to an earlier one, at a link
        self.calls = Counter()  # of tracks, links and erasures
        self.answers, self.not_found = Counter(), set()
        self.failures = Counter()
        self.cancelling = False

    def __enter__(self):
        events = {
            "reward_event": self._events[""],
            "metrics": [{"name": "refund", "event": self._events["refund"]}],
        }
        self._apis[0].create(self.name, "abcd", uniform_share=0.1, **events)
        self._apis[0].create(
            self.names[1], _WEIGHTED, uniform_share=0.5, traffic_share=0.3, **events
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
        """And for at least one person to log in and order."""
        goal, tracks = len(self.decisions) + decisions, self.calls["tracks"]

        def flowing():
            for caller in self._callers:
                assert not caller.done(), caller.result()
            return len(self.decisions) >= goal and self.calls["tracks"] > tracks

        wait_for(flowing, "traffic to flow")

    def wait_for_failures(self, failures=3):
        goal = self.failures.total() + failures
        wait_for(lambda: self.failures.total() >= goal, "callers to notice the fault")

    def _visit(self, index):
        chance = random.Random(f"{self._seed}-{index}")
        leaving = []
        while time.monotonic() < self._stop_at:
            key = str(next(self._numbers))
            kind = chance.choice(["request", "unit", "batch", "person"])
            if kind != "person":
                self._select(chance, key, kind)
                continue
            ids = self._log_in(chance, key)
            # Not this person, one of whose abandoned tries may still be on its way.
            if leaving and chance.random() < 0.5:
                self._forget(chance, leaving)
            leaving = ids
            if index == 0 and not self.cancelling:
                self._ramp_up(chance)

    def _select(self, chance, key, kind):
        item = {"experiment": self.name}
        once = {"request_id": key} if self._request_ids else {}
        asked = item | {"exclude_arms": chance.sample("abcd", chance.choice([0, 0, 1, 2]))}
        if kind == "batch":
            answer = self._call(chance, "Batch", selects=[asked] * 20, **once)
            decisions = [result.response for result in answer.selects]
        else:
            fields = {"unit": key} if kind == "unit" else once
            decisions = [self._call(chance, "SelectArm", **asked, **fields)]
        for decision in decisions:
            assert decision.arm not in asked["exclude_arms"]
            self._write_down(decision)
        ids = [decision.decision_id for decision in decisions]
        if chance.random() < 0.1 and (kind == "unit" or once):
            target = {"unit": key} if kind == "unit" else once
            if self._call(chance, "CancelDecision", **item, **target).cancelled:
                self.cancels.update(ids)
            else:
                self.not_found.update(ids)
        else:
            self._follow_up(chance, ids)

    def _write_down(self, decision):
        self.decisions[decision.decision_id] = (decision.round, decision.arm)
        self.answers[decision.decision_id] += 1

    def _log_in(self, chance, key):
        """One person comes on one or two devices, logs in on each, and orders. Gives their ids."""
        account, cookies = f"account-{key}", [f"laptop-{key}", f"phone-{key}"]
        cookies, credited = cookies[: chance.randint(1, 2)], {}
        selects = [{"experiment": name, "unit": each} for each in cookies for name in self.names]
        answers = self._call(chance, "Batch", selects=selects).selects
        for asked, result in zip(selects, answers, strict=True):
            if (decision := result.response).reason != pb.REASON_NOT_ENROLLED:
                self._write_down(decision)
                if credited.setdefault(asked["experiment"], decision) is not decision:
                    self._superseded.add(decision.decision_id)
        for cookie in cookies:
            named = chance.choice([[], self.names])
            self._call(chance, "LinkUnits", unit=account, alias=cookie, experiments=named)
            self.calls["links"] += 1
        ids = [account, *cookies]
        for name, decision in credited.items():
            self._rounds[name] |= dict.fromkeys(ids, decision.round)
        self._order(chance, ids, credited.values())
        return ids

    def _order(self, chance, ids, decisions):
        """Tracks up to two orders, and a refund under the first one's id, each by any id."""
        tracks = []
        for metric, order in chance.sample(_REPORTS, chance.randint(1, 3)):
            value = chance.randrange(6) / 4
            event_id = order if self._event_ids else ""
            tracks.append({"event": self._events[metric], "value": value, "event_id": event_id})
            self.reports += [(each.decision_id, metric, value) for each in decisions]
        self._call(
            chance, "Batch", tracks=[each | {"unit": chance.choice(ids)} for each in tracks[1:]]
        )
        self._call(chance, "Track", unit=chance.choice(ids), **tracks[0])
        self.calls["tracks"] += len(tracks)

    def _forget(self, chance, ids):
        self._call(chance, "ForgetUnit", unit=chance.choice(ids))
        self.calls["erasures"] += 1
        for rounds in self._rounds.values():
            rounds |= dict.fromkeys(ids, 0)

    def _ramp_up(self, chance):
        if percent := next(self._shares, None):
            arms = [{"name": "b", "weight": chance.randint(1, 5)}]
            experiment = {"name": self.names[1], "traffic_share": percent / 100, "arms": arms}
            mask = {"paths": ["traffic_share", "arms.weight"]}
            self._call(chance, "UpdateExperiment", experiment=experiment, update_mask=mask)

    def _follow_up(self, chance, ids):
        """Cancels some decisions, and gives the others up to two orders and a refund."""
        cancels, reports = [], []
        for each in ids:
            target = {"experiment": self.name, "decision_id": each}
            if chance.random() < 0.1:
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

    def _logged(self, name):
        decisions, ids, reports, cancels = {}, {}, Counter(), Counter()
        for event in self._apis[0].export(name):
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
        """How many acknowledged decisions the logs lack, and how much else was lost: reports,
        cancels, and ids that lead to another decision than their links and erasures should give.

        Nothing else may differ.
        """
        assert set(self.answers.values()) == {1}, "two requests got the same decision"
        lost, others = len(self.decisions), len(self.reports) + len(self.cancels)
        for name in self.names:
            decisions, reports, cancels = self._logged(name)
            # Where a link is lost, reports go to the decision that it should have replaced.
            credited = Counter(
                each for each in reports.elements() if each[0] not in self._superseded
            )
            assert decisions.items() <= self.decisions.items(), "a decision counted twice"
            assert credited <= Counter(self.reports), "a report was doubled, or went astray"
            assert cancels <= Counter(self.cancels), "a cancel was doubled, or went astray"
            assert not self.not_found & decisions.keys()
            self._check_audit(name, decisions, reports, cancels)
            # The second has few decisions, of which the policy may have made none.
            assert verified(self._servers[0], name)["recomputed"] or name != self.name
            lost -= len(decisions)
            others += (reports - credited).total() - credited.total() - cancels.total()
            others += self._ids_astray(name)
        return lost, others

    def _check_audit(self, name, decisions, reports, cancels):
        sums = {"": Counter(), "refund": Counter()}
        for each, metric, value in reports.elements():
            sums[metric][each] += min(value, 1)
        for arm in self._apis[-1].audit(name, include_timeline=True).arms:
            made = {each for each, (_, its_arm) in decisions.items() if its_arm == arm.name}
            pulls = made - cancels.keys()
            assert (arm.pulls, arm.cancelled) == (len(pulls), len(made - pulls))
            for audited, by_decision in zip((arm, *arm.metrics), sums.values(), strict=True):
                worths = [min(by_decision[each], 1) for each in pulls & by_decision.keys()]
                assert audited.observations == len(worths)
                assert audited.mean == sum(worths) / max(len(pulls), 1)

    def _ids_astray(self, name):
        due, found = self._rounds[name], []
        for first in range(0, len(due), _LOOKED_UP_AT_ONCE):
            found += self._apis[0].rounds(name, *[*due][first : first + _LOOKED_UP_AT_ONCE])
        return sum(one != other for one, other in zip(due.values(), found, strict=True))
