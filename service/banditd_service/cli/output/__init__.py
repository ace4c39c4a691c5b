"""Results as JSON or for a terminal. Users' text is never read as markup or control codes."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from datetime import datetime, timedelta
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from banditd_service.stats.wording import count
from banditd_service.stats.wording import printable as printable

MOST_ROWS = 50  # of a list of arms

_NARROWEST_TABLE = 110
_NOISE = 1e-12  # what rounding may leave of a number, as a share of it

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def plain(value: Any) -> Any:
    """As JSON holds it: times in ISO 8601, durations in seconds, and null for an infinity."""
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds")
    if isinstance(value, timedelta):
        return value.total_seconds()
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value]


def print_json(value: object) -> None:
    print(json.dumps(plain(value), indent=2))


def print_result(value: object, as_json: bool, sentence: str) -> None:
    if as_json:
        print_json(value)
    else:
        say(sentence)


def console(*, stderr: bool = False) -> Console:
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def wide_console() -> Console:
    """For tables: better a line that wraps than a figure that does."""
    out = console()
    out.width = max(out.width, _NARROWEST_TABLE)
    return out


def say(text: str = "", style: str = "") -> None:
    out = console()
    out.print(printable(text), style=style, soft_wrap=not out.is_terminal)


def note(text: str, style: str = "") -> None:
    """On standard error, which leaves JSON whole."""
    console(stderr=True).print(printable(text), style=style, soft_wrap=True)


def print_rest(number: int, noun: str) -> None:
    """Ends a list that was cut short, if it was."""
    if number > 0:
        say(f"… and {count(number, noun)}; --json has all.", "dim")


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    """The first `text_columns` are set to the left, and the rest, the figures, to the right."""
    columns = [
        Column(header, overflow="fold")
        if index < text_columns
        else Column(header, justify="right", no_wrap=True)
        for index, header in enumerate(headers)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    wide_console().print(table)


def print_facts(facts: dict[str, object]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        if value not in (None, ""):
            print(f"{name:{width}}  {printable(str(value))}")


def denoised(value: float, *sources: float) -> float:
    """0 in place of what rounding leaves when numbers of the size of `sources` cancel."""
    scale = max((abs(each) for each in sources if math.isfinite(each)), default=0)
    return 0.0 if abs(value) < _NOISE * scale else value


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
