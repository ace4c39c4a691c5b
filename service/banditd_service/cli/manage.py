"""The commands that list, show, steer and delete experiments."""

import sys
from typing import Annotated

import typer

from banditd import Arm, Client, State
from banditd_service.cli.experiment_view import print_change, print_experiment, state_of
from banditd_service.cli.output import AsJson, print_json, print_table, printable, say
from banditd_service.cli.remote import Name

ArmName = Annotated[str, typer.Argument(help="The arm.", show_default=False)]


def list_experiments(client: Client, as_json: AsJson = False) -> None:
    """List the experiments."""
    experiments = client.list()
    if as_json:
        return print_json(experiments)
    if not experiments:
        return say("There are no experiments yet. Make one with `banditd create`.")
    rows = [
        (each.name, state_of(each))
        + (
            ()
            if each.state is State.UNKNOWN
            else (each.policy, f"{each.create_time:%Y-%m-%d %H:%M}")
        )
        for each in experiments
    ]
    return print_table(("experiment", "state", "policy", "created (UTC)"), rows, text_columns=4)


def show(client: Client, name: Name, as_json: AsJson = False) -> None:
    """Show an experiment's settings and arms."""
    (print_json if as_json else print_experiment)(client.get(name))


def add_arm(
    client: Client,
    name: Name,
    arm: ArmName,
    payload: Annotated[str, typer.Option(help="Returned with the arm.")] = "",
    as_json: AsJson = False,
) -> None:
    """Add an arm, or bring a retired one back."""
    print_change(client.add_arm(name, Arm(arm, payload)), as_json, f"{arm} is active in {name}.")


def retire_arm(client: Client, name: Name, arm: ArmName, as_json: AsJson = False) -> None:
    """Stop serving an arm. Its history stays."""
    print_change(client.retire_arm(name, arm), as_json, f"{arm} is retired from {name}.")


def pause(client: Client, name: Name, as_json: AsJson = False) -> None:
    """Give everyone the control: the kill switch."""
    experiment = client.pause(name)
    print_change(experiment, as_json, f"{name} is paused: everyone gets {experiment.control}.")


def resume(
    client: Client,
    name: Name,
    reopen: Annotated[bool, typer.Option("--reopen", help="Undo a conclusion.")] = False,
    as_json: AsJson = False,
) -> None:
    """Undo a pause."""
    experiment = client.resume(name, reopen=reopen)
    print_change(experiment, as_json, f"{name} is {state_of(experiment)}.")


def conclude(client: Client, name: Name, winner: ArmName, as_json: AsJson = False) -> None:
    """Give everyone the winner."""
    experiment = client.conclude(name, winner)
    print_change(experiment, as_json, f"{name} is concluded: everyone gets {winner}.")


def delete(
    client: Client,
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, even on a terminal.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove an experiment and all that it has learnt."""
    if sys.stdin.isatty() and not yes:
        typer.confirm(f"Delete {printable(name)} for good?", abort=True, err=True)
    client.delete(name)
    return print_json({"deleted": name}) if as_json else say(f"{name} is deleted.")
