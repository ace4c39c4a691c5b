"""Many runs of generated traffic at once, each audited until it names a winner."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from banditd_service.domain.audit import AuditOptions, WarningKind
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Bucket, Cells, Snapshot, Tallies
from banditd_service.domain.limits import DAY_MS
from banditd_service.stats import policies
from banditd_service.stats.audit import audit
from banditd_service.stats.audit.comparisons import NOBODY
from banditd_service.stats.model import View
from tests.stats.snapshots import HOUR_MS, no_extras

PULLS, REPORTS, SUMS, SQUARES, LATE_REPORTS, LATE_SUMS, LATE_SQUARES = COLUMNS = range(7)
LOOK_HOURS = 3

# No interval is narrower than three standard errors, so a look needs no audit unless some arm
# leads every other by this many.
_WORTH_AN_AUDIT = 2.5
# A run whose winner a reversal has held back at this many looks in a row gets only one look in as
# many, for as long as that lasts.
_LOOKS_A_DAY = 24 // LOOK_HOURS


class Look(NamedTuple):
    counts: np.ndarray  # by column, run, bucket, arm and uniform
    bucket_ms: int
    counted: int  # how many of the buckets are old or complete enough to be compared
    has_twin: np.ndarray | bool = False  # by run


class Results(NamedTuple):
    """By run. The day and the decisions are infinite where no arm won."""

    winner: np.ndarray
    day: np.ndarray
    decisions: np.ndarray

    def share_won_by(self, *arms: int) -> float:
        return float(np.isin(self.winner, arms).mean())


def first_winners(of: Experiment, looks: Iterable[Look], runs: int) -> Results:
    results = Results(np.full(runs, NOBODY), *np.full((2, runs), np.inf))
    reversals = np.zeros(runs, int)
    for number, look in enumerate(looks):
        is_due = (reversals < _LOOKS_A_DAY) | (number % _LOOKS_A_DAY == 0)
        due = np.flatnonzero((results.winner == NOBODY) & is_due)
        counted = look.counts[: SQUARES + 1, due, : look.counted]
        for run in due[_lead(counted[..., 0] + counted[..., 1]) > _WORTH_AN_AUDIT]:
            state = _snapshot(of, look, run)
            result = audit(state, AuditOptions())
            reversals[run] = (reversals[run] + 1) * _is_reversed(result)
            if result.winner:
                results.winner[run] = of.arm_index[result.winner]
                results.day[run], results.decisions[run] = state.now_ms / DAY_MS, state.last_round
        if NOBODY not in results.winner:
            break
    return results


def daily_reversals(of: Experiment, looks: Iterable[Look], runs: int) -> np.ndarray:
    """By day and run, whether the audit warns of one."""
    return np.array(
        [
            [_is_reversed(audit(_snapshot(of, look, run), AuditOptions())) for run in range(runs)]
            for look in islice(looks, _LOOKS_A_DAY - 1, None, _LOOKS_A_DAY)
        ]
    )


def _is_reversed(result):
    return any(each.kind is WarningKind.REVERSAL for each in result.warnings)


def _lead(counts):
    """By run, the standard errors by which some arm leads every other, within buckets or in all."""
    totals = counts.sum(axis=2, keepdims=True)
    n = np.maximum(totals[PULLS], 1)
    variance = (totals[SQUARES] - totals[SUMS] ** 2 / n).sum(axis=(1, 2)) / n.sum(axis=(1, 2))

    def errors(table, pair):
        (own, its), (own_sum, its_sum) = np.moveaxis(table[[PULLS, SUMS]][..., pair], -1, 1)
        both = np.maximum(own + its, 1)
        noise = np.sqrt(variance * (own * its / both).sum(axis=1))
        return ((own_sum * its - its_sum * own) / both).sum(axis=1) / np.maximum(noise, 1e-9)

    arms = counts.shape[-1]
    leads = np.full((arms, arms, len(variance)), np.inf)
    for first, second in combinations(range(arms), 2):
        each = np.array([errors(table, [first, second]) for table in (counts, totals)])
        leads[first, second], leads[second, first] = each.max(axis=0), -each.min(axis=0)
    return leads.min(axis=1).max(axis=0)


def _snapshot(of, look, run):
    counts, width = look.counts[:, run], look.bucket_ms
    made = counts[PULLS].sum(axis=(1, 2)).astype(int)
    firsts = (1 + made.cumsum() - made).tolist()
    bucket, arm, uniform = cell = np.nonzero(counts[PULLS])
    rows = counts[:, *cell]

    def cells(reports, sums, squares):
        tallies = Tallies(rows[PULLS].astype(int), reports.astype(int), sums)
        return Cells(bucket, arm, uniform == 1, tallies, squares, np.zeros_like(arm))

    totals = counts[: SUMS + 1].sum(axis=(1, 3))
    return Snapshot(
        experiment=of,
        now_ms=len(made) * width,
        buckets=tuple(Bucket(n, at * width, (at + 1) * width, 0) for at, n in enumerate(firsts)),
        last_round=int(made.sum()),
        totals=Tallies(*totals[:SUMS].astype(int), totals[SUMS]),
        cells=cells(*rows[REPORTS:LATE_REPORTS]),
        late_cells=cells(*rows[LATE_REPORTS:]),
        extras=no_extras(of),
        twin="other" if np.any(look.has_twin) and look.has_twin[run] else "",
    )


def _choose(of, pulls, sums, rng, outstanding, squares=0.0):
    """An arm for each run, by the policy's own code."""
    n, arms = np.maximum(pulls.sum(axis=-1), 1), np.full(pulls.shape[-1], True)
    variance = squares / n - (sums.sum(axis=-1) / n) ** 2
    view = View(pulls, sums / np.maximum(pulls, 1), pulls.sum(axis=-1) + 1, arms, variance)
    return policies.choose(of.policy, view, of.parameters, rng, outstanding=outstanding)


@dataclass(frozen=True)
class Shop:
    """Only purchases are reported, and all rates swing by 30% over a day."""

    at_once: tuple[float, ...]  # each arm's share of visitors who buy
    later: tuple[float, ...] = (0, 0)
    delay_days: float = 4  # the mean of an exponential wait
    visitors_a_day: int = 8000
    again: float = 0  # the share of those who bought at once, who order once more later
    tracked: tuple[float, ...] = (1, 1)  # the share of purchases that is reported, from day 4
    days: int = 28

    def looks(self, of: Experiment, runs: int, rng) -> Iterator[Look]:
        shape = runs, 24 * self.days, len(self.at_once), 2
        counts, phase = np.zeros((len(COLUMNS), *shape)), rng.random((runs, 1, 1))
        waiting = np.zeros((2, *shape), int)  # first orders, and second ones
        totals = np.zeros((2, runs, len(self.at_once)))
        for hour in range(24 * self.days):
            level = 1 + 0.3 * np.sin(2 * np.pi * (phase + hour / 24))
            level = level * np.c_[self.tracked if hour >= 4 * 24 else (1, 1),]
            pulls = self._allocate(of, *totals, rng)
            prompt, later = (level * np.c_[rates,] for rates in (self.at_once, self.later))
            bought = rng.binomial(pulls, prompt)
            counts[:LATE_REPORTS, :, hour] = pulls, bought, bought, bought
            waiting[0, :, hour] = rng.binomial(pulls - bought, later / (1 - prompt))
            waiting[1, :, hour] = rng.binomial(bought, self.again)
            totals += pulls.sum(axis=-1), bought.sum(axis=-1)
            if (hour + 1) % LOOK_HOURS == 0:
                totals[1] += self._deliver(waiting, counts, hour + 1, rng)
                yield Look(counts[:, :, : hour + 1], HOUR_MS, max(hour + 1 - 24, 0))

    def _allocate(self, of, pulls, sums, rng):
        """An hour's visitors by run, arm and uniform. The policy decides in 20 blocks."""
        visitors, (runs, arms) = self.visitors_a_day // 24, pulls.shape
        given = np.zeros((runs, arms, 2), int)
        drawn = round(visitors * of.uniform_share)
        given[..., 1] = rng.multinomial(drawn, [1 / arms] * arms, runs)
        for block in (
            np.diff(np.linspace(drawn, visitors, 21, dtype=int)) if drawn < visitors else ()
        ):
            so_far = pulls + given.sum(axis=-1)
            # This hour's purchases are not drawn yet, so it takes them at each arm's mean.
            arm = _choose(of, so_far, sums * so_far / np.maximum(pulls, 1), rng, True)
            given[np.arange(runs), arm, 0] += block
        return given

    def _deliver(self, waiting, counts, hours, rng):
        """Adds the orders that came since the last look, and gives their number by run and arm."""
        cell = np.nonzero(waiting[:, :, :hours])
        exposed = np.minimum(hours - 1 - cell[2], LOOK_HOURS)  # hours, after a decision's first
        came = rng.binomial(waiting[cell], -np.expm1(-exposed / 24 / self.delay_days))
        cell, came = tuple(each[came > 0] for each in cell), came[came > 0]
        waiting[cell] -= came
        # A second order is no new report. It takes a decision's square from 1 to 4.
        adds = np.array([[0, 1, 1, 1, 1, 1, 1], [0, 0, 1, 3, 0, 1, 1]])[cell[0]].T * came
        np.add.at(counts, (slice(None), *cell[1:]), adds)
        orders = np.zeros(waiting.shape[1::2])
        np.add.at(orders, (cell[1], cell[3]), came)
        return orders


@dataclass(frozen=True)
class Prompt:
    """Every decision is reported at once: a coin, or with `sigma` a score."""

    means: tuple[float, ...]
    step: int  # decisions in a minute, after each of which there is a look
    sigma: float | None = None
    steps: int = 200

    def looks(self, of: Experiment, runs: int, rng) -> Iterator[Look]:
        arms, run = len(self.means), np.arange(runs)
        counts = np.zeros((len(COLUMNS), runs, self.steps, arms, 2))
        totals = np.zeros((SQUARES + 1, runs, arms))
        for step in range(self.steps):
            if self.sigma:
                before = totals.copy()
                for _ in range(self.step):
                    squares = totals[SQUARES].sum(axis=-1)
                    arm = _choose(of, totals[PULLS], totals[SUMS], rng, False, squares)
                    score = rng.normal(np.take(self.means, arm), self.sigma).clip(0, 1)
                    totals[:, run, arm] += score ** np.c_[[0, 0, 1, 2]]
                counts[:LATE_REPORTS, :, step, :, 0] = totals - before
            else:
                pulls = rng.multinomial(self.step, [1 / arms] * arms, runs)
                ones = rng.binomial(pulls, self.means)
                counts[:LATE_REPORTS, :, step, :, 1] = pulls, pulls, ones, ones
            yield Look(counts[:, :, : step + 1], HOUR_MS // 60, step + 1)


@dataclass(frozen=True)
class Neighbours:
    """Two experiments on the same visitors, one by one. The looks are at the one with no effect.

    Each hour is looked at as it will be once it counts.
    """

    rates: tuple[float, ...] = (0.05, 0.07)  # under each arm of the other
    visitors: int = 1000  # in an hour
    hours: int = 24
    delay: int = 0  # visitors, until a purchase is reported
    is_mailing: bool = False  # an hour's purchases come only after all of its decisions
    head_start: int = 0  # visitors that the other had alone, none of whom has bought
    reports_zeros: bool = False
    is_guarded: bool = True  # by drawing among near ties, and by looking for a twin

    def looks(self, of: Experiment, runs: int, rng) -> Iterator[Look]:
        arms, run, both = len(self.rates), np.arange(runs), np.c_[[0, 1]]
        pulls, sums = np.zeros((2, 2, runs, arms))  # by experiment, the other first
        pulls[0] = np.bincount(np.arange(self.head_start) % arms, minlength=arms)
        counts, unreported = np.zeros((len(COLUMNS), runs, self.hours, arms, 2)), deque()
        for hour in range(self.hours):
            own = np.zeros((2, runs, arms))
            for left in reversed(range(self.visitors)):
                arm = _choose(of, pulls, sums, rng, self.is_guarded and not self.reports_zeros)
                buys = rng.random(runs) < np.take(self.rates, arm[0])
                pulls[both, run, arm] += 1
                own[both, run, arm[1]] += buys | (both == 0)
                unreported.append((arm, buys))
                while len(unreported) > self.delay and not (self.is_mailing and left):
                    arm, buys = unreported.popleft()
                    sums[both, run, arm] += buys
            counts[:LATE_REPORTS, :, hour, :, 0] = own[[0, 0, 1, 1]]
            has_twin = (pulls[0] == pulls[1]).all(axis=-1) & self.reports_zeros & self.is_guarded
            yield Look(counts[:, :, : hour + 1], HOUR_MS, hour + 1, has_twin)
