"""`banditd conclude`."""

from contextlib import suppress

from banditd import AuditWarning, BanditError, Client, Experiment, WarningKind
from banditd_service.cli.options.values import ArmName, Name
from banditd_service.cli.output import AsJson, note
from banditd_service.cli.output.audits import describe_warning
from banditd_service.cli.output.experiments import print_change


def conclude(client: Client, name: Name, winner: ArmName, as_json: AsJson = False) -> None:
    """Give everyone the winner. It warns of whatever would hold that winner back."""
    experiment = client.conclude(name, winner)
    print_change(experiment, as_json, f"{name} is concluded: everyone gets {winner}.")
    with suppress(BanditError):  # it is concluded, whether or not it can be audited
        warnings = [each for each in client.audit(name).warnings if _bears_on(each, experiment)]
        for warning in warnings:
            note(describe_warning(warning), "yellow")
        if warnings:
            note(f"To undo the conclusion, run `banditd resume {name} --reopen`.", "yellow")


def _bears_on(warning: AuditWarning, concluded: Experiment) -> bool:
    """A guardrail's warning is about one arm, or else about any but the control."""
    if warning.kind is not WarningKind.GUARDRAIL:
        return warning.holds_winner_back
    if warning.arm:
        return warning.arm == concluded.winner
    return concluded.winner != concluded.control
