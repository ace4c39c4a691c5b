"""`banditd audit`."""

from typing import Annotated

import typer

from banditd import Client
from banditd_service.cli.options.values import Name, pairs
from banditd_service.cli.output import AsJson, print_json
from banditd_service.cli.output.audits import print_audit
from banditd_service.domain.errors import InvalidField, quote


def audit(
    client: Client,
    name: Name,
    confidence: Annotated[
        float | None, typer.Option(help="How sure the intervals are. Default: 0.95.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="By how much a winner may trail the best. Default: 0.")
    ] = None,
    true_mean: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARM=MEAN",
            help="If the means are known, for the true regret. Give one for each arm.",
        ),
    ] = None,
    timeline: Annotated[bool, typer.Option("--timeline", help="Add regret over time.")] = False,
    include_pending: Annotated[
        bool,
        typer.Option("--include-pending", help="An early look, with the last day's decisions."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Say which arm won, by how much, and what learning has cost.

    Without --confidence and --tolerance, it uses the rule by which the experiment concludes itself.
    """
    result = client.audit(
        name,
        confidence=confidence,
        tolerance=tolerance,
        true_means=_true_means(client, name, true_mean) if true_mean else None,
        include_timeline=timeline,
        include_pending=include_pending,
    )
    if as_json:
        return print_json(result)
    experiment = client.get(name) if result.arms[0].metrics else None
    return print_audit(result, experiment, is_early_look=include_pending)


def _true_means(client: Client, name: str, texts: list[str]) -> dict[str, float]:
    means = {}
    for arm, text in pairs("--true-mean", texts, (a.name for a in client.get(name).arms)).items():
        try:
            means[arm] = float(text)
        except ValueError:
            raise InvalidField(f"--true-mean has {quote(text)}; use a number") from None
    return means
