"""`banditd plan` against the days that real experiments take. `make peeking` has the long runs."""

import math
import os
from typing import NamedTuple

import numpy as np
import pytest

from banditd.v1 import banditd_pb2 as pb
from tests.cli.simulating import planned

RUNS = 2 * int(os.environ.get("PEEKING_RUNS", "0"))
PROMISE = 0.15
AUDIT_HOURS = 3


class Case(NamedTuple):
    rate: float
    lift: float
    per_day: int
    arms: int = 2
    policy: str = "ucb1"
    uniform_share: float = 0
    sigma: float | None = None
    spend: float | None = None
    reward_max: float = 1
    is_prompt: bool = False

    def __str__(self):
        given = (each for each in self._asdict().items() if each[1] is not None)
        given = (each for each in given if each[0] != "is_prompt")
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in given)

    def reward(self, arm, rng):
        """None for a visitor who does not convert."""
        level = self.rate * (1 + self.lift * (arm == "1"))
        if self.sigma:
            return min(max(rng.gauss(level, self.sigma), 0), self.reward_max)
        if rng.random() >= level:
            return None
        if not self.spend:
            return 1
        # An amount's standard deviation is as large as its mean.
        spent = rng.lognormvariate(math.log(self.spend / 2**0.5), math.log(2) ** 0.5)
        return min(spent, self.reward_max)


def real_days(site, case, runs, most_days):
    """Each experiment's days until the right winner, in order. Visitors come hour by hour."""
    policy = pb.Policy.Value(f"POLICY_{case.policy.upper().replace('-', '_')}")
    settings = {"uniform_share": case.uniform_share, "reward_max": case.reward_max}
    for run in range(runs):
        site.create(f"run-{run}", map(str, range(case.arms)), policy=policy, **settings)
    days = []
    while site.names and site.day < most_days:
        swing = 1 + 0.3 * math.sin(2 * math.pi * site.day)
        people = site.newcomers(int(case.per_day / 24 * swing + site.rng.random()))
        for some in ([each] for each in people) if case.is_prompt else [people]:
            for name in site.names:
                for person, decision in zip(some, site.select(name, some), strict=True):
                    if (reward := case.reward(decision.arm, site.rng)) is not None:
                        site.report(name, person, reward)
            site.send_reports()
        site.wait(1)
        for name, audit in (site.audits() if site.hour % AUDIT_HOURS == 0 else {}).items():
            if audit.winner:
                site.names.remove(name)
                days += [site.day] * (audit.winner == ("1" if case.lift > 0 else "0"))
    return days + [math.inf] * (runs - len(days))


QUICK = [
    (Case(0.25, 0.8, 240, arms=3), 24),
    (Case(0.6, 0.08, 120, policy="top-two", sigma=0.12), 40),
    (Case(0.3, 1.0, 120, is_prompt=True), 16),
]
LONG = [
    Case(0.06, 0.4, 1500),
    Case(0.7, 0.04, 700, arms=4, policy="top-two", sigma=0.15),
    Case(0.1, 0.8, 1500, arms=3, policy="thompson", uniform_share=0.25, spend=40, reward_max=200),
    Case(0.15, 0.8, 400, is_prompt=True),
]


@pytest.mark.parametrize(("case", "runs"), [(c, RUNS) for c in LONG] if RUNS else QUICK, ids=str)
def test_real_experiments_take_the_planned_days(site, case, runs):
    plan = planned(str(case))
    plan = plan["prompt_rewards"] if case.is_prompt else plan
    days = real_days(site, case, runs, 1.5 * plan["days_80"])
    for share, key in (0.5, "days_50"), (0.8, "days_80"):
        # The real figure, between those that are one and two standard errors away.
        shares = share + np.arange(-2, 3) * math.sqrt(share * (1 - share) / runs)
        least, low, real, high, most = np.quantile(days, shares, method="inverted_cdf")
        print(f"\n{case}: {key} {plan[key]:.2f}; really {real:.2f} ({low:.2f} to {high:.2f})")
        assert (1 - PROMISE) * least <= plan[key] <= (1 + PROMISE) * most
