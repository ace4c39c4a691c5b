"""How long an audit takes when all the hourly periods of a 90-day reward window are still open."""

import random
import time
from statistics import median

from tests.load.stand import Stand
from tests.load.tables import RUNS, print_header, print_target, show

_HOURS, _VISITORS_AN_HOUR, _MOST_SECONDS = 90 * 24, 80, 0.5
_STEP_SECONDS = 3601  # just over an hour, so that each step starts a new period
_METRICS = [
    {"name": "refunds", "lower_is_better": True, "guardrail": True},
    {"name": "latency", "max": 1000, "lower_is_better": True, "ignore_missing": True},
]


def ninety_days(stand):
    """An experiment that has had its traffic hour by hour, on a clock that is set forward."""
    name = stand.fresh(reward_window={"seconds": _HOURS * 3600}, metrics=_METRICS)
    api, redis, chance = stand.api, stand.redis.client, random.Random(1)
    start = int(time.time())
    for hour in range(1, _HOURS + 1):
        redis.hset(f"banditd:{{{name}}}:meta", "clock", (start + hour * _STEP_SECONDS) * 1000)
        given = api.select_many(name, _VISITORS_AN_HOUR)
        buyers = [each for each in given if chance.random() < 0.1 + 0.002 * int(each.arm)]
        api.report_many(name, [(each, 1) for each in buyers])
        api.report_many(name, [(each, 1) for each in buyers[::5]], metric="refunds")
        api.report_many(name, [(each, chance.uniform(50, 400)) for each in given], metric="latency")
    assert redis.zcard(f"banditd:{{{name}}}:buckets") >= _HOURS
    return name


def audit(scratch):
    """Prints a table, and says whether its target was met."""
    with Stand(scratch / "audit") as stand:
        name, times = ninety_days(stand), []
        for _ in range(3 * RUNS):
            stand.api.select(name)  # so that no audit can be a copy of the one before
            started = time.perf_counter()
            rounds = stand.api.audit(name).rounds
            times.append(time.perf_counter() - started)
            assert rounds == _HOURS * _VISITORS_AN_HOUR + len(times)
    print_header("measure", "median (range)", "target")
    return print_target(
        "audit of 90 days of hourly traffic, ten arms, two metrics",
        f"{show(median(times))} s ({show(min(times))} to {show(max(times))})",
        f"< {_MOST_SECONDS} s",
        median(times) < _MOST_SECONDS,
    )
