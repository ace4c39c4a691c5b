"""The text of --help. typer's own names Python's types, as in `--json <bool>`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

_VALUE_NAMES = {"int": "N", "float": "NUMBER", "str": "TEXT", "list[str]": "TEXT", "path": "PATH"}


class CommandWithHelp(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(_usage(each) for each in self.params if is_argument(each))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write(formatter, (_row(each, ctx) for each in self.get_params(ctx)))


class GroupWithHelp(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        commands: Iterable[Any] = self.commands.values()
        rows = [(each.rich_help_panel, each.name, each.help.split("\n")[0]) for each in commands]
        _write(formatter, [*rows, *(_row(each, ctx) for each in self.get_params(ctx))])


def is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def spelling(parameter: Any) -> str:
    """An argument as the usage line has it, or a flag."""
    return str(parameter.display_name_raw.upper() if is_argument(parameter) else parameter.opts[0])


def _usage(argument: Any) -> str:
    name = spelling(argument) + "..." * (argument.nargs != 1)
    return name if argument.required else f"[{name}]"


def _write(formatter: Any, rows: Iterable[tuple[str, str, str]]) -> None:
    sections = defaultdict(list)
    for section, term, meaning in rows:
        sections[section].append((term, meaning))
    for section, own in sections.items():
        with formatter.section(section):
            formatter.write_dl(own)


def _row(parameter: Any, ctx: Any) -> tuple[str, str, str]:
    if is_argument(parameter):
        return "Arguments", spelling(parameter), parameter.help
    term = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if not parameter.is_flag:
        kind = parameter.display_type(ctx).strip("<>").removesuffix(" range")
        term += f" {parameter.metavar or _VALUE_NAMES.get(kind, kind)}"
    return parameter.rich_help_panel or "Options", term, " ".join(_sentences(parameter))


def _sentences(option: Any) -> Iterable[str]:
    yield option.help
    if option.min is not None and option.max is not None:
        yield f"From {option.min:,} to {option.max:,}."
    if not option.is_flag and option.default not in (None, ""):
        yield f"Default: {str(option.default).removesuffix('.0')}."
    if option.envvar:
        yield f"[${option.envvar}]"
