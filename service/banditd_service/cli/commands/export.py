"""`banditd export`."""

import csv
import json
import re
import sys
from collections.abc import Iterable
from enum import StrEnum
from itertools import chain
from typing import Annotated, Any

import typer

from banditd import Checkpoint, Client, Experiment, LogEvent
from banditd_service.cli.options.values import Name
from banditd_service.cli.output import note, plain
from banditd_service.cli.output.joined_log import columns, context_columns, joined_rows
from banditd_service.domain.errors import InvalidField

# What a spreadsheet would run as a formula; an apostrophe too, so that escaping can be undone.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠']")
# What it would rewrite as a number, date or truth value. A short whole number reads the same.
_REWRITTEN = re.compile(
    r"(?!(0|[1-9][0-9]{0,10})$)(?=.*\d)[\d\s.,:/%()$€£e+-]+|true|false", re.IGNORECASE
)


class Format(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"


def export(
    client: Client,
    context: typer.Context,
    name: Name,
    format_: Annotated[Format, typer.Option("--format", help="What to write.")] = Format.JSONL,
    spreadsheet: Annotated[
        bool, typer.Option("--spreadsheet", help="CSV with the byte-order mark that Excel needs.")
    ] = False,
    after: Annotated[
        str | None, typer.Option(metavar="CURSOR", help="Resume after the row with this cursor.")
    ] = None,
    settled: Annotated[
        bool, typer.Option("--settled", help="Only decisions whose reward window has closed.")
    ] = False,
    events: Annotated[
        bool, typer.Option("--events", help="Write the log's own events, as JSON Lines.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
) -> None:
    """Write each decision with its reward to standard output."""
    is_csv = format_ is Format.CSV or spreadsheet
    if is_csv and (events or as_json):
        asked = "--spreadsheet" if spreadsheet else "--format csv"
        raise InvalidField(f"--events and --json write JSON Lines; drop them, or {asked}")
    source = context.get_parameter_source("format_")
    if spreadsheet and format_ is Format.JSONL and source and source.name != "DEFAULT":
        raise InvalidField("--spreadsheet writes CSV; drop it, or --format jsonl")
    if events and settled:
        raise InvalidField("--settled picks rows of decisions, not events; drop it, or --events")
    stream = client.export(name, after=after)
    first = next(stream)  # a bad cursor fails here, before any output
    experiment = client.get(name)  # only now, so that it has every metric that the log has
    if isinstance(first, Checkpoint) and first.rounds:
        note(f"This export lacks rounds 1 to {first.rounds:,}, which the log no longer holds.")
    log = chain([first], stream)
    rows = map(_event_row, log) if events else joined_rows(log, experiment, settled=settled)
    if is_csv:
        return _write_csv(rows, experiment, "utf-8-sig" if spreadsheet else "utf-8")
    return _write_jsonl(rows)


def _event_row(event: LogEvent) -> dict[str, Any]:
    return {"event": type(event).__name__.removeprefix("Logged").lower(), **plain(event)}


def _write_jsonl(rows: Iterable[dict[str, Any]]) -> None:
    sys.stdout.writelines(f"{json.dumps(row)}\n" for row in rows)


def _write_csv(rows: Iterable[dict[str, Any]], experiment: Experiment, encoding: str) -> None:
    names, texts = columns(experiment), ["arm", *context_columns(experiment)]
    sys.stdout.reconfigure(encoding=encoding, newline="")  # type: ignore[union-attr]
    writer = csv.DictWriter(sys.stdout, names, lineterminator="\n")
    writer.writerow({name: _as_text(name) for name in names})
    for row in rows:
        for name in texts:
            row[name] = _as_text(row[name])
        if _FORMULA.match(row["decision_id"]):  # it starts with the experiment's name
            row["decision_id"] = f"'{row['decision_id']}"
        if row["exclude_arms"]:
            row["exclude_arms"] = json.dumps(row["exclude_arms"], ensure_ascii=False)
        writer.writerow(row)


def _as_text(name: str) -> str:
    return f"'{name}" if _FORMULA.match(name) or _REWRITTEN.fullmatch(name) else name
