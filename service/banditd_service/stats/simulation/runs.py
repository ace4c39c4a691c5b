"""Many runs of a simulated bandit, with as many arms each, played side by side."""

from collections.abc import Sequence

import numpy as np

from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Tallies
from banditd_service.stats import policies
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.audit.evidence import scaled_total
from banditd_service.stats.audit.intervals import Evidence
from banditd_service.stats.model import Occasion, load_model
from banditd_service.stats.simulation.scenario import Scenario
from banditd_service.stats.simulation.situations import Situations

ROUND_MS = 1000  # so a half-life of N decisions is `half_life_ms=N * ROUND_MS`


class _Ledger:
    """Counts by cell, which is arm × runs + run. That order makes reductions over arms fast."""

    def __init__(self, runs: int, arms: int) -> None:
        self._table = np.zeros((4, arms, runs))
        self.pulls, self.observations, self.reward_sum, self.squares = self._table.reshape(4, -1)

    def of(self, runs: slice | Ints) -> Tallies:
        return Tallies(*self._table[:3, :, runs].transpose(0, 2, 1))

    def moments(self, runs: Ints) -> Floats:
        return self._table[1:, :, runs].transpose(0, 2, 1)


class Runs:
    """One for each of `scenarios`. Rewards arrive `delay` rounds late."""

    def __init__(
        self,
        experiment: Experiment,
        scenarios: Sequence[Scenario],
        delay: int,
        rng: np.random.Generator,
    ) -> None:
        self._experiment, self.delay, self._rng = experiment, delay, rng
        self._outcomes, self._situations = scenarios[0].outcomes, Situations(scenarios)
        self._runs, self._arms = shape = len(scenarios), scenarios[0].arms
        self._all, self._uniform = _Ledger(*shape), _Ledger(*shape)
        self._model = load_model(experiment, self._all.of(slice(None)))
        self.active: Mask = np.full(self._arms, True)
        self.rounds = 0
        self.earned = np.zeros(self._runs)  # with the rewards that are still on their way
        self.pseudo_regret = np.zeros(self._runs)
        # The last delay + 1 decisions of each run, in a ring.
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

    def evidence(self, runs: Ints, *, randomized: bool) -> Evidence:
        """As if the reward window closed just after each reward arrived."""
        ledger = (self._uniform if randomized else self._all).of(runs)
        total = scaled_total(
            self._experiment.rewards, ledger.reward_sum, ledger.observations, np.zeros(1)
        )
        pending = ledger.pulls - ledger.observations
        return Evidence(ledger.pulls, pending, total, ledger.observations, total)

    def moments(self, runs: Ints, *, randomized: bool) -> Floats:
        """The number, sum and sum of squares of the rewards that have arrived, by run and arm."""
        return (self._uniform if randomized else self._all).moments(runs)

    def _decide(self, live: Ints) -> None:
        experiment, rng, runs = self._experiment, self._rng, len(live)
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
        if experiment.uniform_share:
            self._uniform.pulls[cell] += drawn
        self._model.on_pull(arm, occasion)

        reward = self._outcomes.draw(self._situations.levels[met, arm], rng)
        self._rewards[slot, :runs] = reward
        self.earned[:runs] += reward
        self.pseudo_regret[:runs] += self._situations.gaps[met, arm]

    def _deliver(self, live: Ints) -> None:
        slot, runs = (self.rounds - self.delay) % (self.delay + 1), len(live)
        arm, reward = self._given[slot, :runs], self._rewards[slot, :runs]
        cell = arm * self._runs + live
        self._all.observations[cell] += 1
        self._all.reward_sum[cell] += reward
        self._all.squares[cell] += reward * reward
        if self._experiment.uniform_share:
            drawn = self._drawn[slot, :runs]
            self._uniform.observations[cell] += drawn
            self._uniform.reward_sum[cell] += reward * drawn
            self._uniform.squares[cell] += reward * reward * drawn
        values = self._situations.values(self._met[slot, :runs])
        occasion = Occasion((self.rounds - self.delay) * ROUND_MS, values)
        self._model.on_reward(arm, reward, occasion, self.rounds * ROUND_MS)
