"""The `banditd` command: its subcommands, their help, and the wording of their failures."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import banditd
from banditd_service.cli.commands import experiments
from banditd_service.cli.commands.decisions import cancel, forget, link, reward, select, track
from banditd_service.cli.commands.demo import demo
from banditd_service.cli.commands.export import export
from banditd_service.cli.commands.load import load
from banditd_service.cli.commands.plan import plan
from banditd_service.cli.commands.serve import serve
from banditd_service.cli.commands.simulate import simulate
from banditd_service.cli.options import is_fixed
from banditd_service.cli.output import printable
from banditd_service.cli.remote import VARIABLES_HELP, remote_command
from banditd_service.domain.errors import BanditError, CannotStart

# In the order of the help.
_LOCAL: tuple[Any, ...] = (demo, serve, plan, simulate)
_REMOTE: tuple[Any, ...] = (
    *(experiments.create, experiments.apply, experiments.list_, experiments.show),
    *(experiments.history, select, reward, track, link, cancel, forget, experiments.audit),
    *(experiments.update, experiments.add_arm, experiments.retire_arm, experiments.pause),
    *(experiments.resume, experiments.conclude, experiments.delete),
    *(export, experiments.verify, load),
)
_VALUE_NAMES = {"int": "N", "float": "NUMBER", "str": "TEXT", "list[str]": "TEXT", "path": "PATH"}
# A flag with one of these values is refused if it is given twice, rather than drop the first. For
# any other flag the last value holds.
_DATA = ("FILE", "ID", "M1,M2,…")
_HINTS = {
    "UNREACHABLE": (
        ". Is that the gRPC port of a running `banditd serve`, and do both agree on TLS?"
    ),
    "TOKEN_INVALID": ". This command takes it from BANDITD_TOKEN.",
}
# A message has users' text in quotes. Outside them, a word is a field only where one is expected,
# since `name`, `clip` and `control` are plain English too.
_QUOTED = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_FIELD_OR_QUOTED = re.compile(
    rf"""
      (?: ^ | (?<=\() )                                      # "arms[0].prior.mean is 5"
      (?P<subject> [a-z_]+ (?: \.[a-z_]+ | \[ (?: \d* | {_QUOTED} ) \] )* )
      (?= \ (?: is | was | has | lacks | names | must | holds | cannot ) \  )
    | \b (?P<lead>
          (?: (?<!is\ ) set | with | but ) \                 # "set reopen to run it again"
        | (?: and | or | beside | give | than | key\ of ) \  # "greater than reward_min"
          (?= [a-z]+ _ )
      )
      (?P<field> [a-z_]+ ) (?= [ ,;] | $ )
    | {_QUOTED}
    """,
    re.VERBOSE,
)
_INDEX = re.compile(r"\[.*\]")
# The parts of these have flags of their own.
_GROUP = re.compile(r"^(arms?|auto_conclude)\.")
# Where a command's parameter is not named for the field.
_PARAMETERS = {
    "arms.name": "arms",
    "arm.name": "arm",
    "experiment": "name",
    "reward": "value",
    "target": "server",
    "true_means": "true_mean",
    "segment_by": "segment_column",
}


class _Commands(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        commands: Iterable[Any] = self.commands.values()
        rows = [(each.rich_help_panel, each.name, each.help.split("\n")[0]) for each in commands]
        _write_help(formatter, [*rows, *(_help_row(each, ctx) for each in self.get_params(ctx))])

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:  # it quotes what was typed, and escapes too little
            error.message = printable(error.message)
            raise


class _Command(TyperCommand):
    """It writes its own help, since typer's names Python's types, as in `--json <bool>`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(_usage(each) for each in self.params if _is_argument(each))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_help(formatter, (_help_row(each, ctx) for each in self.get_params(ctx)))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            if ctx.ignore_unknown_options:  # so that -1 is a value; a misspelt flag must still fail
                strict = copy(ctx)
                strict.ignore_unknown_options = False
                self.make_parser(strict).parse_args([re.sub(r"^-(?!-|h$)", "", a) for a in args])
            self._refuse_repeats(ctx, args.copy())
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            flag = getattr(error, "option_name", "")  # one that the command does not have
            if self.name == "update" and is_fixed(flag):
                ctx.fail(f"{flag} is fixed at creation; to change it, create a new experiment")
            raise

    def _refuse_repeats(self, ctx: Any, args: list[str]) -> None:
        """The parser keeps a flag's last value only, so this parses as if each were a list."""
        lists: Any = copy(self)
        lists.params = list(map(copy, self.params))
        single = [each for each in lists.params if each.metavar in _DATA and not each.multiple]
        for each in single:
            each.multiple = True
        given, *_ = lists.make_parser(ctx).parse_args(args)
        for each in single:
            if len(set(given.get(each.name, ()))) > 1:
                ctx.fail(f"{each.opts[0]} is given twice, with different values; give it once")

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (banditd.InvalidArgument, banditd.Conflict, banditd.NotFound) as refusal:
            if not ctx.params.get("file"):  # whose keys are the API's fields
                spellings = {str(each.name): _spelling(each) for each in self.params}
                refusal.args = (_as_typed(str(refusal), spellings),)
            raise


def _as_typed(message: str, spellings: Mapping[str, str]) -> str:
    """A refusal, with each field of the API named as the user would type it. `spellings` has a
    command's flags and arguments, by the names of its parameters."""

    def spell(field: str) -> str:
        path = _INDEX.sub("", field)
        name = _PARAMETERS.get(path, "")
        first, *parts = [name] if name in spellings else _GROUP.sub("", path).split(".")
        key = found[0] if (found := re.search(_QUOTED, field)) else ""
        return " ".join([spellings[first], *parts, key]).rstrip() if first in spellings else field

    def replace(found: re.Match[str]) -> str:
        if found["subject"]:
            return spell(found["subject"])
        if found["field"] and (flag := spell(found["field"])).startswith("--"):
            return found["lead"] + flag
        return found[0]

    return _FIELD_OR_QUOTED.sub(replace, message)


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _spelling(parameter: Any) -> str:
    """An argument as the usage line has it, or a flag."""
    return str(parameter.display_name_raw.upper() if _is_argument(parameter) else parameter.opts[0])


def _usage(argument: Any) -> str:
    name = _spelling(argument) + "..." * (argument.nargs != 1)
    return name if argument.required else f"[{name}]"


def _write_help(formatter: Any, rows: Iterable[tuple[str, str, str]]) -> None:
    sections = defaultdict(list)
    for section, term, meaning in rows:
        sections[section].append((term, meaning))
    for section, own in sections.items():
        with formatter.section(section):
            formatter.write_dl(own)


def _help_row(parameter: Any, ctx: Any) -> tuple[str, str, str]:
    if _is_argument(parameter):
        return "Arguments", _spelling(parameter), parameter.help
    short_first = sorted(parameter.opts, key=lambda flag: flag.startswith("--"))
    term = ", ".join([*short_first, *parameter.secondary_opts])
    if not parameter.is_flag:
        kind = parameter.display_type(ctx).strip("<>").removesuffix(" range")
        term += f" {parameter.metavar or _VALUE_NAMES.get(kind, kind)}"
    return parameter.rich_help_panel or "Options", term, " ".join(_sentences(parameter))


def _sentences(option: Any) -> Iterable[str]:
    yield option.help
    if option.min is not None and option.max is not None:
        yield f"From {option.min:,} to {option.max:,}."
    elif option.min:
        yield f"At least {option.min:,}."
    if not option.is_flag and option.default not in (None, ""):
        yield f"Default: {str(option.default).removesuffix('.0')}."
    if option.envvar:
        yield f"[${option.envvar}]"


app = typer.Typer(
    cls=_Commands,
    rich_markup_mode=None,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)

for command in (*_LOCAL, *_REMOTE):
    app.command(
        command.__name__.rstrip("_").replace("_", "-"),
        cls=_Command,
        rich_help_panel="On this machine" if command in _LOCAL else "With a server",
        epilog=None if command in _LOCAL else VARIABLES_HELP,
        context_settings={"ignore_unknown_options": command in (reward, track)},  # for -1
    )(command if command in _LOCAL else remote_command(command))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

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
