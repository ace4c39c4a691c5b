"""Names, policies, durations and pairs as people type them."""

import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Annotated, Any

import typer

import banditd
from banditd_service.domain.errors import InvalidField, quote

Name = Annotated[str, typer.Argument(help="The experiment.", show_default=False)]
ArmName = Annotated[str, typer.Argument(help="The arm.", show_default=False)]

# From the client, since the service's own list would load numpy for every command.
POLICY_NAMES = [policy.value for policy in banditd.Policy if policy is not banditd.Policy.UNKNOWN]
POLICY_HELP = f"One of {', '.join(POLICY_NAMES)}."
PolicyName = Annotated[str, typer.Option(metavar="NAME", help=POLICY_HELP)]

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|s|m|h|d)")


def duration(field: str, text: str) -> timedelta:
    found = _DURATION.fullmatch("0s" if text == "0" else text.strip())
    if not found:
        raise InvalidField(
            f"{field} is {quote(text)}; use a duration such as 30s, 90m, 2h or 7d, with one unit"
        )
    return timedelta(seconds=float(found[1]) * _SECONDS[found[2]])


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
