"""Keeps a bandit's counts event by event, and judges its decisions a chunk of rounds at a time."""

from dataclasses import dataclass

import numpy as np

from banditd_service.domain.experiment import Policy, Rewards
from banditd_service.stats import policies
from banditd_service.stats.arrays import Floats, Ints

SCORE_TOLERANCE = 1e-9

_CHUNK_CELLS = 60_000  # rounds × arms
_CHUNK_EVENTS = 20_000


@dataclass(frozen=True, slots=True)
class Foul:
    round: int
    given: int
    due: int
    why: str


class Referee:
    """Call `judge` whenever `is_full`, and before changing the arms."""

    def __init__(self, policy: Policy, alpha: float | None, rewards: Rewards) -> None:
        self._policy, self._alpha, self._rewards = policy, alpha, rewards
        self._deterministic = policies.is_deterministic(policy)
        self.active: list[bool] = []
        self.counts: list[tuple[int, int, float]] = []  # each arm's pulls, observations and sum
        self.confirmed = 0
        self._untried = 0
        # The waiting chunk: the counts at its start, its decisions as (round, arm), and each
        # update as (decisions before it, arm, new pulls, new observations, new sum).
        self._base: Floats = np.empty((0, 3))
        self._decisions: list[tuple[int, int]] = []
        self._updates: list[tuple[int, int, int, int, float]] = []

    @property
    def is_full(self) -> bool:
        cells = len(self._decisions) * len(self.counts)
        return cells >= _CHUNK_CELLS or len(self._updates) >= _CHUNK_EVENTS

    def append_arm(self, active: bool, pulls: int, observations: int, reward_sum: float) -> None:
        self.active.append(active)
        self.counts.append((pulls, observations, reward_sum))
        self._untried += pulls == 0

    def pull(self, round: int, arm: int, *, judged: bool) -> None:
        if judged and (self._deterministic or self._untried):
            self._decisions.append((round, arm))
        pulls, observations, reward_sum = self.counts[arm]
        self._untried -= pulls == 0
        self._update(arm, (pulls + 1, observations, reward_sum))

    def reward(self, arm: int, value: float) -> None:
        pulls, observations, reward_sum = self.counts[arm]
        self._update(arm, (pulls, observations + 1, reward_sum + value))

    def _update(self, arm: int, counts: tuple[int, int, float]) -> None:
        if len(self._base) < len(self.counts):
            self._base = np.vstack([self._base, self.counts[len(self._base) :]])
        self.counts[arm] = counts
        self._updates.append((len(self._decisions), arm, *counts))

    def judge(self) -> Foul | None:
        """The first of the waiting decisions that was not the policy's choice."""
        if not self._updates:
            return None
        decisions = np.array(self._decisions, dtype=np.int64).reshape(-1, 2)
        updates = np.array(self._updates)
        self._decisions, self._updates = [], []

        # states[seen[d, arm]] is the arm's counts as decision d saw them; the last row of `seen`
        # is after every update. Looking sums up, rather than adding them again, keeps every bit.
        arms = len(self._base)
        states = np.vstack([self._base, updates[:, 2:]])
        seen = np.zeros((len(decisions) + 1, arms), dtype=np.int64)
        seen[0] = np.arange(arms)
        row, arm = updates[:, :2].astype(np.int64).T
        np.maximum.at(seen, (row, arm), np.arange(arms, len(states)))
        np.maximum.accumulate(seen, axis=0, out=seen)
        self._base = states[seen[-1]]
        return self._first_foul(decisions[:, 0], decisions[:, 1], states, seen[:-1])

    def _first_foul(self, rounds: Ints, given: Ints, states: Floats, seen: Ints) -> Foul | None:
        active, rows = np.array(self.active), np.arange(len(given))
        pulls = states[:, 0][seen]
        if self._deterministic:
            means = policies.scaled_means(self._rewards, *states.T)[seen]
            situation = policies.Situation(means, pulls, rounds, active, self._alpha)
            scores = policies.score(self._policy, situation)
            certain = np.full(len(given), True)
        else:  # only "untried arms go first" leaves nothing to chance
            scores = np.where(active & (pulls == 0), np.inf, 0)
            certain = np.isinf(scores.max(axis=1))
        own = scores[rows, given]
        beaten = own < scores.max(axis=1) - SCORE_TOLERANCE

        # Scores within the tolerance may round either way, unless the counts are the very same.
        earlier = active & (np.arange(len(active)) < given[:, np.newaxis]) & certain[:, np.newaxis]
        row, arm = np.nonzero(earlier & (pulls == pulls[rows, given, np.newaxis]))
        twins = (states[seen[row, arm]] == states[seen[row, given[row]]]).all(axis=1)
        wrong = beaten.copy()
        wrong[row[twins]] = True

        if not wrong.any():
            self.confirmed += int(certain.sum())
            return None
        first = int(wrong.argmax())
        due = int(scores[first].argmax())
        if not beaten[first]:
            due, why = int(arm[twins][0]), ", which has the same counts and comes first"
        elif pulls[first, due] == 0:
            why = ", which is untried"
        else:
            why = f", whose score is better by {scores[first, due] - own[first]:.3g}"
        return Foul(int(rounds[first]), int(given[first]), due, why)
