"""The numbers behind the charts and plots, all finite. The browser draws them."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from colorsys import hls_to_rgb
from itertools import pairwise, takewhile
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from banditd_service.domain.audit import ArmAudit, Estimate, TimelinePoint
from banditd_service.domain.changes import Change, ChangeKind
from banditd_service.domain.history import Snapshot
from banditd_service.stats.arrays import sum_by

Chart = dict[str, Any]  # which static/charts.js gets as JSON

# Telling arms apart at a glance, by colour and by a short name.

_FIRST_COLOURS = (
    *("#3d6fd1", "#e39a3b", "#2f9e83", "#c85c7e", "#8467c4"),
    *("#62b5dd", "#96a83a", "#a4694a", "#2c4a73", "#e3a0c4"),
)
_GOLDEN_TURN = 0.381966  # its multiples spread evenly around the circle of hues
_LIGHTNESSES = (0.36, 0.52, 0.68)

_LONGEST_NAME = 40
_HEAD, _AROUND = 16, 6  # letters kept of a longer name


def colour(index: int) -> str:
    """It follows from the arm's place in the definition alone, so it never changes."""
    if index < len(_FIRST_COLOURS):
        return _FIRST_COLOURS[index]
    parts = hls_to_rgb(index * _GOLDEN_TURN % 1, _LIGHTNESSES[index % len(_LIGHTNESSES)], 0.55)
    return "#" + bytes(round(255 * part) for part in parts).hex()


def short_names(names: Collection[str]) -> dict[str, str]:
    """A long name keeps its start, and each place where it parts from another, or else its end."""
    short = {name: _shortened(name, names) for name in names}
    taken = list(short.values())
    return {name: text if taken.count(text) == 1 else name for name, text in short.items()}


def _shortened(name: str, names: Collection[str]) -> str:
    if len(name) <= _LONGEST_NAME:
        return name
    kept = set(range(_HEAD))
    # How many letters it shares with the start of each other name.
    forks = [sum(takewhile(bool, map(str.__eq__, name, each))) for each in names if each != name]
    for fork in [fork for fork in forks if fork >= _HEAD - 1] or [len(name) - 2 * _AROUND]:
        kept.update(range(fork - _AROUND, fork + 2 * _AROUND))
    return "".join(
        letter if at in kept else "…" if at - 1 in kept else "" for at, letter in enumerate(name)
    )


# The arms on one page against the control, on an axis with zero in its middle.

# An interval that reaches this many times as far as the typical one is cut off at the edge.
_OUTLIER = 3
_ROUND_NUMBERS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)


class LiftPlot(NamedTuple):
    is_relative: bool  # lifts, or else differences in reward
    figures: Mapping[str, Estimate]
    reach: float  # of the axis, to either side

    def position(self, value: float) -> float:
        """In percent of the axis. What lies beyond it is at its edge."""
        return round(50 + 50 * min(max(value / self.reach, -1), 1), 2)


def lift_plot(arms: Sequence[ArmAudit]) -> LiftPlot | None:
    """One axis has one unit, so it shows differences only if no arm has a lift."""
    lifts = {arm.name: arm.lift for arm in arms if arm.lift}
    figures = lifts or {arm.name: arm.difference for arm in arms if arm.difference}
    return LiftPlot(bool(lifts), figures, _reach(list(figures.values()))) if figures else None


def _reach(figures: Sequence[Estimate]) -> float:
    extents = [max(-each.lower, each.upper) for each in figures]
    extents = [extent for extent in extents if math.isfinite(extent)] or [0.0]
    points = (abs(each.estimate) for each in figures)
    needed = max(min(max(extents), _OUTLIER * median_low(extents)), *points) or 1.0
    unit = 10.0 ** math.floor(math.log10(needed))
    return unit * next((step for step in _ROUND_NUMBERS if step * unit >= needed), 10)


# Regret against the number of decisions, beside its bounds.

# A bound higher than this many times the curves would flatten them.
_HEADROOM = 2.0
_BOUNDS = {
    "problem_dependent": ("UCB1's bound for these arms", "#c2571a"),
    "problem_independent": ("UCB1's bound for any arms", "#8467c4"),
    "lai_robbins": ("Best policies, in the long run", "#2f9e83"),
}


def regret_chart(timeline: Sequence[TimelinePoint], *, is_fixed: bool) -> Chart | None:
    """None while an interval has no end, since its estimate would then be drawn without it.

    An experiment that `is_fixed` learns nothing, and is not compared with an even split.
    """
    bands = [_band("This experiment", "#2f62c4", [point.regret for point in timeline])]
    if not is_fixed:
        bands.append(_band("An even split", "#7b8494", [p.even_split_regret for p in timeline]))
    top = max(end for band in bands for end in band["upper"])
    if not timeline or not math.isfinite(top):
        return None
    bounds, off_scale = [], []
    for field, (name, ink) in _BOUNDS.items():
        values = [getattr(point.bounds, field) for point in timeline]
        if not values[-1]:
            continue
        if values[-1] <= _HEADROOM * top:
            bounds.append({"name": name, "colour": ink, "y": [None, *values]})
        else:
            off_scale.append((name, values[-1]))
    rounds = [0, *(point.rounds for point in timeline)]
    return {"rounds": rounds, "bands": bands, "bounds": bounds, "off_scale": off_scale}


def _band(name: str, ink: str, estimates: Sequence[Estimate]) -> Chart:
    points = [(each.estimate, each.lower, each.upper) for each in (Estimate(), *estimates)]
    y, lower, upper = map(list, zip(*points, strict=True))
    return {"name": name, "colour": ink, "y": y, "lower": lower, "upper": upper}


# Each arm's share of the decisions over time.

_MOST_NAMED = 10
_OTHERS_COLOUR = "#aab2bf"


def share_chart(snapshot: Snapshot, leader: str) -> Chart | None:
    """Each step is drawn from its edge to the next, and an arm has a `y` for each step."""
    if not snapshot.buckets:
        return None
    experiment, cells = snapshot.experiment, snapshot.cells
    named = _arms_to_name(snapshot, leader)
    names = [experiment.arms[arm].name for arm in named]
    short = short_names(names)

    layer_of = np.full(len(experiment.arms), len(named))  # the last layer is for all other arms
    layer_of[named] = range(len(named))
    buckets, layers = len(snapshot.buckets), len(named) + 1
    places = cells.bucket * layers + layer_of[cells.arm]
    by_bucket = sum_by(places, cells.tallies.pulls, buckets * layers).reshape(buckets, layers)

    phases, edges = _lay_out(snapshot, by_bucket.sum(axis=1).tolist(), named)
    pulls = np.array([by_bucket[phase.buckets].sum(axis=0) for phase in phases])
    decisions = pulls.sum(axis=1)
    *shares, others = (pulls.T / np.maximum(decisions, 1)).round(4).tolist()
    arms = [
        {"name": short[name], "colour": colour(arm), "y": y}
        for arm, name, y in zip(named, names, shares, strict=True)
    ]
    if any(others):
        arms.append({"name": "All other arms", "colour": _OTHERS_COLOUR, "y": others})
    steps = [
        {"kind": each.kind, "start_ms": each.start_ms, "end_ms": each.end_ms, "decisions": int(n)}
        for each, n in zip(phases, decisions, strict=True)
    ]
    changes = [{"time_ms": at, "text": _describe(change)} for at, change in snapshot.changes]
    return {"edges_ms": edges, "steps": steps, "arms": arms, "changes": changes}


def _arms_to_name(snapshot: Snapshot, leader: str) -> Sequence[int]:
    """The control, the leader and the most pulled, in an order that no change of rank upsets."""
    experiment = snapshot.experiment
    first = [experiment.arm_index[name] for name in (experiment.control, leader) if name]
    busiest = np.argsort(-snapshot.totals.pulls, kind="stable")[:_MOST_NAMED].tolist()
    return sorted(list(dict.fromkeys([*first, *busiest]))[:_MOST_NAMED])


def _describe(change: Change) -> str:
    match change.kind:
        case ChangeKind.ARM_ADDED:
            return f"Added “{change.arm}”"
        case ChangeKind.ARM_RETIRED:
            return f"Retired “{change.arm}”"
        case ChangeKind.CONCLUDED:
            return f"Concluded on “{change.arm}”" + (f" ({change.note})" if change.note else "")
        case _:
            return f"{change.kind.capitalize()} {change.note}".strip()


# That chart's phases: steps of traffic, pauses and idle time.

# A step with only a few decisions would show chance, not the policy.
_FEWEST_DECISIONS = 50
# A lull is idle time if the average rate would have filled it with this many decisions.
_MISSED_DECISIONS = 10

# As shares of the chart's width.
_STEP = 1 / 60
_SHORTEST_LULL = 1 / 100
_ALWAYS_A_LULL = 1 / 10
_NARROWEST = 1 / 150
_LONGEST_TAIL = 1 / 5  # or an experiment that ended long ago would be a sliver

_HALTS = {ChangeKind.PAUSED, ChangeKind.CONCLUDED}


class _Phase(NamedTuple):
    kind: str  # "traffic", "idle", or one of the halts
    start_ms: int
    end_ms: int | None  # None while it lasts
    buckets: range = range(0)


def _lay_out(
    snapshot: Snapshot, decisions: Sequence[int], named: Collection[int]
) -> tuple[list[_Phase], list[int]]:
    """The phases in order, and the edges at which to draw them, of which there is one more.

    `decisions` has a count for each bucket. No step spans the coming or going of a `named` arm.
    """
    first = snapshot.buckets[0].start_ms
    last = max(first + 1, snapshot.ends_ms[-1], *(each.time_ms for each in snapshot.changes))
    end = max(last, min(snapshot.now_ms, last + int((last - first) * _LONGEST_TAIL))) + 1
    width = end - first
    steps = list(_steps(snapshot, decisions, named, width))
    halts = list(_halts(snapshot))

    ends = (time for each in (*steps, *halts) for time in (each.start_ms, each.end_ms or end))
    phases: list[_Phase] = []
    edges: list[int] = []
    for left, right in pairwise(sorted({end, *(time for time in ends if time >= first)})):
        # A halt wins, since a bucket that was merged from two may reach across one.
        phase = _at(halts, left) or _at(steps, left)
        if phase is None and right - left >= width * _SHORTEST_LULL:
            phase = _Phase("idle", left, None if right == end else right)
        if phase and phase not in phases[-1:]:
            phases.append(phase)
            edges.append(left)
    arrivals = [
        each.time_ms for each in snapshot.changes if each.change.kind is ChangeKind.ARM_ADDED
    ]
    return phases, _widen_slivers(phases, [*edges, end], int(width * _NARROWEST), arrivals)


def _steps(
    snapshot: Snapshot, decisions: Sequence[int], named: Collection[int], width: int
) -> Iterator[_Phase]:
    starts = [bucket.start_ms for bucket in snapshot.buckets]
    lull = width * min(
        max(_MISSED_DECISIONS / max(sum(decisions), 1), _SHORTEST_LULL), _ALWAYS_A_LULL
    )
    for run in _unbroken(snapshot, named, lull):
        begun, taken, remaining = run.start, 0, sum(decisions[run.start : run.stop])
        for index in run:
            is_wide = starts[index] - starts[begun] >= width * _STEP
            if is_wide and min(taken, remaining) >= _FEWEST_DECISIONS:
                yield _Phase("traffic", starts[begun], starts[index], range(begun, index))
                begun, taken = index, 0
            taken, remaining = taken + decisions[index], remaining - decisions[index]
        end_ms = max(snapshot.ends_ms[run[-1]], starts[begun] + 1)
        yield _Phase("traffic", starts[begun], end_ms, range(begun, run.stop))


def _unbroken(snapshot: Snapshot, named: Collection[int], lull_ms: float) -> Iterator[range]:
    """Buckets with no lull and no change between them."""
    buckets, arm_changes = snapshot.buckets, snapshot.experiment.arm_changes
    starts = [bucket.start_ms for bucket in buckets]
    breaks = {0, len(buckets), *(bisect_left(starts, each.time_ms) for each in snapshot.changes)}
    for index, (before, bucket) in enumerate(pairwise(buckets), start=1):
        is_lull = bucket.start_ms - snapshot.ends_ms[index - 1] >= lull_ms
        if is_lull or any(
            each.arm in named for each in arm_changes[before.stretch : bucket.stretch]
        ):
            breaks.add(index)
    return (range(start, stop) for start, stop in pairwise(sorted(breaks)))


def _halts(snapshot: Snapshot) -> Iterator[_Phase]:
    turns = [each for each in snapshot.changes if each.change.kind in {*_HALTS, ChangeKind.RESUMED}]
    ends = [*(turn.time_ms for turn in turns[1:]), None]
    for turn, end_ms in zip(turns, ends, strict=False):
        if turn.change.kind in _HALTS:
            yield _Phase(turn.change.kind, turn.time_ms, end_ms)


def _at(phases: Sequence[_Phase], time_ms: int) -> _Phase | None:
    if begun := bisect_right(phases, time_ms, key=lambda phase: phase.start_ms):
        phase = phases[begun - 1]
        if phase.end_ms is None or time_ms < phase.end_ms:
            return phase
    return None


def _widen_slivers(
    phases: Sequence[_Phase], edges: list[int], narrowest: int, arrivals: Sequence[int]
) -> list[int]:
    """A burst takes a little room from the quiet after it, or before it, so that it is seen.

    It never reaches back past the arrival of an arm, which would have a share before it existed.
    """

    def has_room(index: int) -> bool:
        return (
            0 <= index < len(phases)
            and phases[index].kind != "traffic"
            and edges[index + 1] - edges[index] > 2 * narrowest
        )

    for index in range(len(phases)):
        if edges[index + 1] - edges[index] >= narrowest:
            continue
        if has_room(index + 1):
            edges[index + 1] = edges[index] + narrowest
        elif has_room(index - 1):
            came = [time for time in arrivals if time <= edges[index]]
            edges[index] = max([edges[index + 1] - narrowest, *came])
    return edges
