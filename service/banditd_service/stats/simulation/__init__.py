"""What a policy would earn on known means, and how soon an audit would name a winner."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from banditd_service.domain.audit import Bounds, Standard
from banditd_service.domain.experiment import Experiment
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.audit.comparisons import NOBODY
from banditd_service.stats.audit.regret import Theory
from banditd_service.stats.simulation.runs import Judge, Runs
from banditd_service.stats.simulation.scenario import Scenario

LOOKS = 100

_BATCH_CELLS = 15_000  # runs × arms; larger arrays fall out of the processor's cache
_BATCH_PENDING = 10_000_000  # runs × delay, at 25 bytes each
_PROGRESS_ROUNDS = 1000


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
    median_winner_round: int | None  # among the runs that named one
    regret_curve: tuple[float, ...]  # mean pseudo-regret at each of the study's looks
    bounds_curve: tuple[Bounds, ...]


def simulate(
    experiment: Experiment, study: Study, progress: Callable[[int], object] = lambda _: None
) -> Performance:
    """Plays the experiment's policy and settings on the study's arms, not on the experiment's own.

    `progress` gets the number of decisions made since it was last called.
    """
    rng = np.random.default_rng([study.seed, *experiment.policy.name.encode()])
    results = _Results(study)
    for batch in _batches(study):
        _play(experiment, study, batch, rng, results, progress)

    pseudo = _measure(results.pseudo_regret, study)
    named = results.winner_round[results.winner_round > 0]
    bounds = tuple(_bounds_curve(experiment, study))
    return Performance(
        pseudo_regret=pseudo,
        realized_regret=_measure(results.realized_regret, study),
        gain=Measured(study.even_split_regret() - pseudo.mean, pseudo.standard_error),
        bounds=bounds[-1],
        winner_share=len(named) / len(results.winner_round),
        wrong_winner_share=float(results.wrong_winner.mean()),
        median_winner_round=int(np.median(named)) if len(named) else None,
        regret_curve=tuple((results.curve / study.runs).tolist()),
        bounds_curve=bounds,
    )


class _Results:
    """By run, numbered through all scenarios: scenario × runs + run."""

    def __init__(self, study: Study) -> None:
        runs = len(study.scenarios) * study.runs
        self.pseudo_regret = np.zeros(runs)
        self.realized_regret = np.zeros(runs)
        self.winner_round = np.zeros(runs, dtype=np.int64)  # 0 until one is named
        self.wrong_winner = np.zeros(runs, dtype=bool)
        self.curve = np.zeros(len(study.looks))


def _batches(study: Study) -> Iterator[Ints]:
    """The numbers of runs with as many arms each, the longest horizons first."""
    by_arms = defaultdict(list)
    for place, scenario in sorted(enumerate(study.scenarios), key=lambda pair: -pair[1].horizon):
        by_arms[scenario.arms].append(place * study.runs + np.arange(study.runs))
    for arms, groups in by_arms.items():
        alike = np.concatenate(groups)
        most = max(1, min(_BATCH_CELLS // arms, _BATCH_PENDING // (study.delay + 1)))
        yield from np.array_split(alike, math.ceil(len(alike) / most))


def _play(
    experiment: Experiment,
    study: Study,
    batch: Ints,
    rng: np.random.Generator,
    results: _Results,
    progress: Callable[[int], object],
) -> None:
    scenarios = [study.scenarios[place] for place in batch // study.runs]
    means = np.array([scenario.steady_means for scenario in scenarios], dtype=np.float64)
    horizons = np.array([scenario.horizon for scenario in scenarios])
    runs = Runs(experiment, scenarios, min(study.delay, int(horizons[0])), rng)
    steady = min(scenarios[0].changes, default=int(horizons[0]))  # the last round to be audited
    judge = Judge(experiment, study.standard, runs)
    looks = {rounds: place for place, rounds in enumerate(study.looks)}

    for stop in sorted({*looks, *horizons.tolist()}):
        live = int((horizons >= stop).sum())
        while live and runs.rounds < stop:
            rounds = min(min(stop, judge.period_end) - runs.rounds, _PROGRESS_ROUNDS)
            runs.play(rounds, live)
            progress(rounds * live)
            if runs.rounds == judge.period_end:
                judge.end_period(np.flatnonzero(results.winner_round[batch[:live]] == 0))
        if stop in looks:
            results.curve[looks[stop]] += runs.pseudo_regret.sum()
        due = horizons >= stop if stop in looks else horizons == stop
        audited = np.flatnonzero(due & (results.winner_round[batch] == 0))
        if len(audited) and stop <= steady:
            best = judge.winners(audited)
            named, best = audited[best != NOBODY], best[best != NOBODY]
            results.winner_round[batch[named]] = stop
            results.wrong_winner[batch[named]] = _is_wrong(means[named], best, study.standard)

    results.pseudo_regret[batch] = runs.pseudo_regret
    results.realized_regret[batch] = [scenario.best_reward for scenario in scenarios] - runs.earned


def _is_wrong(means: Floats, best: Ints, standard: Standard) -> Mask:
    """A winner claims that every other arm's mean is below its own plus the tolerance."""
    run = np.arange(len(best))
    rivals = means.copy()
    rivals[run, best] = -np.inf
    wrong: Mask = rivals.max(axis=1) >= means[run, best] + standard.tolerance
    return wrong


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
