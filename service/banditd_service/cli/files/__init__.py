"""Reading the files that users give."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

from banditd_service.domain.errors import InvalidField

# Excel's plain "CSV" is in the Windows code page. Counts read the same in every one of them.
CSV_ENCODINGS = ("utf_8", "utf_16", "cp1252")

_MAX_MIB = {"CSV": 256, "TOML": 16}
_PACKED = b"PK", b"\xd0\xcf", b"\x1f\x8b", b"PAR1"  # how .xlsx, .xls, .gz and .parquet start


def read_text(path: Path, kind: str, encodings: Sequence[str]) -> str:
    """In the first encoding that fits, with LF for each line end. UTF-16 needs its BOM."""
    from charset_normalizer import from_bytes

    data = _read_bytes(path, kind)
    # The library's own ranking would read a short UTF-8 file with a "™" as Windows-1252, and it
    # would obey a "charset=" in the text.
    fits = from_bytes(
        data, cp_isolation=list(encodings), threshold=math.inf, preemptive_behaviour=False
    )
    fit = min(fits, key=lambda each: encodings.index(each.encoding), default=None)
    if fit is None or "\0" in str(fit):
        problem = "has NUL bytes" if b"\0" in data else "is not text in a known encoding"
        problem = "is a workbook or an archive" if data.startswith(_PACKED) else problem
        raise InvalidField(f"{path} {problem}; save it as {kind} in UTF-8")
    return str(fit).replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path, kind: str) -> bytes:
    most, is_stdin = _MAX_MIB[kind] * 2**20, str(path) == "-"
    try:
        if is_stdin or path.stat().st_size <= most:
            with sys.stdin.buffer if is_stdin else path.open("rb") as file:
                if len(data := file.read(most + 1)) <= most:  # a pipe has no size beforehand
                    return data
    except OSError as error:
        raise InvalidField(f"{path} cannot be read: {error.strerror}") from None
    raise InvalidField(f"{path} is over {_MAX_MIB[kind]} MiB, the limit for {kind}; shorten it")
