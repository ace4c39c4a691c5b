"""The dashboard's cache and chart arithmetic."""

import asyncio
import subprocess
import sys

import pytest

from banditd_service.domain.audit import Bounds, Estimate, TimelinePoint
from banditd_service.web.dashboard.cache import BriefCache
from banditd_service.web.dashboard.charts import regret_chart, share_chart


def point(rounds, pulls=None, **bounds):
    regret, even = Estimate(5, 1, 20), Estimate(50, 10, 100)
    return TimelinePoint(rounds * 10, rounds, pulls or {}, regret, even, Bounds(**bounds))


async def test_viewers_share_one_computation_even_if_its_starter_leaves():
    computed, finish = [], asyncio.Event()

    async def compute(key):
        computed.append(key)
        await finish.wait()
        return key.upper()

    cache = BriefCache(compute, seconds=600)
    first, *others = (asyncio.create_task(cache.get(key)) for key in "aaab")
    await asyncio.sleep(0)
    first.cancel()
    finish.set()
    assert await asyncio.gather(*others) == ["A", "A", "B"]
    assert await cache.get("a") == "A"
    assert computed == ["a", "b"]


async def test_a_failure_is_not_kept():
    answers = iter(["not a number", "1"])

    async def compute(_):
        return int(next(answers))

    cache = BriefCache(compute, seconds=600)
    with pytest.raises(ValueError, match="not a number"):
        await cache.get("a")
    assert await cache.get("a") == 1


def test_shares_are_per_step_and_a_thin_step_joins_the_next():
    timeline = [
        point(100, {"a": 50, "b": 25}),
        point(102, {"a": 50, "b": 27}),
        point(200, {"a": 60, "b": 115}),
    ]
    chart = share_chart(timeline, 0, ranking=["b", "c", "a"])
    assert chart["times_ms"] == [0, 1000, 2000]
    assert [(arm["name"], arm["y"]) for arm in chart["arms"]] == [
        ("b", [0.25, 0.9, 0.9]),
        ("a", [0.5, 0.1, 0.1]),
        ("All other arms", [0.25, 0, 0]),
    ]


def test_a_bound_is_drawn_only_if_it_fits_the_scale():
    chart = regret_chart([point(100, problem_dependent=9000, problem_independent=150)])
    assert [(line["key"], line["y"][-1]) for line in chart["bounds"]] == [
        ("problem_independent", 150)
    ]
    assert [value for _, value in chart["off_scale"]] == [9000]


def test_plotly_is_found_without_being_imported():
    code = (
        "import sys; from banditd_service.web.dashboard.assets import Assets;"
        "print(Assets().url('plotly.min.js'), 'plotly' in sys.modules)"
    )
    url, imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert url.startswith("static/plotly.min.js?v=")
    assert imported == "False"
