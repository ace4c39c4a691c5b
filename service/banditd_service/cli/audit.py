"""`banditd audit`."""

from typing import Annotated

import typer

from banditd import ArmAudit, Audit, Client, Estimate
from banditd_service.cli.output import AsJson, figure, print_json, print_table, say
from banditd_service.cli.remote import Name
from banditd_service.cli.values import pairs
from banditd_service.domain.errors import InvalidField, quote

_ARMS_SHOWN = 20


def audit(
    client: Client,
    name: Name,
    confidence: Annotated[float, typer.Option(help="How sure all intervals are together.")] = 0.95,
    tolerance: Annotated[float, typer.Option(help="By how much a winner may trail the best.")] = 0,
    true_mean: Annotated[
        list[str] | None,
        typer.Option(metavar="ARM=MEAN", help="In a simulation, give one for each arm."),
    ] = None,
    timeline: Annotated[bool, typer.Option("--timeline", help="Add regret over time.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say who leads, how sure that is, and what learning has cost."""
    result = client.audit(
        name,
        confidence=confidence,
        tolerance=tolerance,
        true_means=_true_means(client, name, true_mean) if true_mean else None,
        include_timeline=timeline,
    )
    (print_json if as_json else print_audit)(result)


def _true_means(client: Client, name: str, texts: list[str]) -> dict[str, float]:
    means = {}
    for arm, text in pairs("--true-mean", texts, (a.name for a in client.get(name).arms)).items():
        try:
            means[arm] = float(text)
        except ValueError:
            raise InvalidField(f"--true-mean has {quote(text)}; use a number") from None
    return means


def print_audit(result: Audit) -> None:
    say(result.verdict, "bold")
    for warning in result.warnings:
        say(f"Warning, {warning.kind.name}: {warning.message}", "yellow")
    say()
    interval = f"{result.confidence * 100:.10g}% interval"
    _print_arms(result, interval)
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
    print_table((f"after {result.rounds:,} rounds", "reward", interval), rows)
    if bounds.note:
        say(bounds.note, "dim")
    if result.timeline:
        say()
        points = [
            (f"{point.time:%Y-%m-%d %H:%M:%S}", f"{point.rounds:,}", *_with_interval(point.regret))
            for point in result.timeline
        ]
        print_table(("time (UTC)", "rounds", "regret", interval), points)


def _print_arms(result: Audit, interval: str) -> None:
    arms = list(result.arms)
    if len(arms) > _ARMS_SHOWN:
        arms.sort(key=lambda arm: (arm.name != result.leader, -arm.pulls))
    rows = [
        (
            f"{arm.name} (retired)" if arm.retired else arm.name,
            f"{arm.pulls:,}",
            f"{arm.observations:,}",
            f"{arm.pending:,}",
            *_with_interval(arm),
            figure(arm.index),
        )
        for arm in arms[:_ARMS_SHOWN]
    ]
    print_table(("arm", "pulls", "rewards", "pending", "mean", interval, "index"), rows)
    if len(arms) > _ARMS_SHOWN:
        say(
            f"{len(arms) - _ARMS_SHOWN:,} arms with fewer pulls are left out; --json has all.",
            "dim",
        )


def _with_interval(value: Estimate | ArmAudit) -> tuple[str, str]:
    return figure(value.estimate), f"{figure(value.lower)} to {figure(value.upper)}"
