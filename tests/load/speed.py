"""Takes the measures, prints their tables, and works out the ratios between them.

A shared machine's speed drifts by a third within a minute. So the measures of a group take many
short turns, forwards and then backwards, which also cancels a steady drift.
"""

from collections import defaultdict
from contextlib import ExitStack
from statistics import harmonic_mean, mean

from tests.load.measures import ALSO_RELEASED, STANDS, TARGETS, groups, released
from tests.load.stand import Stand
from tests.load.tables import Result, print_table, show

_TABLES = [
    "Pages",
    "Returning units",
    "People",
    "Speed",
    "Baselines",
    "Models",
    "Arms",
    "Export and verify",
]
_COLUMNS = {
    "rate": "a second",
    "shard": "a second of Redis's CPU",
    "service": "service µs",
    "redis": "Redis µs",
    "client": "client µs",
}


def speed(scratch, options):
    """Gives a Result for each target of the measures that the options ask for."""
    taken = {}
    with ExitStack() as stack:

        def start(group):
            own = stack.enter_context(ExitStack())
            stands = {
                kind: own.enter_context(Stand(scratch, timeout=options.timeout, **STANDS[kind]))
                for kind in dict.fromkeys(measure.stand for measure in group.measures)
            }
            for stand in stands.values() if group.prepare else ():
                group.prepare(stand)
            return own, stands

        chosen = _choose(options)
        early = [start(group) if group.prepare else None for group in chosen]
        for group, started in zip(chosen, early, strict=True):
            own, stands = started or start(group)
            with own:
                taken |= _take_turns(group, stands, min(options.turns, group.most_turns))
    _print_tables(taken)
    return [_judge(each, taken) for each in TARGETS if {each.of, each.against} <= taken.keys()]


def _choose(options):
    """The groups, with only the measures that are asked for and what those are compared with."""
    offered = groups(options.all)
    if options.words and not options.all:  # a quick run does not wait for units to age
        offered = [group for group in offered if not group.prepare]
    asked = {each for group in offered for each in group.measures if options.wants(each.label)}
    asked |= {target.against for target in TARGETS if target.of in asked}
    asked |= {released(each) for each in ALSO_RELEASED if each in asked}
    chosen = []
    for group in offered:
        both = (each for ours in group.measures for each in (ours, released(ours)))
        if measures := [each for each in both if each in asked]:
            chosen.append(group._replace(measures=measures))
    return chosen


def _take_turns(group, stands, turns):
    for measure in group.measures if group.warms_up else ():
        measure.turn(stands[measure.stand])
    taken = defaultdict(list)
    for turn in range(turns):
        for measure in reversed(group.measures) if turn % 2 else group.measures:
            taken[measure].append(measure.turn(stands[measure.stand]))
    return taken


def _overall(turns, figure):
    if figure == "shard":
        return 1e6 / _overall(turns, "redis")
    values = [getattr(turn, figure) for turn in turns]
    return harmonic_mean(values) if figure == "rate" else mean(values)


def _print_tables(taken):
    def cell(measure, figure):
        ours, theirs = show(_overall(taken[measure], figure)), taken.get(released(measure))
        return f"{ours} ({show(_overall(theirs, figure))})" if theirs else ours

    for title in _TABLES:
        figures = [each for each in _COLUMNS if each != "shard" or title == "Pages"]
        ours = [each for each in taken if each.table == title and each.stand != "release"]
        if rows := [[each.label, *(cell(each, figure) for figure in figures)] for each in ours]:
            print_table(title, ["measure", *(_COLUMNS[each] for each in figures)], rows)


def _judge(target, taken):
    """The ratio, and its range over the thirds of the run."""
    of, against = taken[target.of], taken[target.against]

    def ratio(turns):
        return _overall(of[turns], target.figure) / _overall(against[turns], target.figure)

    size = max(1, len(of) // 3)
    parts = [ratio(slice(start, start + size)) for start in range(0, len(of), size)]
    whole, is_cost = ratio(slice(None)), target.figure == "redis"
    return Result(
        target.label,
        f"{show(whole)} ({show(min(parts))} to {show(max(parts))})",
        f"{'≤' if is_cost else '≥'} {target.bound}",
        whole <= target.bound if is_cost else whole >= target.bound,
    )
