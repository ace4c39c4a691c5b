"""Checks that each decision of a log was the policy's choice, a chunk of decisions at a time.

While rewards are outstanding, a policy draws among its near ties. Such a set of arms is a *lot*,
whose size a decision's propensity shows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np

from banditd_service.domain import limits
from banditd_service.domain.errors import quote
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Tallies
from banditd_service.domain.memory import OTHER, PRIOR, RESERVED, Memory
from banditd_service.stats import handover, policies
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.handover import Handover
from banditd_service.stats.model import Model, Occasion, View, ledger_view, rows_of
from banditd_service.stats.policies import MOST_TIES

_SCORE_TOLERANCE = 1e-9
# Redis fades a model's sums in other steps than numpy does, so their last digits differ.
_LEARNT_TOLERANCE, _MEMORY_TOLERANCE, _MEAN_TOLERANCE = 1e-7, 1e-6, 1e-9
_CHANCE_TOLERANCE = 1e-12
_LOT_TOLERANCE = 1e-3  # a uniform share near 1 leaves a propensity few digits for the lot's size

_CHUNK_CELLS = 60_000  # decisions × arms
_LEAST_CHUNK = 128  # decisions, where idle arms can be left out
_MOST_UPDATES = 20_000

Counts = tuple[int, int, float]  # an arm's pulls, observations and sum of rewards
Origin = tuple[int, Mapping[str, str]]  # a decision's time and context


class Mismatch(Exception):
    """The log is not what the policy and the totals imply."""

    def __init__(self, round: int, problem: str) -> None:
        super().__init__(f"round {round}: {problem}")
        self.round = round
        self.problem = problem


class _Decisions(NamedTuple):
    """A chunk of the policy's decisions. Each field but `arms` has a row for each."""

    arms: Ints  # which the columns of `counts`, `view` and `scores` stand for
    counts: Floats
    view: View
    scores: Floats  # for each ranking that the policy may have followed, along a first axis
    given: Ints  # a column
    outstanding: Mask  # whether any pull lacked its reward
    propensities: Floats  # NaN for one that is not to be checked
    by_chance: Floats  # the part of each that is the uniform draw's


class _Fault(NamedTuple):
    row: int
    due: list[int]  # any of these columns
    why: str


class ChoiceChecker:
    """Tell it of each event in order. Any call may raise Mismatch, for an earlier decision too.

    `active` and `counts` have room for the arms that the log has yet to add.
    """

    def __init__(
        self, experiment: Experiment, arms: Mapping[str, tuple[bool, Counts]], start: Handover
    ) -> None:
        later = len(experiment.arms) - len(arms)
        self.names, self.index = list(arms), {name: index for index, name in enumerate(arms)}
        self.active = [active for active, _ in arms.values()] + [False] * later
        self.counts = [counts for _, counts in arms.values()] + [(0, 0, 0.0)] * later
        self.confirmed = 0
        self._pulls = sum(pulls for pulls, _, _ in self.counts)
        self._outstanding = self._pulls - sum(observations for _, observations, _ in self.counts)
        self._untried = sum(counts[0] == 0 for _, counts in arms.values())
        self._has_drawn = False
        # The waiting chunk. Its numbers are kept in flat lists, which numpy reads fastest.
        self._base = np.array(self.counts, np.float64)  # the counts at its start
        self._updates: list[float] = []  # for each event: rows before it, arm, and its new counts
        self._decisions: list[float] = []  # round, arm, t, outstanding, propensity and by_chance
        self._excluded: dict[int, Sequence[int]] = {}  # by row
        self._memories: list[tuple[Floats, Floats, Floats]] = []
        self._rows = 0
        reserved = {handover.mark_of(text): number for text, number in RESERVED.items()}
        self._numbers = start.get("values") or [dict(reserved) for _ in experiment.segment_by]
        self._adopt(experiment, handover.unpacked(start, experiment))

    def _adopt(self, experiment: Experiment, memory: Memory) -> None:
        self.experiment, self.weighs_origins = experiment, experiment.weighs_origins
        self._model = Model(experiment, Tallies(*self._base.T[:, np.newaxis]), memory)
        self._is_checkable, self._has_memory = experiment.policy.is_checkable, experiment.has_memory
        self._is_learnt = experiment.has_memory or experiment.has_priors
        self._most_rows = max(
            _CHUNK_CELLS // len(self.counts), 1 if self._is_learnt else _LEAST_CHUNK
        )
        self._weigh()

    def _weigh(self) -> None:
        self._weights = np.array([arm.weight for arm in self.experiment.arms]) * self.active
        share = self.experiment.uniform_share
        self._chances = (share * self._weights / self._weights.sum()).tolist()

    def pull(
        self,
        round: int,
        arm: int,
        origin: Origin,
        excluded: Sequence[int],
        propensity: float,
        by_policy: bool,
    ) -> None:
        """A propensity of NaN is not checked."""
        is_checked = by_policy and (self._is_checkable or self._untried or self._is_learnt)
        by_chance = self._chances[arm]
        if excluded and by_chance:
            by_chance *= float(self._weights.sum() / np.delete(self._weights, excluded).sum())
        if not by_policy and abs(propensity - by_chance) > _CHANCE_TOLERANCE:
            self._check_draw(round, propensity, by_chance)
        if is_checked:
            self._decisions += round, arm, self._pulls + 1, self._outstanding, propensity, by_chance
            if excluded:
                self._excluded[self._rows] = excluded
            self._rows += 1
        if self._has_memory:
            occasion = self._occasion(origin)
            if is_checked:
                self._memories.append(self._memory_at(occasion))
            self._model.on_pull(np.array([arm]), occasion)
        self._add(arm, 1, 0, 0.0)

    def _check_draw(self, round: int, propensity: float, by_chance: float) -> None:
        """A uniform decision's propensity is its chance in the draw, plus any chance in a lot."""
        rest, lots = 1 - self.experiment.uniform_share, range(1, MOST_TIES + 1)
        if all(abs(propensity - by_chance - rest / lot) > _CHANCE_TOLERANCE for lot in lots):
            self.check()  # an earlier decision may be wrong too
            chance = f"it was drawn with a chance of {by_chance:.6g}"
            raise Mismatch(round, f"{chance}, which does not give a propensity of {propensity:.6g}")

    def cancel(self, arm: int, origin: Origin, time_ms: int) -> None:
        if self._has_memory:
            self._model.on_cancel(np.array([arm]), self._occasion(origin), time_ms)
        self._add(arm, -1, 0, 0.0)

    def reward(
        self, arm: int, origin: Origin, time_ms: int, value: float, earlier: float | None
    ) -> None:
        """It replaces the decision's `earlier` worth, if there was one."""
        if self._has_memory:
            occasion = self._occasion(origin)
            self._model.on_reward(np.array([arm]), np.array([value]), occasion, time_ms, earlier)
        self._add(arm, 0, earlier is None, value - (earlier or 0.0))

    def add_arm(self, name: str, time_ms: int) -> None:
        """Or brings a retired one back. A new arm's prior has its full weight as of that time."""
        self.check()
        if name not in self.index:
            memory, self.index[name] = self._model.memory, len(self.names)
            memory.arms[0, PRIOR, len(self.names)] = memory.advance(time_ms)
            self.names.append(name)
            self._untried += 1
        self.set_active(self.index[name], True)

    def set_active(self, arm: int, active: bool) -> None:
        self.check()
        self.active[arm] = active
        self._weigh()

    def steer(self, turn: Handover, time_ms: int) -> None:
        """For a change of the steering. Its twin is lua/modules/steer.lua."""
        self.check()
        memory = self._model.memory
        if not self.experiment.fades:
            memory.paces, memory.unit_at = [], 0.0
            memory.arms[0, :PRIOR], memory.arms[0, PRIOR] = self._base.T, 1
        self._adopt(handover.steered(self.experiment, turn), memory)
        if turn["noise"] is not None:
            squares = self._model.spread(time_ms).squares_at(turn["noise"])
            memory.squares[:, 0] = squares * memory.advance(time_ms)
        memory.set_half_life(time_ms, self.experiment.half_life_ms)

    def has_model(self, stored: Handover) -> bool:
        """Whether the log has led to this steering and this memory."""
        experiment, ours = self.experiment, self._model.memory
        steering = {"weights": None} | handover.steering_of(experiment)  # which omits those of 1
        if any(stored.get(name) != each for name, each in steering.items()):
            return False
        if not experiment.has_memory:
            return True
        ours.rebase(stored.get("time_ms", 0))
        theirs, known = handover.unpacked(stored, experiment), slice(len(self.names))
        pairs = [(ours.segments, theirs.segments)]
        if experiment.needs_spread:
            pairs.append((ours.squares, theirs.squares))
        if experiment.fades:
            pairs.append((ours.arms[..., known], theirs.arms[..., known]))
        # A sum of rewards that cancel out is only as exact as the largest of them.
        least = _MEMORY_TOLERANCE * max(experiment.rewards.scale, abs(experiment.rewards.offset), 1)
        return all(np.allclose(*pair, _MEMORY_TOLERANCE, least) for pair in pairs)

    def check(self) -> None:
        """Checks the decisions that are waiting."""
        decisions = np.reshape(self._decisions, (-1, 6))
        updates = np.reshape(self._updates, (-1, 5))
        excluded, memories = self._excluded, self._memories
        self._decisions, self._updates, self._excluded, self._memories = [], [], {}, []
        self._rows = 0
        row, arm = updates[:, :2].astype(np.int64).T
        touched, states = np.unique(arm), np.vstack([self._base, updates[:, 2:]])
        for index in touched.tolist():
            self._base[index] = self.counts[index]
        if len(decisions) == 0:
            return
        rounds, given, t, outstanding = decisions[:, :4].astype(np.int64).T

        arms = np.arange(len(self.counts))
        if not (self._is_learnt or self.experiment.ignore_missing or excluded):
            arms = np.union1d(touched, self._idle_rivals(t, states, touched))
        # states[seen[d, c]] is the counts of arms[c] as decision d saw them. Looking the sums up,
        # rather than adding them again, keeps every bit.
        seen = np.tile(arms, (len(decisions) + 1, 1))
        np.maximum.at(seen, (row, arms.searchsorted(arm)), np.arange(len(self._base), len(states)))
        counts = states[np.maximum.accumulate(seen, axis=0)[:-1]]

        eligible = np.tile(np.array(self.active)[arms], (len(given), 1))
        for place, left_out in excluded.items():
            eligible[place, left_out] = False
        view = self._view(counts, t, eligible, memories)
        made = _Decisions(
            arms,
            counts,
            view,
            self._rankings(view),
            arms.searchsorted(given),
            outstanding > 0,
            *decisions[:, 4:].T,
        )
        is_drawn, wrong_lot = self._check_lots(made)
        if faults := list(filter(None, [self._check_best(made, ~is_drawn), wrong_lot])):
            first, due, why = min(faults, key=lambda fault: fault.row)
            names = " or ".join(quote(self.names[arms[column]]) for column in due)
            problem = f"it gave {quote(self.names[given[first]])}, but the policy chooses {names}"
            raise Mismatch(int(rounds[first]), problem + why)
        self.confirmed += int((np.isinf(made.scores[0].max(axis=1)) | self._is_checkable).sum())

    def _add(self, arm: int, pulls: int, observations: int, reward: float) -> None:
        was = self.counts[arm]
        counts = self.counts[arm] = was[0] + pulls, was[1] + observations, was[2] + reward
        self._outstanding += pulls - observations
        if pulls:
            self._pulls += pulls
            self._untried += (counts[0] == 0) - (was[0] == 0)
        self._updates += self._rows, arm
        self._updates += counts
        if self._rows >= self._most_rows or len(self._updates) >= 5 * _MOST_UPDATES:
            self.check()

    def _occasion(self, origin: Origin) -> Occasion:
        time_ms, context = origin
        if not (attributes := self.experiment.segment_by):
            return Occasion(time_ms)
        marks = (handover.mark_of(context.get(each, "")) for each in attributes)
        return Occasion(time_ms, np.array([list(map(_number, self._numbers, marks))]))

    def _memory_at(self, occasion: Occasion) -> tuple[Floats, Floats, Floats]:
        """The sums that a decision sees, faded to its time. Of segments, only its context's."""
        memory = self._model.memory
        unit = memory.advance(occasion.time_ms)
        rows = slice(0) if occasion.values is None else rows_of(occasion.values)[0]
        return memory.squares / unit, memory.arms / unit, memory.segments[:, rows] / unit

    def _view(
        self,
        counts: Floats,
        t: int | Ints,
        eligible: Mask,
        memories: Sequence[Sequence[Floats]] = (),
    ) -> View:
        """What decisions saw. The model takes each of them for a bandit of its own."""
        experiment, ledger = self.experiment, Tallies(*np.moveaxis(counts, -1, 0))
        if not self._is_learnt:
            return ledger_view(experiment.measures[0], ledger, t, eligible)
        memory = Memory.empty(experiment, (1, len(self.counts)))
        if memories:
            memory = Memory([], 0.0, *map(np.concatenate, zip(*memories, strict=True)))
        rows = np.arange(1 + len(experiment.segment_by))
        return Model(experiment, ledger, memory).view_in(t, eligible, 0, rows)

    def _rankings(self, view: View) -> Floats:
        return np.array(policies.rankings(self.experiment.policy, view, self.experiment.parameters))

    def _idle_rivals(self, t: Ints, states: Floats, touched: Ints) -> Ints:
        """Those arms that the chunk left alone and that might have been among its near ties.

        Among thousands of arms, few can. No score without chance falls as t grows or rises with
        another arm's mean, which gives each idle arm a floor and a ceiling.
        """
        idle = np.setdiff1d(np.flatnonzero(self.active), touched, assume_unique=True)
        if len(idle) <= MOST_TIES or self.experiment.policy.tosses_coin:
            return idle
        every = np.full(1, True)
        means = self._view(states, 1, every).mean
        beside_the_best = np.vstack([states[idle], states[means.argmax()]])
        floors = self._rankings(self._view(beside_the_best, t.min(), every))[0, :-1]
        ceilings = self._rankings(self._view(states[idle], t.max(), every))[0]
        rivals = idle[ceilings >= np.sort(floors)[-MOST_TIES] - _SCORE_TOLERANCE]
        # Of arms with the same counts, only the earliest can be.
        rivals = rivals[np.lexsort(states[rivals].T)]
        is_late = (states[rivals[MOST_TIES:]] == states[rivals[:-MOST_TIES]]).all(axis=1)
        early = np.append(rivals[:MOST_TIES], rivals[MOST_TIES:][~is_late])
        # The best mean stays in view, because IMED scores every arm against it.
        return np.append(early, idle[means[idle].argmax()])

    def _check_best(self, made: _Decisions, is_due: Mask) -> _Fault | None:
        """The first decision that was due to give the best arm, and did not."""
        scores, given, every = made.scores, made.given, np.arange(len(made.given))
        best, own = scores.max(axis=2), scores[:, every, given]
        is_untried = np.isinf(best[0])
        if self._is_learnt:
            margin = _LEARNT_TOLERANCE * np.maximum(np.abs(np.where(is_untried, 0, best)), 1)
            is_beaten = (own < best - margin).all(axis=0)
            is_beaten = np.where(is_untried, scores[0].argmax(axis=1) != given, is_beaten)
            twins = np.full(scores[0].shape, False)
        else:
            is_beaten = (own < best - _SCORE_TOLERANCE).all(axis=0)
            # Scores within the tolerance may round either way, unless the counts are the very same.
            twins = (made.counts == made.counts[every, given, np.newaxis]).all(axis=2)
            twins &= made.view.eligible & (np.arange(len(made.arms)) < given[:, np.newaxis])
            twins &= (is_untried | (not self.experiment.policy.is_random))[:, np.newaxis]
        for row in np.flatnonzero(is_due & (is_beaten | twins.any(axis=1))).tolist():
            due = list(dict.fromkeys(scores[:, row].argmax(axis=1).tolist()))
            if not is_beaten[row]:
                why = ", which has the same counts and comes first"
                return _Fault(row, [twins[row].argmax()], why)
            if is_untried[row]:
                return _Fault(row, due, ", which is untried")
            if not self._follows_another_leader(made.view, row, given[row]):
                lead = f", whose score is better by {best[0, row] - own[0, row]:.3g}"
                return _Fault(row, due, ", the leader or the challenger" if due[1:] else lead)
        return None

    def _follows_another_leader(self, view: View, row: int, given: int) -> bool:
        """Whether top-two gives this arm under a leader whose mean is the highest but for rounding.

        Its scores jump when the leader changes, so no tolerance on them covers that.
        """
        if not (self.experiment.policy.tosses_coin and self.weighs_origins):
            return False
        parts = (getattr(view, field.name) for field in fields(View))
        view = View(*(part[row : row + 1] if np.ndim(part) else part for part in parts))
        means = np.where(view.eligible, view.mean, -np.inf)[0]
        for leader in np.flatnonzero(means >= means.max() - _MEAN_TOLERANCE):
            led = replace(view, mean=view.mean.copy())
            led.mean[0, leader] = np.nextafter(means.max(), np.inf)
            for (scores,) in self._rankings(led):
                if np.isclose(scores[given], scores.max(), _LEARNT_TOLERANCE, _LEARNT_TOLERANCE):
                    return True
        return False

    def _check_lots(self, made: _Decisions) -> tuple[Mask, _Fault | None]:
        """Which decisions were drawn among near ties, and the first wrong draw or propensity.

        A log of storage format 1 or 2 has the best arm, with certainty, where a lot is due. So such
        a decision passes until the log has shown its first lot.
        """
        if self.experiment.policy.is_random:
            return np.full(len(made.given), False), None
        share, scores = self.experiment.uniform_share, made.scores[0]
        with np.errstate(divide="ignore", invalid="ignore"):
            size = (1 - share) / (made.propensities - made.by_chance)
        is_certain, whole = np.abs(size - 1) < _LOT_TOLERANCE, np.round(size)
        may_draw = made.outstanding & np.isfinite(scores.max(axis=1))
        has_drawn = np.logical_or.accumulate(may_draw & (whole > 1)) | self._has_drawn
        self._has_drawn = bool(has_drawn[-1])
        is_drawn = may_draw & ~is_certain

        least = most = np.ones(len(size), np.int64)
        is_stray = np.full(len(size), False)
        if (is_ranked := is_drawn | may_draw & has_drawn).any():
            tolerance = _LEARNT_TOLERANCE if self._is_learnt else _SCORE_TOLERANCE
            least, most, place = _near_ties(self.experiment, made, tolerance)
            least, most = np.where(is_ranked, least, 1), np.where(is_ranked, most, 1)
            is_stray = is_drawn & (place >= np.fmin(most, np.maximum(whole, least)))
        is_misstated = np.abs(size - whole.clip(least, most)) > _LOT_TOLERANCE
        if not (is_wrong := is_stray | is_misstated).any():
            return is_drawn, None

        first = int(is_wrong.argmax())
        count = int(least[first])
        order = np.lexsort((made.view.n[first], -scores[first]))
        why = ", the near ties" if count > 1 else ", which has no near tie"
        if not is_stray[first]:
            propensity = made.by_chance[first] + (1 - share) / count
            why = f" with a propensity of {propensity:.6g}, not {made.propensities[first]:.6g}"
        return is_drawn, _Fault(first, sorted(order[:count]), why)


def _number(numbers: dict[str, int], mark: str) -> int:
    """A value's number, which it gets when it is first seen, while there are any left."""
    if mark not in numbers and (number := len(numbers) - len(RESERVED) + 1) <= limits.MAX_VALUES:
        numbers[mark] = number
    return numbers.get(mark, OTHER)


def _near_ties(
    experiment: Experiment, made: _Decisions, tolerance: float
) -> tuple[Ints, Ints, Ints]:
    """For each decision, the fewest and the most near ties that it may have had, and how many arms
    were surely ahead of the one that it gave: MOST_TIES if that cannot have been a near tie.

    Scores that differ by less than the tolerance, relative to the best if that is over 1, may have
    been rounded either way.
    """
    view, scores, columns = made.view, made.scores[0], np.arange(len(made.arms))
    best, given = policies.best_of(scores, view), made.given
    bars = policies.bars(
        experiment.policy, view, experiment.parameters, np.broadcast_to(columns, scores.shape)
    )

    def at(values: Floats, column: Ints) -> Floats:
        return np.take_along_axis(values, column[:, np.newaxis], 1)

    # Rounding cannot part two arms with the very same figures, where Redis has them to the bit.
    def same_as(n: Floats, mean: Floats, column: Ints) -> Mask:
        is_same: Mask = (view.n == at(n, column)) & (view.mean == at(mean, column))
        return is_same & view.eligible & (not experiment.weighs_origins)

    top = at(scores, best)
    doubt = tolerance * np.maximum(np.abs(np.nan_to_num(top, posinf=0)), 1)
    may_lead = scores >= top - doubt
    lowest = np.where(may_lead, bars.score, np.inf).min(axis=1, keepdims=True)
    highest = np.where(may_lead, bars.score, -np.inf).max(axis=1, keepdims=True)
    is_bar_known = (same_as(view.n, view.mean, best) | ~may_lead).all(axis=1, keepdims=True)
    is_at_bar = same_as(bars.n, bars.mean, best) & is_bar_known
    surely, maybe = scores > highest + doubt, (scores > lowest - doubt) & ~is_at_bar

    ahead = scores > at(scores, given) + doubt
    ahead |= same_as(view.n, view.mean, given) & (columns < given[:, np.newaxis])
    may_be_near = (maybe | may_lead)[np.arange(len(given)), given]
    least, most = (each.sum(axis=1).clip(1, MOST_TIES) for each in (surely, maybe))
    return least, most, np.where(may_be_near, ahead.sum(axis=1), MOST_TIES)
