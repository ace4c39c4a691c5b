"""The audit of a snapshot. Its cost follows arms and buckets, never the number of decisions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from banditd_service.domain.audit import (
    ArmAudit,
    Audit,
    AuditOptions,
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
from banditd_service.stats.audit.regret import Cost, Stretch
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

    rewards, buckets = experiment.rewards, len(snapshot.buckets)
    given = [options.true_means[arm.name] for arm in experiment.arms if options.true_means]
    for_gaps = scaled(rewards, np.array(given)) if given else means.estimate
    points = min(buckets, _MAX_POINTS if options.include_timeline else 1)
    stops = {(point + 1) * buckets // points - 1 for point in range(points)}
    course = list(regret.running_costs(snapshot, means, standard.confidence, for_gaps, stops))
    cost = course[-1][2] if course else Cost()
    last_arms = course[-1][0].arms if course else np.flatnonzero(contest.active)
    theory = bounds.theory(experiment, for_gaps[last_arms], snapshot)
    notes = theory.note(rounds, true_gaps=bool(given)), regret.coverage(snapshot)

    learnt = _model_of(snapshot)
    alone = _arms(contest, learnt, for_gaps, theory, last_arms)
    result = Audit(
        rounds=rounds,
        winner="",
        winner_basis=None,
        arms=_compared(alone, contest, is_early_look=False),
        regret=cost.regret,
        gain=cost.gain,
        true_regret=cost.true_regret.estimate if given else None,
        bounds=replace(theory.at(rounds), note=" ".join(notes).strip()),
        warnings=(),
        timeline=tuple(_timeline(snapshot, course, theory)) if options.include_timeline else (),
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


def _timeline(
    snapshot: Snapshot, course: Sequence[tuple[Stretch, Floats, Cost]], theory: bounds.Theory
) -> Iterator[TimelinePoint]:
    shown = np.sort(np.argsort(-snapshot.totals.pulls, kind="stable")[:_MAX_ARMS_IN_TIMELINE])
    for stretch, pulls, cost in course:
        time_ms, rounds = snapshot.ends_ms[stretch.bucket], int(pulls.sum())
        by_name = {snapshot.experiment.arms[arm].name: int(pulls[arm]) for arm in shown}
        yield TimelinePoint(
            time_ms, rounds, by_name, cost.regret, cost.even_split_regret, theory.at(rounds)
        )
