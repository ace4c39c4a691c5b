"""Takes each measure's one rate, and the ratios between those rates.

A shared machine's speed drifts by a third within a minute. So all the measures take many short
turns, forwards and then backwards, which also cancels a steady drift.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from statistics import harmonic_mean, mean

from tests.load.measures import ALWAYS, GROUPS, OURS, RELEASE, TARGETS, WORKERS, released
from tests.load.stand import Stand
from tests.load.tables import RUNS, print_header, print_row, print_target, show
from tests.support.release import check_out_release

TURNS = 4  # in each run


def speed(scratch, *words):
    """Prints two tables, and says whether every target was met."""
    targets = [each for each in TARGETS if not words or any(w in each.label for w in words)]
    compared = {measure for each in targets for measure in (each.of, each.against)}
    release = check_out_release(scratch / "release")
    rows, rates, costs, megabytes = [], defaultdict(list), defaultdict(list), []
    for number, group in enumerate(GROUPS):
        ours = [each for each in group if each in compared or not words]
        measures = [
            m for each in ours for m in (each, released(each)) if m is each or m in compared
        ]
        with stands_for(measures, scratch / f"group-{number}", release) as stands:
            for measure, rate, cost in take_turns(measures, stands):
                rates[measure].append(rate)
                costs[measure] += [cost] if cost else []
            megabytes += [
                each for stand in stands.values() for each in stand.megabytes_while_ageing
            ]
        rows += ours

    overall = {measure: harmonic_mean(each) for measure, each in rates.items()}
    print_header(
        "measure", "a second", "the release", "service µs", "Redis µs", "the release's Redis µs"
    )
    for row in rows:
        theirs = show(overall[released(row)]) if released(row) in overall else ""
        cpu = [show(mean(each)) for each in zip(*costs[row], strict=True)] or ["", ""]
        their_redis = [redis for _, redis in costs[released(row)]]
        cpu.append(show(mean(their_redis)) if their_redis else "")
        print_row(row.label, show(overall[row]), theirs, *cpu)

    print_header("ratio", "measured (range)", "target")
    met = [print_ratio(target, overall, rates) for target in targets]
    if megabytes:
        print("\nResident MB after each million decisions:", ", ".join(map(show, megabytes)))
        met.append(max(megabytes) < 200 and megabytes[-1] < 1.05 * megabytes[2])
    return all(met)


@contextmanager
def stands_for(measures, folder, release):
    options = {
        OURS: {},
        RELEASE: {"tree": release},
        WORKERS: {"flags": ("--workers", 2)},
        ALWAYS: {"fsync": "always"},
    }
    with ExitStack() as stack:
        yield {
            kind: stack.enter_context(Stand(folder / kind, **options[kind]))
            for kind in dict.fromkeys(measure.stand for measure in measures)
        }


def take_turns(measures, stands):
    """Each measure with its rate in each turn, and what a decision cost, where that is known."""
    for measure in measures:  # which sets up its experiments, and warms the caches
        measure.rate(stands[measure.stand])
    for turn in range(RUNS * TURNS):
        for measure in reversed(measures) if turn % 2 else measures:
            stand = stands[measure.stand]
            stand.cpu = None
            yield measure, measure.rate(stand), stand.cpu


def print_ratio(target, overall, rates):
    def in_run(measure, run):
        return harmonic_mean(rates[measure][run * TURNS : (run + 1) * TURNS])

    ratio = overall[target.of] / overall[target.against]
    of_runs = [in_run(target.of, run) / in_run(target.against, run) for run in range(RUNS)]
    figure = f"{show(ratio)} ({show(min(of_runs))} to {show(max(of_runs))})"
    return print_target(target.label, figure, f"≥ {target.least}", ratio >= target.least)
