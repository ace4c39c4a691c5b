"""Names, policies, durations and pairs as people type them."""

import csv
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any

import typer

import banditd
from banditd._messages import durations
from banditd_service.domain.errors import InvalidField, quote

Name = Annotated[str, typer.Argument(help="The experiment.")]
ArmName = Annotated[str, typer.Argument(help="The arm.")]

# From the client, since the service's own list would load numpy for every command.
POLICY_NAMES = [policy.value for policy in banditd.Policy if policy is not banditd.Policy.UNKNOWN]
POLICY_HELP = f"One of {', '.join(POLICY_NAMES)}."
PolicyName = Annotated[str, typer.Option(metavar="NAME", help=POLICY_HELP)]


def duration(field: str, text: str) -> timedelta:
    if (parsed := durations.parse(text)) is None:
        raise InvalidField(f"{field} is {quote(text)}; use {durations.ADVICE}")
    return parsed


def decisions(text: str | int) -> int:
    """A parser for typer. It takes 10000, 10,000 and 1e4."""
    if durations.parse(text := str(text).strip()):
        raise typer.BadParameter(
            f"a simulation has no clock; give the number of decisions that you make in {text}"
        )
    with suppress(ValueError):
        if (number := float(re.sub(r",(?=\d{3}(,|$))", "", text))).is_integer():
            return int(number)
    raise typer.BadParameter(f"{quote(text)} is no number of decisions; give one such as 5000")


def listed(flag: str, texts: Iterable[str] | None) -> list[str]:
    """The names in a flag that is repeated or has commas. As in CSV, double quotes keep a comma."""
    try:
        rows = [next(csv.reader([text], skipinitialspace=True)) or [""] for text in texts or ()]
    except csv.Error:
        raise InvalidField(f"{flag} has a line break; put commas between the names") from None
    return [name.strip() for row in rows for name in row]


def client_type(group: type) -> Any:
    """The client's dataclass for a group of settings, which has the same name."""
    return getattr(banditd, group.__name__)


def pairs(
    field: str, texts: Iterable[str], arms: Iterable[str], sign: str = "=", form: str = "VALUE"
) -> dict[str, str]:
    """Splits each ARM=VALUE. Either side may hold the sign, so the arms' names say where."""
    longest_first = sorted(arms, key=len, reverse=True)
    values = {}
    for text in texts:
        arm = next((arm for arm in longest_first if text.startswith(arm + sign)), None)
        if arm is None:
            raise InvalidField(
                f"{field} is {quote(text)}; use ARM{sign}{form}, with one of the arms"
            )
        values[arm] = text[len(arm) + 1 :]
    return values
