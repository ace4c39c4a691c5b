"""The audit of a snapshot. Its cost follows arms and buckets, never the number of decisions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from banditd_service.domain.audit import (
    ArmAudit,
    Audit,
    AuditOptions,
    Estimate,
    MetricAudit,
    TimelinePoint,
)
from banditd_service.domain.history import Snapshot, Tallies
from banditd_service.domain.memory import Memory
from banditd_service.pacing import paced
from banditd_service.stats import model, policies
from banditd_service.stats.arrays import Floats, Ints, finite
from banditd_service.stats.audit import bounds, evidence, guardrails, regret
from banditd_service.stats.audit.contest import Contest, Margin
from banditd_service.stats.audit.drift import rates_drift
from banditd_service.stats.audit.regret import Costs, stretches
from banditd_service.stats.audit.segments import breakdown
from banditd_service.stats.audit.signs import warnings_of
from banditd_service.stats.audit.verdict import verdict
from banditd_service.stats.audit.winner import NOBODY
from banditd_service.stats.model import Model, Occasion

_MAX_POINTS, _MAX_ARMS_IN_TIMELINE = 100, 10


def audit(snapshot: Snapshot, options: AuditOptions) -> Audit:
    """Raises InvalidField if `options.true_means` does not fit the experiment."""
    experiment, rounds = snapshot.experiment, int(snapshot.totals.pulls.sum())
    options.check_against(experiment)
    standard = options.standard_for(experiment)

    means, first_hour = (
        regret.means_of(snapshot, standard.confidence),
        evidence.first_hour(snapshot),
    )
    # Exclusions change who gets an arm, and so may part its two intervals under steady rates.
    is_apart = bool(means.is_apart.any()) and not snapshot.has_exclusions
    contest = Contest(
        snapshot, standard, means, is_apart or rates_drift(evidence.of_arms(first_hour))
    )

    truth = _scaled_true_means(snapshot, options)
    costing = regret.costs_of(snapshot, means, standard.confidence)
    costs = _add_up_stretches(costing, truth)
    for_gaps = means.estimate if truth is None else truth
    theory = bounds.theory(
        experiment,
        for_gaps[costs.last_arms],
        arms_changed=costs.arms_changed,
        had_uniform=bool(snapshot.cells.uniform.any()),
        had_exclusions=snapshot.has_exclusions,
        was_steered=snapshot.steered_at > 0,
    )
    notes = theory.note(rounds, true_gaps=truth is not None), regret.coverage(snapshot)

    learnt = _model_of(snapshot)
    alone = _arms(contest, learnt, for_gaps, theory, costs.last_arms)
    result = Audit(
        rounds=rounds,
        winner="",
        winner_basis=None,
        arms=_compared(alone, contest, is_early_look=False),
        regret=costs.regret,
        gain=costs.gain,
        true_regret=None if truth is None else costs.true_regret,
        bounds=replace(theory.at(rounds), note=" ".join(notes).strip()),
        warnings=(),
        timeline=tuple(_timeline(snapshot, costing, theory)) if options.include_timeline else (),
        verdict="",
        leader="" if contest.leader == NOBODY else alone[contest.leader].name,
        confidence=standard.confidence,
        decisions_needed=None,
        segments=tuple(breakdown(snapshot, learnt, standard.confidence)),
        harms=tuple(guardrails.harms(contest)),
    )
    result = _judged(result, contest, first_hour)
    if not options.include_pending:
        return result
    segments = tuple(breakdown(snapshot, learnt, standard.confidence, is_early_look=True))
    return replace(result, arms=_compared(alone, contest, is_early_look=True), segments=segments)


def _judged(figures: Audit, contest: Contest, first_hour: Snapshot) -> Audit:
    """With its warnings, and the winner or a forecast unless one of them holds that back."""
    result = replace(figures, warnings=warnings_of(figures, contest, first_hour))
    is_free = not any(each.holds_winner_back for each in result.warnings)
    if is_free and contest.proven == NOBODY:
        result = replace(result, decisions_needed=contest.decisions_needed())
    elif is_free:
        basis = contest.snapshot.experiment.basis
        result = replace(result, winner=result.leader, winner_basis=basis)
    return replace(result, verdict=verdict(result, contest))


def _model_of(snapshot: Snapshot) -> Model:
    experiment, ledger = snapshot.experiment, Tallies(*np.array(snapshot.totals.columns)[:, None])
    return Model(
        experiment, ledger, snapshot.memory or Memory.empty(experiment, ledger.pulls.shape)
    )


def _scaled_true_means(snapshot: Snapshot, options: AuditOptions) -> Floats | None:
    if not options.true_means:
        return None
    rewards = snapshot.experiment.rewards
    means = [options.true_means[arm.name] for arm in snapshot.experiment.arms]
    return (np.array(means, dtype=np.float64) - rewards.offset) / rewards.scale


@dataclass(frozen=True, slots=True)
class _Totals:
    regret: Estimate
    gain: Estimate
    true_regret: float
    last_arms: Ints  # those active at the last decision
    arms_changed: bool  # between one decision and another


def _add_up_stretches(costs: Costs, truth: Floats | None) -> _Totals:
    snapshot, lost, won, truly_lost = costs.snapshot, Estimate(), Estimate(), 0.0
    arms, served = np.flatnonzero(evidence.active_arms(snapshot)), 0
    for stretch in paced(stretches(snapshot)):
        arms, served = stretch.arms, served + 1
        lost += costs.regret(stretch)
        won += costs.gain(stretch)
        if truth is not None:
            truly_lost += costs.true_regret(stretch, truth)
    scale = snapshot.experiment.rewards.scale
    return _Totals(lost * scale, won * scale, truly_lost * scale, arms, served > 1)


def _arms(
    contest: Contest, learnt: Model, for_gaps: Floats, theory: bounds.Theory, theory_arms: Ints
) -> tuple[ArmAudit, ...]:
    snapshot, means, active = contest.snapshot, contest.means, contest.active
    experiment, totals, fair = snapshot.experiment, snapshot.totals, evidence.of_arms(snapshot)
    rewards, rounds = experiment.rewards, int(totals.pulls.sum())
    expired = evidence.unrewarded(snapshot, snapshot.settled)
    pending = np.maximum(totals.pulls - totals.observations - expired, 0)

    mean = model.means(experiment.measures[0], totals)
    ends = rewards.offset + rewards.scale * np.array([means.lower, means.upper])
    lower, upper = np.clip(ends, *rewards.support)
    estimate = np.clip(model.means(experiment.measures[0], fair.totals), lower, upper)
    view = learnt.view(rounds + 1, active, Occasion(snapshot.now_ms))
    index = policies.indexes(experiment.policy, view, experiment.parameters, rewards)[0]
    gap = rewards.scale * np.maximum(for_gaps[active].max() - for_gaps, 0)
    pull_bound = np.full(len(active), np.inf)
    covered = for_gaps[theory_arms]
    pull_bound[theory_arms] = theory.pull_bounds(rounds, covered.max() - covered)

    return tuple(
        ArmAudit(
            name=arm.name,
            pulls=int(totals.pulls[i]),
            observations=int(totals.observations[i]),
            pending=int(pending[i]),
            mean=float(mean[i]),
            estimate=float(estimate[i]),
            lower=float(lower[i]),
            upper=float(upper[i]),
            index=finite(index[i]),
            gap=float(gap[i]),
            pull_bound=finite(pull_bound[i]),
            retired=arm.retired,
            cancelled=int(snapshot.extras.cancelled[i]),
            clipped=int(snapshot.extras.clipped[0, i]),
        )
        for i, arm in enumerate(paced(experiment.arms))
    )


def _compared(
    arms: Sequence[ArmAudit], contest: Contest, *, is_early_look: bool
) -> tuple[ArmAudit, ...]:
    """The arms with their margins and metrics filled in."""
    snapshot = contest.snapshot

    def of_metric(number: int) -> Iterator[MetricAudit]:
        measure, margins = snapshot.experiment.measures[number], all_margins[number]
        tallies = evidence.by_arm(snapshot, snapshot.cells_of(number))
        columns = (
            model.means(measure, tallies),
            tallies.observations,
            snapshot.extras.clipped[number],
        )
        for arm, (mean, *counts) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
            yield MetricAudit(measure.metric, measure.held(mean), *counts, *margins.get(arm, ()))

    measures = range(len(snapshot.experiment.measures))
    all_margins = [contest.margins(n, is_early_look=is_early_look) for n in measures]
    by_arm = enumerate(zip(arms, *map(of_metric, measures[1:]), strict=True))
    return tuple(
        replace(arm, **all_margins[0].get(at, Margin())._asdict(), metrics=tuple(metrics))
        if metrics or at in all_margins[0]
        else arm
        for at, (arm, *metrics) in paced(by_arm)
    )


def _timeline(snapshot: Snapshot, costs: Costs, theory: bounds.Theory) -> Iterator[TimelinePoint]:
    """A point at the end of each bucket, or of evenly spaced ones, judged by today's intervals."""
    buckets, arms = snapshot.buckets, snapshot.experiment.arms
    scale = snapshot.experiment.rewards.scale
    points = min(len(buckets), _MAX_POINTS)
    stops = {(point + 1) * len(buckets) // points - 1 for point in range(points)}
    shown = np.sort(np.argsort(-snapshot.totals.pulls, kind="stable")[:_MAX_ARMS_IN_TIMELINE])

    past_pulls, past_regret, past_even = np.zeros(len(arms)), Estimate(), Estimate()
    both = zip(stretches(snapshot, stops), stretches(costs.snapshot, stops), strict=True)
    for stretch, its_costed in paced(both):
        pulls = past_pulls.copy()
        pulls[stretch.arms] += stretch.pulls
        lost = past_regret + costs.regret(its_costed)
        even = past_even + costs.even_split_regret(its_costed)
        if stretch.bucket in stops:
            rounds = int(pulls.sum())
            yield TimelinePoint(
                time_ms=snapshot.ends_ms[stretch.bucket],
                rounds=rounds,
                pulls={arms[arm].name: int(pulls[arm]) for arm in shown},
                regret=lost * scale,
                even_split_regret=even * scale,
                bounds=theory.at(rounds),
            )
        if stretch.complete:
            past_pulls, past_regret, past_even = pulls, lost, even
