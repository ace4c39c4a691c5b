"""Many runs of a simulated bandit, with as many arms each, played and judged side by side.

A run starts one decision at a time. Once the policy has so much evidence that a few more rewards
change little, decisions are made in blocks: see `Runs.block`. So a run's cost grows only with the
logarithm of its length.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from banditd_service.domain.audit import Standard
from banditd_service.domain.experiment import Experiment, WinnerBasis
from banditd_service.domain.history import SHARE_OF_AGE, Tallies, period_decisions
from banditd_service.stats import policies
from banditd_service.stats.arrays import Floats, Ints, Mask, finite, sum_by
from banditd_service.stats.audit import comparisons
from banditd_service.stats.audit.comparisons import NOBODY, Comparisons, Moments, Standings
from banditd_service.stats.audit.evidence import scaled_total
from banditd_service.stats.audit.intervals import Evidence
from banditd_service.stats.model import Model, Occasion
from banditd_service.stats.simulation.blocks import share_out
from banditd_service.stats.simulation.scenario import Coins, Outcomes, Scenario

ROUND_MS = 1000  # so a half-life of N decisions is `half_life_ms=N * ROUND_MS`

_BLOCKS_PER_AGE = 256
_BLOCKS_PER_ARM = 16  # if that is more, since each arm's evidence is then thin
_BLOCKS_WITH_SEGMENTS = 64, 4096  # the fewest and the most
_SMALLEST_BLOCK = 4  # a smaller one takes longer than its single decisions
_MOST_DRAWN = 32  # of a group's amounts


class _Situations:
    """The situations of all a batch's scenarios, in one numbering. Each run has one scenario."""

    def __init__(self, scenarios: Sequence[Scenario]) -> None:
        distinct = {scenario: number for number, scenario in enumerate(dict.fromkeys(scenarios))}
        self.levels = np.concatenate([scenario.levels for scenario in distinct])
        self.means = np.concatenate([scenario.means for scenario in distinct])
        self.gaps = np.concatenate([scenario.gaps for scenario in distinct])
        self._scenario = np.array([distinct[scenario] for scenario in scenarios])
        sizes = np.array([len(scenario.levels) for scenario in distinct])
        self._first = (sizes.cumsum() - sizes)[self._scenario]
        self._changes, self._widest = scenarios[0].changes, sizes.max()
        self._shares = [scenario.contexts.shares for scenario in scenarios if scenario.contexts]
        self._values: Ints | None = None
        if contexts := [scenario.contexts for scenario in distinct if scenario.contexts]:
            self._values = np.concatenate([each.values for each in contexts])
            # The contexts of scenario s divide the stretch from s to s + 1 by their shares.
            self._starts: Floats = np.concatenate(
                [s + (each.shares.cumsum() - each.shares) for s, each in enumerate(contexts)]
            )

    def draw(
        self, rounds: int, block: int, runs: int, rng: np.random.Generator
    ) -> tuple[Ints, Ints, Ints]:
        """What the first so many runs meet after so many rounds: run, situation and how often."""
        if self._values is None:
            met = self._first[:runs] + bisect_right(self._changes, rounds)
            return np.arange(runs), met, np.full(runs, block)
        if block > self._widest:
            table = np.zeros((runs, self._widest), np.int64)
            for row, shares in zip(table, self._shares, strict=False):
                row[: len(shares)] = rng.multinomial(block, shares)
            run, context = table.nonzero()
            return run, self._first[run] + context, table[run, context]
        points = self._scenario[:runs, None] + np.sort(rng.random((runs, block)))
        met = self._starts.searchsorted(points, "right") - 1
        firsts = np.flatnonzero(np.diff(met, prepend=-1))  # where a run's next situation starts
        return firsts // block, met.ravel()[firsts], np.diff(firsts, append=met.size)

    def values(self, situations: Ints) -> Ints | None:
        return None if self._values is None else self._values.take(situations, 0)


class _Ledger:
    """Counts by cell, which is arm × runs + run. That order makes reductions over arms fast."""

    def __init__(self, runs: int, arms: int) -> None:
        self._table = np.zeros((4, arms, runs))
        self._pulls, *self._moments = self._table.reshape(4, -1)

    def add_pulls(self, cells: Ints, pulls: Floats) -> None:
        np.add.at(self._pulls, cells, pulls)

    def add_rewards(self, cells: Ints, rewards: Sequence[Floats]) -> None:
        for sums, more in zip(self._moments, rewards, strict=True):
            np.add.at(sums, cells, more)

    def of(self, runs: slice | Ints) -> Floats:
        """The pulls, and then the `Moments` of the rewards that have arrived, by run and arm."""
        return self._table[:, :, runs].transpose(0, 2, 1)


class _Pending(NamedTuple):
    """A block's decisions, in groups that share a run, a situation and an arm."""

    due: int  # the round after which their rewards arrive
    occasion: Occasion
    arm: Ints
    cell: Ints
    rewards: Moments
    uniform: slice  # the groups that were drawn uniformly


class Runs:
    """One for each of `scenarios`. Rewards arrive `delay` rounds late."""

    def __init__(
        self,
        experiment: Experiment,
        scenarios: Sequence[Scenario],
        delay: int,
        rng: np.random.Generator,
    ) -> None:
        self.experiment, self.scenarios, self.delay, self._rng = experiment, scenarios, delay, rng
        self._outcomes, self._situations = scenarios[0].outcomes, _Situations(scenarios)
        self._runs, self._arms = shape = len(scenarios), scenarios[0].arms
        self._all = _Ledger(*shape)
        # The decisions that may name a winner: all of them, or the uniform ones.
        self._is_randomized = experiment.basis is WinnerBasis.RANDOMIZED
        self.on_basis = _Ledger(*shape) if self._is_randomized else self._all
        self._model = Model(experiment, Tallies(*self._all.of(slice(None))[:3]))
        self.active: Mask = np.full(self._arms, True)
        self.rounds = 0
        self.earned = np.zeros(self._runs)  # with the rewards that are still on their way
        self.pseudo_regret = np.zeros(self._runs)
        self._pending = deque[_Pending]()

    def block(self) -> int:
        """How many of the next decisions may be made with no news of each other's rewards.

        That is a small part of the evidence's age: the decisions since the means last changed, up
        to a half-life, or else the delay. With segments, a context gives all its decisions of a
        block to one arm, so a block is no larger than the uniform decisions that each arm has had.
        """
        experiment, changes = self.experiment, self.scenarios[0].changes
        past = bisect_right(changes, self.rounds)
        steady = self.rounds - (changes[past - 1] if past else 0)
        half_life = (experiment.half_life_ms or math.inf) / ROUND_MS
        age = min(self.rounds, max(min(steady, half_life), self.delay))
        blocks: float = max(_BLOCKS_PER_AGE, _BLOCKS_PER_ARM * self._arms)
        if experiment.segment_by:
            blocks = np.clip(self._arms / experiment.uniform_share, *_BLOCKS_WITH_SEGMENTS)
        block = int(age / blocks)
        return block if block >= _SMALLEST_BLOCK else 1

    def play(self, block: int, runs: int) -> None:
        """Plays a block of the first so many runs. The others stop for good."""
        self._decide(block, runs)
        while self._pending and self._pending[0].due <= self.rounds:
            self._deliver(self._pending.popleft())

    def _decide(self, block: int, runs: int) -> None:
        situations, rng, time_ms = self._situations, self._rng, (self.rounds + block) * ROUND_MS
        run, met, count = situations.draw(self.rounds, block, runs, rng)
        drawn = rng.binomial(count, self.experiment.uniform_share)
        occasion = Occasion(time_ms, situations.values(met), run)
        group, arm, n = self._choose(occasion, count - drawn, block)
        uniform = slice(len(group), None)
        if len(some := np.flatnonzero(drawn)):
            pulls = rng.multinomial(drawn[some], np.full(self._arms, 1 / self._arms))
            row, column = pulls.nonzero()
            more = some[row], column, pulls[row, column]
            group, arm, n = map(np.concatenate, zip((group, arm, n), more, strict=True))

        run, met = run[group], met[group]
        cell, occasion = arm * self._runs + run, Occasion(time_ms, situations.values(met), run)
        truth = situations.levels[met, arm], situations.means[met, arm]
        rewards = _draw_sums(self._outcomes, *truth, n, rng)
        self._all.add_pulls(cell, rewards.n)
        if self._is_randomized:
            self.on_basis.add_pulls(cell[uniform], rewards.n[uniform])
        self._model.on_pull(arm, occasion, n)
        self.earned += sum_by(run, rewards.total, self._runs)
        self.pseudo_regret += sum_by(run, n * situations.gaps[met, arm], self._runs)
        due = self.rounds + 1 + self.delay
        self._pending.append(_Pending(due, occasion, arm, cell, rewards, uniform))
        self.rounds += block

    def _choose(self, occasion: Occasion, count: Ints, block: int) -> tuple[Ints, Ints, Ints]:
        """The policy's pulls for so many decisions of each group: the group, the arm, how many."""
        experiment, rng = self.experiment, self._rng
        view = self._model.view(self.rounds + 1, self.active, occasion)
        if block > 1 and not experiment.segment_by:
            pulls = share_out(experiment, view, count, rng, is_prompt=self.delay < block)
            group, arm = pulls.nonzero()
            return group, arm, pulls[group, arm].astype(np.int64)
        waits = self.delay > 0 and self.rounds > 0
        arm = policies.choose(
            experiment.policy, view, experiment.parameters, rng, outstanding=waits
        )
        group = np.flatnonzero(count)
        return group, arm[group], count[group]

    def _deliver(self, block: _Pending) -> None:
        _, occasion, arm, cell, rewards, uniform = block
        self._all.add_rewards(cell, rewards)
        if self._is_randomized:
            self.on_basis.add_rewards(cell[uniform], [each[uniform] for each in rewards])
        if self.experiment.has_memory:
            now_ms, n, scatter = self.rounds * ROUND_MS, rewards.n, rewards.scatter
            self._model.on_reward(arm, rewards.mean, occasion, now_ms, count=n, scatter=scatter)


def _draw_sums(
    outcomes: Outcomes, levels: Floats, means: Floats, n: Ints, rng: np.random.Generator
) -> Moments:
    """Of n rewards at each level. That is exact for coins, and for up to _MOST_DRAWN amounts.

    For more, so many are drawn, and their deviations scaled to give the right mean and variance.
    """
    if n.max() == 1:
        rewards = outcomes.draw(levels, rng)
        return Moments(np.ones(len(n)), rewards, rewards**2)
    if isinstance(outcomes, Coins):
        hits = rng.binomial(n, outcomes.chance(levels)).astype(float)
        return Moments(hits, hits * outcomes.high, hits * outcomes.high**2).plus(
            n - hits, outcomes.low
        )
    drawn = np.minimum(n, _MOST_DRAWN)
    group = np.repeat(np.arange(len(n)), drawn)
    errors = outcomes.draw(levels[group], rng) - means[group]
    sample = Moments(*(sum_by(group, errors**power, len(n)) for power in range(3)))
    total = n * means + np.sqrt(n / drawn) * sample.total
    scatter = sample.scatter * (n - 1) / np.maximum(drawn - 1, 1)
    return Moments(n.astype(float), total, total**2 / n + scatter)


class Judge:
    """The audit's rule for a winner.

    It is read only while rates are steady, so no warning holds a winner back, and periods end by
    their number of decisions alone, as they do under heavy traffic.
    """

    def __init__(self, runs: Runs, standard: Standard) -> None:
        self._runs, self._standard = runs, standard
        count, arms = len(runs.scenarios), len(runs.active)
        self._pairs = comparisons.pairs_to_compare(runs.active, control=0)
        self._folded = np.zeros((comparisons.SUMS, count, self._pairs.shape[1]))
        self._at_period_start = np.zeros((3, count, arms))
        self.period_end = runs.delay + period_decisions(arms)  # a round
        # Each run's first winner, and the round in which it was named: infinite until then.
        self._winner, self.winner_round = np.full(count, NOBODY), np.full(count, np.inf)

    def end_period(self, is_live: Mask) -> None:
        undecided = np.flatnonzero(is_live & (self._winner == NOBODY))
        moments = self._runs.on_basis.of(undecided)[1:]
        self._folded[:, undecided] = self._sums(undecided, moments)
        self._at_period_start[:, undecided] = moments
        fewest = period_decisions(len(self._runs.active))
        self.period_end += max(fewest, int(SHARE_OF_AGE * self.period_end))

    def look(self, is_due: Mask) -> None:
        """Looks for a winner in those of these runs that have none yet."""
        if not len(undecided := np.flatnonzero(is_due & (self._winner == NOBODY))):
            return
        runs, ledger = self._runs, self._runs.on_basis.of(undecided)
        sums = self._sums(undecided, ledger[1:])
        named = winners(runs.experiment, self._standard, self._pairs, sums, ledger)
        self._winner[undecided] = named
        self.winner_round[undecided[named != NOBODY]] = runs.rounds

    def is_wrong(self) -> Mask:
        means = np.array([scenario.steady_means for scenario in self._runs.scenarios])
        return is_wrong(self._winner, means, self._standard.tolerance)

    def _sums(self, runs: Ints, moments: Floats) -> Floats:
        """The sums of the ended periods, and of the rewards that the current one has so far."""
        period = Moments(*(moments - self._at_period_start[:, runs]))
        sums: Floats = self._folded[:, runs] + comparisons.pair_sums(period, self._pairs)
        return sums


def winners(
    experiment: Experiment, standard: Standard, pairs: Ints, sums: Floats, ledger: Floats
) -> Ints:
    """Each run's, by the audit's rule. `sums` are its periods', and `ledger` is as `_Ledger.of`."""
    rewards, pulls, moments = experiment.rewards, ledger[0], Moments(*ledger[1:])
    arms, is_randomized = pulls.shape[-1], experiment.basis is WinnerBasis.RANDOMIZED
    error = comparisons.pair_error(standard.confidence, arms)
    direct, overall = (
        Comparisons.both_ways(pairs, each, error, is_randomized=is_randomized)
        for each in (sums, comparisons.pair_sums(moments, pairs))
    )
    # As if the reward window closed just after each reward arrived.
    total = scaled_total(rewards, moments.total, moments.n, np.zeros(1))
    seen = Evidence(pulls, pulls - moments.n, total, moments.n, total)
    own = comparisons.own_intervals(seen, standard.confidence, rewards)
    standings = Standings(direct, None if is_randomized else overall, own)
    return standings.winner(np.full(arms, True), standard.tolerance)


def is_wrong(winner: Ints, means: Floats, tolerance: float) -> Mask:
    """A winner claims that every other arm's mean is below its own plus the tolerance."""
    is_winner = np.arange(means.shape[1]) == winner[:, np.newaxis]
    own = means.min(axis=1, where=is_winner, initial=np.inf)  # infinite without a winner
    wrong: Mask = np.where(is_winner, -np.inf, means).max(axis=1) >= own + tolerance
    return wrong


def reached_by(times: Floats, share: float) -> float | None:
    """When this share of all runs had finished, if it ever had. The others' times are infinite."""
    return finite(np.quantile(times, share, method="inverted_cdf"))
