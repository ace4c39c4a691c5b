"""Numbers and settings as they stand in sentences.

An argument typed `Any` is an object of the service's, or the client's of the same name.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from banditd_service.domain.audit import Estimate
from banditd_service.domain.checks import is_unprintable
from banditd_service.domain.limits import DAY_MS, HOUR_MS, SECOND_MS

Format = Callable[[float], str]

_FEWEST_DIGITS = 3
_MOST_DIGITS = 12  # values that agree further differ only by rounding
_TIME_UNITS = {"year": 365 * DAY_MS, "day": DAY_MS, "hour": HOUR_MS, "minute": 60 * SECOND_MS}


def amount(value: float, digits: int = _FEWEST_DIGITS) -> str:
    """So many significant digits, or a whole number if that has more."""
    is_whole = 10 ** (digits - 1) <= abs(float(f"{value:.{digits}g}")) < 1e15
    return f"{value:,.0f}" if is_whole else f"{value + 0.0:,.{digits}g}"


def format_for(*groups: Iterable[float], digits: int = _FEWEST_DIGITS) -> Format:
    """`amount`, with as many digits as it takes to tell the values within each group apart."""
    for values in map(list, groups):
        distinct = len({amount(value, _MOST_DIGITS) for value in values})
        while digits < _MOST_DIGITS and len({amount(value, digits) for value in values}) < distinct:
            digits += 1
    return partial(amount, digits=digits)


def lift_format(lift: Any) -> Format:
    """Whole percentages, or as many decimals as tell the three figures from each other and 0."""
    values, decimals = {0.0, lift.estimate, lift.lower, lift.upper}, 0
    if abs(lift.estimate) < (lift.upper - lift.lower) / 100:  # next to nothing may read as 0
        values = {0.0, lift.lower, lift.upper}
    while decimals < _MOST_DIGITS and len({round(100 * v, decimals) for v in values}) < len(values):
        decimals += 1
    return lambda value: f"{round(100 * value, decimals) + 0.0:,.{decimals}f}%"


def signed(show: Format) -> Format:
    """With a plus before what is above zero."""
    return lambda value: "+" * (value > 0) + show(value)


def magnitude(figure: Estimate, *, is_relative: bool) -> str:
    """The size of a lift or a difference whose interval is on one side of zero."""
    values = (figure.lower, figure.estimate, figure.upper)
    show = lift_format(figure) if is_relative else format_for(values)
    low, size, high = map(show, sorted(map(abs, values)))
    return f"{size} ({low} to {high})"


def printable(text: str) -> str:
    """Text that cannot break a line or steer a terminal. Any name of an arm stays as it is."""
    if text.isprintable():
        return text
    return "".join(repr(char)[1:-1] if is_unprintable(char) else char for char in text)


def named(name: str) -> str:
    """Whole and as it is, unlike text in an error, so that it can be pasted into a command."""
    quote = '"' if "'" in name else "'"
    return f"{quote}{printable(name)}{quote}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(share: float) -> str:
    """Never rounds a share below 1 up to 100%."""
    return f"{min(share * 100, 99.9999999999) if share < 1 else share * 100:.12g}%"


def rough_share(share: float) -> str:
    return f"{amount(100 * share, 2)}%"


def traits(of: Any) -> list[str]:
    """How an experiment or a metric departs from the plain case."""
    is_metric = hasattr(of, "event")
    fed = (
        (of.event, of.min, of.max) if is_metric else (of.reward_event, of.reward_min, of.reward_max)
    )
    is_yes_or_no = fed[0] and fed[1:] == (0, 1)
    words = {
        "whether the event happened": is_yes_or_no,
        "summed": of.aggregation == "sum" and not is_yes_or_no,
        "clipped": of.clip and not is_yes_or_no,
        "missing ones ignored": of.ignore_missing,
    }
    return [word for word, applies in words.items() if applies]


def describe_metric(metric: Any) -> str:
    better = f"{'lower' if metric.lower_is_better else 'higher'} is better"
    words = [f"fed by the event {named(metric.event)}"] * bool(metric.event)
    words += [f"{metric.min:g} to {metric.max:g}", *traits(metric)]
    words += ["over the decisions that earned a reward"] * metric.per_reward
    return ", ".join([*words, better, *[describe_guardrail(metric)] * metric.guardrail])


def describe_guardrail(metric: Any) -> str:
    """The direction is spelt out, since one that is the wrong way round retires the good arms."""
    harms = "raises" if metric.lower_is_better else "lowers"
    return f"a guardrail: an arm that {harms} it by over {percent(metric.margin)} is retired"


def describe_cuts(arms: Sequence[Any]) -> str:
    """What an audit's arms had cancelled or clipped."""
    cancelled, clipped = sum(arm.cancelled for arm in arms), Counter[str]()
    for arm in arms:
        clipped["the reward"] += arm.clipped
        clipped.update({named(metric.name): metric.clipped for metric in arm.metrics})
    sentences = [f"Cancelled and left out: {count(cancelled, 'decision')}."] if cancelled else []
    if listed := [f"{count(number, 'report')} of {of}" for of, number in (+clipped).items()]:
        sentences.append(f"Clipped to the range: {', '.join(listed)}.")
    return " ".join(sentences)


def notable_arms(segment: Any) -> list[Any]:
    """A segment's arms: its favourite, those that clearly differ from the control, and the rest."""

    def rank(arm: Any) -> tuple[bool, bool, int]:
        is_clear = arm.difference and arm.difference.lower * arm.difference.upper > 0
        return arm.name != segment.favourite, not is_clear, -arm.pulls

    return sorted(segment.arms, key=rank)


def roughly(number: float) -> int:
    """Two significant digits."""
    return round(float(f"{number:.2g}"))


MOMENT = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d UTC")  # as `moment` writes it


def moment(time_ms: int) -> str:
    return f"{datetime.fromtimestamp(time_ms // 1000, UTC):%Y-%m-%d %H:%M} UTC"


def rough_time(duration_ms: float) -> str:
    for unit, size in _TIME_UNITS.items():
        if duration_ms >= 2 * size:
            return f"about {count(roughly(duration_ms / size), unit)}"
    return "a minute or two" if duration_ms > _TIME_UNITS["minute"] else "under a minute"
