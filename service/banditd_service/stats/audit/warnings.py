"""What the owner of an experiment should look at. Each function gives its warnings, or none."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from banditd_service.domain.audit import (
    ArmAudit,
    AuditWarning,
    Bounds,
    Estimate,
    SegmentAudit,
    WarningKind,
)
from banditd_service.domain.checks import describe_duration
from banditd_service.domain.experiment import Experiment, Metric, State
from banditd_service.domain.history import Snapshot
from banditd_service.domain.limits import MAX_VALUES
from banditd_service.domain.rewards import Bounded
from banditd_service.domain.segments import OTHER_NAME
from banditd_service.stats.arrays import Floats, Ints, Mask, sum_by
from banditd_service.stats.audit.contest import Contest
from banditd_service.stats.audit.drift import rates_drift
from banditd_service.stats.audit.evidence import active_arms
from banditd_service.stats.audit.lifts import against_control
from banditd_service.stats.policies import bayes_ucb, ucb1
from banditd_service.stats.wording import amount, count, format_for, margin, named

MAX_ARMS_WARNED = 10  # for each kind

_LATE_SHARE = 0.05
_REAL_SHARE = 0.05  # of the traffic, or half an even share if that is less
_SETTLED_WITHOUT_REWARDS = 1000
_FEWEST_UNKNOWN_UNITS = 20
_UNKNOWN_SHARE = 0.9
_SILENCE_SIGNIFICANCE = 1e-3  # over all arms together
_WILD_LIFT = 10  # where the control has next to none, a difference says more
_LOW_RATE = 0.1
_MIN_OUTCOMES_FOR_ADVICE = 100


def unknown_units(snapshot: Snapshot) -> Iterator[AuditWarning]:
    unknown, reports = snapshot.unit_reports.unknown, sum(snapshot.unit_reports)
    if unknown >= _FEWEST_UNKNOWN_UNITS and unknown > _UNKNOWN_SHARE * reports:
        yield AuditWarning(
            WarningKind.UNKNOWN_UNITS,
            f"{unknown:,} of {reports:,} reports by unit matched no decision and were ignored. "
            "Selections and reports probably use different ids, such as a cookie and an account.",
        )


def no_rewards(snapshot: Snapshot, expired: Ints) -> Iterator[AuditWarning]:
    settled = int(expired.sum())
    if settled >= _SETTLED_WITHOUT_REWARDS and not snapshot.totals.observations.any():
        yield AuditWarning(
            WarningKind.NO_REWARDS,
            f"{settled:,} decisions have settled and no reward has counted. Check that your "
            "application reports them, to this experiment and within its window.",
        )


def guardrails(contest: Contest) -> Iterator[AuditWarning]:
    recent = contest.periods.recent_pulls.sum(axis=0)
    is_running = contest.snapshot.experiment.state is State.RUNNING
    for harm in contest.harms[:MAX_ARMS_WARNED]:
        name, is_early = contest.snapshot.experiment.arms[harm.arm].name, harm.basis is None
        difference, lift = against_control(harm.shown_by, is_early_look=is_early)[harm.arm]
        assert difference
        is_telling = lift and lift.lower * lift.upper > 0 and lift.upper < _WILD_LIFT
        figure = lift if lift and is_telling else difference
        advice = ""
        if is_running and recent[harm.arm]:
            share = amount(100 * recent[harm.arm] / recent.sum(), 2)
            advice = f" It still gets {share}% of the traffic{'' if is_early else ': retire it'}."
        yield AuditWarning(
            WarningKind.GUARDRAIL,
            f"{'On the reports so far, ' * is_early}{named(name)} is clearly worse than the "
            f"control on the guardrail {named(harm.metric.name)}: "
            f"{'higher' if harm.metric.lower_is_better else 'lower'} by "
            f"{margin(figure, is_relative=figure is lift)}. "
            f"It cannot win while that is so.{advice}",
            name,
        )


def reversal(contest: Contest) -> Iterator[AuditWarning]:
    if not (found := contest.reversal):
        return
    arms, gap = contest.snapshot.experiment.arms, found.shortfall
    leader, rival = arms[contest.leader].name, named(arms[found.rival].name)
    show = format_for((gap.lower, gap.estimate, gap.upper))
    mark = f"that of {rival}"
    if not found.is_direct:
        mark = f"what {rival} had before, and nothing shows yet that {rival} fell too"
    yield AuditWarning(
        WarningKind.REVERSAL,
        f"{named(leader)} leads overall, but in the latest {found.decisions:,} decisions its mean "
        f"is {show(gap.estimate)} ({show(gap.lower)} to {show(gap.upper)}) below {mark}. It "
        "cannot win while that is so.",
        leader,
    )


def harmful_arms(
    contest: Contest, arms: Sequence[ArmAudit], segments: Sequence[SegmentAudit]
) -> Iterator[AuditWarning]:
    """Those that cost the most come first. After a reversal, the past says little of today."""
    recent, experiment = contest.periods.recent_pulls.sum(axis=0), contest.snapshot.experiment
    if experiment.state is not State.RUNNING or contest.reversal or not recent.any():
        return
    real = min(_REAL_SHARE, 0.5 / len(experiment.active_arms))
    favourites = {each.favourite for each in segments}
    harms = [
        (arm.difference.estimate * share, share, arm.name)
        for arm, share in zip(arms, recent / recent.sum(), strict=True)
        if arm.difference
        and arm.difference.upper < 0
        and share >= real
        and arm.name not in favourites
    ]
    for _, share, name in sorted(harms)[:MAX_ARMS_WARNED]:
        yield AuditWarning(
            WarningKind.HARMFUL_ARM,
            f"{named(name)} is clearly worse than the control, and still gets "
            f"{amount(100 * share, 2)}% of the traffic. Retire it.",
            name,
        )


def too_many_values(snapshot: Snapshot) -> Iterator[AuditWarning]:
    for attribute in snapshot.crowded:
        yield AuditWarning(
            WarningKind.TOO_MANY_VALUES,
            f"The attribute {named(attribute)} has had over {MAX_VALUES} values, and the later "
            f"ones all count as {named(OTHER_NAME)}. Send a few broad values, not an id or a "
            "number.",
        )


def edited_arms(snapshot: Snapshot) -> Iterator[AuditWarning]:
    """The latest edits first."""
    arms, edits = snapshot.experiment.arms, snapshot.edits
    edited = sorted((arm for arm in edits if not arms[arm].retired), key=lambda a: (-edits[a], a))
    for arm in edited[:MAX_ARMS_WARNED]:
        yield AuditWarning(
            WarningKind.ARM_EDITED,
            f"The payload of {named(arms[arm].name)} changed after round {edits[arm]:,}. Its "
            "comparisons started afresh then, but its totals, which the policy goes by, mix both "
            "variants. Next time add a new arm.",
            arms[arm].name,
        )


def drift(snapshot: Snapshot, apart: Mask) -> Iterator[AuditWarning]:
    """`apart` marks the arms whose settled and bracket intervals do not overlap."""
    experiment = snapshot.experiment
    arm = ""
    if apart.any():
        name = experiment.arms[int(apart.argmax())].name
        arm = name if apart.sum() == 1 else ""
        finding = f"The recent rewards of {named(name)} do not fit its settled ones."
    elif rates_drift(snapshot):
        finding = "Reward rates change over time."
    else:
        return
    yield AuditWarning(
        WarningKind.DRIFT,
        f"{finding} Lift and the winner allow for that, but each arm's own interval, regret and "
        "gain assume steady rates.",
        arm,
    )


def late_rewards(snapshot: Snapshot) -> Iterator[AuditWarning]:
    experiment, late = snapshot.experiment, snapshot.late_rewards
    reports = late + int(snapshot.totals.observations.sum())
    if late <= _LATE_SHARE * reports:
        return
    advice = "Report sooner, or use a longer window."
    if snapshot.has_units and experiment.unit_ttl_ms > experiment.reward_window_ms:
        advice = (
            f"A unit that comes back within {describe_duration(experiment.unit_ttl_ms)} is still "
            "on its first decision: to count what it does then, use a longer window, or a unit_ttl "
            "as short as the window."
        )
    yield AuditWarning(
        WarningKind.LATE_REWARDS,
        f"{late:,} of {count(reports, 'report')} ({late / reports:.1%}) came after the reward "
        f"window of {describe_duration(experiment.reward_window_ms)} and did not count. {advice}",
    )


def late_metrics(snapshot: Snapshot) -> Iterator[AuditWarning]:
    window = describe_duration(snapshot.experiment.reward_window_ms)
    for metric, late, reports in often_late(snapshot):
        yield AuditWarning(
            WarningKind.LATE_REWARDS,
            f"{late:,} of {count(reports, 'report')} of the metric {named(metric.name)} came after "
            f"the reward window of {window} and did not count. Metrics share that window.",
        )


def often_late(snapshot: Snapshot) -> Iterator[tuple[Metric, int, int]]:
    """Each metric with too many late reports: how many, and of how many."""
    in_time = snapshot.extras.observations.sum(axis=1).tolist()
    for metric, late, counted in zip(
        snapshot.experiment.metrics, snapshot.late_metrics, in_time, strict=False
    ):
        if late > _LATE_SHARE * (late + counted):
            yield metric, late, late + int(counted)


def silent_arms(snapshot: Snapshot) -> Iterator[AuditWarning]:
    """Active arms with no report, where even the least reported arm's rate would have given one.

    Rates are taken bucket by bucket, so that an arm whose pulls are all recent is compared with
    pulls that have had as little time to be rewarded.
    """
    cells, arms = snapshot.cells, snapshot.experiment.arms
    tallies, buckets = cells.tallies, len(snapshot.buckets)
    reports = sum_by(cells.arm, tallies.observations, len(arms))
    silent = active_arms(snapshot) & (reports == 0)
    if not silent.any() or not reports.any():
        return
    bucket_pulls = np.maximum(sum_by(cells.bucket, tallies.pulls, buckets), 1)
    rate = (sum_by(cells.bucket, tallies.observations, buckets) / bucket_pulls)[cells.bucket]
    expected = sum_by(cells.arm, tallies.pulls * rate, len(arms))
    reporting = (reports > 0) & (expected > 0)
    least = (reports[reporting] / expected[reporting]).min(initial=1)
    log_miss = np.log(np.maximum(1 - least * rate, 1 / bucket_pulls[cells.bucket]))
    log_chance = sum_by(cells.arm, tallies.pulls * log_miss, len(arms))
    found = np.flatnonzero(silent & (log_chance < math.log(_SILENCE_SIGNIFICANCE / len(arms))))
    others = f" {len(found):,} arms are silent in all." if len(found) > MAX_ARMS_WARNED else ""
    for arm in found[np.argsort(log_chance[found], kind="stable")][:MAX_ARMS_WARNED]:
        name, pulls = arms[arm].name, int(snapshot.totals.pulls[arm])
        yield AuditWarning(
            WarningKind.SILENT_ARM,
            f"{named(name)} has had no report in {count(pulls, 'pull')}, which the other arms' "
            f"report rates make implausible. Check that its page works and reports.{others}",
            name,
        )


def regret_above_bound(regret: Estimate, bounds: Bounds) -> Iterator[AuditWarning]:
    bound = bounds.problem_independent
    if bound is not None and regret.lower > bound:
        yield AuditWarning(
            WarningKind.REGRET_ABOVE_BOUND,
            f"Regret is at least {amount(regret.lower)}, above UCB1's bound of {amount(bound)}. "
            "Look for slow rewards, changing rates or a sigma that is too small.",
        )


def policy_advice(experiment: Experiment, rates: Floats, outcomes: float) -> Iterator[AuditWarning]:
    """`rates` are the active arms' scaled estimates; `outcomes` counts pulls no longer pending."""
    if (
        experiment.policy is ucb1.POLICY
        and isinstance(experiment.rewards, Bounded)
        and experiment.uniform_share < 1
        and outcomes >= _MIN_OUTCOMES_FOR_ADVICE
        and len(rates) > 1
        and rates.max() < _LOW_RATE
    ):
        name, flag = experiment.name, f"--policy {bayes_ucb.POLICY}"
        arguments = f"{flag} -- {name}" if name.startswith("-") else f"{name} {flag}"
        yield AuditWarning(
            WarningKind.POLICY_ADVICE,
            f"Every arm's mean is in the lowest {_LOW_RATE:.0%} of the reward range, where UCB1 "
            "does little better than an even split. Bayes-UCB earns more there, and keeps what has "
            f"been learnt: run `banditd update {arguments}`.",
        )
