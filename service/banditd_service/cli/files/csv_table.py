"""Named columns from a CSV file, however a person or a spreadsheet saved it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from banditd_service.cli.files.text import read_text
from banditd_service.domain.errors import InvalidField, quote

# Excel's plain "CSV" is in the Windows code page. Counts read the same in every one of them.
_ENCODINGS = ("utf_8", "utf_16", "cp1252")
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 100
_MAX_LINES = 5_000_000
_MAX_LINE_MIB = 1
_COLUMNS_SHOWN = 30
# The text of a row that only lays a table out: none, or Markdown's fence or rule.
_LAYOUT = re.compile(r"(```|~~~) ?[A-Za-z]*|[-:+= ]*")


def clean(cell: str) -> str:
    """One spelling for the texts that look the same."""
    return unicodedata.normalize("NFC", _visible(cell).strip())


def column_key(name: str) -> str:
    return " ".join(clean(name).split()).casefold()


class Column(NamedTuple):
    name: str
    option: str  # that names it

    @property
    def key(self) -> str:
        return column_key(self.name)


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    keys: list[str]


class Table:
    """Its header is the first line that has all the required columns, in any letter case."""

    def __init__(self, path: Path, required: Sequence[Column]) -> None:
        self.path = path
        self._data = _visible(read_text(path, "CSV", _ENCODINGS)).rstrip("\x1a").encode()
        self._data = self._data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        self._last_line = self._data.count(b"\n") + (not self._data.endswith(b"\n"))
        if self._last_line > _MAX_LINES:
            raise InvalidField(
                f"{path} has {self._last_line:,} lines; keep at most {_MAX_LINES:,}, "
                "or add up the rows of each arm"
            )
        if max(map(len, io.BytesIO(self._data)), default=0) > _MAX_LINE_MIB * 2**20:
            raise InvalidField(f"{path} has a line of over {_MAX_LINE_MIB} MiB; save it as CSV")
        self._header = self._find_header(required)
        self._always_filled = self.place(required[0])

    def has(self, column: Column) -> bool:
        return column.key in self._header.keys

    def place(self, column: Column) -> int:
        if self._header.keys.count(column.key) > 1:
            raise self.error(self._header.line, f"the header has {column.name} twice; remove one")
        return self._header.keys.index(column.key)

    def cell(self, line: int, column: Column) -> str:
        """For a message, since it reads the file again."""
        _, cells = next(self.rows(after=line - 1))
        return clean(cells[self.place(column)])

    def error(self, line: int, problem: str) -> InvalidField:
        return InvalidField(f"{self.path}, line {line}: {problem}")

    def rows(self, after: int = 0) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line, and its cells as they stand: at least one for every name."""
        header, filled = self._header, self._always_filled
        width = max(place for place, key in enumerate(header.keys) if key) + 1

        @lru_cache(maxsize=100_000)
        def is_data(cell: str) -> bool:
            return not _LAYOUT.fullmatch(cell.strip()) and column_key(cell) != header.keys[filled]

        for line, cells in self._records(max(after, header.line)):
            if len(cells) < width or not is_data(cells[filled]):
                text = "".join(cells).strip()
                if (
                    _LAYOUT.fullmatch(text)
                    or [*map(column_key, cells[:width])] == header.keys[:width]
                ):
                    continue
                if len(cells) == 1:
                    raise self.error(
                        line,
                        f"{quote(text)} is not a row of the table; remove it, "
                        f"or put {quote(header.delimiter)} between its cells",
                    )
                cells += [""] * (width - len(cells))
            if len(cells) > width and "".join(cells[width:]).strip():
                raise self.error(
                    line,
                    f"the row has more cells than the header's {width}; "
                    f"put quotes around any that holds {quote(header.delimiter)}",
                )
            yield line, cells

    def _lines(self) -> Iterator[str]:
        return map(bytes.decode, io.BytesIO(self._data))

    def _records(self, after: int) -> Iterator[tuple[int, list[str]]]:
        # Only a quote that is never closed can carry a record into the line added here.
        lines = chain(islice(self._lines(), after, None), "\n")
        reader = csv.reader(lines, delimiter=self._header.delimiter, skipinitialspace=True)
        line = after + 1
        try:
            for cells in reader:
                end = after + reader.line_num
                if end > self._last_line and cells:
                    raise self.error(line, "a quote is never closed; close or remove it")
                yield line, cells
                line = end + 1
        except csv.Error:
            raise self.error(line, "a cell is too long; look for an unclosed quote") from None

    def _find_header(self, required: Sequence[Column]) -> _Header:
        wanted = {column.key for column in required}
        nearest, best = None, (0, 1)
        for header in self._possible_headers():
            found = len(wanted.intersection(header.keys))
            if found == len(wanted):
                return header
            words = sum(not re.fullmatch(r"[\W\d]*", key) for key in header.keys)
            # A row of data has no more words than its header, and a title has few.
            if words > 1 and (found, words) > best:
                nearest, best = header, (found, words)
        if nearest is None:
            names = ",".join(column.name for column in required)
            raise InvalidField(f"{self.path} has no header; start it with a line such as {names}")
        raise self.error(nearest.line, _lack(nearest, required))

    def _possible_headers(self) -> Iterator[_Header]:
        for number, line in enumerate(islice(self._lines(), _MAX_HEADER_LINE), start=1):
            for delimiter in _DELIMITERS:
                start = line[: csv.field_size_limit()]
                names = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True))
                yield _Header(number, delimiter, names, [*map(column_key, names)])


def _visible(text: str) -> str:
    return text.replace("\ufeff", "").replace("\u200b", "").replace("\xa0", " ")


def _lack(header: _Header, required: Sequence[Column]) -> str:
    missing = [column for column in required if column.key not in header.keys]
    names = [quote(name) for name in map(clean, header.names) if name]
    shown = ", ".join(names[:_COLUMNS_SHOWN]) + (", …" if len(names) > _COLUMNS_SHOWN else "")
    options = dict.fromkeys(column.option for column in missing)
    problem = (
        f"the header lacks {_listed([column.name for column in missing])}. "
        f"Its columns are {shown}; choose from them with {_listed([*options])}"
    )
    if "--pulls-column" in options:
        problem += ". If each row is one user, give --reward-column and no --pulls-column"
    return problem


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
