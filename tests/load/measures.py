"""What the benchmark's rates are of, and the ratios between them that have a target."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from banditd.v1 import banditd_pb2 as pb

# Where a measure is taken.
OURS, RELEASE, WORKERS, ALWAYS = "ours", "theirs", "workers", "always"

# All 72 of these are in each batch.
CONTEXTS = [
    {"device": device, "country": f"c{country:02}", "visitor": visitor}
    for device, country, visitor in product(
        ("phone", "tablet", "desktop"), range(12), ("new", "back")
    )
]
THOMPSON, BAYES_UCB = {"policy": pb.POLICY_THOMPSON}, {"policy": pb.POLICY_BAYES_UCB}
SEGMENTS = {"segment_by": list(CONTEXTS[0])}


class Measure(NamedTuple):
    label: str
    rate: Callable  # takes a Stand, and gives decisions a second
    stand: str = OURS


class Target(NamedTuple):
    label: str
    of: Measure
    against: Measure
    least: float


def released(measure):
    return measure._replace(stand=RELEASE)


def trained(label, calls=300, **fields):
    def rate(stand):
        name, contexts = stand.fresh(**fields), CONTEXTS if "segment_by" in fields else [{}]
        stand.pairs(name, 40, contexts)  # means of 0 would let a policy take its shortcuts
        return stand.batches(name, calls, contexts=contexts)

    return Measure(f"batches, {label}", rate)


def among(arms, label, calls, size=100, **fields):
    return Measure(
        f"batches, {label} among {arms:,} arms",
        lambda s: s.batches(s.with_arms(arms, **fields), calls, size),
    )


def outstanding_among(arms, calls):
    return Measure(
        f"batches with rewards outstanding, {arms:,} arms",
        lambda s: s.batches(s.partly_rewarded(arms), calls),
    )


def alone_among(arms, calls):
    return Measure(
        f"unary, one at a time, among {arms:,} arms",
        lambda s: s.unary(s.with_arms(arms), calls, 1).median_rate,
    )


def textbook_pairs(stand):
    return 1 / sum(1 / stand.textbook(each, 600, 64).rate for each in ("SelectArm", "ReportReward"))


EMPTY = Measure("the empty handler", lambda s: s.empty(3000, 64).rate)
UNARY = Measure("unary", lambda s: s.unary(s.fresh(), 3000, 64).rate)
JSON = Measure("JSON over HTTP", lambda s: s.json(s.fresh(), 6000, 64))
AGED = Measure("unary, after 10 million decisions", lambda s: s.unary(s.aged, 3000, 64).rate)
SPREAD = Measure("unary, on 16 connections", lambda s: s.unary(s.fresh(), 4000, 64, 16).rate)
TWO_WORKERS = Measure("unary, on 16 connections, `--workers 2`", SPREAD.rate, WORKERS)
RELAYED = Measure("unary, through the relay", lambda s: s.unary_across([s.fresh()], 3000))
MANY = Measure(
    "unary, through the relay, over 1,000 experiments", lambda s: s.unary_across(s.thousand, 3000)
)
TEXTBOOK = Measure("the textbook service", lambda s: s.textbook("SelectArm", 1000, 64).rate)
TEXTBOOK_PAIRS = Measure("the textbook service, with rewards", textbook_pairs)
TEXTBOOK_LONE = Measure(
    "the textbook service, one at a time", lambda s: s.textbook("SelectArm", 500, 1).median_rate
)
LONE = Measure("unary, one at a time", lambda s: s.unary(s.fresh(), 500, 1).median_rate)

CLIENT_LONE = Measure("`Client`, one call at a time", lambda s: s.client_alone(s.fresh(), 500))
CACHED = Measure(
    "`Client`, a unit in the `sticky_cache`", lambda s: s.cache_hits(s.fresh(), 20_000)
)
THREADS = Measure("32 threads on one `Client`", lambda s: s.threads(s.fresh(), 32, 60))
TASKS = Measure("1,000 tasks on one `AsyncClient`", lambda s: s.tasks(s.fresh(), 25))

BATCHES = Measure("batches", lambda s: s.batches(s.fresh(), 600))
AGED_BATCHES = Measure("batches, after 10 million decisions", lambda s: s.batches(s.aged, 600))
UNITS = Measure("batches of returning units", lambda s: s.returning_units(s.fresh(), 300))
SMALL = Measure(
    "batches of 10, 32 in flight", lambda s: s.batches(s.fresh(), 1200, 10, in_flight=32)
)
PAIRS = Measure("batches, with rewards", lambda s: s.pairs(s.fresh(), 120))
POLICIES = [
    trained("KL-UCB", policy=pb.POLICY_KL_UCB),
    trained("IMED", policy=pb.POLICY_IMED),
    trained("Thompson", **THOMPSON),
]
MODELS = [
    trained("Bayes-UCB", **BAYES_UCB),
    trained("UCB1 with a half-life", half_life={"seconds": 3600}),
    trained("UCB1 with three attributes", 120, **SEGMENTS),
    trained("Bayes-UCB with three attributes", 120, **BAYES_UCB, **SEGMENTS),
]
THOUSAND_ARMS = among(1000, "UCB1", 40)
OUTSTANDING = [outstanding_among(10, 300), outstanding_among(1000, 60)]

# In the order in which they are taken, so those that are compared closely stand side by side.
_MOST = [
    *(EMPTY, UNARY, JSON, AGED, SPREAD, TWO_WORKERS),
    *(TEXTBOOK, TEXTBOOK_PAIRS, TEXTBOOK_LONE, LONE),
    *(alone_among(1000, 100), alone_among(10_000, 10)),
    *(CLIENT_LONE, CACHED, THREADS, TASKS),
    *(SMALL, PAIRS, UNITS, AGED_BATCHES, BATCHES, *POLICIES, *MODELS, *OUTSTANDING),
    *(among(100, "UCB1", 120), THOUSAND_ARMS, among(10_000, "UCB1", 12)),
    among(100, "Thompson", 20, **THOMPSON),
    among(1000, "Thompson", 4, 50, **THOMPSON),
    among(10_000, "Thompson", 4, 4, **THOMPSON),
    *(
        Measure(f"{each.label}, with `appendfsync always`", each.rate, ALWAYS)
        for each in (LONE, UNARY, BATCHES)
    ),
]
# Each has servers of its own, since the upkeep of a thousand experiments would disturb the rest.
GROUPS = [_MOST, [RELAYED, MANY]]


def ratio(of, against, least):
    return Target(f"{of.label} ÷ {against.label}", of, against, least)


def beside_the_release(measure, least=0.95):
    """By default "no slower", less an allowance for noise."""
    return Target(f"{measure.label} ÷ the release's", measure, released(measure), least)


TARGETS = [
    ratio(UNARY, EMPTY, 0.85),
    ratio(TWO_WORKERS, SPREAD, 1.3),
    ratio(JSON, UNARY, 1.5),
    ratio(MANY, RELAYED, 0.65),
    ratio(CACHED, CLIENT_LONE, 50),
    ratio(AGED, UNARY, 0.8),
    ratio(AGED_BATCHES, BATCHES, 0.8),
    *(ratio(each, BATCHES, 0.4) for each in (*POLICIES, *MODELS)),
    ratio(UNARY, TEXTBOOK, 2.5),
    ratio(LONE, TEXTBOOK_LONE, 1),
    ratio(BATCHES, TEXTBOOK, 60),
    ratio(TASKS, TEXTBOOK, 15),
    ratio(PAIRS, TEXTBOOK_PAIRS, 40),
    *(beside_the_release(each, 0.85) for each in OUTSTANDING),
    *map(beside_the_release, (BATCHES, THOUSAND_ARMS, THREADS, CLIENT_LONE)),
    *map(beside_the_release, (UNARY, LONE, MANY, TASKS, SMALL, PAIRS, UNITS, *POLICIES)),
]
