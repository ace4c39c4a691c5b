"""Applications, as the manual shows them. Each function gives its rate.

They run in a process of their own, which imports the working tree's client or the release's. It
reads a function's name and arguments from each line of its input, as JSON, and prints the rate.
"""

import asyncio
import json
import logging
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import aiohttp

from banditd import AsyncClient, Client, Selection

_PAGES_AT_ONCE = 32
_PATIENT = 10  # seconds, for the measures that queue more than the default deadline allows
_BUSY = "on a busy machine, pass a longer --timeout"


def _in_threads(threads, work, items):
    """Calls `work` on each item, and gives the time at which the threads began."""
    all_started, remaining = threading.Barrier(threads + 1, timeout=60), iter(items)

    def run():
        all_started.wait()
        for item in remaining:
            work(item)

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(run) for _ in range(threads)]
        started = time.perf_counter()
        all_started.wait()
        for each in running:
            each.result()
    return started


async def _in_tasks(tasks, work, items):
    """As `_in_threads`."""
    started, remaining = time.perf_counter(), iter(items)

    async def run():
        for item in remaining:
            await work(item)

    await asyncio.gather(*(run() for _ in range(tasks)))
    return started


def _median_rate(work, items):
    seconds = []
    for item in items:
        started = time.perf_counter()
        work(item)
        seconds.append(time.perf_counter() - started)
    return 1 / median(seconds)


def _check_served(decisions):
    for decision in decisions:
        assert not decision.is_fallback, f"a fallback, for {decision.error}; {_BUSY}"


def pages_by_threads(address, names, visits, timeout, together=True):
    """`visits` are pairs of a unit and whether it buys."""

    def page(visit):
        unit, buys = visit
        if together:
            _check_served(
                client.select_many([Selection(n, unit=unit, fallback="0") for n in names])
            )
        else:
            _check_served([client.select(name, unit=unit, fallback="0") for name in names])
        if buys:
            for name in names:
                client.report_unit_later(name, unit, 1)

    with Client(address, timeout=timeout) as client:
        client.get(names[0])  # connects
        started = _in_threads(_PAGES_AT_ONCE, page, visits)
        assert client.flush()
        return len(visits) / (time.perf_counter() - started)


async def pages_by_tasks(address, names, visits, timeout):
    async def page(visit):
        unit, buys = visit
        selections = [Selection(name, unit=unit, fallback="0") for name in names]
        _check_served(await client.select_many(selections))
        if buys:
            for name in names:
                client.report_unit_later(name, unit, 1)

    async with AsyncClient(address, timeout=timeout) as client:
        await client.get(names[0])
        started = await _in_tasks(_PAGES_AT_ONCE, page, visits)
        assert await client.flush()
        return len(visits) / (time.perf_counter() - started)


async def pages_by_http(address, names, visits, timeout):
    """A unit makes these calls safe to repeat, so they need no request id."""
    url = f"http://{address}/banditd.v1.BanditService/Batch"

    async def batch(kind, **fields):
        items = [{"experiment": name, **fields} for name in names]
        async with session.post(url, json={kind: items}) as response:
            answer = await response.json()
        assert response.ok, f"{answer}; {_BUSY}"
        assert all("response" in each for each in answer[kind]), f"{answer}; {_BUSY}"

    async def page(visit):
        unit, buys = visit
        await batch("selects", unit=unit)
        if buys:
            await batch("rewards", unit=unit, reward=1)

    headers = {"connect-timeout-ms": str(round(timeout * 1000))}
    async with aiohttp.ClientSession(headers=headers) as session:
        started = await _in_tasks(_PAGES_AT_ONCE, page, visits)
        return len(visits) / (time.perf_counter() - started)


def known_alone(address, name, units, reason):
    def select(unit):
        assert client.select(name, unit=unit).reason == reason

    with Client(address, timeout=_PATIENT) as client:
        client.get(name)
        return _median_rate(select, units)


def known_in_batches(address, name, units, reason):
    def select(start):
        batch = [Selection(name, unit=unit) for unit in units[start : start + 100]]
        assert all(each.reason == reason for each in client.select_many(batch))

    with Client(address, timeout=_PATIENT) as client:
        client.get(name)
        started = _in_threads(4, select, range(0, len(units), 100))
        return len(units) / (time.perf_counter() - started)


def _for_each_buyer(address, names, units, work):
    with Client(address, timeout=_PATIENT) as client:
        client.get(names[0])
        return _median_rate(lambda unit: work(client, unit), units)


def six_reports(address, names, units):
    def buy(client, unit):
        for name in names:
            client.report_unit(name, unit, 83.2, event_id="order")

    return _for_each_buyer(address, names, units, buy)


def tracks(*arguments):
    return _for_each_buyer(
        *arguments, lambda c, unit: c.track(unit, "purchase", 83.2, event_id="order")
    )


def logins(*arguments):
    return _for_each_buyer(*arguments, lambda c, unit: c.link(f"account of {unit}", alias=unit))


def buffered_tracks(address, names, units):
    with Client(address, timeout=_PATIENT) as client:
        client.get(names[0])
        started = time.perf_counter()
        for unit in units:
            client.track_later(unit, "purchase", 83.2, event_id="order")
        assert client.flush()
        return len(units) / (time.perf_counter() - started)


def lone_calls(address, name, calls):
    with Client(address, timeout=_PATIENT) as client:
        client.get(name)
        return _median_rate(client.select, [name] * calls)


def cache_hits(address, name, calls):
    with Client(address, timeout=_PATIENT, sticky_cache="1h") as client:
        return _median_rate(lambda unit: client.select(name, unit=unit), ["ann"] * calls)


def many_threads(address, name, calls):
    with Client(address, timeout=_PATIENT) as client:
        client.get(name)
        started = _in_threads(32, client.select, [name] * calls)
        return calls / (time.perf_counter() - started)


async def many_tasks(address, name, calls):
    async with AsyncClient(address, timeout=_PATIENT) as client:
        await client.get(name)
        started = await _in_tasks(1000, client.select, [name] * calls)
        return calls / (time.perf_counter() - started)


if __name__ == "__main__":
    logging.getLogger("banditd").addHandler(logging.NullHandler())  # second purchases are logged
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        rate = globals()[function](*arguments)
        print(asyncio.run(rate) if asyncio.iscoroutine(rate) else rate, flush=True)
