"""`banditd update`."""

from typing import Annotated, Any

import typer

from banditd import Client
from banditd_service.cli.options.settings import CHANGEABLE, Payloads, read_flags, with_flags
from banditd_service.cli.options.values import Name, pairs
from banditd_service.cli.output import AsJson, note, print_json
from banditd_service.cli.output.experiments import EDIT_WARNING, print_experiment


@with_flags(CHANGEABLE, show_defaults=False)
def update(
    client: Client,
    name: Name,
    payload: Payloads = None,
    etag: Annotated[
        str | None,
        typer.Option(
            metavar="ETAG", help="Fail if the experiment has changed since `show` gave this."
        ),
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Change the settings that are given, while the experiment runs."""
    current = client.get(name)
    payloads = pairs("--payload", payload, (arm.name for arm in current.arms)) if payload else None
    settings = read_flags(CHANGEABLE, flags, current)
    experiment = client.update(name, payloads=payloads, etag=etag, **settings)
    (print_json if as_json else print_experiment)(experiment)
    if payloads and any(payloads.get(arm.name, arm.payload) != arm.payload for arm in current.arms):
        note(EDIT_WARNING, "yellow")
