"""`banditd reward`."""

from typing import Annotated

import typer

from banditd import Client
from banditd_service.cli.options.values import Name
from banditd_service.cli.output import AsJson, denoised, figure, print_facts, print_json
from banditd_service.domain.errors import InvalidField


def reward(
    client: Client,
    name: Name,
    value: Annotated[float, typer.Argument(help="The reward.")],
    decision_id: Annotated[
        str | None, typer.Option(metavar="ID", help="The decision that earned it.")
    ] = None,
    unit: Annotated[
        str | None, typer.Option(metavar="ID", help="Or the unit whose decision did.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="Report this metric instead of the reward.")
    ] = None,
    event_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Such as an order number; each counts once in a sum."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Report a reward, or a metric."""
    if decision_id is not None and unit is None:
        receipt = client.report(
            decision_id, value, experiment=name, metric=metric, event_id=event_id
        )
    elif unit is not None and decision_id is None:
        receipt = client.report_unit(name, unit, value, metric=metric, event_id=event_id)
    else:
        raise InvalidField("a reward goes to one decision; pass either --decision-id or --unit")
    if as_json:
        return print_json(receipt)
    mean = figure(denoised(receipt.mean, value))
    arm = {"arm": receipt.arm, "observations": receipt.observations, "mean": mean}
    nobody = {"because": "the unit has no decision"}
    return print_facts({"outcome": receipt.outcome, **(arm if receipt.arm else nobody)})
