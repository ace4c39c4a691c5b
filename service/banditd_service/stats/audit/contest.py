"""How a snapshot's arms stand against the control and on the guardrails, and who leads."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from banditd_service.domain.audit import Estimate, Harm, Standard
from banditd_service.domain.experiment import Metric
from banditd_service.domain.history import Snapshot
from banditd_service.domain.limits import DAY_MS, EARLY_DAYS_MS
from banditd_service.domain.rewards import Rewards
from banditd_service.stats.arrays import Floats, Mask, sum_by
from banditd_service.stats.audit import evidence
from banditd_service.stats.audit.comparisons import (
    MOST_ARMS_FOR_ALL_PAIRS,
    NOBODY,
    Comparisons,
    Standings,
    own_intervals,
    pair_weight,
)
from banditd_service.stats.audit.intervals import Intervals
from banditd_service.stats.audit.periods import Pending, Periods
from banditd_service.stats.audit.regret import means_of
from banditd_service.stats.audit.stability import rates_drift

# Beyond either, a forecast says only that the estimates are about equal.
_LONGEST_FORECAST_MS, _MOST_TIMES_THE_ROUNDS = 180 * DAY_MS, 1000
_STARVED = 0.05  # of the recent traffic, for all arms but the favourite
_ENOUGH_TO_TELL = 1000  # recent decisions

# An arm with fewer pulls than both of these leads only by over so many standard errors.
_FEW_PULLS, _FEW_OF_THE_BUSIEST, _CLEAR_LEAD = 1000, 0.05, 2

_SUSPICIOUS = 1.645  # standard errors, which an arm at the margin exceeds at one look in twenty


class Contrast(NamedTuple):
    """An arm against the control."""

    difference: Estimate | None = None
    lift: Estimate | None = None


def contrasts_of(
    standings: Standings, shown: Mask, estimates: Floats, rewards: Rewards
) -> dict[int, Contrast]:
    """By arm, the contrasts in the pairs that are shown, cut to what the range allows."""
    (low, high), ends = rewards.support, standings.intervals
    figures = np.clip([np.clip(estimates, *ends), *ends], low - high, high - low)
    lifts = np.maximum(standings.lifts(), -1 if low >= 0 else -np.inf).T[shown].tolist()
    rows = zip(standings.direct.arm[shown].tolist(), figures.T[shown].tolist(), lifts, strict=True)
    return {
        arm: Contrast(Estimate(*own), None if math.isnan(lift[1]) else Estimate(*lift))
        for arm, own, lift in rows
    }


class Contest:
    """All that the warnings, the verdict and the figures need to know of the comparisons."""

    def __init__(self, snapshot: Snapshot, standard: Standard) -> None:
        self.snapshot, self.standard = snapshot, standard
        self.active, self.first_hour = evidence.active_arms(snapshot), evidence.first_hour(snapshot)
        self.fair = evidence.of_arms(snapshot)
        self.means, is_apart = means_of(self.fair, standard.confidence)
        # Exclusions change who gets an arm, and so may part its two intervals under steady rates.
        is_apart &= not snapshot.has_exclusions
        self.drifts = is_apart or rates_drift(evidence.of_everybody(self.first_hour))
        # Each list has the reward's, and then each metric's.
        measures = range(len(snapshot.experiment.measures))
        self.periods = [Periods(snapshot, standard, n, drifts=self.drifts) for n in measures]
        self.early_looks = [replace(each, pending=Pending.ALL_AT_DEFAULT) for each in self.periods]
        self.standings = [
            Standings(each.compared, each.as_one(), None if each.measure else self._own())
            for each in self.periods
        ]

    def _own(self) -> Intervals | None:
        """The arms' own intervals, if they may be compared: the arms were drawn at random with the
        same weights throughout, or else rates are steady. They cover only the present era."""
        snapshot = self.snapshot
        if not self._has_comparable_totals:
            return None
        if not self.periods[0].is_randomized or snapshot.era_ends:
            is_tested = self.first_hour is snapshot and not snapshot.personalises  # by `drifts`
            if self.drifts or (not is_tested and rates_drift(snapshot)):
                return None
        seen = evidence.all_decisions(evidence.on_basis(snapshot))
        return own_intervals(seen, self.standard.confidence, snapshot.experiment.rewards)

    @cached_property
    def _has_comparable_totals(self) -> bool:
        """Not if an arm's totals mix two payloads, or exclusions gave the arms other visitors."""
        fair, is_edited = self.fair, self.active[[*self.snapshot.edits]].any()
        return not (is_edited or fair.has_exclusions or evidence.is_boundless(fair))

    def contrasts(self, measure: int, *, is_early_look: bool = False) -> dict[int, Contrast]:
        """By arm, for those that there is evidence on."""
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
        return contrasts_of(standings, shown, estimates, experiment.measures[measure].rewards)

    @cached_property
    def proven(self) -> int:
        """The arm that wins, unless a warning holds it back."""
        return int(self.standings[0].winner(self.active, self.standard.tolerance))

    @cached_property
    def leader(self) -> int:
        """That arm, or else the strongest. One that is barely tried must be clearly ahead."""
        if self.proven != NOBODY or not self.snapshot.buckets:
            return self.proven
        (strongest, lead), pulls = self._strongest(self.active), self.snapshot.totals.pulls
        enough = min(_FEW_PULLS, _FEW_OF_THE_BUSIEST * pulls[self.active].max())
        if strongest == NOBODY or pulls[strongest] >= enough or lead > _CLEAR_LEAD:
            return strongest
        tried = self.active & (pulls >= enough)
        return self._strongest(tried)[0] if tried.sum() > 1 else NOBODY

    def _strongest(self, among: Mask) -> tuple[int, float]:
        """The arm whose weakest comparison is the strongest, and that in standard errors, which is
        −∞ if it has none. Without comparisons, or in a large field, own intervals decide."""
        direct = self.standings[0].direct
        scores = direct.least(np.where(direct.is_known, direct.excess(), np.inf), among)
        scores[~np.isfinite(scores)] = -np.inf
        is_large = self.active.sum() > MOST_ARMS_FOR_ALL_PAIRS and self._has_comparable_totals
        if scores.max() > -np.inf and not is_large:
            return int(scores.argmax()), scores.max()
        (best, *tied) = np.flatnonzero(among & (self.means.lower == self.means.lower[among].max()))
        return NOBODY if tied or not self._has_comparable_totals else int(best), scores[best]

    @cached_property
    def rivals(self) -> Mask:
        """Which pairs are the leader and an active arm. Every measure has the same pairs."""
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
        snapshot = self.snapshot
        own = snapshot.cells.bucket[snapshot.cells.arm == arm]
        own = own[snapshot.first_rounds[own] > snapshot.edits.get(arm, 0)]
        start_ms = snapshot.buckets[own.min()].start_ms if len(own) else snapshot.now_ms
        return start_ms + EARLY_DAYS_MS

    def decisions_needed(self) -> int | None:
        """How many more would make the leader win, if estimates and allocation hold."""
        snapshot, periods = self.snapshot, self.periods[0]
        experiment, recent = snapshot.experiment, periods.recent_pulls
        if self.active.sum() > MOST_ARMS_FOR_ALL_PAIRS or not (self.rivals.any() and recent.any()):
            return None
        direct, tolerance = periods.compared.only(self.rivals), self.standard.tolerance
        is_beaten = self.standings[0].intervals.lower[self.rivals] > -tolerance
        missing = np.where(is_beaten, 0, direct.weight_missing(tolerance))
        # `growth` is the weight W that one more decision adds to each of the leader's pairs.
        if periods.is_randomized:
            weights = np.array([arm.weight for arm in experiment.arms])
            chances = experiment.uniform_share * weights / weights[self.active].sum()
            own, other = chances[direct.arm], chances[direct.rival]
            growth = own * other / (own + other)
        else:
            growth = pair_weight(recent[:, direct.arm], recent[:, direct.rival]).sum(axis=0)
            growth /= recent.sum()
        rounds = int(snapshot.totals.pulls.sum())
        if experiment.ignore_missing:
            reported = snapshot.totals.observations.sum()
            growth *= min(reported / max(rounds - periods.uncounted, 1), 1)
        with np.errstate(all="ignore"):
            needed = np.where(missing == 0, 0, missing / growth).max() - periods.uncounted
        is_near = needed <= _MOST_TIMES_THE_ROUNDS * rounds
        if is_near and (self.time_for(needed) or 0) <= _LONGEST_FORECAST_MS:
            return max(math.ceil(needed), 0)
        return None

    def time_for(self, decisions: float) -> float | None:
        """The milliseconds that they would take at the pace of the last day or, if that is less,
        of the time since the traffic share changed. None if there is no pace."""
        snapshot = self.snapshot
        ramps = (each.time_ms for each in snapshot.changes if "traffic_share" in each.change.note)
        ramped_ms = max(ramps, default=0)
        for bucket, end_ms in zip(snapshot.buckets, snapshot.ends_ms, strict=True):
            if end_ms > snapshot.now_ms - DAY_MS and bucket.start_ms >= ramped_ms:
                made = snapshot.last_round + 1 - bucket.first_round
                return decisions * (snapshot.now_ms - bucket.start_ms) / made
        return None

    def guardrails(self) -> Iterator[tuple[int, Metric]]:
        """Each with the number of its measure."""
        metrics = enumerate(self.snapshot.experiment.metrics, 1)
        return ((number, metric) for number, metric in metrics if metric.guardrail)

    def harms(self) -> Iterator[Harm]:
        """The arms that are clearly worse on a guardrail, by metric and then by arm."""
        experiment = self.snapshot.experiment
        for number, metric in self.guardrails():
            compared = self.periods[number].compared
            is_harm = _is_worse(compared, metric, metric.margin)
            is_harm &= compared.rival == experiment.control_index
            if not is_harm.any():
                continue
            # Selling more brings more refunds, unless the metric is a mean over the buyers.
            is_explained = np.zeros_like(is_harm)
            if metric.lower_is_better and not (metric.per_reward or metric.ignore_missing):
                own, other = self.early_looks[0].compared.means
                # A starved control brings no more evidence to wait for, so one look must decide.
                errors = _SUSPICIOUS if self.starves else None
                with np.errstate(all="ignore"):
                    lift = np.where(own > other, (own - other) / np.abs(other), 0)
                    is_explained = ~_is_worse(compared, metric, lift, errors)
            found = zip(compared.arm[is_harm], is_explained[is_harm], strict=True)
            for arm, by_sales in sorted(found):
                is_pardoned = metric.name in experiment.arms[arm].pardoned
                yield Harm(experiment.arms[arm].name, metric.name, bool(by_sales), is_pardoned)

    def looks_harmful(self, number: int, metric: Metric) -> bool:
        """Whether the leader looks worse than the margin on the reports so far. It is no proof."""
        seen, control = self.early_looks[number].compared, self.snapshot.experiment.control_index
        seen = seen.only((seen.arm == self.leader) & (seen.rival == control))
        return bool(_is_worse(seen, metric, metric.margin, _SUSPICIOUS).any())

    def is_awaited(self, number: int) -> bool:
        """Whether most decisions may still get a report of this measure."""
        snapshot, cells = self.snapshot, self.snapshot.cells_of(number)
        is_done = evidence.nearly_complete(snapshot, number, snapshot.settled)
        decisions = sum_by(cells.bucket, cells.tallies.pulls, len(is_done))
        return bool(decisions[~is_done].sum() >= decisions[is_done].sum())


def _is_worse(
    compared: Comparisons, metric: Metric, share: Floats | float, errors: float | None = None
) -> Mask:
    """Whether an arm is worse than its rival by over this share of the rival's mean.

    That goes by the interval or, for a single look, by so many standard errors.
    """
    side = 1 if metric.lower_is_better else -1
    is_worse = side * compared.excess(side * share) > (errors or compared.boundary)
    if compared.if_unreported:
        return is_worse & _is_worse(compared.if_unreported, metric, share, errors)
    return is_worse
