"""What an experiment has learnt. The work grows with arms and buckets, never with decisions.

Each module builds on those before it:

    intervals     each arm's own interval
    evidence      which decisions count, and with what worth
    comparisons   each pair's interval, and the rule for a winner
    periods       the sums that pairs are compared by, from a snapshot
    regret        what learning has cost, and theory's bounds
    stability     the tests for drift and for a reversal
    contest       the leader, the guardrails and the forecast
    warnings      what holds a winner back
    verdict       all that in words
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from banditd_service.domain.audit import (
    ArmAudit,
    Audit,
    AuditOptions,
    MetricAudit,
    SegmentArmAudit,
    SegmentAudit,
    TimelinePoint,
)
from banditd_service.domain.history import Segment, Snapshot, Tallies, ripe_ms, slot_ms
from banditd_service.domain.memory import EVERYONE, segment_row
from banditd_service.stats import model, policies
from banditd_service.stats.arrays import Floats, Mask, finite
from banditd_service.stats.audit import comparisons, evidence, regret
from banditd_service.stats.audit.comparisons import NOBODY, Comparisons, Moments, Standings
from banditd_service.stats.audit.contest import Contest, Contrast, contrasts_of
from banditd_service.stats.audit.regret import Cost, Means, Theory
from banditd_service.stats.audit.verdict import verdict
from banditd_service.stats.audit.warnings import warnings_of
from banditd_service.stats.model import Model, Occasion, scaled

_MAX_POINTS, _MAX_ARMS_IN_TIMELINE = 100, 10


def audit(snapshot: Snapshot, options: AuditOptions) -> Audit:
    """Raises InvalidField if `options.true_means` does not fit the experiment."""
    experiment, rounds = snapshot.experiment, int(snapshot.totals.pulls.sum())
    options.check_against(experiment)
    contest = Contest(snapshot, options.standard_for(experiment))
    means, confidence, buckets = contest.means, contest.standard.confidence, snapshot.buckets

    given = [options.true_means[arm.name] for arm in experiment.arms if options.true_means]
    # The scaled means that gaps and bounds are measured by.
    for_gaps = scaled(experiment.rewards, np.array(given)) if given else means.estimate
    points = min(len(buckets), _MAX_POINTS if options.include_timeline else 1)
    stops = [(point + 1) * len(buckets) // points - 1 for point in range(points)]
    costs = regret.running_costs(snapshot, means, confidence, stops) or [Cost()]
    true_regret = 0.0 if given else None
    if given and buckets:
        truth = Means(for_gaps, for_gaps, for_gaps)
        (exact,) = regret.running_costs(snapshot, truth, confidence, stops[-1:], are_true=True)
        true_regret = exact.regret.estimate
    covered = evidence.active_arms(snapshot, buckets[-1].stretch if buckets else None)
    theory = Theory(experiment, for_gaps[covered], snapshot)
    notes = theory.note(rounds, true_gaps=bool(given)), regret.coverage(snapshot)
    pull_bounds = np.where(covered, theory.pull_bounds(rounds, for_gaps), np.inf)

    ledger = Tallies(*np.array(snapshot.totals)[:, None])
    learnt = Model(experiment, ledger, snapshot.memory)
    arms = partial(_arms, contest, learnt, for_gaps, pull_bounds)
    harms = [(each, contest.active[experiment.arm_index[each.arm]]) for each in contest.harms()]
    result = Audit(
        rounds=rounds,
        arms=arms(is_early_look=False),
        regret=costs[-1].regret,
        gain=costs[-1].gain,
        true_regret=true_regret,
        bounds=replace(theory.at(rounds), note=" ".join(notes).strip()),
        timeline=_timeline(snapshot, stops, costs, theory) if options.include_timeline else (),
        leader="" if contest.leader == NOBODY else experiment.arms[contest.leader].name,
        confidence=confidence,
        segments=tuple(_segments(snapshot, learnt, confidence)),
        harms=tuple(each for each, is_active in harms if is_active),
        past_harms=tuple(each for each, is_active in harms if not is_active),
        unmatched_reports=snapshot.unit_reports.unknown,
    )
    result = _judged(result, contest)
    if not options.include_pending:
        return result
    segments = tuple(_segments(snapshot, learnt, confidence, is_early_look=True))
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
    step, grounds = verdict(result, contest)
    return replace(result, step=step, grounds=grounds, verdict=f"{step.text} {grounds}")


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
    fair_mean = model.means(experiment.measures[0], contest.fair.totals)
    estimate = np.clip(fair_mean, lower, upper)
    view = learnt.view(int(totals.pulls.sum()) + 1, active, Occasion(snapshot.now_ms))
    index = policies.indexes(experiment.policy, view, experiment.parameters, rewards)[0]
    gap = rewards.scale * np.maximum(for_gaps[active].max() - for_gaps, 0)
    contrasts = contest.contrasts(0, is_early_look=is_early_look)
    clipped = evidence.clipped(snapshot, 0)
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
            **contrasts.get(i, Contrast())._asdict(),
            metrics=tuple(map(next, metrics)),
            cancelled=int(snapshot.extras.cancelled[i]),
            clipped=int(clipped[i]),
        )
        for i, arm in enumerate(experiment.arms)
    )


def _metric(contest: Contest, number: int, is_early_look: bool) -> Iterator[MetricAudit]:
    """For each arm in turn."""
    snapshot, contrasts = contest.snapshot, contest.contrasts(number, is_early_look=is_early_look)
    measure = snapshot.experiment.measures[number]
    tallies = evidence.by_arm(snapshot, snapshot.cells_of(number))
    columns = (
        model.means(measure, tallies),
        tallies.observations,
        evidence.clipped(snapshot, number),
    )
    for arm, (mean, *counts) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
        yield MetricAudit(measure.metric, measure.held(mean), *counts, *contrasts.get(arm, ()))


def _timeline(
    snapshot: Snapshot, stops: list[int], costs: list[Cost], theory: Theory
) -> tuple[TimelinePoint, ...]:
    shown = np.sort(np.argsort(-snapshot.totals.pulls, kind="stable")[:_MAX_ARMS_IN_TIMELINE])

    def point(bucket: int, pulls: Floats, cost: Cost) -> TimelinePoint:
        time_ms, rounds = snapshot.ends_ms[bucket], int(pulls.sum())
        by_name = {snapshot.experiment.arms[arm].name: int(pulls[arm]) for arm in shown}
        bounds = theory.at(rounds)
        return TimelinePoint(time_ms, rounds, by_name, cost.regret, cost.even_split_regret, bounds)

    return tuple(map(point, stops, regret.pulls_up_to(stops, snapshot), costs))


def _segments(
    snapshot: Snapshot, learnt: Model, confidence: float, *, is_early_look: bool = False
) -> Iterator[SegmentAudit]:
    """For each value of an attribute, the policy's favourite there and the arms' lifts.

    Every segment shown is another chance of a false lift, so they share the chance of error.
    """
    experiment, active = snapshot.experiment, evidence.active_arms(snapshot)
    error = comparisons.pair_error(confidence, len(experiment.arms))
    error /= max(len(snapshot.segments), 1)
    t, names = int(snapshot.totals.pulls.sum()) + 1, list(experiment.arm_index)
    for segment in snapshot.segments:
        rows = np.array([[EVERYONE, segment_row(segment.attribute, segment.number)]])
        view = learnt.view_in(t, active, snapshot.now_ms, rows)
        is_known = active & (view.n[0] > 0)
        # An active arm that is untried ranks below every mean, and a retired one lower still.
        favourite = np.where(is_known, view.mean[0], active - 2).argmax()
        contrasts = _segment_contrasts(snapshot, segment, error, is_early_look)
        arms = tuple(
            SegmentArmAudit(names[arm], int(segment.pulls[arm]), *contrasts.get(arm, Contrast()))
            for arm in experiment.active_arms
        )
        attribute, pulls = experiment.segment_by[segment.attribute], int(segment.pulls.sum())
        yield SegmentAudit(attribute, segment.value, pulls, names[favourite], arms)


def _segment_contrasts(
    snapshot: Snapshot, segment: Segment, error: float, is_early: bool
) -> dict[int, Contrast]:
    """Within an era, uniform decisions sample all times alike for each arm, so it is one period."""
    experiment, totals = snapshot.experiment, snapshot.totals
    control, rewards = experiment.control_index, experiment.rewards
    pairs = comparisons.pairs_with(control, np.setdiff1d(experiment.active_arms, [control]))[::-1]
    # A slot that ends over `slot_ms` from now is one of format 2's longer ones, and counts at once.
    age_ms = snapshot.now_ms - segment.slot_ends_ms
    ripe = (age_ms >= ripe_ms(experiment)) | (age_ms < -slot_ms(experiment)) | is_early
    made, reported = segment.uniform[..., :2].sum(axis=1).T
    overall = totals.pulls.sum(), totals.observations.sum()
    is_complete = evidence.may_count_early(made, reported, overall)
    counted = ripe | (is_complete & (not evidence.may_grow(snapshot)))

    def compare(is_final: Mask) -> Comparisons:
        pulls, *reports = np.moveaxis(segment.uniform[counted], -1, 0)
        missing = (pulls - reports[0]) * (is_final[counted, None] & (not experiment.ignore_missing))
        by_slot = Moments(*reports).plus(missing, rewards.default)
        by_era = np.zeros((segment.slot_eras.max(initial=0) + 1, 3, len(experiment.arms)))
        np.add.at(by_era, segment.slot_eras[counted], np.stack(by_slot, axis=1))
        sums = comparisons.pair_sums(Moments(*by_era.swapaxes(0, 1)), pairs).sum(axis=1)
        return Comparisons(pairs[0], pairs[1], sums, error, is_randomized=True)

    direct = replace(compare(ripe), if_unreported=compare(counted))
    return contrasts_of(Standings(direct), direct.is_known, direct.difference, rewards)
