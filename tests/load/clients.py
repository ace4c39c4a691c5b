"""Load through the blocking Client, be it the working tree's or the release's."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from banditd import Client


def many_threads(address, name, threads, each):
    """Decisions a second through one Client. It makes exactly `threads * each` pulls."""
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
    """The median milliseconds of a selection with nothing else in flight. Each is a pull."""
    with Client(address, timeout=10) as client:
        client.get(name)
        return _median_ms(client, name, None, calls)


def returning_unit(address, name, calls):
    """The median milliseconds of an answer from the sticky cache. It makes one pull."""
    with Client(address, timeout=10, sticky_cache="1h") as client:
        client.select(name, unit="returning")
        return _median_ms(client, name, "returning", calls)


def _median_ms(client, name, unit, calls):
    seconds = []
    for _ in range(calls):
        started = time.perf_counter()
        client.select(name, unit=unit)
        seconds.append(time.perf_counter() - started)
    return median(seconds) * 1000
