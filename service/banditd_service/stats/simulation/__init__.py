"""What a policy would earn on known means, and how soon an audit would name a winner."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from banditd_service.domain.audit import Bounds, Standard
from banditd_service.domain.experiment import Experiment
from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.audit.regret import Theory
from banditd_service.stats.simulation.runs import Judge, Runs, reached_by
from banditd_service.stats.simulation.scenario import Scenario

LOOKS = 100

_BATCH_CELLS = 15_000  # runs × arms; larger arrays fall out of the processor's cache
_BATCH_GROUPS = 3_000_000  # runs × groups of decisions that are held at once, at about 80 bytes
# Without contexts, a run's single decisions wait at any delay, and then a group for each arm of
# each block. The number of blocks grows with the arms too.
_PENDING_SINGLES, _PENDING_BLOCKS_PER_ARM = 5000, 128


@dataclass(frozen=True, slots=True)
class Study:
    scenarios: Sequence[Scenario]
    runs: int  # of each scenario
    delay: int = 0
    seed: int = 0
    standard: Standard = field(default_factory=Standard)

    @property
    def rounds(self) -> int:
        """In one run of every scenario."""
        return sum(scenario.horizon for scenario in self.scenarios)

    @property
    def looks(self) -> list[int]:
        """The rounds after which an audit is read, besides each scenario's last."""
        longest = max(scenario.horizon for scenario in self.scenarios)
        return sorted({math.ceil(longest * look / LOOKS) for look in range(1, LOOKS + 1)})

    def even_split_regret(self, rounds: float = math.inf) -> float:
        return sum(scenario.even_split_regret(rounds) for scenario in self.scenarios)

    @property
    def even_split_reward(self) -> float:
        return sum(scenario.even_split_reward for scenario in self.scenarios)


@dataclass(frozen=True, slots=True)
class Measured:
    mean: float
    standard_error: float | None  # None after a single run


@dataclass(frozen=True, slots=True)
class Performance:
    """Regret, gain and bounds are summed over the scenarios; shares are of all their runs."""

    pseudo_regret: Measured
    realized_regret: Measured
    gain: Measured
    bounds: Bounds
    winner_share: float
    wrong_winner_share: float
    median_winner_round: int | None  # of all runs; None unless half of them named one
    regret_curve: tuple[float, ...]  # mean pseudo-regret at each of the study's looks
    bounds_curve: tuple[Bounds, ...]


def simulate(
    experiment: Experiment, study: Study, progress: Callable[[int], object] = lambda _: None
) -> Performance:
    """Plays the experiment's policy and settings on the study's arms, not on the experiment's own.

    `progress` gets the number of decisions made since it was last called.
    """
    rng = np.random.default_rng([study.seed, *experiment.policy.name.encode()])
    # By run, numbered through all scenarios: scenario × runs + run.
    pseudo, realized, winner_round, is_wrong = np.zeros((4, len(study.scenarios) * study.runs))
    curve = np.zeros(len(study.looks))
    for batch in _batches(study):
        scenarios = [study.scenarios[place] for place in batch // study.runs]
        runs = Runs(experiment, scenarios, min(study.delay, scenarios[0].horizon), rng)
        judge = Judge(runs, study.standard)
        curve += list(_play(runs, judge, study.looks, progress))
        pseudo[batch], winner_round[batch] = runs.pseudo_regret, judge.winner_round
        realized[batch] = [scenario.best_reward for scenario in scenarios] - runs.earned
        is_wrong[batch] = judge.is_wrong()

    regret, median = _measure(pseudo, study), reached_by(winner_round, 0.5)
    bounds = tuple(_bounds_curve(experiment, study))
    return Performance(
        pseudo_regret=regret,
        realized_regret=_measure(realized, study),
        gain=Measured(study.even_split_regret() - regret.mean, regret.standard_error),
        bounds=bounds[-1],
        winner_share=float(np.isfinite(winner_round).mean()),
        wrong_winner_share=float(is_wrong.mean()),
        median_winner_round=None if median is None else int(median),
        regret_curve=tuple((curve / study.runs).tolist()),
        bounds_curve=bounds,
    )


def _batches(study: Study) -> Iterator[Ints]:
    """The numbers of runs with as many arms each, the longest horizons first."""
    contexts = max(len(each.contexts.shares) if each.contexts else 0 for each in study.scenarios)
    by_arms = defaultdict(list)
    for place, scenario in sorted(enumerate(study.scenarios), key=lambda pair: -pair[1].horizon):
        by_arms[scenario.arms].append(place * study.runs + np.arange(study.runs))
    for arms, groups in by_arms.items():
        alike = np.concatenate(groups)
        pending = min(study.delay, _PENDING_SINGLES + _PENDING_BLOCKS_PER_ARM * arms**2)
        held = study.delay + arms * contexts if contexts else 1 + pending
        most = max(1, min(_BATCH_CELLS // arms, _BATCH_GROUPS // held))
        yield from np.array_split(alike, math.ceil(len(alike) / most))


def _play(
    runs: Runs, judge: Judge, looks: Sequence[int], progress: Callable[[int], object]
) -> Iterator[float]:
    """Plays each run to its horizon, and yields the sum of their pseudo-regrets at each look."""
    horizons = np.array([scenario.horizon for scenario in runs.scenarios])
    changes = runs.scenarios[0].changes
    steady = min(changes, default=math.inf)  # the last round to be judged
    for stop in sorted({*looks, *horizons.tolist(), *changes}):
        is_live = horizons >= stop
        while (live := int(is_live.sum())) and runs.rounds < stop:
            block = min(runs.block(), min(stop, judge.period_end) - runs.rounds)
            runs.play(block, live)
            progress(block * live)
            if runs.rounds == judge.period_end:
                judge.end_period(is_live & (stop <= steady))
        if stop <= steady:
            judge.look(is_live if stop in looks else horizons == stop)
        if stop in looks:
            yield runs.pseudo_regret.sum()


def _measure(by_run: Floats, study: Study) -> Measured:
    """The sum over independent scenarios of the mean over runs."""
    table = by_run.reshape(-1, study.runs)
    error = math.sqrt(table.var(axis=1, ddof=1).sum() / study.runs) if study.runs > 1 else None
    return Measured(float(table.mean(axis=1).sum()), error)


def _bounds_curve(experiment: Experiment, study: Study) -> Iterator[Bounds]:
    """At each look, added up over the scenarios."""
    if (first := study.scenarios[0]).changes or first.contexts:
        note = "The bounds are left out: they are for arms whose means are always the same."
        yield from [Bounds(note=note)] * len(study.looks)
        return
    offset, scale = experiment.rewards.offset, experiment.rewards.scale
    theories = {s: Theory(experiment, (s.steady_means - offset) / scale) for s in study.scenarios}
    for look in study.looks:
        parts = [theories[each].at(min(look, each.horizon)) for each in study.scenarios]
        yield Bounds(
            _total([part.problem_dependent for part in parts]),
            _total([part.problem_independent for part in parts]),
            _total([part.lai_robbins for part in parts]),
            theories[first].note(min(look, first.horizon), true_gaps=True),
        )


def _total(values: Sequence[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return sum(given) if len(given) == len(values) else None
