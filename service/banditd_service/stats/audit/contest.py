"""How a snapshot's arms stand: against the control, who leads, and how much more it would take."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from banditd_service.domain.audit import Estimate, Standard
from banditd_service.domain.history import Snapshot
from banditd_service.domain.limits import DAY_MS, EARLY_DAYS_MS
from banditd_service.domain.rewards import Rewards
from banditd_service.stats.arrays import Floats, Mask
from banditd_service.stats.audit import evidence
from banditd_service.stats.audit.comparisons import MOST_ARMS_FOR_ALL_PAIRS, pair_weight
from banditd_service.stats.audit.drift import rates_drift
from banditd_service.stats.audit.intervals import Intervals
from banditd_service.stats.audit.periods import Pending, Periods
from banditd_service.stats.audit.regret import means_of
from banditd_service.stats.audit.winner import NOBODY, Standings, own_intervals

# Beyond either, a forecast says only that the estimates are about equal.
_LONGEST_FORECAST_MS, _MOST_TIMES_THE_ROUNDS = 180 * DAY_MS, 1000
_STARVED = 0.05  # of the recent traffic, for all arms but the favourite
_ENOUGH_TO_TELL = 1000  # recent decisions


class Margin(NamedTuple):
    difference: Estimate | None = None
    lift: Estimate | None = None


def margins_of(
    standings: Standings, shown: Mask, estimates: Floats, rewards: Rewards
) -> dict[int, Margin]:
    """By arm, the margins in the pairs that are shown, cut to what the range allows."""
    (low, high), ends = rewards.support, standings.intervals
    differences = (
        np.clip([np.clip(estimates, *ends), *ends], low - high, high - low).T[shown].tolist()
    )
    lifts = np.maximum(standings.lifts(), -1 if low >= 0 else -np.inf).T[shown].tolist()
    rows = zip(standings.direct.arm[shown].tolist(), differences, lifts, strict=True)
    return {
        arm: Margin(Estimate(*own), None if math.isnan(lift[1]) else Estimate(*lift))
        for arm, own, lift in rows
    }


class Contest:
    def __init__(self, snapshot: Snapshot, standard: Standard) -> None:
        self.snapshot, self.standard = snapshot, standard
        self.active, self.first_hour = evidence.active_arms(snapshot), evidence.first_hour(snapshot)
        self.means, is_apart = means_of(snapshot, standard.confidence)
        # Exclusions change who gets an arm, and so may part its two intervals under steady rates.
        is_apart &= not snapshot.has_exclusions
        self.drifts = is_apart or rates_drift(evidence.of_arms(self.first_hour))
        # Each list has the reward's, and then each metric's.
        measures = range(len(snapshot.experiment.measures))
        self.periods = [Periods(snapshot, standard, n, drifts=self.drifts) for n in measures]
        self.early_looks = [replace(each, pending=Pending.ALL_AT_DEFAULT) for each in self.periods]
        self.standings = [
            Standings(each.compared, each.as_one(), None if each.measure else self._own())
            for each in self.periods
        ]

    def _own(self) -> Intervals | None:
        """The arms' own intervals, if time has treated all arms alike."""
        snapshot, is_level = self.snapshot, self.periods[0].is_randomized
        is_level = is_level or not (self.drifts or rates_drift(snapshot))
        if not (is_level and self._has_comparable_totals):
            return None
        seen = evidence.all_decisions(evidence.on_basis(snapshot))
        return own_intervals(seen, self.standard.confidence, snapshot.experiment.rewards)

    @cached_property
    def _has_comparable_totals(self) -> bool:
        """Not if an arm's totals mix two payloads, or exclusions gave the arms other visitors."""
        fair, is_edited = evidence.of_arms(self.snapshot), self.active[[*self.snapshot.edits]].any()
        return not (is_edited or fair.has_exclusions or evidence.is_boundless(fair))

    def margins(self, measure: int, *, is_early_look: bool = False) -> dict[int, Margin]:
        """Each arm's over the control, once there is evidence."""
        experiment, tolerance = self.snapshot.experiment, self.standard.tolerance
        standings = self.standings[measure]
        if is_early_look:
            standings = Standings(self.early_looks[measure].compared)
        direct, ends = standings.direct, standings.intervals
        is_telling = direct.is_known | (ends.lower > -tolerance) | (ends.upper < tolerance)
        shown = is_telling & np.isfinite(ends.upper - ends.lower)
        shown &= direct.rival == experiment.control_index
        apart = self.means.estimate[direct.arm] - self.means.estimate[direct.rival]
        estimates = np.where(direct.is_known, direct.difference, experiment.rewards.scale * apart)
        return margins_of(standings, shown, estimates, experiment.measures[measure].rewards)

    @cached_property
    def proven(self) -> int:
        """The arm that wins, unless a warning holds it back."""
        return int(self.standings[0].winner(self.active, self.standard.tolerance))

    @cached_property
    def leader(self) -> int:
        """That arm, or else the one whose weakest comparison is the strongest."""
        if self.proven != NOBODY or not self.snapshot.buckets:
            return self.proven
        direct = self.standings[0].direct
        scores = direct.least(np.where(direct.is_known, direct.excess(), np.inf), self.active)
        is_compared = np.isfinite(scores)
        is_large = self.active.sum() > MOST_ARMS_FOR_ALL_PAIRS and self._has_comparable_totals
        if is_compared.any() and not is_large:
            return int(np.where(is_compared, scores, -np.inf).argmax())
        lower = np.where(self.active, self.means.lower, -np.inf)
        (best, *tied) = np.flatnonzero(self.active & (lower == lower.max()))
        return NOBODY if tied or not self._has_comparable_totals else int(best)

    @cached_property
    def rivals(self) -> Mask:
        """Which comparisons, of any measure, are of the leader against an active arm."""
        direct = self.standings[0].direct
        rivals: Mask = (direct.arm == self.leader) & self.active[direct.rival]
        return rivals

    @cached_property
    def starves(self) -> bool:
        """Whether the policy, with no uniform share beside it, now gives hardly any arm but one."""
        recent = self.periods[0].recent_pulls.sum(axis=0)
        others = recent.sum() - recent.max(initial=0)
        is_lopsided = recent.sum() >= _ENOUGH_TO_TELL and others < _STARVED * recent.sum()
        return bool(is_lopsided) and not self.snapshot.experiment.uniform_share

    def young_until_ms(self, arm: int) -> int:
        """When the arm, with its present payload, will have been given for two weeks."""
        snapshot, cells = self.snapshot, self.snapshot.cells
        own = (snapshot.buckets[place] for place in np.unique(cells.bucket[cells.arm == arm]))
        starts = (each.start_ms for each in own if each.first_round > snapshot.edits.get(arm, 0))
        return next(starts, snapshot.now_ms) + EARLY_DAYS_MS

    def decisions_needed(self) -> int | None:
        """How many more would make the leader win, if estimates and allocation hold."""
        snapshot, periods = self.snapshot, self.periods[0]
        experiment, recent = snapshot.experiment, periods.recent_pulls
        if self.active.sum() > MOST_ARMS_FOR_ALL_PAIRS or not (self.rivals.any() and recent.any()):
            return None
        direct, tolerance = periods.compared.only(self.rivals), self.standard.tolerance
        is_beaten = self.standings[0].intervals.lower[self.rivals] > -tolerance
        missing = np.where(is_beaten, 0, direct.weight_missing(tolerance))
        if periods.is_randomized:
            growth = np.array(experiment.uniform_share / self.active.sum() / 2)
        else:
            growth = pair_weight(recent[:, direct.arm], recent[:, direct.rival]).sum(axis=0)
            growth /= recent.sum()
        rounds = int(snapshot.totals.pulls.sum())
        if experiment.ignore_missing:
            growth *= min(
                snapshot.totals.observations.sum() / max(rounds - periods.uncounted, 1), 1
            )
        with np.errstate(all="ignore"):
            needed = np.where(missing == 0, 0, missing / growth).max() - periods.uncounted
        is_near = needed <= _MOST_TIMES_THE_ROUNDS * rounds
        if is_near and (self.time_for(needed) or 0) <= _LONGEST_FORECAST_MS:
            return max(math.ceil(needed), 0)
        return None

    def time_for(self, decisions: float) -> float | None:
        """The milliseconds that they would take at the last day's pace, if it had any."""
        snapshot = self.snapshot
        for bucket, end_ms in zip(snapshot.buckets, snapshot.ends_ms, strict=True):
            if end_ms > snapshot.now_ms - DAY_MS:
                made = snapshot.last_round + 1 - bucket.first_round
                return decisions * (snapshot.now_ms - bucket.start_ms) / made
        return None
