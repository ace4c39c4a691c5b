"""`banditd add-arm`."""

from typing import Annotated

import typer

from banditd import Arm, Client
from banditd_service.cli.options.settings import read_prior
from banditd_service.cli.options.values import ArmName, Name
from banditd_service.cli.output import AsJson
from banditd_service.cli.output.experiments import print_change


def add_arm(
    client: Client,
    name: Name,
    arm: ArmName,
    payload: Annotated[str, typer.Option(help="Returned with the arm.")] = "",
    prior: Annotated[
        str | None,
        typer.Option(metavar="pulls=N,mean=N", help="What is believed of it beforehand."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add an arm, or bring a retired one back."""
    added = Arm(arm, payload, prior=None if prior is None else read_prior(prior))
    print_change(client.add_arm(name, added), as_json, f"{arm} is active in {name}.")
