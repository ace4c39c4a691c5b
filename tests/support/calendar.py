"""Weeks of traffic in seconds: a real service whose experiments have their clocks set forward."""

import math
import random
import time
from collections import defaultdict
from hashlib import sha256
from itertools import count

from tests.support.api import responses
from tests.support.waiting import wait_for

_DUE = "banditd:{@}:due"
_HOUR_MS = 3_600_000
_AT_ONCE = {"selects": 5000, "rewards": 5000, "tracks": 1000}
_BEYOND_A_LEASE_MS = 4500


def fix_secret(redis, name, seed=1):
    """Makes a new experiment enrol the same units in every run. The etag tells the replicas."""
    secret = sha256(f"{seed} {name}".encode()).hexdigest()
    etag = redis.hget(meta := f"banditd:{{{name}}}:meta", "etag")
    redis.hset(meta, mapping={"secret": secret, "etag": sha256(etag.encode()).hexdigest()[:16]})


class Calendar:
    """For a service of its own. Upkeep runs only when asked, so a seed fixes all that happens."""

    def __init__(self, server, redis, seed=1):
        self.server, self.api, self.redis = server, server.api, redis
        self.rng, self.hour, self.names = random.Random(seed), 0, []
        self._seed = seed
        self._start_ms = int(time.time() + 600) * 1000
        self._reports = defaultdict(lambda: defaultdict(list))  # by hour and experiment
        self._people = (f"person-{number}" for number in count())

    @property
    def day(self):
        return self.hour / 24

    def create(self, name, arms="ab", **fields):
        self.api.create(name, arms, **fields)
        fix_secret(self.redis, name, self._seed)
        self.names.append(name)
        self.redis.zadd(_DUE, {name: math.inf})
        self.wait(0)

    def time_of(self, hour):
        return (self._start_ms + hour * _HOUR_MS) / 1000

    def wait(self, hours):
        """Moves on, and sends the reports that have become due."""
        self.hour += hours
        for name in self.names:
            self.redis.hset(f"banditd:{{{name}}}:meta", "clock", self._clock_ms)
        self.send_reports()

    def newcomers(self, number):
        return [next(self._people) for _ in range(number)]

    def select(self, name, people):
        """Each one's decision."""
        return self._batch("selects", [{"experiment": name, "unit": each} for each in people])

    def link(self, pairs):
        """Each account to its cookie. One at a time, since each script call takes a seed."""
        for account, cookie in pairs:
            self.api.link(account, cookie)

    def track(self, tracks):
        """Sends them now, and gives the answers."""
        return self._batch("tracks", tracks)

    def report(self, name, person, reward=1, after_hours=0, **fields):
        report = {"experiment": name, "unit": person, "reward": reward, **fields}
        self._reports[self.hour + after_hours][name].append(report)

    def send_reports(self):
        by_name = defaultdict(list)
        for hour in sorted(each for each in self._reports if each <= self.hour):
            for name, reports in self._reports.pop(hour).items():
                by_name[name] += reports
        for reports in by_name.values():
            self._batch("rewards", reports)

    def run(self, days, per_day, visit, every_hours=3):
        """New people come to every experiment, and `visit(person, *arms)` says what each does.

        After each step it gives the audits by experiment.
        """
        for _ in range(days * 24 // every_hours):
            swing = 1 + 0.3 * math.sin(2 * math.pi * self.day)
            people = self.newcomers(round(per_day * swing * every_hours / 24))
            arms = ([each.arm for each in self.select(name, people)] for name in self.names)
            for each in zip(people, *arms, strict=True):
                visit(*each)
            self.send_reports()
            self.wait(every_hours)
            yield self.audits()

    def audits(self):
        return {name: self.api.audit(name) for name in self.names}

    def upkeep(self):
        """Lets the service tidy, retire and conclude, until it has no more to do."""
        etags = None
        while etags != (etags := [self.api.get(name).etag for name in self.names]):
            self.redis.zadd(_DUE, dict.fromkeys(self.names, 0))
            wait_for(
                lambda: not self.redis.zcount(_DUE, 0, time.time() * 1000 + _BEYOND_A_LEASE_MS)
            )
        self.redis.zadd(_DUE, dict.fromkeys(self.names, math.inf))

    @property
    def _clock_ms(self):
        return self._start_ms + round(self.hour * _HOUR_MS)

    def _batch(self, field, items):
        most = _AT_ONCE[field]
        calls = (items[first : first + most] for first in range(0, len(items), most))
        results = (getattr(self.api.call("Batch", **{field: some}), field) for some in calls)
        return [response for each in results for response in responses(each)]
