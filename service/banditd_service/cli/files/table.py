"""Named columns of a CSV file, and their numbers, however a person or a spreadsheet saved it."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from banditd_service.cli.files import CSV_ENCODINGS, read_text
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.limits import MAX_MAGNITUDE

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 100
MAX_LINES = 5_000_000
_MAX_LINE_MIB = 1
_COLUMNS_SHOWN = 30
# The text of a row that only lays a table out: none, or Markdown's fence or rule.
_LAYOUT = re.compile(r"(```|~~~) ?[A-Za-z]*|[-:+= ]*")

EMPTY = -0.0  # what a cell with no figure is worth: 0, with a sign by which such cells are counted
_NO_FIGURE = {"", "-", "–", "—", "null", "na", "n/a", "#n/a", "nan", "none", "\\n"}
# Spreadsheets write their truth values in the user's language.
_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "verdadeiro"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso"), 0.0),
}
# Before the digits or after them. Between them, as in 12€50, it would be a decimal point.
_CURRENCY = re.compile(r"^([-+(−]?)\s*[$€£¥₹]\s*|(?<!\s)\s*[$€£¥₹](?=\s*\)?$)")
_SCIENTIFIC = re.compile(r"\d[.,]?(\d*)[eE]\+?(\d\d?)")


def clean(cell: str) -> str:
    """One spelling for the texts that look the same."""
    return unicodedata.normalize("NFC", _visible(cell).strip())


def column_key(name: str) -> str:
    return " ".join(clean(name).split()).casefold()


def _visible(text: str) -> str:
    return text.replace("\ufeff", "").replace("\u200b", "").replace("\xa0", " ")


class Column(NamedTuple):
    name: str
    option: str  # that names it


class Table:
    """Its header is the first line that has all the required columns, in any letter case."""

    def __init__(self, path: Path, required: Sequence[Column]) -> None:
        self.path = path
        self._data = data = _visible(read_text(path, "CSV", CSV_ENCODINGS)).rstrip("\x1a").encode()
        self._last_line = data.count(b"\n") + (not data.endswith(b"\n"))
        if self._last_line > MAX_LINES:
            raise InvalidField(
                f"{path} has {self._last_line:,} lines; keep at most {MAX_LINES:,}, "
                "or add up the rows of each arm"
            )
        if max(map(len, io.BytesIO(data)), default=0) > _MAX_LINE_MIB * 2**20:
            raise InvalidField(f"{path} has a line of over {_MAX_LINE_MIB} MiB; save it as CSV")
        self._header_line, self._delimiter, self.keys = self._find_header(required)

    def place(self, name: str) -> int:
        if self.keys.count(column_key(name)) > 1:
            raise self.error(self._header_line, f"the header has {name} twice; remove one")
        return self.keys.index(column_key(name))

    def error(self, line: int, problem: str) -> InvalidField:
        return InvalidField(f"{self.path}, line {line}: {problem}")

    def rows(self, telling: int, last: int) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line, and its cells: at least up to the place `last`.

        Blank rows, rules and repeats of the header are left out. The cell at the place `telling`
        shows quickly that most rows are none of those.
        """
        width = max(place for place, key in enumerate(self.keys) if key) + 1
        header, delimiter, end = self.keys[:width], quote(self._delimiter), self._header_line

        @lru_cache(maxsize=100_000)
        def is_data(cell: str) -> bool:
            return not _LAYOUT.fullmatch(cell.strip()) and column_key(cell) != header[telling]

        # Only a quote that is never closed can carry a row into the line that is added here.
        lines = chain(islice(self._lines(), self._header_line, None), "\n")
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                line, end = end + 1, self._header_line + reader.line_num
                if end > self._last_line and cells:
                    raise self.error(line, "a quote is never closed; close or remove it")
                if len(cells) < width or not is_data(cells[telling]):
                    text = "".join(cells).strip()
                    if _LAYOUT.fullmatch(text) or [*map(column_key, cells[:width])] == header:
                        continue
                    if len(cells) == 1:
                        fix = f"remove it, or put {delimiter} between its cells"
                        raise self.error(line, f"{quote(text)} is not a row of the table; {fix}")
                    cells += [""] * (last + 1 - len(cells))
                if len(cells) > width and "".join(cells[width:]).strip():
                    fix = f"put quotes around any that holds {delimiter}"
                    raise self.error(
                        line, f"the row has more cells than the header's {width}; {fix}"
                    )
                yield line, cells
        except csv.Error:
            raise self.error(end + 1, "a cell is too long; look for an unclosed quote") from None

    def _lines(self) -> Iterator[str]:
        return map(bytes.decode, io.BytesIO(self._data))

    def _find_header(self, required: Sequence[Column]) -> tuple[int, str, list[str]]:
        """Its line, its delimiter and its columns' keys."""
        nearest, best = None, (0, 1)
        for line, text in enumerate(islice(self._lines(), _MAX_HEADER_LINE), start=1):
            for delimiter in _DELIMITERS:
                start = text[: csv.field_size_limit()]
                names = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True))
                keys = [*map(column_key, names)]
                if not (missing := [one for one in required if column_key(one.name) not in keys]):
                    return line, delimiter, keys
                # For the message: data has no more words than its header, and a title has few.
                words = sum(not re.fullmatch(r"[\W\d]*", key) for key in keys)
                if words > 1 and (likeness := (len(required) - len(missing), words)) > best:
                    nearest, best = self.error(line, _lack(names, missing)), likeness
        example = ",".join(column.name for column in required)
        raise nearest or InvalidField(
            f"{self.path} has no header; start it with a line such as {example}"
        )


def _lack(header: Sequence[str], missing: Sequence[Column]) -> str:
    names = [quote(name) for name in map(clean, header) if name]
    shown = ", ".join(names[:_COLUMNS_SHOWN]) + (", …" if len(names) > _COLUMNS_SHOWN else "")
    options = dict.fromkeys(column.option for column in missing)
    problem = (
        f"the header lacks {_listed([column.name for column in missing])}. "
        f"Its columns are {shown}; choose from them with {_listed([*options])}"
    )
    if "--arm-column" in options:
        problem += ". If each arm has its own column, give it a row instead"
    if "--pulls-column" in options:
        problem += ". If each row is one user, give --reward-column and no --pulls-column"
    return problem


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


class Notation:
    """One way to write numbers. Each method reads a cell, and gives NaN if it is no such thing."""

    def __init__(self, decimal: str, thousands: str) -> None:
        gap = rf"[{thousands}\s'’_]"
        # Groups of two before the last three are the Indian way. An exponent follows no groups.
        grouped = rf"[1-9](?:\d{{0,2}}(?:{gap}\d{{3}})+|\d?(?:{gap}\d\d)+{gap}\d{{3}})"
        fraction = rf"(?:[{decimal}]\d*)?"
        self._number = re.compile(
            rf"[-+]?(?=[{decimal}]?\d)"
            rf"(?:\d*{fraction}|\d{{0,3}}{fraction}[eE][-+]?\d+|(?P<grouped>{grouped}){fraction})"
        )
        self._decimal, self._gap = decimal, re.compile(gap)

    def count(self, cell: str) -> float:
        """A whole number from 0."""
        value = math.nan if may_be_rounded(text := cell.strip()) else self._read(text)
        return value if value.is_integer() and 0 <= value < MAX_MAGNITUDE else math.nan

    def amount(self, cell: str) -> float:
        if not math.isnan(value := self._read(text := cell.strip())):
            return value
        text = _CURRENCY.sub(r"\1", text, count=1).replace("−", "-")
        if text.startswith("(") and text.endswith(")"):  # a loss, in accounts
            text = f"-{text[1:-1].strip()}"
        return self._read(text) if text else math.nan

    def reward(self, cell: str) -> float:
        """Of one decision: an amount or a truth value."""
        word = _WORDS.get(cell.strip().casefold())
        return self.amount(cell) if word is None else word

    def _read(self, text: str) -> float:
        if not (found := self._number.fullmatch(text)):
            return EMPTY if text.casefold() in _NO_FIGURE else math.nan
        digits = self._gap.sub("", text) if found["grouped"] else text
        value = float(digits.replace(self._decimal, ".")) + 0.0  # so that "-0" is not EMPTY
        return value if abs(value) <= MAX_MAGNITUDE else math.nan


NOTATIONS = Notation(decimal=".", thousands=","), Notation(decimal=",", thousands=".")


def may_be_rounded(text: str) -> bool:
    """Whether a count is in a spreadsheet's scientific form, with fewer digits than it has."""
    found = _SCIENTIFIC.fullmatch(text)
    return found is not None and len(found[1]) < int(found[2])
