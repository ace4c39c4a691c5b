"""`banditd delete`."""

import sys
from typing import Annotated

import typer

from banditd import Client
from banditd_service.cli.options.values import Name
from banditd_service.cli.output import AsJson, print_json, printable, say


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
