"""`banditd history`."""

from banditd import Client
from banditd_service.cli.options.values import Name
from banditd_service.cli.output import AsJson, print_json, say
from banditd_service.domain.changes import describe


def history(client: Client, name: Name, as_json: AsJson = False) -> None:
    """List who changed an experiment, when and how."""
    changes = client.changes(name)
    if as_json:
        return print_json(changes)
    if not changes:
        say(f"{name} has had no change since banditd began to record them.")
    for change in changes:
        kind = change.kind.replace("_", " ")
        say(f"{change.time:%Y-%m-%d %H:%M:%S} UTC  {kind} by {change.actor}", "bold")
        for field in change.fields:
            say(f"  {describe(field)}")
    return None
