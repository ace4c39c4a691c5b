"""Rates through the Python clients, be they the working tree's or the release's."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from banditd import AsyncClient, Client


def many_tasks(address, name, tasks, each):
    async def run():
        async with AsyncClient(address, timeout=10) as client:

            async def work():
                for _ in range(each):
                    await client.select(name)

            await client.get(name)
            started = time.perf_counter()
            await asyncio.gather(*(work() for _ in range(tasks)))
            return tasks * each / (time.perf_counter() - started)

    return asyncio.run(run())


def many_threads(address, name, threads, each):
    all_started = threading.Barrier(threads + 1, timeout=60)
    with Client(address, timeout=10) as client, ThreadPoolExecutor(threads) as pool:

        def work():
            all_started.wait()
            for _ in range(each):
                client.select(name)

        client.get(name)
        workers = [pool.submit(work) for _ in range(threads)]
        all_started.wait()
        started = time.perf_counter()
        for worker in workers:
            worker.result()
        return threads * each / (time.perf_counter() - started)


def lone_calls(address, name, calls):
    with Client(address, timeout=10) as client:
        client.get(name)
        return _median_rate(client, name, None, calls)


def returning_unit(address, name, calls):
    with Client(address, timeout=10, sticky_cache="1h") as client:
        client.select(name, unit="returning")
        return _median_rate(client, name, "returning", calls)


def _median_rate(client, name, unit, calls):
    seconds = []
    for _ in range(calls):
        started = time.perf_counter()
        client.select(name, unit=unit)
        seconds.append(time.perf_counter() - started)
    return 1 / median(seconds)
