"""`banditd create`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from banditd import Arm, Client
from banditd_service.cli.files.experiment import read_experiment_file
from banditd_service.cli.options.settings import (
    AT_CREATION,
    Payloads,
    read_flags,
    read_priors,
    with_flags,
)
from banditd_service.cli.options.values import pairs
from banditd_service.cli.output import AsJson, print_json
from banditd_service.cli.output.experiments import print_experiment
from banditd_service.domain.errors import InvalidField


@with_flags(AT_CREATION, show_defaults=True)
def create(
    client: Client,
    name: Annotated[str | None, typer.Argument(help="The experiment.")] = None,
    arms: Annotated[list[str] | None, typer.Argument(help="Two or more arms.")] = None,
    file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Take the whole definition from this TOML file."),
    ] = None,
    payload: Payloads = None,
    prior: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARM,pulls=N,mean=N", help="What is believed of an arm beforehand. Repeatable."
        ),
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Create an experiment. Repeating the same definition is harmless.

    A DURATION has one unit, as in 30s, 90m, 2h or 7d.
    """
    payloads = pairs("--payload", payload or (), arms or ())
    priors = read_priors(prior or (), arms or ())
    settings: dict[str, Any] = {} if name is None else {"name": name}
    if arms:
        settings["arms"] = [Arm(arm, payloads.get(arm, ""), prior=priors.get(arm)) for arm in arms]
    settings |= read_flags(AT_CREATION, flags)
    if file and settings:
        raise InvalidField("--file is given beside a name, arms or settings; put them in the file")
    if not file and len(arms or ()) < 2:
        raise InvalidField("give two or more arms, as in `banditd create NAME ARM ARM`, or --file")
    experiment = client.create(**(read_experiment_file(file) if file else settings))
    (print_json if as_json else print_experiment)(experiment)
