"""`banditd select`."""

import re
from contextlib import suppress
from typing import Annotated

import typer

from banditd import AccessDenied, Client
from banditd_service.cli.options.values import Name
from banditd_service.cli.output import AsJson, figure, print_facts, print_json
from banditd_service.domain.errors import InvalidField, quote


def select(
    client: Client,
    name: Name,
    unit: Annotated[
        str | None, typer.Option(metavar="ID", help="The user, who then keeps this arm.")
    ] = None,
    force_arm: Annotated[
        str | None, typer.Option(metavar="ARM", help="Preview this arm; it counts for nothing.")
    ] = None,
    request_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A repeat within a minute gets the same answer."),
    ] = None,
    exclude_arms: Annotated[
        list[str] | None,
        typer.Option(metavar="ARM", help="Not these arms. Repeat it, or use commas."),
    ] = None,
    context: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ATTRIBUTE=VALUE", help="What is known of the user, for segments. Repeatable."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Ask for an arm."""
    exclude_arms = exclude_arms and _split_unless_arms(client, name, exclude_arms)
    decision = client.select(
        name,
        unit=unit,
        force_arm=force_arm,
        request_id=request_id,
        exclude_arms=exclude_arms,
        context=dict(map(_attribute, context or ())),
    )
    facts: dict[str, object] = {
        "arm": decision.arm,
        "payload": decision.payload,
        "decision_id": decision.id,
        "round": decision.round,
        "reason": decision.reason,
        "propensity": decision.propensity,
    }
    if as_json:
        return print_json(facts)
    return print_facts(facts | {"propensity": decision.propensity and figure(decision.propensity)})


def _attribute(text: str) -> tuple[str, str]:
    attribute, equals, value = text.partition("=")
    if not equals or re.search(r", ?[\w.-]+=", value):
        raise InvalidField(
            f"--context is {quote(text)}; write ATTRIBUTE=VALUE, and repeat the flag for another"
        )
    return attribute, value


def _split_unless_arms(client: Client, name: str, texts: list[str]) -> list[str]:
    """An arm's name may hold a comma. A token that may not read the names takes each text whole."""
    if any("," in text for text in texts):
        with suppress(AccessDenied):
            arms = {arm.name for arm in client.get(name).arms}
            parts = ([text] if text in arms else text.split(",") for text in texts)
            return [part if part in arms else part.strip() for each in parts for part in each]
    return texts
