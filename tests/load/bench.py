"""`make bench`: the tables of docs/performance.md. Exits with 1 if a target is missed.

A shared machine's speed drifts by a third within a minute. So a run is several short turns, in
each of which banditd and the baselines follow one another, and ratios are taken within a run.

With the argument `memory`, `models`, `strain` or `release`, it prints only that table.
"""

import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import harmonic_mean, mean, median

from banditd.v1 import banditd_pb2 as pb
from tests.load.memory import memory
from tests.load.stand import Stand
from tests.load.strain import under_strain
from tests.load.tables import RUNS, print_header, print_row, show
from tests.support.release import check_out_release

TURNS = 3
RELEASE_TURNS = 8
POLICIES = {"KL-UCB": pb.POLICY_KL_UCB, "IMED": pb.POLICY_IMED, "Thompson": pb.POLICY_THOMPSON}

# What is measured, the figure, what it is compared with, and the least ratio (negative: the most).
SPEED = [
    ("unary, 64 in flight", "unary", "empty", 0.85),
    ("unary, 64 in flight", "unary", "textbook", 2.5),
    ("unary, one at a time (median ms)", "lone", "textbook lone", -1),
    ("selects in batches of 100", "batches", "textbook", 60),
    ("select then reward, in batches of 100", "pairs", "textbook pairs", 40),
    ("1,000 tasks on one AsyncClient", "tasks", "textbook", 15),
]
SCALE = [
    *((f"{name} in batches", name, "UCB1", 0.4) for name in POLICIES),
    ("unary, after 10 million decisions", "old", "fresh", 0.8),
    ("batches, after 10 million decisions", "old batches", "UCB1", 0.8),
    ("unary, over 1,000 experiments", "spread", "one experiment", 0.5),
]
# All 72 of these are in each batch.
CONTEXTS = [
    {"device": device, "country": f"c{country:02}", "visitor": visitor}
    for device, country, visitor in product(
        ("phone", "tablet", "desktop"), range(12), ("new", "back")
    )
]
BAYES_UCB, SEGMENTS = {"policy": pb.POLICY_BAYES_UCB}, {"segment_by": list(CONTEXTS[0])}
MODELS = {
    "UCB1": {},
    "Bayes-UCB": BAYES_UCB,
    "UCB1 with a half-life": {"half_life": {"seconds": 3600}},
    "UCB1 with three attributes": SEGMENTS,
    "Bayes-UCB with three attributes": BAYES_UCB | SEGMENTS,
}
COMPARISON = ("measure", "banditd", "against", "ratio (range)", "target")


def speed_turn(stand):
    yield "empty", stand.empty(3000, 64).rate
    yield "unary", stand.unary(stand.fresh(), 3000, 64).rate
    yield "textbook", (selects := stand.textbook("SelectArm", 1200, 64).rate)
    yield "batches", stand.batches(stand.fresh(), 700)
    yield "tasks", stand.tasks(stand.fresh(), 30)
    yield "textbook pairs", 1 / (1 / selects + 1 / stand.textbook("ReportReward", 1200, 64).rate)
    yield "pairs", stand.pairs(stand.fresh(), 240)
    for _ in range(3):
        yield "textbook lone", stand.textbook("SelectArm", 300, 1).median_ms
        yield "lone", stand.unary(stand.fresh(), 300, 1).median_ms


def trained(stand, policy):
    name = stand.fresh(policy=policy)
    stand.pairs(name, 40)  # means of 0 would let a policy take its shortcuts
    return name


def scale_turn(stand, old, many):
    yield "old batches", stand.batches(old, 500)
    for name, policy in {"UCB1": pb.POLICY_UCB1, **POLICIES}.items():
        yield name, stand.batches(trained(stand, policy), 500)
    yield "fresh", stand.unary(stand.fresh(), 3000, 64).rate
    yield "old", stand.unary(old, 3000, 64).rate
    yield "one experiment", stand.unary_across(many[:1], 3000)
    yield "spread", stand.unary_across(many, 3000)


def models(scratch):
    """Prints the rate in batches with each model, and says whether all meet their target."""

    def turn():
        for label, fields in MODELS.items():
            name, contexts = stand.fresh(**fields), CONTEXTS if "segment_by" in fields else [{}]
            stand.pairs(name, 40, contexts)
            yield label, stand.batches(name, 300, contexts=contexts)

    with Stand(scratch / "models", "everysec") as stand:
        rows = [(f"{label}, in batches", label, "UCB1", 0.4) for label in list(MODELS)[1:]]
        return compare(rows, measure(turn))


def against_the_release(scratch):
    """Prints each rate beside the release's, and says whether all are within 5% of it."""
    release = check_out_release(scratch / "release")
    with (
        Stand(scratch / "ours", "everysec") as ours,
        Stand(scratch / "theirs", "everysec", release) as theirs,
    ):
        many = {stand: [stand.fresh() for _ in range(1000)] for stand in (ours, theirs)}
        rates = {
            "unary, 64 in flight": lambda s: s.unary(s.fresh(), 800, 64).rate,
            "unary, one at a time": lambda s: 1000 / s.unary(s.fresh(), 250, 1).median_ms,
            "unary, over 1,000 experiments": lambda s: s.unary_across(many[s], 1000),
            "selects in batches of 100": lambda s: s.batches(s.fresh(), 150),
            "select then reward, in batches of 100": lambda s: s.pairs(s.fresh(), 60),
            "1,000 tasks on one AsyncClient": lambda s: s.tasks(s.fresh(), 12),
        } | {
            f"{name} in batches": lambda s, policy=policy: s.batches(trained(s, policy), 120)
            for name, policy in POLICIES.items()
        }

        def turn():
            for label, rate in rates.items():
                for stand in (ours, theirs, theirs, ours):  # which cancels a steady drift
                    yield (label, stand is ours), rate(stand)

        runs = measure(turn, RELEASE_TURNS)
    met = []
    print_header(*COMPARISON)
    for label in rates:
        pairs = [{"banditd": run[label, True], "release": run[label, False]} for run in runs]
        met.append(print_comparison(label, "banditd", "release", 0.95, pairs))
    return all(met)


def measure(turn, turns=TURNS):
    """For each run, each figure over its turns: the overall rate, or the mean latency."""
    runs = []
    for _ in range(RUNS):
        figures = defaultdict(list)
        for _ in range(turns):
            for name, value in turn():
                figures[name].append(value)
        runs.append({k: (mean if "lone" in k else harmonic_mean)(v) for k, v in figures.items()})
    return runs


def compare(rows, runs, beside=None):
    """Prints a table, and says whether every target in it was met."""
    print_header(*COMPARISON, *(["with `always`"] if beside else []))
    verdicts = [print_comparison(*row, runs, beside) for row in rows]
    return all(verdicts)


def print_comparison(label, ours, theirs, target, runs, beside=None):
    ratios, more = [run[ours] / run[theirs] for run in runs], []
    met = median(ratios) >= target if target > 0 else median(ratios) <= -target
    if beside:
        ratio = median(run[ours] / run[theirs] for run in beside)
        more = [f"{show(median(run[ours] for run in beside))} ({show(ratio)}×)"]
    print_row(
        label,
        show(median(run[ours] for run in runs)),
        f"{theirs}: {show(median(run[theirs] for run in runs))}",
        f"{show(median(ratios))}× ({show(min(ratios))} to {show(max(ratios))})",
        f"{'≥' if target > 0 else '≤'} {abs(target)}×{'' if met else ', MISSED'}",
        *more,
    )
    return met


def age(stand, name):
    """Gives an experiment 10 million decisions, and says whether the service stayed small."""
    megabytes = []
    for _ in range(10):
        stand.batches(name, 10_000)
        megabytes.append(stand.processes[0].memory_info().rss / 1e6)
    print("\nResident MB after each million decisions:", ", ".join(map(show, megabytes)))
    return max(megabytes) < 200 and megabytes[-1] < 1.05 * megabytes[2]


def costs(stand):
    print_header("CPU µs a decision", "service", "Redis")
    name = stand.fresh()
    for label, run in {
        "unary, one at a time": lambda: stand.unary(name, 3000, 1),
        "unary, 64 in flight": lambda: stand.unary(name, 10_000, 64),
        "batches of 100": lambda: stand.batches(name, 2000),
        "batches of 100, with the reward": lambda: stand.pairs(name, 800),
    }.items():
        print_row(label, *(show(median(each)) for each in cpu_of_runs(stand, run)))

    print_header("arms", "one call, median ms", "UCB1 in batches, a second", "Thompson, a second")
    for arms in (2, 10, 100, 1000, 10_000):
        policies = (pb.POLICY_UCB1, pb.POLICY_THOMPSON)
        names = [stand.fresh(arms, policy=policy, default_reward=0.3) for policy in policies]
        for each in names:
            stand.api.select_many(each, arms)  # past the untried arms, which cost less
        calls = max(4, min(500, 20_000 // arms))
        lone = median(stand.unary(names[0], 100, 1).median_ms for _ in range(RUNS))
        size = 100 if arms < 10_000 else 25
        rates = [median(stand.batches(n, calls, size) for _ in range(RUNS)) for n in names]
        print_row(f"{arms:,}", show(lone), *map(show, rates))


def cpu_of_runs(stand, run):
    samples = []
    for _ in range(RUNS):
        run()
        samples.append(stand.cpu)
    return zip(*samples, strict=True)


def main(scratch):
    with Stand(scratch / "always", "always") as stand:
        always = measure(lambda: speed_turn(stand))
    met = [memory(scratch)]
    with Stand(scratch / "everysec", "everysec") as stand:
        met.append(compare(SPEED, measure(lambda: speed_turn(stand)), always))
        costs(stand)
        old = stand.fresh()
        met.append(age(stand, old))
        many = [stand.fresh() for _ in range(1000)]
        met.append(compare(SCALE, measure(lambda: scale_turn(stand, old, many))))
    met += models(scratch), under_strain(scratch), against_the_release(scratch)
    print("\nEvery target is met." if all(met) else "\nA target is missed.")
    return all(met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "": main,
            "memory": memory,
            "models": models,
            "strain": under_strain,
            "release": against_the_release,
        }
        sys.exit(not parts[" ".join(sys.argv[1:])](Path(folder)))
