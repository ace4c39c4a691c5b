"""`banditd cancel`."""

from typing import Annotated

import typer

from banditd import Client
from banditd_service.cli.options.values import Name
from banditd_service.cli.output import AsJson, print_json, say
from banditd_service.domain.errors import InvalidField


def cancel(
    client: Client,
    name: Name,
    decision_id: Annotated[
        str | None, typer.Option(metavar="ID", help="The decision, as `select` gave it.")
    ] = None,
    unit: Annotated[str | None, typer.Option(metavar="ID", help="Or the unit that has it.")] = None,
    request_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Or the selection that made it, within a minute."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Take back a decision that nobody saw, or that went to a bot."""
    if [decision_id, unit, request_id].count(None) != 2:
        raise InvalidField("name one decision; pass one of --decision-id, --unit and --request-id")
    is_cancelled = client.cancel(decision_id, experiment=name, unit=unit, request_id=request_id)
    if as_json:
        return print_json({"cancelled": is_cancelled})
    if is_cancelled:
        return say("The decision is cancelled.")
    return say(
        "Nothing is cancelled: no such pull is known, it has a report, or its window closed."
    )
