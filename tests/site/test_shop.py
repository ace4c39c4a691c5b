"""Five weeks of a shop with four experiments on the same people, and no setting but those that
describe its rewards, and a ramp. Visitors come back, log in, change device, order late and again,
and return goods. The order service knows accounts, and nothing of experiments."""

import csv
import io
import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.support.server import banditd, verified

DAYS, NEWCOMERS_A_DAY, STEP_HOURS = 35, 3000, 2
RAMP = {0: 0.05, 3: 0.2, 5: 0.5}  # the checkout's traffic share, from each day on
REFUNDS = {"name": "refunds", "lower_is_better": True, "guardrail": True, "per_reward": True}
MOST_SPENT = 400
EXPERIMENTS = {
    "checkout": {"reward_max": MOST_SPENT},  # b sells 30% more
    "banner": {},  # its arms are the same
    "urgency": {},  # b makes people buy sooner, but fewer of them
    "sizing": {"metrics": [REFUNDS | {"event": "refund"}]},  # b sells 5% more; much comes back
}
TRUE_WINNERS = {("checkout", "b"), ("urgency", "a")}


@dataclass(slots=True)
class Row:
    """What the export should say of a decision."""

    round: int
    arm: str
    spent: int = 0
    is_refunded: bool = False


@dataclass(eq=False, slots=True)
class Person:
    account: str
    cookie: str | None  # until they log in
    rows: dict = field(default_factory=dict)  # their decision, by experiment
    needs_new_checkout: bool = False  # the old one makes them give up

    def has(self, name):
        return name in self.rows and self.rows[name].arm == "b"


class Shop:
    def __init__(self, site):
        self._site, self._rng, self._numbers = site, site.rng, count()
        self._later = defaultdict(list)  # by step: who comes back, and what they then do
        self._logins, self._tracks = [], []
        self.rows = {name: {} for name in EXPERIMENTS}  # by round
        self.second_devices = 0

    def step(self):
        site, rng = self._site, self._rng
        swing = 1 + 0.3 * math.sin(2 * math.pi * site.day)
        newcomers = [
            Person(account, self._new("cookie") if rng.random() < 0.6 else None)
            for account in site.newcomers(round(NEWCOMERS_A_DAY * swing * STEP_HOURS / 24))
        ]
        due = self._later.pop(site.hour // STEP_HOURS, [])
        returning = list(dict.fromkeys(person for person, _ in due))
        # Some come on another device, and see a page there as a stranger before they log in.
        strangers = [
            Person(each.account, self._new("cookie"))
            for each in returning
            if not each.cookie and rng.random() < 0.2
        ]
        self._serve(rng.sample(newcomers + strangers, len(newcomers + strangers)))
        site.link([(each.account, each.cookie) for each in strangers])
        self.second_devices += len(strangers)
        self._serve(returning)
        for person in newcomers:
            self._arrive(person)
        for person, action in due:
            action(person)
        site.link(self._logins)
        site.track(self._tracks + [each for each in self._tracks if rng.random() < 0.1])  # retries
        self._logins, self._tracks = [], []
        site.wait(STEP_HOURS)

    def _new(self, kind):
        return f"{kind}-{next(self._numbers)}"

    def _select(self, name, units):
        """The row of each one's decision, or None."""
        rows = self.rows[name]
        return [
            rows.setdefault(given.round, Row(given.round, given.arm)) if given.round else None
            for given in self._site.select(name, units)
        ]

    def _serve(self, people):
        units = [person.cookie or person.account for person in people]
        for name in EXPERIMENTS:
            retired = {arm.name for arm in self._site.api.get(name).arms if arm.retired}
            for person, row in zip(people, self._select(name, units), strict=True):
                earlier = person.rows.get(name)
                assert row is earlier or not earlier or (row and earlier.arm in retired)
                if row:
                    person.rows[name] = row

    def _comes_back(self, person, days, action):
        step = (self._site.hour + 24 * days) // STEP_HOURS + 1
        self._later[int(step)].append((person, action))

    def _arrive(self, person):
        at_once, later = (0.045, 0.005) if person.has("urgency") else (0.035, 0.03)
        luck = self._rng.random() / (1.3 * (1.05 if person.has("sizing") else 1))
        person.needs_new_checkout = self._rng.random() > 1 / 1.3
        if luck < at_once:
            self._order(person)
        elif luck < at_once + later:
            self._comes_back(person, self._rng.expovariate(1 / 3), self._order)
        if self._rng.random() < 0.4:
            self._comes_back(person, self._rng.expovariate(1 / 5), lambda _: None)

    def _order(self, person):
        if person.cookie:
            self._logins.append((person.account, person.cookie))
            person.cookie = None
        if self._rng.random() < 0.25:
            self._comes_back(person, self._rng.expovariate(1 / 7), self._order)
        if person.needs_new_checkout and not person.has("checkout"):
            return
        amount = round(self._rng.lognormvariate(4, 0.6))
        order = {"unit": person.account, "value": amount, "event_id": self._new("order")}
        self._tracks.append(order | {"event": "order"})
        for row in person.rows.values():
            row.spent += amount
        if self._rng.random() < (0.35 if person.has("sizing") else 0.08):
            self._comes_back(person, self._rng.uniform(3, 10), partial(self._refund, order))

    def _refund(self, order, person):
        self._tracks.append(order | {"event": "refund"})
        person.rows["sizing"].is_refunded = True


def play(site):
    """Gives the shop, every winner that was ever named, and the last audits."""
    for name, settings in EXPERIMENTS.items():
        site.create(name, reward_event="order", **settings)
    shop, named = Shop(site), set()
    while site.day < DAYS:
        if site.day in RAMP:
            site.api.update("checkout", traffic_share=RAMP[site.day])
        shop.step()
        if site.hour % 12 == 0:
            audits = site.audits()
            named |= {(name, audit.winner) for name, audit in audits.items() if audit.winner}
            kinds = {each.kind for each in audits["sizing"].warnings if each.holds_winner_back}
            if site.hour % (7 * 24) == 0 or pb.WARNING_KIND_GUARDRAIL in kinds:
                site.upkeep()
    return shop, named, audits


def test_the_shop_gets_only_true_winners_and_an_export_of_all_that_happened(site):
    shop, named, audits = play(site)

    assert named == TRUE_WINNERS
    assert [arm.retired for arm in site.api.get("sizing").arms] == [False, True]
    assert audits["checkout"].arms[1].lift.lower < 0.3 < audits["checkout"].arms[1].lift.upper
    assert audits["banner"].arms[1].lift.lower < 0 < audits["banner"].arms[1].lift.upper

    assert shop.second_devices > 2000
    assert len(shop.rows["banner"]) - shop.second_devices == pytest.approx(105_000, abs=100)
    assert 0.44 < len(shop.rows["checkout"]) / len(shop.rows["banner"]) < 0.5
    for name, known in shop.rows.items():
        done = banditd("export", name, "--format", "csv", "--server", site.server.address)
        exported = list(csv.DictReader(io.StringIO(done.stdout)))
        assert (len(exported), done.stderr) == (len(known), "")
        most = EXPERIMENTS[name].get("reward_max", 1)
        for row in known.values():
            got = exported[row.round - 1]
            assert (got["arm"], float(got["reward"] or 0)) == (row.arm, min(row.spent, most))
            assert bool(got.get("refunds")) == row.is_refunded
    assert verified(site.server, "checkout")["decisions"] == len(shop.rows["checkout"])
