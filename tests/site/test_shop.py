"""Five weeks of a shop with four experiments on the same people, and no setting but those that
describe its rewards. Visitors come back, order late and again, and return goods."""

import csv
import io
import math
from collections import Counter, defaultdict

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.server import banditd, verified

DAYS, NEWCOMERS_A_DAY, STEP_HOURS = 35, 3000, 2
REFUNDS = {"name": "refunds", "lower_is_better": True, "guardrail": True, "per_reward": True}
MOST_SPENT = 400
EXPERIMENTS = {
    "checkout": {"aggregation": pb.AGGREGATION_SUM, "reward_max": MOST_SPENT, "clip": True},
    "banner": {},  # its arms are the same
    "urgency": {},  # b makes people buy sooner, but fewer of them
    "sizing": {"metrics": [REFUNDS]},  # b sells a little more, and much of it comes back
}
TRUE_WINNERS = {("checkout", "b"), ("urgency", "a")}


class Shop:
    def __init__(self, site):
        self._site, self._rng = site, site.rng
        self._later = defaultdict(list)  # by step: who comes back, and what they then do
        self.arms = {name: {} for name in EXPERIMENTS}  # by person: the arm, and its round
        self.spent, self.refunded = Counter(), set()

    def step(self):
        site = self._site
        swing = 1 + 0.3 * math.sin(2 * math.pi * site.day)
        newcomers = site.newcomers(round(NEWCOMERS_A_DAY * swing * STEP_HOURS / 24))
        due = self._later.pop(site.hour // STEP_HOURS, [])
        people = newcomers + [person for person, _ in due]
        for name, known in self.arms.items():
            retired = {arm.name for arm in site.api.get(name).arms if arm.retired}
            visitors = [
                each for each in people if each not in known or known[each][0] not in retired
            ]
            for person, given in zip(visitors, site.select(name, visitors), strict=True):
                assert known.setdefault(person, (given.arm, given.round))[0] == given.arm
        for person in newcomers:
            self._arrive(person)
        for person, action in due:
            action(person)
        site.send_reports()
        site.wait(STEP_HOURS)

    def _has(self, person, name):
        return self.arms[name][person][0] == "b"

    def _comes_back(self, person, days, action):
        step = (self._site.hour + 24 * days) // STEP_HOURS + 1
        self._later[int(step)].append((person, action))

    def _arrive(self, person):
        at_once, later = (0.045, 0.005) if self._has(person, "urgency") else (0.035, 0.03)
        factor = (1.3 if self._has(person, "checkout") else 1) * (
            1.05 if self._has(person, "sizing") else 1
        )
        luck = self._rng.random() / factor
        if luck < at_once:
            self._order(person)
        elif luck < at_once + later:
            self._comes_back(person, self._rng.expovariate(1 / 3), self._order)
        if self._rng.random() < 0.4:
            self._comes_back(person, self._rng.expovariate(1 / 5), lambda _: None)

    def _order(self, person):
        amount = round(self._rng.lognormvariate(4, 0.6))
        self.spent[person] += amount
        for name in EXPERIMENTS:
            self._site.report(name, person, amount if name == "checkout" else 1)
        if self._rng.random() < 0.25:
            self._comes_back(person, self._rng.expovariate(1 / 7), self._order)
        if self._rng.random() < (0.35 if self._has(person, "sizing") else 0.08):
            self._comes_back(person, self._rng.uniform(3, 10), self._refund)

    def _refund(self, person):
        self.refunded.add(person)
        self._site.report("sizing", person, metric="refunds")


def test_the_shop_gets_only_true_winners_and_an_export_of_all_that_happened(site):
    for name, settings in EXPERIMENTS.items():
        site.create(name, **settings)
    shop, named = Shop(site), set()
    while site.day < DAYS:
        shop.step()
        if site.hour % 12 == 0:
            audits = site.audits()
            named |= {(name, audit.winner) for name, audit in audits.items() if audit.winner}
            kinds = {each.kind for each in audits["sizing"].warnings if each.holds_winner_back}
            if site.hour % (7 * 24) == 0 or pb.WARNING_KIND_GUARDRAIL in kinds:
                site.upkeep()

    assert named == TRUE_WINNERS
    assert [arm.retired for arm in site.api.get("sizing").arms] == [False, True]
    assert audits["checkout"].arms[1].lift.lower < 0.3 < audits["checkout"].arms[1].lift.upper
    assert audits["banner"].arms[1].lift.lower < 0 < audits["banner"].arms[1].lift.upper

    for name, known in shop.arms.items():
        done = banditd("export", name, "--format", "csv", "--server", site.server.address)
        rows = list(csv.DictReader(io.StringIO(done.stdout)))
        assert (len(rows), done.stderr) == (len(known), "")
        for person, (arm, round_) in known.items():
            row, spent = rows[round_ - 1], min(shop.spent[person], MOST_SPENT)
            reward = spent if name == "checkout" else bool(spent)
            assert (row["arm"], float(row["reward"] or 0)) == (arm, reward)
            assert bool(row.get("refunds")) == (name == "sizing" and person in shop.refunded)
    assert verified(site.server, "checkout")["decisions"] == pytest.approx(105_000, abs=100)
