"""A file of units' ids, one a line, however a person or a spreadsheet saved it."""

import io
import re
from pathlib import Path
from typing import NamedTuple

from banditd_service.cli.files import CSV_ENCODINGS, read_text
from banditd_service.domain.errors import InvalidField
from banditd_service.domain.limits import MAX_UNIT_BYTES

MAX_LINES = 5_000_000

# Around an id: what cannot be seen, and what a spreadsheet leaves of empty columns.
_PADDING = " \t\n\xa0\ufeff\u200b\x1a"
_CELL = re.compile(r'[\s,;]*+(?:"((?:[^"]|"")*+)"|([^,;\t]*+))[\s,;]*+')
_NOT_PLAIN = re.compile(r'[",;\t]')
_HEADER = re.compile(
    r"(.*[ _.-])?((unit|user|account|customer|visitor|client|member)(id)?|u?u?id|email)s?",
    re.IGNORECASE,
)


class UnitsFile(NamedTuple):
    ids: list[str]  # each once, in the file's order
    # Those that may instead be rows of several cells, each with the number of its line.
    doubtful: dict[str, int]
    header: str | None  # the first, if it reads as the name of a column


def read_units(path: Path) -> UnitsFile:
    text = read_text(path, "CSV", CSV_ENCODINGS)
    if (lines := text.count("\n") + (not text.endswith("\n"))) > MAX_LINES:
        raise InvalidField(f"{path} has {lines:,} lines; give at most {MAX_LINES:,} at once")
    ids: dict[str, None] = {}
    doubtful: dict[str, int] = {}
    for number, line in enumerate(io.BytesIO(text.encode()), start=1):
        id_ = line.decode().strip(_PADDING)
        if _NOT_PLAIN.search(id_):
            if cell := _CELL.fullmatch(id_):
                id_ = cell[2].strip(_PADDING) if cell[1] is None else cell[1].replace('""', '"')
            else:
                doubtful.setdefault(id_, number)
        if len(line) > MAX_UNIT_BYTES and len(id_.encode()) > MAX_UNIT_BYTES:
            raise InvalidField(
                f"{path}, line {number}: the id has over {MAX_UNIT_BYTES:,} bytes; give one a line"
            )
        if id_:
            ids[id_] = None
    first = next(iter(ids), "")
    return UnitsFile(list(ids), doubtful, first if _HEADER.fullmatch(first) else None)
