"""Many runs of a simulated bandit, with as many arms each, played and judged side by side."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from banditd_service.domain.audit import Standard
from banditd_service.domain.experiment import Experiment, WinnerBasis
from banditd_service.domain.history import SHARE_OF_AGE, Tallies, period_decisions
from banditd_service.stats import policies
from banditd_service.stats.arrays import Floats, Ints, Mask, finite
from banditd_service.stats.audit import comparisons
from banditd_service.stats.audit.comparisons import NOBODY, Comparisons, Moments, Standings
from banditd_service.stats.audit.evidence import scaled_total
from banditd_service.stats.audit.intervals import Evidence
from banditd_service.stats.model import Model, Occasion
from banditd_service.stats.simulation.scenario import Scenario

ROUND_MS = 1000  # so a half-life of N decisions is `half_life_ms=N * ROUND_MS`


class _Situations:
    """The situations of all a batch's scenarios, in one numbering. Each run has one scenario."""

    def __init__(self, scenarios: Sequence[Scenario]) -> None:
        distinct = {scenario: number for number, scenario in enumerate(dict.fromkeys(scenarios))}
        self.levels = np.concatenate([scenario.levels for scenario in distinct])
        self.gaps = np.concatenate([scenario.gaps for scenario in distinct])
        self._scenario = np.array([distinct[scenario] for scenario in scenarios])
        sizes = np.array([len(scenario.levels) for scenario in distinct])
        self._first = (sizes.cumsum() - sizes)[self._scenario]
        self._changes = scenarios[0].changes
        self._values: Ints | None = None
        if contexts := [scenario.contexts for scenario in distinct if scenario.contexts]:
            self._values = np.concatenate([each.values for each in contexts])
            # The contexts of scenario s divide the stretch from s to s + 1 by their shares.
            self._starts: Floats = np.concatenate(
                [s + (each.shares.cumsum() - each.shares) for s, each in enumerate(contexts)]
            )

    def draw(self, round_: int, runs: int, rng: np.random.Generator) -> Ints:
        """Which situation each of the first so many runs meets in this round."""
        if self._values is not None:
            points: Floats = self._scenario[:runs] + rng.random(runs)
            return self._starts.searchsorted(points, "right") - 1
        first: Ints = self._first[:runs]
        return first + bisect_left(self._changes, round_) if self._changes else first

    def values(self, situations: Ints) -> Ints | None:
        return None if self._values is None else self._values[situations]


class _Ledger:
    """Counts by cell, which is arm × runs + run. That order makes reductions over arms fast."""

    def __init__(self, runs: int, arms: int) -> None:
        self._table = np.zeros((4, arms, runs))
        self.pulls, self._observations, self._sums, self._squares = self._table.reshape(4, -1)

    def add_rewards(self, cells: Ints, rewards: Floats) -> None:
        self._observations[cells] += 1
        self._sums[cells] += rewards
        self._squares[cells] += rewards * rewards

    def of(self, runs: slice | Ints) -> Floats:
        """The pulls, and then the `Moments` of the rewards that have arrived, by run and arm."""
        return self._table[:, :, runs].transpose(0, 2, 1)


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
        self.is_randomized = experiment.basis is WinnerBasis.RANDOMIZED
        self.on_basis = _Ledger(*shape) if self.is_randomized else self._all
        self._model = Model(experiment, Tallies(*self._all.of(slice(None))[:3]))
        self.active: Mask = np.full(self._arms, True)
        self.rounds = 0
        self.earned = np.zeros(self._runs)  # with the rewards that are still on their way
        self.pseudo_regret = np.zeros(self._runs)
        # Of each run's last delay + 1 decisions, in a ring: the arm, the situation, the reward, and
        # whether it was drawn uniformly.
        self._given = np.zeros((delay + 1, self._runs), dtype=np.int64)
        self._met = np.zeros((delay + 1, self._runs), dtype=np.int64)
        self._rewards = np.zeros((delay + 1, self._runs))
        self._drawn = np.zeros((delay + 1, self._runs), dtype=bool)

    def play(self, rounds: int, runs: int) -> None:
        """Plays the first so many runs for so many more rounds. The others stop for good."""
        self._model = self._model.of_first(runs)
        live = np.arange(runs)
        for _ in range(rounds):
            self.rounds += 1
            self._decide(live)
            if self.rounds > self.delay:
                self._deliver(live)

    def _decide(self, live: Ints) -> None:
        experiment, rng, runs = self.experiment, self._rng, len(live)
        slot = self.rounds % (self.delay + 1)
        met = self._met[slot, :runs] = self._situations.draw(self.rounds, runs, rng)
        occasion = Occasion(self.rounds * ROUND_MS, self._situations.values(met))
        view = self._model.view(self.rounds, self.active, occasion)
        waits = self.delay > 0 and self.rounds > 1
        arm = policies.choose(
            experiment.policy, view, experiment.parameters, rng, outstanding=waits
        )
        if experiment.uniform_share:
            drawn = self._drawn[slot, :runs] = rng.random(runs) < experiment.uniform_share
            arm = np.where(drawn, rng.integers(self._arms, size=runs), arm)
        self._given[slot, :runs] = arm
        cell = arm * self._runs + live
        self._all.pulls[cell] += 1
        if self.is_randomized:
            self.on_basis.pulls[cell] += drawn
        self._model.on_pull(arm, occasion)

        reward = self._outcomes.draw(self._situations.levels[met, arm], rng)
        self._rewards[slot, :runs] = reward
        self.earned[:runs] += reward
        self.pseudo_regret[:runs] += self._situations.gaps[met, arm]

    def _deliver(self, live: Ints) -> None:
        slot, runs = (self.rounds - self.delay) % (self.delay + 1), len(live)
        arm, reward = self._given[slot, :runs], self._rewards[slot, :runs]
        cell = arm * self._runs + live
        self._all.add_rewards(cell, reward)
        if self.is_randomized:
            drawn = self._drawn[slot, :runs]
            self.on_basis.add_rewards(cell[drawn], reward[drawn])
        values = self._situations.values(self._met[slot, :runs])
        occasion = Occasion((self.rounds - self.delay) * ROUND_MS, values)
        self._model.on_reward(arm, reward, occasion, self.rounds * ROUND_MS)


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
