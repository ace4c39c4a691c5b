"""The dashboard's cache and static files."""

import asyncio
import subprocess
import sys

import pytest

from banditd_service.web.dashboard.pages import BriefCache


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


def test_plotly_is_found_without_being_imported():
    code = (
        "import sys; from banditd_service.web.dashboard.rendering import version_of;"
        "print(version_of('plotly.min.js'), 'plotly' in sys.modules)"
    )
    version, imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert version
    assert imported == "False"
