"""Simulated traffic, and the snapshots that someone who keeps peeking would see.

History is kept as the service keeps it: in buckets that upkeep's own code folds and merges.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from banditd_service.domain.experiment import Policy
from banditd_service.domain.history import (
    Bucket,
    Cells,
    Snapshot,
    Tallies,
    bucket_budget,
    plan_merges,
)
from banditd_service.stats import policies
from banditd_service.stats.audit.periods import Periods
from banditd_service.stats.model import Spread, View
from banditd_service.stats.simulation.scenario import Coins, Outcomes
from tests.stats.snapshots import HOUR_MS, experiment, no_extras


@dataclass(frozen=True)
class Site:
    rates: tuple[float, ...]
    outcomes: Outcomes = field(default_factory=Coins)
    hours: int = 48
    steps_an_hour: int = 50
    block: int = 80  # visitors who share a step, and so an arm
    swing: float = 0.0  # of every rate over a day, relative
    falls: bool = False  # tenfold, at some moment of the first day
    delay_hours: float = 0.0  # the mean for a conversion; if set, zeros are never reported
    window_hours: int = 24
    uniform_share: float = 0.0

    @property
    def means(self):
        return np.array([self.outcomes.mean(rate) for rate in self.rates])


class Traffic:
    """Many runs of one policy on one site."""

    def __init__(self, site: Site, policy: Policy, runs: int, seed: int) -> None:
        self.site, arms, high = site, len(site.rates), site.outcomes.high
        self.experiment = settings = experiment(
            arms,
            policy=policy,
            reward_max=high,
            reward_window_ms=site.window_hours * HOUR_MS,
            uniform_share=site.uniform_share,
        )
        rng, run, active = np.random.default_rng(seed), np.arange(runs), np.full(arms, True)
        hours = np.arange(site.hours * site.steps_an_hour)[:, np.newaxis] / site.steps_an_hour
        levels = 1 + site.swing * np.sin(2 * np.pi * (rng.random(runs) + hours / 24))
        levels *= np.where(site.falls & (hours > rng.uniform(1, 24, runs)), 0.1, 1)
        self.levels = levels.reshape(site.hours, -1, runs).mean(axis=1).T

        # By run, hour, arm and uniform; and the rewards' number, sum and squares by hours of lag.
        longest = site.window_hours * site.steps_an_hour if site.delay_hours else 0
        self.pulls = np.zeros((runs, site.hours, arms, 2), np.int64)
        self.rewards = np.zeros((*self.pulls.shape, longest // site.steps_an_hour + 1, 3))
        arriving, arrived = np.zeros((longest + 1, runs, arms, 3)), np.zeros((runs, arms, 3))
        pulls = np.zeros((runs, arms))
        for step, level in enumerate(levels):
            totals = arrived.sum(axis=1) / max(step * site.block, 1)
            variance = totals[:, 2] / high**2 - (totals[:, 1] / high) ** 2
            means = arrived[..., 1] / np.maximum(pulls, 1) / high
            dispersion = Spread.of(pulls, means).dispersion(arrived[..., 2].sum(axis=1) / high**2)
            view = View(pulls, means, step * site.block + 1, active, variance, dispersion)
            uniform = (rng.random(runs) < site.uniform_share).astype(int)
            outstanding = site.block > 1 or site.delay_hours > 0
            chosen = policies.choose(
                policy, view, settings.parameters, rng, outstanding=outstanding
            )
            arm = np.where(uniform, rng.integers(arms, size=runs), chosen)
            hour = step // site.steps_an_hour
            pulls[run, arm] += site.block
            self.pulls[run, hour, arm, uniform] += site.block

            drawn = site.outcomes.draw(np.repeat(np.take(site.rates, arm) * level, site.block), rng)
            of = np.flatnonzero(drawn) // site.block
            powers = drawn[drawn > 0, np.newaxis] ** np.arange(3)
            delay = rng.exponential(site.delay_hours * site.steps_an_hour, len(of)).astype(int)
            due = step + np.minimum(delay, longest)
            lag = due // site.steps_an_hour - hour
            np.add.at(self.rewards, (of, hour, arm[of], uniform[of], lag), powers)
            np.add.at(arriving, (due % len(arriving), of, arm[of]), powers)
            arrived += arriving[step % len(arriving)]
            arriving[step % len(arriving)] = 0

    def looks(self, run: int, share_of_age: float) -> Iterator[Snapshot]:
        """Every hour at first, and then whenever the age has grown by this share."""
        hourly = self.site.steps_an_hour * self.site.block
        buckets, folded, hours = [], {}, 0
        while hours < self.site.hours:
            was, hours = hours, min(hours + max(1, int(hours * share_of_age)), self.site.hours)
            for hour in range(was, hours):
                buckets.append(Bucket(1 + hour * hourly, hour * HOUR_MS, (hour + 1) * HOUR_MS, 0))
            yield (now := self._snapshot(run, hours, buckets, folded))
            if len(buckets) > bucket_budget(self.experiment):
                folded = {"folded": Periods(now).fold(), "folded_before": now.foldable_before}
                for earlier, later in plan_merges(replace(now, **folded)):
                    at = buckets.index(earlier)
                    buckets[at : at + 2] = [replace(earlier, end_ms=later.end_ms)]

    def true_differences(self, run: int, hours: int):
        """From the control, with the hours weighted as the comparison weighs them."""
        pulls = self.pulls[run, :hours].sum(axis=-1)
        weights = pulls * pulls[:, :1] / np.maximum(pulls + pulls[:, :1], 1) + 1e-300
        level = self.levels[run, :hours] @ weights / weights.sum(axis=0)
        return (self.site.means - self.site.means[0]) * level

    def _snapshot(self, run, hours, buckets, folded):
        hour, arm, uniform = cell = np.nonzero(self.pulls[run, :hours])
        has_arrived = hour[:, np.newaxis] + np.arange(self.rewards.shape[-2]) < hours
        reported, sums, squares = np.einsum("clm,cl->mc", self.rewards[run][cell], has_arrived)
        pulls = self.pulls[run][cell]
        rows = pulls, reported.astype(np.int64) if self.site.delay_hours else pulls, sums
        totals = (np.bincount(arm, row, len(self.site.rates)).astype(row.dtype) for row in rows)
        bucket = np.searchsorted([each.start_ms for each in buckets], hour * HOUR_MS, "right") - 1
        return Snapshot(
            experiment=self.experiment,
            now_ms=hours * HOUR_MS,
            totals=Tallies(*totals),
            buckets=tuple(buckets),
            cells=Cells(bucket, arm, uniform == 1, Tallies(*rows), squares, np.zeros_like(arm)),
            last_round=int(pulls.sum()),
            extras=no_extras(self.experiment),
            **folded,
        )
