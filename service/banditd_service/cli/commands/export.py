"""`banditd export`, which joins each decision to its reward and metrics in constant memory."""

import json
import marshal
import re
import sqlite3
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from datetime import timedelta
from functools import lru_cache
from itertools import chain, islice
from operator import add
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from banditd import Client, Experiment
from banditd._arguments import qualify
from banditd._calls import read_reason
from banditd._protobuf import decode_event
from banditd.v1 import banditd_pb2 as pb
from banditd_service.cli.files.units import UnitsFile, read_units
from banditd_service.cli.options import Name, option
from banditd_service.cli.output import note, plain, printable
from banditd_service.domain.checks import EXPORT_COLUMNS
from banditd_service.domain.errors import InvalidField, WrongState, quote
from banditd_service.domain.limits import MAX_UNITS_LOOKED_UP

# These would steer a terminal, or start a new row for a reader that ignores quotes.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# Where a spreadsheet would find a formula. In much of the world it starts a cell at a semicolon.
# An apostrophe counts too, so that escaping can be undone.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"\ufeff]*[=+\-@＝＋－＠'])""")
# What it would rewrite as a number, date or truth value. A short whole number reads the same.
_NUMBER = re.compile(
    r"(?!(0|[1-9][0-9]{0,10})$)(?=.*\d)[\d\s.,:/%()$€£e+-]+|true|false", re.IGNORECASE
)
# What it would rewrite although it has words: Mar-1, SEPT2, 5 PM, #N/A, #DIV/0!.
_MONTH = "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sept?|oct|nov|dec"
_DATE_OR_ERROR = re.compile(
    rf"(?=.*\d)(?=.*[a-z])([\d\s.,:/-]|({_MONTH})(ember|ober)?)+([ap]m|(?<= )[ap])?"
    "|#N/A|#[A-Z/0]+[!?]",
    re.IGNORECASE,
)
_NEEDS_QUOTES = re.compile('[",;]')
_BRACES = str.maketrans({"{": "{{", "}": "}}"})  # as `str.format` takes them

_BLOCK_ROUNDS = 4096
_REWARD, _CANCEL, _OTHER = 0, -1, -2  # what an event says of a decision; metrics count from 1

_Format = Literal["jsonl", "csv"]


def export(
    client: Client,
    context: typer.Context,
    name: Name,
    format_: Annotated[_Format, typer.Option("--format", help="What to write.")] = "jsonl",
    spreadsheet: Annotated[
        bool, typer.Option("--spreadsheet", help="CSV with the byte-order mark that Excel needs.")
    ] = False,
    after: Annotated[str | None, option("CURSOR", "Resume after the row with this cursor.")] = None,
    settled: Annotated[
        bool, typer.Option("--settled", help="Only decisions whose reward window has closed.")
    ] = False,
    units_path: Annotated[
        Path | None,
        typer.Option("--units", metavar="FILE", help="Add a unit column for these ids."),
    ] = None,
    events: Annotated[
        bool, typer.Option("--events", help="Write the log's own events, as JSON Lines.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
) -> None:
    """Write each decision with its reward to standard output.

    --units needs the admin's token. Its file, or - for standard input, has one id a line, up to
    5 million lines and 256 MiB. Only each id's latest decision is found, within the unit TTL.

    To archive a live experiment, repeat --events or --settled with --after and your last cursor.
    """
    is_csv = format_ == "csv" or spreadsheet
    if is_csv and (events or as_json):
        asked = "--spreadsheet" if spreadsheet else "--format csv"
        raise InvalidField(f"--events and --json write JSON Lines; drop them, or {asked}")
    source = context.get_parameter_source("format_")
    if spreadsheet and format_ == "jsonl" and source and source.name != "DEFAULT":
        raise InvalidField("--spreadsheet writes CSV; drop it, or --format jsonl")
    if events and settled:
        raise InvalidField("--settled picks rows of decisions, not events; drop it, or --events")
    listed = read_units(units_path) if units_path else None
    rest = client._log_pages(name, after)
    first = next(rest)  # a bad cursor fails here, before any output
    # Read after the export's end is fixed, so that no metric or unit in it is missing.
    experiment = client.get(name)
    if listed and settled and experiment.unit_ttl <= experiment.reward_window:
        raise InvalidField(
            "this experiment forgets a decision's unit as its window closes, so no --settled row "
            "would have one; drop --settled, or archive it with --events"
        )
    units = _look_up(client, name, listed) if listed else None
    if lacking := first.templates[0].checkpoint.rounds:
        note(f"This export lacks rounds 1 to {lacking:,}, which the log no longer holds.")
    pages = chain([first], rest)
    if events:
        sys.stdout.writelines("".join(_event_lines(name, page, units)) for page in pages)
        return
    style = _RowStyle(experiment, units, is_csv=is_csv)
    if is_csv:
        if units and (changed := sum(_inert(each) != each for each in units.values())):
            note(f"Ids changed to stay text in a spreadsheet: {changed:,}. Join on JSON Lines.")
        encoding = "utf-8-sig" if spreadsheet else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, newline="")  # type: ignore[union-attr]
        sys.stdout.write(style.header())
    trimmed_ms = first.times_ms[0] if lacking else 0
    try:
        with closing(sqlite3.connect("")) as file:  # "" is a temporary file
            _Join(experiment, style, file).write(pages, trimmed_ms, settled=settled)
    except sqlite3.OperationalError as error:
        raise WrongState(f"the temporary file failed ({error}); make room, or set TMPDIR") from None


def _look_up(client: Client, name: str, listed: UnitsFile) -> dict[int, str]:
    """The id for each round that has one. Of linked ids, the first in the file."""
    # An id may hold a comma, and only the service can tell that from a row of two cells.
    sample = list(islice(listed.doubtful, MAX_UNITS_LOOKED_UP))
    if sample and not any(client.look_up(name, sample)):
        row, line = next(iter(listed.doubtful.items()))
        raise InvalidField(
            f"--units has several columns in line {line}, {quote(row)}; "
            "keep only the ids' column or, if that is one id, put double quotes around it"
        )
    units: dict[int, str] = {}
    unknown, shared = [], 0
    for id_, round_ in zip(listed.ids, client.look_up(name, listed.ids), strict=True):
        if round_:
            shared += units.setdefault(round_, id_) != id_
        elif id_ != listed.header:
            unknown.append(id_)
    example = f", such as {quote(unknown[0])}" if unknown else ""
    total = len(units) + shared + len(unknown)
    note(f"Ids with no decision: {len(unknown):,} of {total:,}{example}.")
    if shared:
        note(f"Ids left out, since an earlier one in the file shares their decision: {shared:,}.")
    return units


def _rows(page: pb.LogColumns) -> Iterator[tuple[int, str, int, int, float, str]]:
    own = page.cursors, page.times_ms, page.rounds, page.values, page.decision_ids
    return zip(page.template_indexes, *own, strict=True)


def _event_lines(name: str, page: pb.LogColumns, units: Mapping[int, str] | None) -> Iterator[str]:
    formats = [_event_format(name, template, units is not None) for template in page.templates]
    for index, cursor, time_ms, round_, value, id_ in _rows(page):
        unit = json.dumps(units[round_]) if units and round_ in units else "null"
        yield formats[index](cursor, _iso(time_ms), round_, value, id_, unit)


def _event_format(name: str, template: pb.LogEvent, with_unit: bool) -> Callable[..., str]:
    """Writes what a template's events share only once. The result takes the rest."""
    event = decode_event(name, template)
    row = {"event": type(event).__name__.removeprefix("Logged").lower(), **plain(event)}
    if with_unit and "decision_id" in row:
        row["unit"] = None
    own = {"cursor": '"{0}"', "time": '"{1}"', "round": "{2}", "reward": "{3}", "value": "{3}"}
    own |= {"decision_id": json.dumps(qualify(name, "{4}")), "unit": "{5}"}
    cells = (f'"{key}": {own.get(key) or json.dumps(row[key]).translate(_BRACES)}' for key in row)
    return ("{{" + ", ".join(cells) + "}}\n").format


class _RowStyle:
    """How rows are written. What a template's rows share is written once, into a format for `%`."""

    def __init__(
        self, experiment: Experiment, units: Mapping[int, str] | None, *, is_csv: bool
    ) -> None:
        self._experiment, self._is_csv, self.units = experiment, is_csv, units
        # The columns that each row fills in by itself. No metric's own name has a colon.
        self.extras = [each.name for each in experiment.metrics]
        if units is not None:
            self.extras = ["metric:unit" if each == "unit" else each for each in self.extras]
            self.extras.append("unit")
        contexts = (f"context:{attribute}" for attribute in experiment.segment_by)
        self._names = [*EXPORT_COLUMNS, *contexts, *self.extras]
        self._keys = ["" if is_csv else f"{self.text(name)}: " for name in self._names]
        self.absent = "" if is_csv else "null"

    def header(self) -> str:
        return ",".join(map(self.text, self._names)) + "\n"

    def row_format(self, decision: pb.LoggedDecision) -> str:
        """It takes the time, round, reward, delay, status, id and cursor, and then the extras."""
        experiment, id_ = self._experiment, qualify(self._experiment.name, "%s")
        word = ("{}" if self._is_csv else '"{}"').format  # for text that needs no escaping
        excluded = json.dumps(decision.exclude_arms[:], ensure_ascii=not self._is_csv)
        excluded = excluded.replace(";", r"\u003b") if self._is_csv else excluded
        cells = [
            word("%s"),
            "%s",
            _verbatim(self.text(decision.arm)),
            word(read_reason(decision.reason)),
            repr(decision.propensity) if decision.HasField("propensity") else self.absent,
            "%s",
            "%s",
            word("%s"),
            f"'{id_}" if self._is_csv and _FORMULA.match(id_) else word(id_),
            word("%s"),
            _verbatim(self._cell(excluded)) if decision.exclude_arms else self.absent,
            *(_verbatim(self.text(decision.context[each])) for each in experiment.segment_by),
            *["%s"] * len(self.extras),
        ]
        if self._is_csv:
            return ",".join(cells) + "\n"
        return "{" + ", ".join(map(add, self._keys, cells)) + "}\n"

    def text(self, text: str) -> str:
        return self._cell(_inert(text)) if self._is_csv else json.dumps(text)

    def _cell(self, text: str) -> str:
        if self._is_csv and _NEEDS_QUOTES.search(text):
            return '"' + text.replace('"', '""') + '"'
        return text


def _inert(text: str) -> str:
    """So that no spreadsheet or terminal acts on it, or rewrites it."""
    text = _FORMULA.sub("'", _CONTROL.sub(lambda found: printable(found[0]), text))
    return f"'{text}" if _NUMBER.fullmatch(text) or _DATE_OR_ERROR.fullmatch(text) else text


def _verbatim(text: str) -> str:
    """As part of a format for `%`."""
    return text.replace("%", "%%")


class _Join:
    """A reward may follow its decision by a whole window of traffic, so events wait on disk.

    They are filed by their block of rounds, which is read back once its last window has closed.
    """

    def __init__(self, experiment: Experiment, style: _RowStyle, file: sqlite3.Connection) -> None:
        self._style, self._file = style, file
        self._window_ms = experiment.reward_window // timedelta(milliseconds=1)
        self._metrics = {metric.name: place for place, metric in enumerate(experiment.metrics, 1)}
        # The time of each waiting block's last decision, the oldest block first.
        self._latest_ms: dict[int, int] = {}
        file.execute("PRAGMA journal_mode = OFF")
        file.execute("CREATE TABLE waiting (block INTEGER, events BLOB)")
        file.execute("CREATE INDEX by_block ON waiting (block)")

    def write(self, pages: Iterable[pb.LogColumns], trimmed_ms: int, *, settled: bool) -> None:
        """Rows in the order of their rounds. With `settled`, only those whose window has closed."""
        waiting, closed_until_ms = self._latest_ms, 0
        for page in pages:
            self._file_away(page)
            closed_until_ms = page.times_ms[-1] - self._window_ms
            while len(waiting) > 1 and waiting[oldest := next(iter(waiting))] <= closed_until_ms:
                self._write_block(oldest, closed_until_ms, open_too=False)
        if settled and trimmed_ms > closed_until_ms:
            raise WrongState(
                "this log is trimmed before its decisions settle, so --settled would never give "
                "one; archive it with --events, or set log_retention"
            )
        left = 0
        for block in list(waiting):
            left += self._write_block(block, closed_until_ms, open_too=not settled)
        if left:
            note(
                f"Decisions left out until their reward windows close: {left:,}. "
                "To archive a log that may be trimmed before then, use --events."
            )

    def _file_away(self, page: pb.LogColumns) -> None:
        meanings = [self._meaning(template) for template in page.templates]
        decisions: dict[int, list[Any]] = defaultdict(list)
        outcomes: dict[int, list[Any]] = defaultdict(list)
        for index, cursor, time_ms, round_, value, id_ in _rows(page):
            if isinstance(meaning := meanings[index], str):
                decisions[round_ // _BLOCK_ROUNDS].append((round_, time_ms, meaning, id_, cursor))
            elif meaning != _OTHER:
                outcomes[round_ // _BLOCK_ROUNDS].append((round_, time_ms, meaning, value))
        for block, its_decisions in decisions.items():
            self._latest_ms[block] = its_decisions[-1][1]
        filed = [
            (block, marshal.dumps((decisions[block], outcomes[block])))
            for block in {*decisions, *outcomes}
            if block in self._latest_ms  # or else its decisions came before this export's
        ]
        self._file.executemany("INSERT INTO waiting VALUES (?, ?)", filed)

    def _meaning(self, template: pb.LogEvent) -> str | int:
        """For a decision, the format of its row."""
        match template.WhichOneof("event"):
            case "decision":
                return self._style.row_format(template.decision)
            case "reward":
                return _REWARD
            case "metric":
                return self._metrics[template.metric.metric]
            case "cancel":
                return _CANCEL
        return _OTHER

    def _write_block(self, block: int, closed_until_ms: int, *, open_too: bool) -> int:
        """Gives the number of decisions that it left out."""
        decisions, cancelled, rewards = [], set(), {}
        first_ms: dict[int, int] = {}
        absent = self._style.absent
        no_extras = [absent] * len(self._style.extras)
        extras: dict[int, list[Any]] = defaultdict(no_extras.copy)
        query = "SELECT events FROM waiting WHERE block = ? ORDER BY rowid"
        for (filed,) in self._file.execute(query, [block]):
            some, outcomes = marshal.loads(filed)
            decisions += some
            for round_, time_ms, meaning, value in outcomes:
                if meaning == _REWARD:
                    rewards[round_] = value
                    first_ms.setdefault(round_, time_ms)
                elif meaning == _CANCEL:
                    cancelled.add(round_)
                else:
                    extras[round_][meaning - 1] = value
        self._file.execute("DELETE FROM waiting WHERE block = ?", [block])
        del self._latest_ms[block]

        lines, units = [], self._style.units
        for round_, time_ms, row, id_, cursor in decisions:
            is_open = time_ms > closed_until_ms
            if is_open and not open_too:
                break
            if round_ in rewards:
                reward, delay = rewards[round_], (first_ms[round_] - time_ms) / 1000
                status = "rewarded"
            else:
                reward = delay = absent
                status = "cancelled" if round_ in cancelled else "pending" if is_open else "expired"
            if units and round_ in units:
                extras[round_][-1] = self._style.text(units[round_])
            cells = _iso(time_ms), round_, reward, delay, status, id_, cursor
            lines.append(row % (*cells, *extras.get(round_, no_extras)))
        sys.stdout.write("".join(lines))
        return len(decisions) - len(lines)


def _iso(time_ms: int) -> str:
    return f"{_iso_second(time_ms // 1000)}.{time_ms % 1000:03}+00:00"


@lru_cache(maxsize=1)
def _iso_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
