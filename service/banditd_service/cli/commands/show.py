"""`banditd show`."""

import sys
from typing import Annotated

import typer

from banditd import Client
from banditd_service.cli.options.values import Name
from banditd_service.cli.output import AsJson, print_json
from banditd_service.cli.output.experiments import print_experiment
from banditd_service.domain.errors import InvalidField


def show(
    client: Client,
    name: Name,
    as_toml: Annotated[bool, typer.Option("--toml", help="Print a file for `apply`.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show an experiment's settings and arms."""
    if as_toml and as_json:
        raise InvalidField("--toml is given beside --json; drop one")
    experiment = client.get(name)
    if as_toml:
        from banditd_service.cli.definitions import from_service
        from banditd_service.cli.output.toml import as_toml_file

        sys.stdout.buffer.write(as_toml_file(from_service(experiment)).encode())
    else:
        (print_json if as_json else print_experiment)(experiment)
