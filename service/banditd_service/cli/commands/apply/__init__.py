"""`banditd apply`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from banditd import Client
from banditd_service.cli.files.experiment import find_experiment_files
from banditd_service.cli.output import MOST_ROWS, AsJson, print_json, print_rest, printable, say
from banditd_service.cli.output.experiments import EDIT_WARNING
from banditd_service.domain.changes import describe
from banditd_service.domain.experiment import State
from banditd_service.stats.wording import describe_guardrail

if TYPE_CHECKING:
    from banditd_service.cli.commands.apply.plans import Plan


def apply(
    client: Client,
    paths: Annotated[list[Path], typer.Argument(help="TOML files, or folders of them.")],
    check: Annotated[
        bool, typer.Option("--check", help="Change nothing, and exit with 1 if anything differs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Create each experiment in these files, or bring it into line with its file."""
    from banditd_service.cli.commands.apply.plans import carry_out, confirm, plan_all

    plans, problems = plan_all(client, find_experiment_files(paths))
    if problems:
        sys.exit("\n".join(printable(f"error: {each}") for each in problems))
    done = []
    try:
        for plan in plans:
            if not check:
                carry_out(client, plan)
            done.append({"name": plan.after.name, "action": plan.action, "fields": plan.fields})
            if not as_json:
                _print(plan, check)
    finally:
        if as_json:
            print_json(done)
    if not check:
        for plan in plans:
            confirm(client, plan)
    elif any(plan.fields for plan in plans):
        raise typer.Exit(1)


def _print(plan: "Plan", is_check: bool) -> None:
    done = {"create": "created", "update": "updated", "none": "unchanged"}[plan.action]
    would = "would be " if is_check and plan.fields else ""
    state = "" if plan.after.state is State.RUNNING else f", and stays {plan.after.state}"
    say(f"{plan.after.name}: {would}{done}{state}", "bold" if plan.fields else "")
    of_arms = [field for field in plan.fields if field.name.startswith("arms[")]
    others = [field for field in plan.fields if not field.name.startswith("arms[")]
    for field in (*others, *of_arms[:MOST_ROWS]):
        say(f"  {describe(field)}")
    print_rest(len(of_arms) - MOST_ROWS, "more arm change")
    known = plan.before.metrics if plan.before else ()
    for metric in plan.after.metrics:
        if metric.guardrail and metric not in known:
            say(f"  {metric.name} is {describe_guardrail(metric)}")
    for arm in plan.harmful:
        advice = "take it out of the file, or bring it back with `banditd add-arm`"
        say(f"  {arm.name} stays retired, since it harmed {arm.retired_for}; {advice}", "yellow")
    if plan.payloads:
        say(f"  {EDIT_WARNING}", "yellow")
