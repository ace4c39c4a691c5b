"""The audit of a snapshot. Its cost follows arms and buckets, never the number of decisions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from banditd_service.domain.audit import ArmAudit, Audit, AuditOptions, MetricAudit, TimelinePoint
from banditd_service.domain.history import Snapshot, Tallies
from banditd_service.domain.memory import Memory
from banditd_service.stats import model, policies
from banditd_service.stats.arrays import Floats, finite
from banditd_service.stats.audit import evidence, guardrails, regret
from banditd_service.stats.audit.bounds import Theory
from banditd_service.stats.audit.contest import Contest, Margin
from banditd_service.stats.audit.regret import Cost
from banditd_service.stats.audit.segments import breakdown
from banditd_service.stats.audit.signs import warnings_of
from banditd_service.stats.audit.verdict import verdict
from banditd_service.stats.audit.winner import NOBODY
from banditd_service.stats.model import Model, Occasion
from banditd_service.stats.model.plain import scaled

_MAX_POINTS, _MAX_ARMS_IN_TIMELINE = 100, 10


def audit(snapshot: Snapshot, options: AuditOptions) -> Audit:
    """Raises InvalidField if `options.true_means` does not fit the experiment."""
    experiment, rounds = snapshot.experiment, int(snapshot.totals.pulls.sum())
    options.check_against(experiment)
    contest = Contest(snapshot, options.standard_for(experiment))
    means, confidence, buckets = contest.means, contest.standard.confidence, snapshot.buckets

    given = [options.true_means[arm.name] for arm in experiment.arms if options.true_means]
    for_gaps = scaled(experiment.rewards, np.array(given)) if given else means.estimate
    points = min(len(buckets), _MAX_POINTS if options.include_timeline else 1)
    stops = {(point + 1) * len(buckets) // points - 1 for point in range(points)}
    course = list(regret.running_costs(snapshot, means, confidence, for_gaps, stops))
    cost = course[-1][2] if course else Cost()
    covered = evidence.active_arms(snapshot, buckets[-1].stretch if buckets else None)
    theory = Theory(experiment, for_gaps[covered], snapshot)
    notes = theory.note(rounds, true_gaps=bool(given)), regret.coverage(snapshot)
    pull_bounds = np.where(covered, theory.pull_bounds(rounds, for_gaps), np.inf)

    ledger = Tallies(*np.array(snapshot.totals.columns)[:, None])
    memory = snapshot.memory or Memory.empty(experiment, ledger.pulls.shape)
    learnt = Model(experiment, ledger, memory)
    arms = partial(_arms, contest, learnt, for_gaps, pull_bounds)
    result = Audit(
        rounds=rounds,
        winner="",
        winner_basis=None,
        arms=arms(is_early_look=False),
        regret=cost.regret,
        gain=cost.gain,
        true_regret=cost.true_regret.estimate if given else None,
        bounds=replace(theory.at(rounds), note=" ".join(notes).strip()),
        warnings=(),
        timeline=tuple(_timeline(snapshot, course, theory)) if options.include_timeline else (),
        verdict="",
        leader="" if contest.leader == NOBODY else experiment.arms[contest.leader].name,
        confidence=confidence,
        decisions_needed=None,
        segments=tuple(breakdown(snapshot, learnt, confidence)),
        harms=tuple(guardrails.harms(contest)),
    )
    result = _judged(result, contest)
    if not options.include_pending:
        return result
    segments = tuple(breakdown(snapshot, learnt, confidence, is_early_look=True))
    return replace(result, arms=arms(is_early_look=True), segments=segments)


def _judged(figures: Audit, contest: Contest) -> Audit:
    """With its warnings, and the winner or a forecast unless one of them holds that back."""
    result = replace(figures, warnings=warnings_of(figures, contest))
    is_free = not any(each.holds_winner_back for each in result.warnings)
    if is_free and contest.proven == NOBODY:
        result = replace(result, decisions_needed=contest.decisions_needed())
    elif is_free:
        basis = contest.snapshot.experiment.basis
        result = replace(result, winner=result.leader, winner_basis=basis)
    return replace(result, verdict=verdict(result, contest))


def _arms(
    contest: Contest, learnt: Model, for_gaps: Floats, pull_bounds: Floats, *, is_early_look: bool
) -> tuple[ArmAudit, ...]:
    snapshot, active = contest.snapshot, contest.active
    experiment, totals, rewards = snapshot.experiment, snapshot.totals, snapshot.experiment.rewards
    expired = evidence.unrewarded(snapshot, snapshot.settled)
    pending = np.maximum(totals.pulls - totals.observations - expired, 0)

    mean = model.means(experiment.measures[0], totals)
    ends = rewards.offset + rewards.scale * np.array(contest.means[1:])
    lower, upper = np.clip(ends, *rewards.support)
    fair_mean = model.means(experiment.measures[0], evidence.of_arms(snapshot).totals)
    estimate = np.clip(fair_mean, lower, upper)
    view = learnt.view(int(totals.pulls.sum()) + 1, active, Occasion(snapshot.now_ms))
    index = policies.indexes(experiment.policy, view, experiment.parameters, rewards)[0]
    gap = rewards.scale * np.maximum(for_gaps[active].max() - for_gaps, 0)
    margins = contest.margins(0, is_early_look=is_early_look)
    metrics = [_metric(contest, n, is_early_look) for n in range(1, len(experiment.measures))]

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
            pull_bound=finite(pull_bounds[i]),
            retired=arm.retired,
            **margins.get(i, Margin())._asdict(),
            metrics=tuple(map(next, metrics)),
            cancelled=int(snapshot.extras.cancelled[i]),
            clipped=int(snapshot.extras.clipped[0, i]),
        )
        for i, arm in enumerate(experiment.arms)
    )


def _metric(contest: Contest, number: int, is_early_look: bool) -> Iterator[MetricAudit]:
    """For each arm in turn."""
    snapshot, margins = contest.snapshot, contest.margins(number, is_early_look=is_early_look)
    measure = snapshot.experiment.measures[number]
    tallies = evidence.by_arm(snapshot, snapshot.cells_of(number))
    columns = model.means(measure, tallies), tallies.observations, snapshot.extras.clipped[number]
    for arm, (mean, *counts) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
        yield MetricAudit(measure.metric, measure.held(mean), *counts, *margins.get(arm, ()))


def _timeline(
    snapshot: Snapshot, course: Sequence[tuple[int, Floats, Cost]], theory: Theory
) -> Iterator[TimelinePoint]:
    shown = np.sort(np.argsort(-snapshot.totals.pulls, kind="stable")[:_MAX_ARMS_IN_TIMELINE])
    for bucket, pulls, cost in course:
        time_ms, rounds = snapshot.ends_ms[bucket], int(pulls.sum())
        by_name = {snapshot.experiment.arms[arm].name: int(pulls[arm]) for arm in shown}
        yield TimelinePoint(
            time_ms, rounds, by_name, cost.regret, cost.even_split_regret, theory.at(rounds)
        )
