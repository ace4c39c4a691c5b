"""A spell in which Redis answers later than the client's deadline, under steady traffic."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from typing import NamedTuple

from banditd import AsyncClient, Client, Unavailable
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer
from tests.support.server import Server, verified
from tests.support.waiting import wait_for

RATES = {"good": 0.1, "poor": 0.07}
_CALLERS = {"blocking": 32, "asyncio": 400}
_PAUSE = {"blocking": 0.04, "asyncio": 0.1}


class Spell(NamedTuple):
    unseen: int  # decisions that were made, and whose answer nobody got
    left: int  # of those, the ones that were never cancelled
    seconds: float  # from recovery until 95% were cancelled


class _Visitors:
    """Half of them have units, some of which come back. None has a fallback, so all keep asking."""

    def __init__(self):
        self.seen, self.is_over = set(), False
        self._chance, self._numbers = random.Random(1), count()

    def unit(self):
        number = next(self._numbers)
        return self._chance.choice([None, None, number, number, max(number - 500, 0)])

    def saw(self, client, decision):
        self.seen.add(decision.round)
        if self._chance.random() < RATES[decision.arm]:
            client.report_later(decision, 1)

    def block(self, client):
        while not self.is_over:
            try:
                self.saw(client, client.select("shop", unit=self.unit()))
            except Unavailable:
                continue
            time.sleep(_PAUSE["blocking"])

    async def wait(self, client):
        async def visit():
            while not self.is_over:
                await asyncio.sleep(self._chance.uniform(0, 2 * _PAUSE["asyncio"]))
                try:
                    self.saw(client, await client.select("shop", unit=self.unit()))
                except Unavailable:
                    continue

        await asyncio.gather(*(visit() for _ in range(_CALLERS["asyncio"])))


def _cancelled(redis):
    """The rounds, read from Redis so as not to load the service."""
    time.sleep(0.1)
    marks = redis.client.hscan_iter("banditd:{shop}:rewarded", "c*", 1000)
    words = ((int(field[1:]), int(value.split()[1])) for field, value in marks)
    return {48 * word + bit for word, bits in words for bit in range(48) if bits >> bit & 1}


def slow_spell(folder, kind, seconds):
    """Fails if a decision that somebody saw is cancelled, or the log does not verify."""
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(folder))
        proxy = stack.enter_context(Proxy(redis.port))
        server = stack.enter_context(Server(f"redis://{proxy.host_port}"))
        server.api.create("shop", RATES, policy="POLICY_IMED")
        visitors, threads = _Visitors(), stack.enter_context(ThreadPoolExecutor(_CALLERS[kind]))
        stack.callback(setattr, visitors, "is_over", True)
        if kind == "blocking":
            client = Client(server.address)
            callers = [threads.submit(visitors.block, client) for _ in range(_CALLERS[kind])]
        else:
            client = AsyncClient(server.address)
            callers = [threads.submit(asyncio.run, visitors.wait(client))]

        wait_for(lambda: len(visitors.seen) > 500, "traffic to flow")
        proxy.fault = "delay"
        time.sleep(seconds)
        proxy.fault, recovered = None, time.monotonic()
        last_round = int(redis.client.hget("banditd:{shop}:meta", "rounds"))

        def mostly_cancelled():
            unseen = set(range(1, last_round + 1)) - visitors.seen.copy()
            return len(unseen & _cancelled(redis)) >= 0.95 * len(unseen)

        wait_for(mostly_cancelled, "the client to cancel")
        took, visitors.is_over = time.monotonic() - recovered, True
        for caller in callers:
            caller.result()
        closing = client.close()
        if kind == "asyncio":
            asyncio.run(closing)

        events = server.api.export("shop")
        cancelled = {event.cancel.round for event in events if event.HasField("cancel")}
        assert not cancelled & visitors.seen
        assert verified(server, "shop")["ok"]
        unseen = set(range(1, last_round + 1)) - visitors.seen
        return Spell(len(unseen), len(unseen - cancelled), took)
