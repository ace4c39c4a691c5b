"""Takes each measure's one rate, and the ratios between those rates.

A shared machine's speed drifts by a third within a minute. So all the measures take many short
turns, forwards and then backwards, which also cancels a steady drift.
"""

from collections import defaultdict
from contextlib import ExitStack
from statistics import harmonic_mean, mean

from tests.load.measures import ALWAYS, MEASURES, OURS, RELEASE, TARGETS, WORKERS, released
from tests.load.stand import Stand
from tests.load.tables import RUNS, print_header, print_row, print_target, show
from tests.support.release import check_out_release

TURNS = 6  # in each run


def speed(scratch, *words):
    """Prints two tables, and says whether every target was met."""
    targets = [each for each in TARGETS if not words or any(w in each.label for w in words)]
    compared = {measure for each in targets for measure in (each.of, each.against)}
    rows = [each for each in MEASURES if each in compared or not words]
    measures = [m for each in rows for m in (each, released(each)) if m is each or m in compared]
    with ExitStack() as stack:
        stands = {
            OURS: Stand(scratch / "ours"),
            RELEASE: Stand(scratch / "theirs", tree=check_out_release(scratch / "release")),
            WORKERS: Stand(scratch / "workers", flags=("--workers", 2)),
            ALWAYS: Stand(scratch / "always", "always"),
        }
        for stand in stands.values():
            stack.enter_context(stand)
        rates, costs = take_turns(measures, stands)
        megabytes = stands[OURS].megabytes_while_ageing

    overall = {measure: harmonic_mean(each) for measure, each in rates.items()}
    print_header("measure", "a second", "the release", "service µs", "Redis µs")
    for row in rows:
        theirs = show(overall[released(row)]) if released(row) in overall else ""
        cpu = [show(mean(each)) for each in zip(*costs[row], strict=True)] or ["", ""]
        print_row(row.label, show(overall[row]), theirs, *cpu)

    print_header("ratio", "measured (range)", "target")
    met = [print_ratio(target, overall, rates) for target in targets]
    if megabytes:
        print("\nResident MB after each million decisions:", ", ".join(map(show, megabytes)))
        met.append(max(megabytes) < 200 and megabytes[-1] < 1.05 * megabytes[2])
    return all(met)


def take_turns(measures, stands):
    """Each measure's rate in each turn, and what a decision cost, where that is known."""
    rates, costs = defaultdict(list), defaultdict(list)
    for measure in measures:  # which sets up its experiments, and warms the caches
        measure.rate(stands[measure.stand])
    for turn in range(RUNS * TURNS):
        for measure in reversed(measures) if turn % 2 else measures:
            stand = stands[measure.stand]
            stand.cpu = None
            rates[measure].append(measure.rate(stand))
            costs[measure] += [stand.cpu] if stand.cpu else []
    return rates, costs


def print_ratio(target, overall, rates):
    def in_run(measure, run):
        return harmonic_mean(rates[measure][run * TURNS : (run + 1) * TURNS])

    ratio = overall[target.of] / overall[target.against]
    of_runs = [in_run(target.of, run) / in_run(target.against, run) for run in range(RUNS)]
    figure = f"{show(ratio)} ({show(min(of_runs))} to {show(max(of_runs))})"
    return print_target(target.label, figure, f"≥ {target.least}", ratio >= target.least)
