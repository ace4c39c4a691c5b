"""`banditd conclude`."""

from contextlib import suppress

from banditd import BanditError, Client, WarningKind
from banditd_service.cli.options.values import ArmName, Name
from banditd_service.cli.output import AsJson, note
from banditd_service.cli.output.experiments import print_change


def conclude(client: Client, name: Name, winner: ArmName, as_json: AsJson = False) -> None:
    """Give everyone the winner."""
    experiment = client.conclude(name, winner)
    print_change(experiment, as_json, f"{name} is concluded: everyone gets {winner}.")
    if any(metric.guardrail for metric in experiment.metrics):
        with suppress(BanditError):  # it is concluded, whether or not it can be audited
            _warn_of_harm(client, name, winner)


def _warn_of_harm(client: Client, name: str, winner: str) -> None:
    warnings = client.audit(name).warnings
    if any(each.kind is WarningKind.GUARDRAIL and each.arm == winner for each in warnings):
        note(
            f"Warning: {winner} harms a guardrail. See `banditd audit {name}`, and to undo this, "
            f"`banditd resume {name} --reopen`.",
            "yellow",
        )
