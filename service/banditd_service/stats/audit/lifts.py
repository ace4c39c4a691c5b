"""Each arm's difference and lift against the control, on the reward and on each metric."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from banditd_service.domain.audit import ArmAudit, Estimate, MetricAudit
from banditd_service.domain.rewards import Rewards
from banditd_service.pacing import paced
from banditd_service.stats import model
from banditd_service.stats.audit.comparer import Comparer
from banditd_service.stats.audit.comparisons import Comparisons
from banditd_service.stats.audit.evidence import by_arm
from banditd_service.stats.audit.intervals import Intervals


class Margin(NamedTuple):
    difference: Estimate | None = None
    lift: Estimate | None = None


def against_control(comparer: Comparer, *, is_early_look: bool = False) -> list[Margin]:
    """Each arm's margin over the control, cut to what the measure's range allows."""
    experiment = comparer.snapshot.experiment
    comparisons = comparer.early_look if is_early_look else comparer.adaptive
    which = comparisons.is_known & (comparisons.rival == experiment.control_index)
    known = comparisons.only(which)
    difference, lower, upper = known.difference, known.intervals.lower, known.intervals.upper

    # A policy that gives an arm in long runs changes arms after bad luck. Periods that have both
    # arms are then unlucky ones, which shrinks a difference, though hardly a lift. So the end
    # that is further from zero also allows for what all periods as one show.
    if comparer.overall:
        overall = comparer.overall.only(which)
        ends, is_known = overall.intervals, overall.is_known
        lower = np.where(is_known & (difference < 0), np.minimum(lower, ends.lower), lower)
        upper = np.where(is_known & (difference > 0), np.maximum(upper, ends.upper), upper)

    rewards = experiment.measures[comparer.measure].rewards
    return margins_of(known, Intervals(lower, upper), rewards, len(experiment.arms))


def margins_of(known: Comparisons, ends: Intervals, rewards: Rewards, arms: int) -> list[Margin]:
    """Each arm's margin, from comparisons with the control and their differences' intervals."""
    low, high = rewards.support
    figures = [known.difference, ends.lower, ends.upper]
    differences = np.clip(figures, low - high, high - low).T.tolist()
    lifts = np.maximum(known.lifts(), -1 if low >= 0 else -np.inf).T.tolist()
    margins = [Margin()] * arms
    for arm, own, lift in paced(zip(known.arm, differences, lifts, strict=True)):
        margins[arm] = Margin(Estimate(*own), None if math.isnan(lift[1]) else Estimate(*lift))
    return margins


def compared(
    arms: Sequence[ArmAudit], comparers: Sequence[Comparer], *, is_early_look: bool = False
) -> tuple[ArmAudit, ...]:
    """The arms with their margins and metrics filled in. There is a comparer for each measure."""
    margins = against_control(comparers[0], is_early_look=is_early_look)
    by_metric = (_metric(each, is_early_look) for each in comparers[1:])
    return tuple(
        replace(arm, difference=margin.difference, lift=margin.lift, metrics=tuple(metrics))
        if margin.difference or metrics
        else arm
        for arm, margin, *metrics in paced(zip(arms, margins, *by_metric, strict=True))
    )


def _metric(comparer: Comparer, is_early_look: bool) -> Iterator[MetricAudit]:
    snapshot, number = comparer.snapshot, comparer.measure
    measure = snapshot.experiment.measures[number]
    tallies = by_arm(snapshot, snapshot.cells_of(number))
    for mean, observations, clipped, margin in zip(
        model.means(measure, tallies).tolist(),
        tallies.observations.tolist(),
        snapshot.extras.clipped[number].tolist(),
        against_control(comparer, is_early_look=is_early_look),
        strict=True,
    ):
        yield MetricAudit(measure.metric, measure.held(mean), observations, clipped, *margin)
