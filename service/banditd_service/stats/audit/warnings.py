"""The warnings: one table of what each says and whether it holds a winner back, and when it arises.

The verdict, `auto_conclude`, the dashboard and the webhook all go by that table.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from banditd_service.domain.audit import Action, Audit, AuditWarning, Step, WarningKind
from banditd_service.domain.changes import ChangeKind
from banditd_service.domain.checks import describe_duration
from banditd_service.domain.experiment import State
from banditd_service.domain.history import Cells, Snapshot, Tallies
from banditd_service.domain.limits import DAY_MS, MAX_VALUES
from banditd_service.domain.memory import OTHER_NAME
from banditd_service.domain.rewards import Bounded
from banditd_service.stats.arrays import sum_by
from banditd_service.stats.audit import evidence
from banditd_service.stats.audit.comparisons import NOBODY, clear_among
from banditd_service.stats.audit.contest import Contest
from banditd_service.stats.audit.stability import find_reversal
from banditd_service.stats.policies import bayes_ucb, ucb1
from banditd_service.stats.wording import amount, count, magnitude, moment, named, rough_share

HOLDS, INFORMS = True, False

MAX_ARMS_WARNED = 10  # for each kind

_LATE_SHARE = 0.05  # of the reports
_REAL_SHARE = 0.05  # of the traffic, or half an even share if that is less
_RIPE_WITHOUT_REWARDS = 1000
FEWEST_UNKNOWN_UNITS = 20
_UNKNOWN_SHARE = 0.9
_SILENCE_SIGNIFICANCE = 1e-3  # over all arms together
_UNEVEN_SHARE = 0.01  # of the decisions, between two arms' cancels
_CATCHING_UP = 2  # standard errors
_WILD_LIFT = 10  # where the control has next to none, a difference says more
_LOW_RATE = 0.1  # of the range
_MIN_OUTCOMES_FOR_ADVICE = 100

Found = Iterator[AuditWarning]  # each test below gives its warnings, or none


class Template(NamedTuple):
    kind: WarningKind
    holds_winner_back: bool
    happened: str
    step: str  # which must make sense alone, since it may open the verdict
    action: Action | None = None  # that takes the step

    def raised(self, arm: str = "", holds: bool | None = None, **words: object) -> AuditWarning:
        holds = self.holds_winner_back if holds is None else holds
        happened, advice = (text.format(arm=named(arm), **words) for text in self[2:4])
        step = Step(advice, self.action, arm)
        return AuditWarning(self.kind, arm, holds, happened, step, f"{happened} {advice}")


UNKNOWN_UNITS = Template(
    WarningKind.UNKNOWN_UNITS,
    INFORMS,
    "{unknown:,} of {reports:,} reports by unit matched no decision and were ignored.",
    "Check that selections and reports use the same ids for units, or link the two at login.",
)
MISSING_IDS = Template(
    WarningKind.MISSING_IDS,
    INFORMS,
    "Not enrolled: {selections} with a unit that means no id, such as 'undefined' or 'null'.",
    "Give each visitor an id of their own, such as a cookie, before you select.",
)
NO_REWARDS = Template(
    WarningKind.NO_REWARDS,
    HOLDS,
    "{decisions:,} decisions have had time to earn a reward, and none has counted.",
    "Check that your application reports its rewards, to this experiment and within its window.",
)
NO_EVENTS = NO_REWARDS._replace(
    step="Check that your application tracks the event {event}, by that very name, for the ids "
    "that it selects with or for ids linked to those."
)
SILENT_ARM = Template(
    WarningKind.SILENT_ARM,
    HOLDS,
    "{arm} has had no report in {pulls}, which the other arms' rates make implausible{more}.",
    "Check that {arm} works and reports its rewards, or retire it.",
)
UNEVEN_CANCELS = Template(
    WarningKind.UNEVEN_CANCELS,
    HOLDS,
    "{arm} has had {own} of its decisions cancelled and {other} {its}, so those that are left "
    "may not be alike.",
    "Check why the decisions for {arm} are cancelled more often.",
)
LOCKSTEP = Template(
    WarningKind.LOCKSTEP,
    HOLDS,
    "The experiment {twin} has given out its arms in the same order, so either one's effect would "
    "be credited to both.",
    "Set the uniform share to 1, so that the arms are drawn at random.",
)
REVERSAL = Template(
    WarningKind.REVERSAL,
    HOLDS,
    "The rewards of {arm} {moved} around {time} and those of {other} did not follow, so the lead "
    "may not be real.",
    "Check what changed for {arm} around {time}, such as its tracking.",
)
FALLEN_ALONE = Template(
    WarningKind.REVERSAL,
    HOLDS,
    "The rewards of {arm} fell around {time} to below what {other} had before, and nothing shows "
    "yet that {other} fell too.",
    "Check what changed for {arm} around {time}, and use a uniform share to try the other arms.",
)
HARM = Template(
    WarningKind.GUARDRAIL,
    HOLDS,  # if it is the leader's
    "{arm} is clearly worse than the control on the guardrail {metric}: {margin}.",
    "Retire {arm}, or widen the margin of {metric} if you accept the harm.",
    Action.RETIRE,
)
HARM_WITH_SALES = HARM._replace(
    step="Judge {metric} for each buyer, by a guardrail with per_reward in its place: the reward "
    "of {arm} is up by as much.",
    action=None,
)
LOOKS_HARMFUL = Template(
    WarningKind.GUARDRAIL,
    HOLDS,
    "On the reports so far, {arm} looks worse than the control on the guardrail {metric}.",
    "Keep it running until the guardrail {metric} can be judged.",
)
AWAITED = Template(
    WarningKind.GUARDRAIL,
    HOLDS,
    "Reports of the guardrail {metric} may still come for most decisions.",
    "Keep it running until {time} at the latest, to give {metric} time to show.",
)
CATCHING_UP = Template(
    WarningKind.CATCHING_UP,
    HOLDS,
    "{arm} earns more than {other} after a decision's first hour, and may yet catch up.",
    "Keep it running until {time} at the latest, to give the late rewards of {arm} time to come.",
)
RETIRED = Template(
    WarningKind.GUARDRAIL,
    INFORMS,
    "The service retired {arm} at {time}, since it harmed the guardrail {metric}.",
    "If that was wrong, add {arm} again.",
)
HARMFUL_ARM = Template(
    WarningKind.HARMFUL_ARM,
    INFORMS,
    "{arm} is clearly worse than the control, and still gets {share} of the traffic.",
    "Retire {arm}.",
    Action.RETIRE,
)
HARM_FOR_ALL = Template(
    WarningKind.HARMFUL_ARM,
    INFORMS,
    "The conclusion gives everyone {arm}, which is clearly worse than the control{on}.",
    "Reopen the experiment, to undo its conclusion on {arm}.",
    Action.REOPEN,
)
TOO_MANY_VALUES = Template(
    WarningKind.TOO_MANY_VALUES,
    INFORMS,
    "The attribute {attribute} has had over {most} values, and the later ones all count as {rest}.",
    "Send a few broad values, not an id or a number.",
)
ARM_EDITED = Template(
    WarningKind.ARM_EDITED,
    INFORMS,
    "The payload of {arm} changed after round {round:,}. Its comparisons started afresh then, but "
    "its totals, which the policy goes by, mix both variants.",
    "Next time add a new arm.",
)
DRIFT = Template(
    WarningKind.DRIFT,
    INFORMS,
    "Reward rates change over time.",
    "Go by the lift: each arm's own interval, regret and gain assume steady rates.",
)
LATE_REWARDS = Template(
    WarningKind.LATE_REWARDS,
    INFORMS,  # unless it is about a guardrail
    "{late:,} of {reports} of {what} came after the window of {window} and did not count.",
    "Report {what} sooner, or use a longer window in a new experiment.",
)
REGRET_ABOVE_BOUND = Template(
    WarningKind.REGRET_ABOVE_BOUND,
    INFORMS,
    "Regret is at least {regret}, above UCB1's bound of {bound}.",
    "Look for slow rewards, changing rates or a sigma that is too small.",
)
POLICY_ADVICE = Template(
    WarningKind.POLICY_ADVICE,
    INFORMS,
    "Every arm's mean is in the lowest {low:.0%} of the reward range, where UCB1 does little "
    "better than an even split.",
    "Bayes-UCB earns more there, and keeps what has been learnt: run `banditd update {arguments}`.",
)


def warnings_of(audit: Audit, contest: Contest) -> tuple[AuditWarning, ...]:
    """The most urgent first: faults in the data, then harm, then waits, and then the rest."""
    snapshot = contest.snapshot
    reversal = tuple(_reversal(contest))
    return (
        *_missing_rewards(snapshot),
        *_silent_arms(snapshot),
        *_uneven_cancels(contest),
        *([LOCKSTEP.raised(twin=named(snapshot.twin))] if snapshot.twin else ()),
        *reversal,
        *_harm_for_all(audit, contest, is_in_doubt=bool(reversal)),
        *_harms(audit, contest),
        *_late_reports(snapshot),
        *(_waits(audit, contest) if contest.proven != NOBODY else ()),
        *_retirements(snapshot),
        *(() if reversal else _harmful_arms(audit, contest)),  # which a reversal puts in doubt
        *_mixed_counts(snapshot),
        *([DRIFT.raised()] if contest.drifts else ()),
        *_costs(audit, contest),
    )


def _missing_rewards(snapshot: Snapshot) -> Found:
    (known, unknown), event = snapshot.unit_reports, snapshot.experiment.reward_event
    # A report may come long after its selection, so the lowest share is the only safe one.
    unexplained = unknown - (1 - snapshot.lowest_traffic_share) * (known + unknown)
    if unexplained >= FEWEST_UNKNOWN_UNITS and unexplained > _UNKNOWN_SHARE * (known + unexplained):
        yield UNKNOWN_UNITS.raised(unknown=unknown, reports=known + unknown)
    ripe = int(evidence.unrewarded(snapshot, snapshot.ripe).sum())
    if ripe >= _RIPE_WITHOUT_REWARDS and not snapshot.totals.observations.any():
        yield (NO_EVENTS if event else NO_REWARDS).raised(decisions=ripe, event=named(event))
    if snapshot.missing_ids:
        yield MISSING_IDS.raised(selections=count(snapshot.missing_ids, "selection"))


def _silent_arms(snapshot: Snapshot) -> Found:
    """Active arms with no report, where even the least reported arm's rate would have given one.

    Rates are taken bucket by bucket, so that an arm whose pulls are all recent is compared with
    pulls that have had as little time to be rewarded.
    """
    cells, arms = snapshot.cells, snapshot.experiment.arms
    tallies, buckets = cells.tallies, len(snapshot.buckets)
    reports = sum_by(cells.arm, tallies.observations, len(arms))
    silent = evidence.active_arms(snapshot) & (reports == 0)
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
    more = f" ({len(found):,} arms are silent)" if len(found) > MAX_ARMS_WARNED else ""
    for arm in found[np.argsort(log_chance[found], kind="stable")][:MAX_ARMS_WARNED]:
        pulls = count(int(snapshot.totals.pulls[arm]), "pull")
        yield SILENT_ARM.raised(arms[arm].name, pulls=pulls, more=more)


def _uneven_cancels(contest: Contest) -> Found:
    """It compares a measure that is 1 for a cancelled decision, and 0 for one that was kept."""
    kept, gone = contest.snapshot.cells, contest.snapshot.cancelled_cells
    if not gone:
        return
    rows = {
        name: np.append(getattr(kept, name), getattr(gone, name))
        for name in ("bucket", "arm", "uniform", "group")
    }
    made = np.append(kept.tallies.pulls, gone.tallies.pulls)
    ones = np.append(np.zeros(len(kept.arm)), gone.tallies.pulls)
    cells = Cells(**rows, tallies=Tallies(made, made, ones), squares=ones)
    shares = replace(contest.early_looks[0], other=cells).compared
    shares = shares.only(contest.active[shares.arm] & contest.active[shares.rival])
    scores = shares.excess() * (shares.difference > _UNEVEN_SHARE)
    if scores.max(initial=0) > clear_among(max(len(scores) // 2, 1)):
        arms, at = contest.snapshot.experiment.arms, scores.argmax()
        own, its = map(rough_share, shares.means[:, at])
        other = named(arms[shares.rival[at]].name)
        yield UNEVEN_CANCELS.raised(arms[shares.arm[at]].name, own=own, other=other, its=its)


def _reversal(contest: Contest) -> Found:
    periods, is_winner = contest.periods[0], contest.proven != NOBODY
    if found := find_reversal(periods, contest.first_hour, contest.leader, is_winner=is_winner):
        snapshot, arms = contest.snapshot, contest.snapshot.experiment.arms
        yield (REVERSAL if found.is_direct else FALLEN_ALONE).raised(
            arms[found.moved].name,
            other=named(arms[found.other].name),
            moved="fell" if found.has_fallen else "rose",
            time=moment(int(snapshot.period_spans_ms[0, found.period])),
        )


def _harm_for_all(audit: Audit, contest: Contest, *, is_in_doubt: bool) -> Found:
    """The experiment was concluded on an arm that harms a guardrail, or else the reward."""
    experiment = contest.snapshot.experiment
    if not experiment.winner:  # which a pause keeps
        return
    arm = audit.arms[experiment.arm_index[experiment.winner]]
    harmed = [
        each.metric for each in audit.harms if each.arm == arm.name and each.calls_for_retiring
    ]
    if harmed:
        yield HARM_FOR_ALL.raised(arm.name, on=f" on the guardrail {named(harmed[0])}")
    elif arm.difference and arm.difference.upper < -contest.standard.tolerance and not is_in_doubt:
        yield HARM_FOR_ALL.raised(arm.name, on="")


def _harms(audit: Audit, contest: Contest) -> Found:
    experiment = contest.snapshot.experiment
    for harm in sorted(audit.harms, key=lambda each: each.arm != audit.leader)[:MAX_ARMS_WARNED]:
        number = experiment.find_measure(harm.metric) - 1
        result = audit.arms[experiment.arm_index[harm.arm]].metrics[number]
        is_telling = result.lift and result.lift.upper < _WILD_LIFT
        figure = result.lift if is_telling else result.difference
        assert figure
        size = magnitude(figure, is_relative=bool(is_telling))
        if not is_telling and contest.snapshot.is_binary(number + 1):
            size = f"{magnitude(figure * 100, is_relative=False)} percentage points"
        side = "higher" if experiment.metrics[number].lower_is_better else "lower"
        row = HARM_WITH_SALES if harm.may_be_sales else HARM
        is_leader, metric = harm.arm == audit.leader, named(harm.metric)
        yield row.raised(harm.arm, is_leader, metric=metric, margin=f"{side} by {size}")


def _late_reports(snapshot: Snapshot) -> Found:
    experiment, in_time = snapshot.experiment, snapshot.extras.observations.sum(axis=1)
    of_reward = None, snapshot.late_rewards, snapshot.totals.observations.sum()
    of_metrics = zip(experiment.metrics, snapshot.late_metrics, in_time, strict=False)
    for metric, late, counted in of_reward, *of_metrics:
        if late > _LATE_SHARE * (late + counted):
            yield LATE_REWARDS.raised(
                holds=bool(metric and metric.guardrail),
                late=late,
                reports=count(late + int(counted), "report"),
                what=f"the metric {named(metric.name)}" if metric else "the reward",
                window=describe_duration(experiment.reward_window_ms),
            )


def _waits(audit: Audit, contest: Contest) -> Found:
    """Reasons to wait with an arm that would win: its guardrails, and rivals' late rewards."""
    snapshot, experiment = contest.snapshot, contest.snapshot.experiment
    until_ms = contest.young_until_ms(contest.leader)
    if audit.leader not in (experiment.control, *(harm.arm for harm in audit.harms)):
        for number, metric in contest.guardrails():
            if contest.looks_harmful(number, metric):
                yield LOOKS_HARMFUL.raised(audit.leader, metric=named(metric.name))
            elif snapshot.now_ms < until_ms and contest.is_awaited(number):
                yield AWAITED.raised(metric=named(metric.name), time=moment(until_ms))

    if not snapshot.late_cells or not (contest.periods[0].counted & ~snapshot.settled).any():
        return
    late = replace(contest.early_looks[0], other=snapshot.late_cells).compared.only(contest.rivals)
    gains = -late.excess()
    for at in np.argsort(-gains)[: min((gains > _CATCHING_UP).sum(), MAX_ARMS_WARNED)]:
        latest_ms = max(until_ms, contest.young_until_ms(late.rival[at]))
        if snapshot.now_ms < latest_ms:
            name, time = experiment.arms[late.rival[at]].name, moment(latest_ms)
            yield CATCHING_UP.raised(name, other=named(audit.leader), time=time)


def _retirements(snapshot: Snapshot) -> Found:
    """Arms that the service retired in the last day."""
    experiment = snapshot.experiment
    retired = (each for each in snapshot.changes if each.change.kind is ChangeKind.ARM_RETIRED)
    times = {each.change.arm: each.time_ms for each in retired}
    for name, time_ms in list(times.items())[-MAX_ARMS_WARNED:]:
        metric = experiment.arms[experiment.arm_index[name]].retired_for
        if metric and time_ms > snapshot.now_ms - DAY_MS:
            yield RETIRED.raised(name, time=moment(time_ms), metric=named(metric))


def _harmful_arms(audit: Audit, contest: Contest) -> Found:
    """Those that cost the most come first."""
    recent, experiment = contest.periods[0].recent_pulls.sum(axis=0), contest.snapshot.experiment
    if experiment.state is not State.RUNNING or not recent.any():
        return
    real = min(_REAL_SHARE, 0.5 / len(experiment.active_arms))
    favourites = {each.favourite for each in audit.segments}
    costs = sorted(
        (arm.difference.estimate * share, share, arm.name)
        for arm, share in zip(audit.arms, recent / recent.sum(), strict=True)
        if arm.difference and arm.difference.upper < 0 and share >= real
        if arm.name not in favourites
    )
    for _, share, name in costs[:MAX_ARMS_WARNED]:
        yield HARMFUL_ARM.raised(name, share=rough_share(share))


def _mixed_counts(snapshot: Snapshot) -> Found:
    """Counts that lump different things together. Of the edits, the latest come first."""
    for attribute in snapshot.crowded:
        yield TOO_MANY_VALUES.raised(
            attribute=named(attribute), most=MAX_VALUES, rest=named(OTHER_NAME)
        )
    arms, edits = snapshot.experiment.arms, snapshot.edits
    edited = sorted((arm for arm in edits if not arms[arm].retired), key=lambda a: (-edits[a], a))
    for arm in edited[:MAX_ARMS_WARNED]:
        yield ARM_EDITED.raised(arms[arm].name, round=edits[arm])


def _costs(audit: Audit, contest: Contest) -> Found:
    bound, experiment = audit.bounds.problem_independent, contest.snapshot.experiment
    if bound is not None and audit.regret.lower > bound:
        yield REGRET_ABOVE_BOUND.raised(regret=amount(audit.regret.lower), bound=amount(bound))
    rates = contest.means.estimate[contest.active]
    is_ucb1 = experiment.policy == ucb1.POLICY and experiment.uniform_share < 1
    is_low = isinstance(experiment.rewards, Bounded) and rates.max() < _LOW_RATE
    if is_ucb1 and is_low and len(rates) > 1:
        seen = evidence.all_decisions(contest.fair)
        if sum(seen.pulls - seen.pending) >= _MIN_OUTCOMES_FOR_ADVICE:
            name, flag = experiment.name, f"--policy {bayes_ucb.POLICY}"
            arguments = f"{flag} -- {name}" if name.startswith("-") else f"{name} {flag}"
            yield POLICY_ADVICE.raised(low=_LOW_RATE, arguments=arguments)
