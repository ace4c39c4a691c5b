"""The numbers behind the two charts, all finite. static/charts.js draws them."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypedDict

from banditd_service.domain.audit import Estimate, TimelinePoint

# A step with only a few decisions would show chance, not the policy.
_FEWEST_DECISIONS_PER_STEP = 50
_MOST_STEPS = 40
# A bound higher than this many times the curves would flatten them.
_HEADROOM = 2.0
_BOUNDS = {
    "problem_dependent": "UCB1's bound for these arms",
    "problem_independent": "UCB1's bound for any arms",
    "lai_robbins": "Best policies, in the long run",
}


class Line(TypedDict):
    name: str
    key: str  # names its colour in the style sheet
    y: list[float | None]


class Band(TypedDict):
    name: str
    key: str
    y: list[float]
    lower: list[float]
    upper: list[float]


class ShareChart(TypedDict):
    """Each share holds from its time to the next; the last one is repeated to close its step."""

    times_ms: list[int]
    arms: list[Line]


class RegretChart(TypedDict):
    rounds: list[int]
    bands: list[Band]
    bounds: list[Line]
    off_scale: list[tuple[str, float]]


def arm_colours(timeline: Sequence[TimelinePoint]) -> dict[str, str]:
    """In the order of definition, so that an arm keeps its colour when the ranks change."""
    names = timeline[-1].pulls if timeline else ()
    return {name: f"arm-{index}" for index, name in enumerate(names)}


def share_chart(
    timeline: Sequence[TimelinePoint], start_ms: int, ranking: Sequence[str]
) -> ShareChart | None:
    if not timeline:
        return None
    ends = _step_ends(timeline)
    rounds = [0, *(point.rounds for point in ends)]

    def line(name: str, key: str, pulls: list[int]) -> Line:
        steps = zip(pairwise([0, *pulls]), pairwise(rounds), strict=True)
        shares = [round((b - a) / (end - start), 4) for (a, b), (start, end) in steps]
        return Line(name=name, key=key, y=[*shares, shares[-1]])

    keys = arm_colours(timeline)
    arms = [
        line(name, keys[name], [point.pulls[name] for point in ends])
        for name in ranking
        if name in keys
    ]
    others = [point.rounds - sum(point.pulls.values()) for point in ends]
    if others[-1]:
        arms.append(line("All other arms", "others", others))
    return ShareChart(times_ms=[start_ms, *(point.time_ms for point in ends)], arms=arms)


def _step_ends(timeline: Sequence[TimelinePoint]) -> list[TimelinePoint]:
    last = timeline[-1]
    fewest = max(_FEWEST_DECISIONS_PER_STEP, last.rounds // _MOST_STEPS)
    ends, covered = [], 0
    for point in timeline:
        if covered + fewest <= point.rounds <= last.rounds - _FEWEST_DECISIONS_PER_STEP:
            ends.append(point)
            covered = point.rounds
    return [*ends, last]


def regret_chart(timeline: Sequence[TimelinePoint]) -> RegretChart | None:
    """None while an interval has no end, since its estimate would then be drawn without it."""
    bands = [
        _band("This experiment", "regret", [point.regret for point in timeline]),
        _band("An even split", "even", [point.even_split_regret for point in timeline]),
    ]
    top = max(end for band in bands for end in band["upper"])
    if not timeline or not math.isfinite(top):
        return None
    rounds = [0, *(point.rounds for point in timeline)]
    chart = RegretChart(rounds=rounds, bands=bands, bounds=[], off_scale=[])
    for field, name in _BOUNDS.items():
        values = [getattr(point.bounds, field) for point in timeline]
        if not values[-1]:
            continue
        if values[-1] <= _HEADROOM * top:
            chart["bounds"].append(Line(name=name, key=field, y=[None, *values]))
        else:
            chart["off_scale"].append((name, values[-1]))
    return chart


def _band(name: str, key: str, estimates: Sequence[Estimate]) -> Band:
    points = [Estimate(), *estimates]
    return Band(
        name=name,
        key=key,
        y=[point.estimate for point in points],
        lower=[point.lower for point in points],
        upper=[point.upper for point in points],
    )
