"""The `banditd` command. Heavy imports wait inside the commands that need them."""

import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any

import typer

import banditd
from banditd_service.cli.help import CommandWithHelp, GroupWithHelp, spelling
from banditd_service.cli.options.remote import remote_command
from banditd_service.cli.options.settings import is_fixed
from banditd_service.cli.output import printable
from banditd_service.cli.refusals import as_typed
from banditd_service.domain.errors import BanditError, CannotStart

# In the order of the help. Each is the function of that name, in the module of that name.
_LOCAL = ("demo", "serve", "simulate")
_REMOTE = (
    *("create", "apply", "list", "show", "history", "select", "reward", "cancel", "audit"),
    *("update", "add-arm", "retire-arm", "pause", "resume", "conclude", "delete"),
    *("export", "verify", "load"),
)
_HINTS = {
    "UNREACHABLE": (
        ". Is that the gRPC port of a running `banditd serve`, and do both agree on TLS?"
    ),
    "TOKEN_INVALID": ". This command takes it from BANDITD_TOKEN.",
}


class _Command(CommandWithHelp):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            flag = getattr(error, "option_name", "")  # one that the command does not have
            if self.name == "update" and is_fixed(flag):
                ctx.fail(f"{flag} is fixed at creation; to change it, create a new experiment")
            raise

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (banditd.InvalidArgument, banditd.Conflict, banditd.NotFound) as refusal:
            if not ctx.params.get("file"):  # whose keys are the API's fields
                spellings = {str(each.name): spelling(each) for each in self.params}
                refusal.args = (as_typed(str(refusal), spellings),)
            raise


app = typer.Typer(
    cls=GroupWithHelp,
    rich_markup_mode=None,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)

for name in (*_LOCAL, *_REMOTE):
    function = name.replace("-", "_")
    command = getattr(import_module(f"banditd_service.cli.commands.{function}"), function)
    app.command(
        name,
        cls=_Command,
        rich_help_panel="On this machine" if name in _LOCAL else "With a server",
        context_settings={"ignore_unknown_options": name == "reward"},  # a reward may be -1
    )(command if name in _LOCAL else remote_command(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"banditd {version('banditd')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Give out live A/B traffic with multi-armed bandits."""


def run() -> None:
    try:
        app(prog_name="banditd")
    except banditd.BanditError as error:
        sys.exit(printable(f"error: {error}{_HINTS.get(error.reason, '')}"))
    except (BanditError, CannotStart) as error:
        sys.exit(printable(f"error: {error}"))
    except OSError as error:
        sys.exit(printable(f"error: {error.filename or 'output'}: {error.strerror}"))
