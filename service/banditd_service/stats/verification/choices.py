"""Checks the choices of a model that is just the ledger, a chunk of rounds at a time."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from banditd_service.domain.events import Origin
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Tallies
from banditd_service.stats import policies
from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.model import View, ledger_view
from banditd_service.stats.policies import MOST_TIES
from banditd_service.stats.verification.lots import Decisions, LotChecker, WrongChoice, earliest

_SCORE_TOLERANCE = 1e-9

_CHUNK_CELLS = 60_000  # rounds × arms
_MIN_CHUNK_ROUNDS = 128
_CHUNK_UPDATES = 20_000


class _Request(NamedTuple):
    """What a decision saw besides the counts, and its propensity."""

    t: int
    excluded: Sequence[int]
    outstanding: bool
    propensity: float | None


class ChoiceChecker:
    """Call `check` whenever `is_full`, and before changing the arms."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._is_checkable = experiment, experiment.policy.is_checkable
        self._measure = experiment.measures[0]
        self.active: list[bool] = []
        self.counts: list[tuple[int, int, float]] = []  # each arm's pulls, observations and sum
        self.confirmed = 0
        self._untried = self._pulls = self._observations = 0
        self._lots = LotChecker()
        # The waiting chunk: the counts at its start, its decisions as (round, arm, *the arm's
        # counts before), and its updates as (decisions before it, arm, *the arm's new counts).
        self._base: Floats = np.empty((0, 3))
        self._decisions: list[tuple[int, int, int, int, float]] = []
        self._updates: list[tuple[int, int, int, int, float]] = []
        self._requests: list[_Request] = []  # one for each decision

    @property
    def is_full(self) -> bool:
        rounds = len(self._decisions)
        return len(self._updates) >= _CHUNK_UPDATES or (
            rounds >= _MIN_CHUNK_ROUNDS and rounds * len(self.counts) >= _CHUNK_CELLS
        )

    def append_arm(self, active: bool, pulls: int, observations: int, reward_sum: float) -> None:
        self.active.append(active)
        self.counts.append((pulls, observations, reward_sum))
        self._untried += pulls == 0
        self._pulls += pulls
        self._observations += observations

    def pull(
        self,
        round: int,
        arm: int,
        excluded: Sequence[int],
        origin: Origin,
        propensity: float | None,
        *,
        by_policy: bool,
    ) -> None:
        if by_policy and (self._is_checkable or self._untried):
            self._decisions.append((round, arm, *self.counts[arm]))
            outstanding = self._pulls > self._observations
            self._requests.append(_Request(self._pulls + 1, excluded, outstanding, propensity))
        pulls, observations, reward_sum = self.counts[arm]
        self._untried -= pulls == 0
        self._pulls += 1
        self._update(arm, (pulls + 1, observations, reward_sum))

    def cancel(self, arm: int, origin: Origin, time_ms: int) -> None:
        pulls, observations, reward_sum = self.counts[arm]
        self._untried += pulls == 1
        self._pulls -= 1
        self._update(arm, (pulls - 1, observations, reward_sum))

    def reward(
        self, arm: int, value: float, earlier: float | None, origin: Origin, time_ms: int
    ) -> None:
        """Under a sum it replaces the decision's `earlier` worth."""
        pulls, observations, reward_sum = self.counts[arm]
        is_first = earlier is None
        self._observations += is_first
        self._update(arm, (pulls, observations + is_first, reward_sum + (value - (earlier or 0.0))))

    def _update(self, arm: int, counts: tuple[int, int, float]) -> None:
        if len(self._base) < len(self.counts):
            self._base = np.vstack([self._base, self.counts[len(self._base) :]])
        self.counts[arm] = counts
        self._updates.append((len(self._decisions), arm, *counts))

    def check(self) -> WrongChoice | None:
        """The first of the waiting decisions that was not the policy's choice."""
        decisions, updates = _table(self._decisions), _table(self._updates)
        requests = self._requests
        self._decisions, self._updates, self._requests = [], [], []
        if len(updates) == 0:
            return None
        row, arm = updates[:, :2].astype(np.int64).T
        touched = np.unique(arm)
        states = np.vstack([self._base, updates[:, 2:]])
        self._base[touched] = [self.counts[index] for index in touched]
        if len(decisions) == 0:
            return None

        # states[seen[d, c]] is the counts of arms[c] as decision d saw them. Looking the sums up,
        # rather than adding them again, keeps every bit.
        arms = np.arange(len(self.counts))
        if not (self._measure.ignore_missing or any(each.excluded for each in requests)):
            arms = np.union1d(touched, self._idle_rivals(requests, states, touched))
        seen = np.tile(arms, (len(decisions) + 1, 1))
        np.maximum.at(seen, (row, arms.searchsorted(arm)), np.arange(len(self._base), len(states)))
        np.maximum.accumulate(seen, axis=0, out=seen)
        return self._first_wrong(decisions, requests, arms, states, seen[:-1])

    def _idle_rivals(self, requests: list[_Request], states: Floats, touched: Ints) -> Ints:
        """Those arms that the chunk left alone and that might have been among its near ties.

        Among thousands of arms, few can. No score without chance falls as t grows or rises with
        another arm's mean, which gives each idle arm a floor and a ceiling.
        """
        idle = np.setdiff1d(np.flatnonzero(self.active), touched, assume_unique=True)
        if len(idle) <= MOST_TIES or self._experiment.policy.tosses_coin:
            return idle
        means = self._view(states, 1).mean
        beside_the_best = np.vstack([states[idle], states[means.argmax()]])
        floors = self._scores(beside_the_best, min(each.t for each in requests))[:-1]
        ceilings = self._scores(states[idle], max(each.t for each in requests))
        rivals = idle[ceilings >= np.sort(floors)[-MOST_TIES] - _SCORE_TOLERANCE]
        # Of arms with the same counts, only the earliest can be.
        rivals = rivals[np.lexsort(states[rivals].T)]
        is_late = (states[rivals[MOST_TIES:]] == states[rivals[:-MOST_TIES]]).all(axis=1)
        early = np.append(rivals[:MOST_TIES], rivals[MOST_TIES:][~is_late])
        # The best mean stays in view, because IMED scores every arm against it.
        return np.append(early, idle[means[idle].argmax()])

    def _view(self, states: Floats, t: int | Ints) -> View:
        """Each state, along the last axis but one, as an eligible arm."""
        return ledger_view(self._measure, Tallies(*np.moveaxis(states, -1, 0)), t, np.full(1, True))

    def _scores(self, states: Floats, t: int) -> Floats:
        (scores,) = self._rankings(self._view(states, t))
        return scores

    def _rankings(self, view: View) -> list[Floats]:
        return policies.rankings(self._experiment.policy, view, self._experiment.parameters)

    def _first_wrong(
        self, decisions: Floats, requests: list[_Request], arms: Ints, states: Floats, seen: Ints
    ) -> WrongChoice | None:
        rounds, given = decisions[:, :2].astype(np.int64).T
        ts, exclusions, outstanding, propensities = zip(*requests, strict=True)
        active = np.tile(np.array(self.active)[arms], (len(given), 1))
        for place, excluded in enumerate(exclusions):
            if excluded:  # and then `arms` is all of them
                active[place, excluded] = False
        view = replace(self._view(states[seen], np.array(ts)), eligible=active)
        scores = np.array(self._rankings(view))
        eligible = active.sum(axis=1) + np.delete(self.active, arms).sum()
        made = Decisions(
            arms,
            view,
            scores[0],
            rounds,
            given,
            np.array(outstanding),
            np.array(propensities, float),
            eligible,
        )
        is_drawn, wrong_lot = self._lots.check(self._experiment, made, _SCORE_TOLERANCE)
        best, own = scores.max(axis=2), scores[:, np.arange(len(given)), arms.searchsorted(given)]
        certain = np.isinf(best[0]) | self._is_checkable
        beaten = own < best - _SCORE_TOLERANCE

        # Scores within the tolerance may round either way, unless the counts are the very same.
        earlier = active & (arms < given[:, np.newaxis]) & certain[:, np.newaxis]
        row, column = np.nonzero(earlier & (states[:, 0][seen] == decisions[:, 2:3]))
        twins = (states[seen[row, column]] == decisions[row, 2:]).all(axis=1)
        row, column = row[twins], column[twins]
        ranking, twin = np.nonzero(scores[:, row, column] >= own[:, row] - _SCORE_TOLERANCE)
        wrong = beaten.copy()
        wrong[ranking, row[twin]] = True
        wrong &= ~is_drawn

        if not wrong.all(axis=0).any():
            self.confirmed += int(certain.sum())
            return wrong_lot
        first = int(wrong.all(axis=0).argmax())
        found = WrongChoice.of(int(rounds[first]), int(given[first]), arms, scores[:, first])
        if len(found.due) == 1 and not beaten[0, first]:
            earlier_twin = int(arms[column[row == first][0]])
            why = ", which has the same counts and comes first"
            found = replace(found, due=(earlier_twin,), why=why)
        return earliest(found, wrong_lot)


def _table(rows: list[tuple[int, int, int, int, float]]) -> Floats:
    return np.fromiter(chain.from_iterable(rows), np.float64).reshape(-1, 5)
