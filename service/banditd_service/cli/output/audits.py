"""An audit for a terminal."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby

from banditd import (
    ArmAudit,
    Audit,
    AuditWarning,
    Estimate,
    Experiment,
    Metric,
    MetricAudit,
    SegmentArmAudit,
    SegmentAudit,
    WarningKind,
)
from banditd_service.cli.output import denoised, figure, print_rest, print_table, say
from banditd_service.domain.changes import retirement
from banditd_service.stats.wording import (
    Format,
    count,
    describe_cuts,
    format_for,
    lift_format,
    notable_arms,
    signed,
)

_ARMS_SHOWN, _ARMS_SHOWN_IN_SEGMENT = 20, 4
_DIGITS = 4
_EARLY_LOOK = (
    "An early look: the tables also take in decisions that are too young to count, which favours "
    "arms whose rewards come sooner. The verdict leaves them out, so its lift may differ."
)


def print_audit(
    result: Audit, experiment: Experiment | None = None, *, is_early_look: bool = False
) -> None:
    """The experiment is needed only if it has metrics."""
    say(result.verdict, "bold")
    for warning in result.warnings:
        say(describe_warning(warning), "yellow")
    say()
    interval = f"{result.confidence * 100:.10g}% interval"
    arms = list(result.arms)
    if len(arms) > _ARMS_SHOWN:
        arms.sort(key=lambda arm: (arm.name != result.leader, -arm.pulls))
    metrics, defined = (experiment.metrics, experiment.arms) if experiment else ((), ())
    _print_lifts(arms[:_ARMS_SHOWN], interval, is_early_look)
    _print_metrics(arms[:_ARMS_SHOWN], metrics, interval)
    warned = {each.arm for each in result.warnings if each.kind is WarningKind.GUARDRAIL}
    _print_segments(result, warned, interval)
    _print_arms(arms[:_ARMS_SHOWN], {arm.name: arm.retired_for for arm in defined}, interval)
    if cuts := describe_cuts(result.arms):
        say(cuts, "dim")
    if unmatched := result.unmatched_reports:
        say(f"Left out, since the unit had no decision: {count(unmatched, 'report')}.", "dim")
    print_rest(len(arms) - _ARMS_SHOWN, "less-pulled arm")
    say()
    bounds = result.bounds
    exact = {
        "true regret": result.true_regret,
        "problem-dependent bound": bounds.problem_dependent,
        "problem-independent bound": bounds.problem_independent,
        "Lai-Robbins rate": bounds.lai_robbins,
    }
    rows = [
        ("regret", *_with_interval(result.regret)),
        ("gain over an even split", *_with_interval(result.gain)),
        *((label, figure(value)) for label, value in exact.items() if value is not None),
    ]
    print_table((f"after {count(result.rounds, 'round')}", "reward", interval), rows)
    if bounds.note:
        say(bounds.note, "dim")
    if result.timeline:
        say()
        points = [
            (f"{point.time:%Y-%m-%d %H:%M:%S}", f"{point.rounds:,}", *_with_interval(point.regret))
            for point in result.timeline
        ]
        print_table(("time (UTC)", "rounds", "regret", interval), points)


def describe_warning(warning: AuditWarning) -> str:
    holds = ", which holds a winner back" * warning.holds_winner_back
    return f"Warning, {warning.kind.name}{holds}: {warning.message}"


def _print_lifts(arms: Sequence[ArmAudit], interval: str, is_early_look: bool) -> None:
    rows = [(_name(arm), *_contrast(arm)) for arm in arms if arm.difference]
    if rows:
        print_table(("against the control", "lift", interval, "difference", interval), rows)
        if is_early_look:
            say(_EARLY_LOOK, "dim")
        say()


def _print_metrics(arms: Sequence[ArmAudit], metrics: Sequence[Metric], interval: str) -> None:
    ranges = {metric.name: (metric.min, metric.max) for metric in metrics}
    for by_arm in zip(*(arm.metrics for arm in arms), strict=True):
        means = [denoised(each.mean, *ranges.get(each.name, ())) for each in by_arm]
        show = format_for(means, digits=_DIGITS)
        rows = [
            (_name(arm), f"{each.observations:,}", show(mean), *_contrast(each))
            for arm, each, mean in zip(arms, by_arm, means, strict=True)
        ]
        headers = ("reports", "mean", "lift", interval, "difference", interval)
        print_table((f"metric {by_arm[0].name}", *headers), rows)
        say()


def _print_segments(result: Audit, warned: Collection[str], interval: str) -> None:
    for attribute, group in groupby(result.segments, lambda segment: segment.attribute):
        own = list(group)
        headers = (attribute, "arm", "pulls", "lift", interval, "difference", interval)
        rows = (row for each in own for row in _segment_rows(each, warned))
        print_table(headers, rows, text_columns=2)
        if (arms := len(own[0].arms) - _ARMS_SHOWN_IN_SEGMENT) > 0:
            say(f"Each segment leaves out {count(arms, 'arm')}; --json has all.", "dim")
        if (rest := result.rounds - sum(each.pulls for each in own)) > 0:
            say(f"Left out: {count(rest, 'decision')} with rarer values.", "dim")
        say()


def _segment_rows(segment: SegmentAudit, warned: Collection[str]) -> Iterator[tuple[str, ...]]:
    favourite, *others = notable_arms(segment)[:_ARMS_SHOWN_IN_SEGMENT]
    value = segment.value or "(missing)"
    marks = "favourite, has a guardrail warning" if favourite.name in warned else "favourite"
    yield value, f"{favourite.name} ({marks})", f"{favourite.pulls:,}", *_contrast(favourite)
    for arm in others:
        yield "", arm.name, f"{arm.pulls:,}", *_contrast(arm)


def _contrast(of: ArmAudit | MetricAudit | SegmentArmAudit) -> tuple[str, ...]:
    lift = _with_interval(of.lift, signed(lift_format(of.lift))) if of.lift else ("-", "-")
    return *lift, *(_with_interval(of.difference) if of.difference else ("-", "-"))


def _print_arms(arms: Sequence[ArmAudit], retired_for: Mapping[str, str], interval: str) -> None:
    means = [denoised(arm.estimate, arm.lower, arm.upper) for arm in arms]
    show = format_for(means, *((arm.lower, arm.upper) for arm in arms), digits=_DIGITS)
    has_cancels = any(arm.cancelled for arm in arms)
    rows = [
        (
            _name(arm, retired_for.get(arm.name, "")),
            f"{arm.pulls:,}",
            *[f"{arm.cancelled:,}"] * has_cancels,
            f"{arm.observations:,}",
            f"{arm.pending:,}",
            *_with_interval(arm, show),
            figure(arm.index),
        )
        for arm in arms
    ]
    counts = "pulls", *["cancelled"] * has_cancels, "rewards", "pending"
    print_table(("arm", *counts, "mean", interval, "index"), rows)


def _name(arm: ArmAudit, retired_for: str = "") -> str:
    return f"{arm.name} ({retirement(retired_for)})" if arm.retired else arm.name


def _with_interval(value: Estimate | ArmAudit, show: Format | None = None) -> tuple[str, str]:
    figures = value.estimate, value.lower, value.upper
    estimate, lower, upper = (denoised(each, *figures) for each in figures)
    show = show or format_for((lower, upper), digits=_DIGITS)
    return show(estimate), f"{show(lower)} to {show(upper)}"
