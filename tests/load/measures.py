"""What the benchmark's rates are of, and the ratios between them that have a target."""

import random
import time
from collections.abc import Callable
from functools import cache
from itertools import chain, product
from typing import NamedTuple

import redis

from banditd.v1 import banditd_pb2 as pb
from tests.load.stand import Stand
from tests.support.copies import copy_experiment
from tests.support.waiting import wait_for

# The kinds of stand, as their arguments.
STANDS = {
    "ours": {},
    "release": {"release": True},
    "workers": {"flags": ("--workers", 2)},
    "crowded": {},
    "always": {"fsync": "always"},
}


class Measure(NamedTuple):
    label: str
    turn: Callable  # takes a Stand, and gives a Turn
    table: str = "Speed"
    stand: str = "ours"


class Group(NamedTuple):
    """Measures that take turns. It has servers of its own, free of the others' upkeep."""

    measures: list[Measure]
    most_turns: int = 12
    warms_up: bool = True
    prepare: Callable | None = None  # takes each Stand, before any group has run


class Target(NamedTuple):
    label: str
    of: Measure
    against: Measure
    bound: float
    figure: str = "rate"  # or "redis" for Redis's CPU, or "shard" for one over that


def released(measure):
    return measure._replace(stand="release")


# Pages


class Site:
    """Six experiments of three arms, and the visitors that they have had."""

    def __init__(self, stand, _owner):
        self.names, self._chance = [stand.fresh(3) for _ in range(6)], random.Random(1)
        self._stand, self._units, self._buyers = stand, _units(2000), set()
        for name in self.names:
            stand.enrol(name, self._units)

    def visit(self):
        """A unit, and whether it buys."""
        if self._chance.random() < 4 / 5:
            unit = self._chance.choice(self._units)
        else:
            self._units.append(unit := f"visitor-{len(self._units)}")
            self._stand.pulls += len(self.names)
        buys = self._chance.random() < 1 / 20
        if buys and unit not in self._buyers:  # a second purchase is a duplicate
            self._buyers.add(unit)
            self._stand.rewards += len(self.names)
        return unit, buys


def _units(count):
    return [f"visitor-{number}" for number in range(count)]


def pages(label, count, function, *arguments):
    def turn(stand):
        site = stand.once(Site, label)
        visits = [site.visit() for _ in range(count)]
        return stand.client(count, function, site.names, visits, stand.timeout, *arguments)

    return Measure(f"pages, {label}", turn, "Pages")


PAGES = [
    pages("`Client`", 800, "pages_by_threads"),
    pages("`AsyncClient`", 800, "pages_by_tasks"),
    pages("HTTP", 1200, "pages_by_http"),
]
PAGES_APART = pages("`Client`, with a `select` for each experiment", 400, "pages_by_threads", False)

# Returning units. A decision can be cancelled by request id for a minute, and so costs more then.

_UNITS, _OVER_A_MINUTE = _units(10_000), 65


def _enrolled(stand):
    stand.enrol(name := stand.fresh(), _UNITS)
    return name, time.monotonic()


def _enrolled_long_ago(stand):
    name, when = stand.once(_enrolled)
    time.sleep(max(0, when + _OVER_A_MINUTE - time.monotonic()))
    return name, _UNITS


def _left_out(stand):
    """A 5% ramp, and as many units that are outside it."""
    name, units = stand.fresh(traffic_share=0.05), _units(11_000)
    stand.enrol(name, units)
    rounds = stand.api.rounds(name, *units[:5500]) + stand.api.rounds(name, *units[5500:])
    stand.pulls -= rounds.count(0)
    return name, [unit for unit, round_ in zip(units, rounds, strict=True) if not round_]


def known_units(label, prepare, reason="sticky"):
    """`prepare` gives an experiment, and units that get this reason there."""

    def measure(how, function, count):
        def turn(stand):
            name, units = prepare(stand)
            return stand.client(count, function, name, units[:count], reason)

        return Measure(f"{label}, {how}", turn, "Returning units")

    return [
        measure("one at a time", "known_alone", 300),
        measure("in batches", "known_in_batches", len(_UNITS)),
    ]


RECENT = known_units("returning units, in their first minute", lambda s: (_enrolled(s)[0], _UNITS))
EARLIER = known_units("returning units, after a minute", _enrolled_long_ago)
LEFT_OUT = known_units("units that are not enrolled", lambda s: s.once(_left_out), "not_enrolled")

# People. Each buyer is new, and has a decision in all six experiments.


def _listening(stand):
    return [stand.fresh(3, reward_event="purchase", reward_max=500) for _ in range(6)]


def _others(stand):
    """10,000 that do not listen to purchases, once upkeep has had a turn at each."""
    client, originals = stand.redis.client, [stand.fresh(3), stand.fresh(3, reward_event="other")]
    for original, count in zip(originals, (9000, 998), strict=True):
        copy_experiment(client, original, [f"{original}-{number}" for number in range(count)])
    client.delete("banditd:{@}:index")
    stand.api.track("anyone", "other")  # which waits for the list to be rebuilt
    wait_for(lambda: not client.zcount("banditd:{@}:due", 0, time.time() * 1000), timeout=300)


def buyers(label, function, count=150, stand="ours"):
    def turn(its_stand):
        names = its_stand.once(_listening)
        if stand == "crowded":
            its_stand.once(_others)
        units = [f"buyer-{its_stand.pulls}-{number}" for number in range(count)]
        for name in names:
            its_stand.enrol(name, units)
        its_stand.rewards += count * len(names) * (function != "logins")
        return its_stand.client(count, function, names, units)

    return Measure(label, turn, "People", stand)


SIX_REPORTS = buyers("six reports by unit, one at a time", "six_reports")
TRACK = buyers("Track to six experiments, one at a time", "tracks")
CROWDED_TRACK = buyers(
    "Track to six experiments, one at a time, beside 10,000 others", "tracks", stand="crowded"
)
PEOPLE = [
    *(SIX_REPORTS, TRACK, CROWDED_TRACK),
    buyers("Track to six experiments, by `track_later`", "buffered_tracks", 1500),
    buyers("LinkUnits in six experiments, one at a time", "logins"),
]

# Single calls and batches


def through_client(label, function, calls, pulls=None):
    def turn(stand):
        stand.pulls += pulls or calls
        return stand.client(calls, function, stand.fresh(), calls)

    return Measure(label, turn)


def _aged(stand):
    stand.batches(name := stand.fresh(), 100_000)
    return name


def _thousand(stand):
    return [stand.fresh() for _ in range(1000)]


EMPTY = Measure("the empty handler", lambda s: s.empty(3000), "Baselines")
TEXTBOOK = Measure("the textbook service", lambda s: s.textbook(800), "Baselines")
TEXTBOOK_LONE = Measure(
    "the textbook service, one at a time", lambda s: s.textbook(500, 1), "Baselines"
)
TEXTBOOK_PAIRS = Measure(
    "the textbook service, with rewards", lambda s: s.textbook(600, with_rewards=True), "Baselines"
)

LONE = Measure("unary, one at a time", lambda s: s.unary(s.fresh(), 500, 1))
UNARY = Measure("unary", lambda s: s.unary(s.fresh(), 3000))
JSON = Measure("JSON over HTTP", lambda s: s.json("SelectArm", {"experiment": s.fresh()}, 6000))
AGED = Measure("unary, after 10 million decisions", lambda s: s.unary(s.once(_aged), 3000))
SPREAD = Measure("unary, on 16 connections", lambda s: s.unary(s.fresh(), 4000, connections=16))
TWO_WORKERS = Measure("unary, on 16 connections, `--workers 2`", SPREAD.turn, stand="workers")
MANY = Measure("unary, over 1,000 experiments", lambda s: s.unary_across(s.once(_thousand), 3000))

CLIENT_LONE = through_client("`Client`, one call at a time", "lone_calls", 400)
CACHED = through_client("`Client`, a unit in the `sticky_cache`", "cache_hits", 50_000, pulls=1)
THREADS = through_client("32 threads on one `Client`", "many_threads", 3200)
TASKS = through_client("1,000 tasks on one `AsyncClient`", "many_tasks", 25_000)

BATCHES = Measure("batches", lambda s: s.batches(s.fresh(), 600))
AGED_BATCHES = Measure(
    "batches, after 10 million decisions", lambda s: s.batches(s.once(_aged), 600)
)
SMALL = Measure(
    "batches of 10, 32 in flight", lambda s: s.batches(s.fresh(), 1200, 10, in_flight=32)
)
PAIRS = Measure("batches, with rewards", lambda s: s.pairs(s.fresh(), 120))
DURABLE = [
    Measure(f"{each.label}, with `appendfsync always`", each.turn, stand="always")
    for each in (LONE, UNARY, BATCHES)
]

# Models

_CONTEXTS = [
    {"device": device, "country": f"c{country:02}", "visitor": visitor}
    for device, country, visitor in product(
        ("phone", "tablet", "desktop"), range(12), ("new", "back")
    )
]


def trained(label, calls=300, **fields):
    def turn(stand):
        name, contexts = stand.fresh(**fields), _CONTEXTS if "segment_by" in fields else [{}]
        stand.pairs(name, 40, contexts=contexts)  # means of 0 would let a policy take shortcuts
        return stand.batches(name, calls, contexts=contexts)

    return Measure(f"batches, {label}", turn, "Models")


IMED = trained("IMED", policy=pb.POLICY_IMED)
THOMPSON = trained("Thompson", policy=pb.POLICY_THOMPSON)
MODELS = [
    trained("KL-UCB", policy=pb.POLICY_KL_UCB),
    IMED,
    THOMPSON,
    trained("Bayes-UCB", policy=pb.POLICY_BAYES_UCB),
    trained("UCB1 with a half-life", half_life={"seconds": 3600}),
]
SEGMENTED = [
    trained(f"{label} with three attributes", 120, policy=policy, segment_by=list(_CONTEXTS[0]))
    for label, policy in (("UCB1", pb.POLICY_UCB1), ("Bayes-UCB", pb.POLICY_BAYES_UCB))
]

# Arms


def _all_tried(stand, arms, policy):
    """An experiment that is past its untried arms, which cost less."""
    stand.select(name := stand.fresh(arms, policy=policy, default_reward=0.3), arms)
    return name


def among(arms, label, calls, size=100):
    policy = pb.Policy.Value(f"POLICY_{label.upper()}")
    return Measure(
        f"batches, {label} among {arms:,} arms",
        lambda s: s.batches(s.once(_all_tried, arms, policy), calls, size),
        "Arms",
    )


def alone_among(arms, calls):
    return Measure(
        f"unary, one at a time, among {arms:,} arms",
        lambda s: s.unary(s.once(_all_tried, arms, pb.POLICY_UCB1), calls, 1),
        "Arms",
    )


def outstanding_among(arms, calls):
    """After 2,000 decisions or 5 an arm, of which a tenth have rewards. Those are of any size, so
    that few arms have the same counts."""

    def turn(stand):
        name, chance = stand.fresh(arms), random.Random(1)
        for _ in range(max(2, arms // 200)):
            stand.reward(name, [(each, chance.random()) for each in stand.select(name, 1000)[::10]])
        return stand.batches(name, calls)

    return Measure(f"batches with rewards outstanding, {arms:,} arms", turn, "Arms")


THOUSAND_ARMS = among(1000, "UCB1", 40)
OUTSTANDING = [outstanding_among(10, 300), outstanding_among(1000, 60)]
ARMS = [
    *(alone_among(1000, 100), alone_among(10_000, 10)),
    *(among(100, "UCB1", 120), THOUSAND_ARMS, among(10_000, "UCB1", 12), *OUTSTANDING),
    *(among(100, "Thompson", 20), among(1000, "Thompson", 4, 50), among(10_000, "Thompson", 4, 4)),
]

# The log

_LOGGED = 300_000


def _own_log(stand):
    stand.pairs(name := stand.fresh(), _LOGGED // 100)
    return name


@cache
def _written_by_the_release(scratch):
    """An experiment's name, and a dump of each key of the Redis that holds it."""
    with Stand(scratch, release=True) as stand, redis.from_url(stand.redis.url) as source:
        name = _own_log(stand)
        return name, {key: dump for key in source.scan_iter() if (dump := source.dump(key))}


def _released_log(stand):
    """Both versions can read only what the release wrote. The stand must be new."""
    name, dumps = _written_by_the_release(stand.scratch)
    for key, dump in dumps.items():
        stand.redis.client.restore(key, 0, dump, replace=True)
    stand.names, stand.pulls, stand.rewards = [name], _LOGGED, _LOGGED
    return name


def reading(command, log=_released_log, note=""):
    return Measure(
        f"`{command}`{note}",
        lambda s: s.command(command, s.once(log), _LOGGED),
        "Export and verify",
    )


EXPORT, VERIFY = reading("export"), reading("verify")
OWN_LOG = [reading(each, _own_log, ", of a log that it wrote") for each in ("export", "verify")]


def groups(everything):
    """Measures are taken in this order, so those that are compared closely stand side by side."""
    calls = [TEXTBOOK_LONE, LONE, TEXTBOOK, EMPTY, UNARY, JSON]
    clients = [CLIENT_LONE, CACHED, THREADS, TASKS]
    if everything:
        calls += [AGED, SPREAD, TWO_WORKERS, *clients, TEXTBOOK_PAIRS, PAIRS, SMALL, AGED_BATCHES]
        calls += [BATCHES, *MODELS, *SEGMENTED, *ARMS, *DURABLE]
    else:
        calls += [*clients, BATCHES]
    usual = [
        Group([*PAGES, PAGES_APART]),
        Group(RECENT),
        Group([*chain(*zip(EARLIER, LEFT_OUT, strict=True))], prepare=lambda s: s.once(_enrolled)),
        Group(PEOPLE),
        Group(calls),
        Group([EXPORT, VERIFY], most_turns=2, warms_up=False),
    ]
    more = [Group([MANY]), Group(OWN_LOG, most_turns=2, warms_up=False)]
    return usual + more if everything else usual


def ratio(of, against, least):
    return Target(f"{of.label} ÷ {against.label}", of, against, least)


def beside_the_release(measure, bound=0.95, figure="rate"):
    """By default "no slower", less an allowance for noise."""
    what = {"rate": "", "redis": ": Redis's CPU", "shard": ", for each second of Redis's CPU"}
    label = f"{measure.label}{what[figure]} ÷ the release's"
    return Target(label, measure, released(measure), bound, figure)


TARGETS = [
    *(beside_the_release(each, 1.3) for each in PAGES),
    *(beside_the_release(each, 2, "shard") for each in PAGES),
    *(beside_the_release(each, 0.5, "redis") for each in (*RECENT, *EARLIER)),
    *(ratio(*pair, 1) for pair in zip(LEFT_OUT, EARLIER, strict=True)),
    ratio(TRACK, SIX_REPORTS, 3),
    ratio(CROWDED_TRACK, TRACK, 0.9),
    ratio(LONE, TEXTBOOK_LONE, 1),
    ratio(UNARY, EMPTY, 0.9),
    beside_the_release(BATCHES),
    beside_the_release(EXPORT, 3),
    beside_the_release(VERIFY, 2),
    ratio(JSON, UNARY, 1.5),
    ratio(CACHED, CLIENT_LONE, 50),
    ratio(UNARY, TEXTBOOK, 2.5),
    ratio(BATCHES, TEXTBOOK, 60),
    ratio(TASKS, TEXTBOOK, 15),
    ratio(PAIRS, TEXTBOOK_PAIRS, 40),
    ratio(AGED, UNARY, 0.8),
    ratio(AGED_BATCHES, BATCHES, 0.8),
    *(ratio(each, BATCHES, 0.4) for each in MODELS),
    *(beside_the_release(each, 0.85) for each in OUTSTANDING),
    *map(beside_the_release, (LONE, UNARY, MANY, CLIENT_LONE, THREADS, SMALL)),
    *map(beside_the_release, (IMED, THOMPSON, THOUSAND_ARMS)),
]
# These have the release's figures beside them too, though no target.
ALSO_RELEASED = [PAGES_APART, *OWN_LOG]
