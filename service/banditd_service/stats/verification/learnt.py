"""Checks the choices of a model with memory or priors, by running it event by event."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from banditd_service.domain import limits
from banditd_service.domain.events import Origin
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Tallies
from banditd_service.domain.memory import PRIOR
from banditd_service.domain.segments import OTHER, RESERVED
from banditd_service.stats import policies
from banditd_service.stats.model import Model, Occasion, View
from banditd_service.stats.verification import handover
from banditd_service.stats.verification.handover import Handover
from banditd_service.stats.verification.lots import Decisions, LotChecker, WrongChoice, earliest

# Redis fades its sums in other steps than these are, so their last digits differ.
_SCORE_TOLERANCE, _MEMORY_TOLERANCE, _MEAN_TOLERANCE = 1e-7, 1e-6, 1e-9
_CHUNK_CELLS = 20_000  # rounds × arms


class LearntChecker:
    """It has the methods of a ChoiceChecker, and room for every arm that the experiment has now."""

    def __init__(self, experiment: Experiment, start: Handover) -> None:
        self._counts = np.zeros((3, 1, len(experiment.arms)))
        self._model = Model(
            experiment, Tallies(*self._counts), handover.unpacked(start, experiment)
        )
        reserved = {handover.mark_of(text): number for text, number in RESERVED.items()}
        self._numbers = start.get("values") or [dict(reserved) for _ in experiment.segment_by]
        self.active: list[bool] = []
        self.confirmed = self._pulls = 0
        self._lots = LotChecker()
        # Round, arm, whether rewards were outstanding, propensity, and what it saw.
        self._waiting: list[tuple[int, int, bool, float | None, View]] = []

    @property
    def counts(self) -> list[tuple[int, int, float]]:
        rows = self._counts[:, 0, : len(self.active)].T.tolist()
        return [(int(pulls), int(observations), total) for pulls, observations, total in rows]

    @property
    def is_full(self) -> bool:
        return len(self._waiting) * len(self.active) >= _CHUNK_CELLS

    def has_model(self, stored: Handover) -> bool:
        experiment, ours = self._model.experiment, self._model.memory
        if not experiment.has_memory:
            return True
        ours.rebase(stored.get("time_ms", 0))
        theirs, known = handover.unpacked(stored, experiment), slice(len(self.active))
        pairs = [(ours.segments, theirs.segments)]
        pairs += [(ours.squares, theirs.squares)] * experiment.needs_spread
        for row in range(PRIOR + 1) if experiment.fades else ():
            pairs.append((ours.arms[:, row, known], theirs.arms[:, row, known]))
        # A sum of rewards that cancel out is only as exact as the largest of them.
        least = _MEMORY_TOLERANCE * max(experiment.rewards.scale, abs(experiment.rewards.offset), 1)
        return all(np.allclose(*pair, _MEMORY_TOLERANCE, least) for pair in pairs)

    def append_arm(self, active: bool, pulls: int, observations: int, reward_sum: float) -> None:
        self._counts[:, 0, len(self.active)] = pulls, observations, reward_sum
        self.active.append(active)
        self._pulls += pulls

    def start_prior(self, time_ms: int) -> None:
        """Gives the prior of the arm that was just added its full weight, as of that time."""
        memory = self._model.memory
        memory.arms[0, PRIOR, len(self.active) - 1] = memory.advance(time_ms)

    def steer(self, old: Experiment, new: Experiment, noise: float | None, time_ms: int) -> None:
        """Its twin is store/lua/modules/steer.lua."""
        memory = self._model.memory
        if not old.fades:
            memory.paces, memory.unit_at = [], 0.0
            memory.arms[0, :PRIOR], memory.arms[0, PRIOR] = self._counts[:, 0], 1
        self._model = Model(new, self._model.ledger, memory)
        if noise is not None:
            squares = self._model.moments(time_ms).squares_at(noise)
            memory.squares[:, 0] = squares * memory.advance(time_ms)
        memory.set_half_life(time_ms, new.half_life_ms)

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
        occasion = self._occasion(origin)
        if by_policy:
            eligible = np.zeros((1, self._counts.shape[2]), dtype=bool)
            eligible[0, : len(self.active)] = self.active
            eligible[0, excluded] = False
            view = self._model.view(self._pulls + 1, eligible, occasion)
            outstanding = self._pulls > self._counts[1].sum()
            view = replace(view, n=view.n.copy())
            self._waiting.append((round, arm, outstanding, propensity, view))
        self._counts[0, 0, arm] += 1
        self._pulls += 1
        self._model.on_pull(np.array([arm]), occasion)

    def cancel(self, arm: int, origin: Origin, time_ms: int) -> None:
        self._counts[0, 0, arm] -= 1
        self._pulls -= 1
        self._model.on_cancel(np.array([arm]), self._occasion(origin), time_ms)

    def reward(
        self, arm: int, value: float, earlier: float | None, origin: Origin, time_ms: int
    ) -> None:
        self._counts[1, 0, arm] += earlier is None
        self._counts[2, 0, arm] += value - (earlier or 0.0)
        occasion = self._occasion(origin)
        self._model.on_reward(np.array([arm]), np.array([value]), occasion, time_ms, earlier)

    def check(self) -> WrongChoice | None:
        """The first of the waiting decisions that was not the policy's choice."""
        if not self._waiting:
            return None
        rounds, given, outstanding, propensities, views = zip(*self._waiting, strict=True)
        self._waiting = []
        experiment, every = self._model.experiment, np.arange(len(given))
        view = View(*(_joined([getattr(v, part.name) for v in views]) for part in fields(View)))
        scores = np.array(policies.rankings(experiment.policy, view, experiment.parameters))
        best, own = scores.max(axis=2), scores[:, every, given]
        is_untried = np.isinf(best[0])
        margin = _SCORE_TOLERANCE * np.maximum(np.abs(np.where(is_untried, 0, best)), 1)
        arms = np.arange(scores.shape[2])
        made = Decisions(
            arms,
            view,
            scores[0],
            np.array(rounds),
            np.array(given),
            np.array(outstanding),
            np.array(propensities, float),
            view.eligible.sum(axis=1),
        )
        is_drawn, wrong_lot = self._lots.check(experiment, made, _SCORE_TOLERANCE)
        wrong = ~is_drawn & np.where(
            is_untried, scores[0].argmax(axis=1) != given, (own < best - margin).all(0)
        )
        rows = iter(np.flatnonzero(wrong).tolist())
        if experiment.policy.tosses_coin and experiment.weighs_origins:
            rows = (n for n in rows if is_untried[n] or not self._may_follow(views[n], given[n]))
        if (first := next(rows, None)) is None:
            self.confirmed += (
                len(given) if experiment.policy.is_checkable else int(is_untried.sum())
            )
            return wrong_lot
        found = WrongChoice.of(rounds[first], given[first], arms, scores[:, first])
        return earliest(found, wrong_lot)

    def _may_follow(self, view: View, given: int) -> bool:
        """Whether top-two gives this arm under another leader, whose mean is as high but for
        rounding. Its scores jump when the leader changes, so no tolerance on them covers that.
        """
        experiment = self._model.experiment
        means = np.where(view.eligible, view.mean, -np.inf)[0]
        for leader in np.flatnonzero(means >= means.max() - _MEAN_TOLERANCE):
            led = replace(view, mean=view.mean.copy())
            led.mean[0, leader] = np.nextafter(means.max(), np.inf)
            for (scores,) in policies.rankings(experiment.policy, led, experiment.parameters):
                if np.isclose(scores[given], scores.max(), _SCORE_TOLERANCE, _SCORE_TOLERANCE):
                    return True
        return False

    def _occasion(self, origin: Origin) -> Occasion:
        if not (attributes := self._model.experiment.segment_by):
            return Occasion(origin.time_ms)
        marks = (handover.mark_of(origin.context.get(each, "")) for each in attributes)
        return Occasion(origin.time_ms, np.array([list(map(_number, self._numbers, marks))]))


def _number(numbers: dict[str, int], mark: str) -> int:
    if mark not in numbers and (number := len(numbers) - len(RESERVED) + 1) <= limits.MAX_VALUES:
        numbers[mark] = number
    return numbers.get(mark, OTHER)


def _joined(parts: list[Any]) -> Any:
    """Stacks one field of many views. Each part is a number, or an array with one row."""
    return np.concatenate(parts) if np.ndim(parts[0]) else np.array(parts)
