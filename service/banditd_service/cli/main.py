"""The `banditd` command. Heavy imports wait inside the commands that need them."""

import sys

import typer

from banditd_service.cli.serve import serve
from banditd_service.domain.errors import BanditError, CannotStart

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.callback()(lambda: None)


def main() -> None:
    try:
        app(prog_name="banditd")
    except (BanditError, CannotStart) as error:
        sys.exit(f"error: {error}")
