"""The audit of a snapshot. Its cost follows arms and buckets, never the number of decisions."""

from dataclasses import dataclass, replace

import numpy as np

from banditd_service.domain.audit import ArmAudit, Audit, AuditOptions, Estimate
from banditd_service.domain.experiment import WinnerBasis
from banditd_service.domain.history import Snapshot, Tallies
from banditd_service.domain.memory import Memory
from banditd_service.domain.rewards import SubGaussian
from banditd_service.pacing import paced
from banditd_service.stats import model, policies
from banditd_service.stats.arrays import Floats, Ints, Mask, finite
from banditd_service.stats.audit import bounds, evidence, regret, warnings
from banditd_service.stats.audit.contest import Contest
from banditd_service.stats.audit.costs import Costs, PersonalisedCosts
from banditd_service.stats.audit.intervals import (
    NOBODY,
    Evidence,
    Intervals,
    arm_intervals,
    error_rate,
)
from banditd_service.stats.audit.lifts import compared
from banditd_service.stats.audit.regret import Means
from banditd_service.stats.audit.segments import breakdown
from banditd_service.stats.audit.timeline import timeline
from banditd_service.stats.audit.verdict import verdict
from banditd_service.stats.model import Model, Occasion
from banditd_service.stats.model.plain import scaled


def audit(snapshot: Snapshot, options: AuditOptions) -> Audit:
    """Raises InvalidField if `options.true_means` does not fit the experiment."""
    experiment, totals = snapshot.experiment, snapshot.totals
    options.check_against(experiment)
    standard = options.standard_for(experiment)
    rounds, active = int(totals.pulls.sum()), evidence.active_arms(snapshot)

    fair = evidence.of_arms(snapshot)
    seen = evidence.all_decisions(fair)
    means, apart, is_boundless = _means(fair, seen, standard.confidence)
    estimates, intervals = means.estimate, Intervals(means.lower, means.upper)

    truth = _scaled_true_means(snapshot, options)
    costing = _costing(snapshot, means, standard.confidence)
    costs = _add_up_stretches(costing, truth)
    for_gaps = estimates if truth is None else truth
    theory = bounds.theory(
        experiment,
        for_gaps[costs.last_arms],
        arms_changed=costs.arms_changed,
        had_uniform=bool(snapshot.cells.uniform.any()),
        had_exclusions=snapshot.has_exclusions,
        was_steered=snapshot.steered_at > 0,
    )
    notes = theory.note(rounds, true_gaps=truth is not None), regret.coverage(snapshot)
    promised = replace(theory.at(rounds), note=" ".join(notes).strip())

    # Exclusions change who gets an arm, and so may part its two intervals under steady rates.
    drift = tuple(warnings.drift(fair, apart & (not snapshot.has_exclusions)))
    contest = Contest(snapshot, standard, None if is_boundless else intervals, steady=not drift)
    best, basis = contest.winner
    expired = evidence.expired(snapshot)
    pending = np.maximum(totals.pulls - totals.observations - expired, 0)
    learnt = _model_of(snapshot)
    alone = _arms(snapshot, fair, learnt, means, pending, for_gaps, theory, costs.last_arms)
    segments = tuple(breakdown(snapshot, learnt, standard.confidence))
    arms = compared(alone, contest.comparers)

    result = Audit(
        rounds=rounds,
        winner="" if best == NOBODY else arms[best].name,
        winner_basis=basis,
        arms=arms,
        regret=costs.regret,
        gain=costs.gain,
        true_regret=None if truth is None else costs.true_regret,
        bounds=promised,
        warnings=(
            *warnings.unknown_units(snapshot),
            *warnings.no_rewards(snapshot, expired),
            *warnings.guardrails(contest),
            *warnings.reversal(contest),
            *warnings.harmful_arms(contest, arms, segments),
            *warnings.too_many_values(snapshot),
            *warnings.edited_arms(snapshot),
            *drift,
            *warnings.late_rewards(snapshot),
            *warnings.late_metrics(snapshot),
            *warnings.silent_arms(snapshot),
            *warnings.regret_above_bound(costs.regret, promised),
            *warnings.policy_advice(experiment, estimates[active], sum(seen.pulls - seen.pending)),
        ),
        timeline=timeline(snapshot, costing, theory) if options.include_timeline else (),
        verdict="",
        leader="" if contest.leader == NOBODY else arms[contest.leader].name,
        confidence=standard.confidence,
        decisions_needed=None if basis else contest.decisions_needed(WinnerBasis.ADAPTIVE),
        segments=segments,
    )
    if options.include_pending:
        arms = compared(alone, contest.comparers, is_early_look=True)
        segments = tuple(breakdown(snapshot, learnt, standard.confidence, is_early_look=True))
    return replace(result, arms=arms, segments=segments, verdict=verdict(result, contest))


def _means(snapshot: Snapshot, seen: Evidence, confidence: float) -> tuple[Means, Mask, bool]:
    """The means; which arms' two intervals do not meet; whether no arm can have an interval."""
    measure, arms = snapshot.experiment.measures[0], len(snapshot.experiment.arms)
    ends, apart = arm_intervals(seen, error_rate(confidence, arms), measure.rewards)
    # With sigma, a default in place of a reward is not sub-Gaussian noise around the mean.
    has_defaults = not measure.ignore_missing and bool(evidence.expired(snapshot).any())
    if is_boundless := has_defaults and isinstance(measure.rewards, SubGaussian):
        ends, apart = Intervals(np.full(arms, -np.inf), np.full(arms, np.inf)), np.zeros_like(apart)
    as_seen = scaled(measure.rewards, model.means(measure, snapshot.totals))
    estimates = np.clip(as_seen, ends.lower, ends.upper)
    return Means(estimates, ends.lower, ends.upper), apart, is_boundless


def _costing(snapshot: Snapshot, means: Means, confidence: float) -> Costs:
    if not snapshot.is_costed.all():
        snapshot = evidence.costed(snapshot)
        fair = evidence.of_arms(snapshot)
        means, *_ = _means(fair, evidence.all_decisions(fair), confidence)
    if not snapshot.personalises:
        return Costs(snapshot, means)
    return PersonalisedCosts(snapshot, means, error_rate(confidence, len(means.estimate)))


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
    for stretch in paced(evidence.stretches(snapshot)):
        arms, served = stretch.arms, served + 1
        lost += costs.regret(stretch)
        won += costs.gain(stretch)
        if truth is not None:
            truly_lost += costs.true_regret(stretch, truth)
    scale = snapshot.experiment.rewards.scale
    return _Totals(lost * scale, won * scale, truly_lost * scale, arms, served > 1)


def _arms(
    snapshot: Snapshot,
    fair: Snapshot,
    learnt: Model,
    means: Means,
    pending: Ints,
    for_gaps: Floats,
    theory: bounds.Theory,
    theory_arms: Ints,
) -> tuple[ArmAudit, ...]:
    experiment, totals = snapshot.experiment, snapshot.totals
    rewards, rounds = experiment.rewards, int(totals.pulls.sum())
    active = evidence.active_arms(snapshot)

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
