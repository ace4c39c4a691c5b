"""The commands that do what an application does: they ask for arms, and tell of users."""

import re
import sys
from contextlib import suppress
from typing import Annotated

import typer

from banditd import AccessDenied, Client
from banditd_service.cli.options import Name, listed, once, option
from banditd_service.cli.output import (
    AsJson,
    denoised,
    figure,
    print_facts,
    print_json,
    print_result,
    print_table,
    say,
)
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.stats.wording import count

_Unit = Annotated[str, typer.Argument(help="The user's id.")]


def select(
    client: Client,
    name: Name,
    unit: Annotated[str | None, option("ID", "The user, who then keeps this arm.")] = None,
    force_arm: Annotated[
        str | None, option("ARM", "Preview this arm; it counts for nothing.")
    ] = None,
    request_id: Annotated[
        str | None, option("ID", "A repeat within a minute gets the same answer.")
    ] = None,
    exclude_arms: Annotated[
        list[str] | None, option("ARM", "Not these arms. Repeat it, or use commas.")
    ] = None,
    context: Annotated[
        list[str] | None,
        option("ATTRIBUTE=VALUE", "What is known of the user, for segments. Repeatable."),
    ] = None,
    lookup_only: Annotated[
        bool, typer.Option("--lookup-only", help="Give the unit's decision, but make none.")
    ] = False,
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
        context=once("--context", map(_attribute, context or ())),
        lookup_only=lookup_only,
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


def reward(
    client: Client,
    name: Name,
    value: Annotated[float, typer.Argument(help="The reward.")],
    decision_id: Annotated[str | None, option("ID", "The decision that earned it.")] = None,
    unit: Annotated[str | None, option("ID", "Or the unit whose decision did.")] = None,
    metric: Annotated[
        str | None, option("NAME", "Report this metric instead of the reward.")
    ] = None,
    event_id: Annotated[
        str | None, option("ID", "Such as an order number; each counts once in a sum.")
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


def track(
    client: Client,
    unit: _Unit,
    event: Annotated[str, typer.Argument(help="What happened, such as purchase.")],
    value: Annotated[float, typer.Argument(help="Its amount. Default: 1.")] = 1,
    event_id: Annotated[
        str | None, option("ID", "Such as an order number; each counts once.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Report an event to every reward and metric that names it."""
    reports = client.track(unit, event, value, event_id=event_id)
    if as_json:
        print_json({"reports": reports})
    elif reports:
        rows = [(r.experiment, r.metric or "reward", r.arm, r.error or r.outcome) for r in reports]
        print_table(("experiment", "feeds", "arm", "outcome"), rows, text_columns=4)
    else:
        say(
            f"Nothing is recorded: {quote(unit)} has no decision in any experiment that names "
            f"the event {quote(event)}."
        )
    if refusals := [f"{each.experiment} ({each.error})" for each in reports if each.error]:
        sys.exit(f"error: the event is refused by {', '.join(refusals)}")


def link(
    client: Client,
    unit: _Unit,
    alias: Annotated[str, option("ID", "The same person's other id, such as a cookie. Required.")],
    experiments: Annotated[
        list[str] | None,
        option(
            "NAME", "Only in these. Repeat it, or use commas. Default: all that are not concluded."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make two ids one person, as at a login."""
    names = listed("--experiments", experiments) or None
    linked = client.link(unit, alias=alias, experiments=names)
    done = f"{quote(unit)} and {quote(alias)} are one person in {count(linked, 'experiment')}."
    nothing = "Nothing is linked: no experiment is running or paused."
    print_result({"experiment_count": linked}, as_json, done if linked else nothing)


def forget(client: Client, unit: _Unit, as_json: AsJson = False) -> None:
    """Erase an id from every experiment, with the ids linked to it there."""
    names = client.forget(unit)
    done = f"{quote(unit)} is erased from {', '.join(names)}."
    nothing = f"Nothing is erased: no experiment holds {quote(unit)}."
    print_result({"experiments": names}, as_json, done if names else nothing)


def cancel(
    client: Client,
    name: Name,
    decision_id: Annotated[str | None, option("ID", "The decision, as `select` gave it.")] = None,
    unit: Annotated[str | None, option("ID", "Or the unit that has it.")] = None,
    request_id: Annotated[
        str | None, option("ID", "Or the selection that made it, within a minute.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Take back a decision that nobody saw, or that went to a bot."""
    if [decision_id, unit, request_id].count(None) != 2:
        raise InvalidField("name one decision; pass one of --decision-id, --unit and --request-id")
    is_cancelled = client.cancel(decision_id, experiment=name, unit=unit, request_id=request_id)
    done = "The decision is cancelled."
    nothing = "Nothing is cancelled: no such pull is known, it has a report, or its window closed."
    print_result({"cancelled": is_cancelled}, as_json, done if is_cancelled else nothing)
