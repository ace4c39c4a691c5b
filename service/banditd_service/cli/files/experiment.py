"""An experiment's definition from a TOML file, as arguments for the client's `create`."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import MISSING
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

from banditd_service.cli.files import read_text
from banditd_service.cli.options import client_type, duration, is_share, share
from banditd_service.domain import kinds
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.settings import settings_of

_MAX_FILES = 10_000
_FENCED = re.compile(r"(\s*)(```|~~~)[ A-Za-z]*(\n.*\n)\2\s*", re.DOTALL)  # as in Markdown
_OTHER_TYPES: dict[type, str] = {list: "a list", dict: "a table"}


def find_experiment_files(paths: Iterable[Path]) -> list[Path]:
    """The files that are named, and the TOML files anywhere under the folders; each once."""
    found: dict[str, Path] = {}
    for path in paths:
        under = _files_under(path, set()) if path.is_dir() else [path]
        if not (files := sorted(islice(under, _MAX_FILES + 1))):
            raise InvalidField(f"{path} has no .toml file; name the folder of your experiments")
        found |= {os.path.realpath(file): file for file in files}
        if len(found) > _MAX_FILES:
            raise InvalidField(f"there are over {_MAX_FILES:,} files; apply fewer at once")
    return list(found.values())


def _files_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Not hidden ones, which editors, macOS and Kubernetes leave there. Links may form a loop."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _files_under(path, seen)
        elif path.suffix.lower() == ".toml":
            yield path


def read_experiment_file(path: Path) -> dict[str, Any]:
    text = read_text(path, "TOML", ("utf_8", "utf_16"))
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1] + fenced[3]  # which keeps the lines' numbers
    try:
        return _table("", tomllib.loads(text), Experiment)
    except (ValueError, RecursionError) as error:
        raise InvalidField(f"{path} is not valid TOML: {error}{_cause(text, error)}") from None
    except InvalidField as error:
        raise InvalidField(f"{path}: {error}") from None


def _cause(text: str, error: Exception) -> str:
    """What stands at the place that the parser names, where it may be hard to see."""
    if not (place := re.search(r"at line (\d+), column (\d+)\)$", str(error))):
        return ""
    line, column = text.split("\n")[int(place[1]) - 1], int(place[2]) - 1
    if not (char := line[column : column + 1]).isascii():
        name = unicodedata.name(char, "character").lower()
        return f". That is a {name}, {char!a}; outside straight quotes, type plain ASCII"
    is_value = str(error).startswith("Invalid value")
    return f", in {quote(line.strip())}" + "; put quotes around text" * is_value


def _table(prefix: str, table: dict[str, Any], of: type) -> dict[str, Any]:
    declared = {each.name: each for each in settings_of(of)}
    for key in table:
        if key not in declared:
            raise InvalidField(f"{quote(prefix + key)} is no setting; {_hint(key, list(declared))}")
    for key in _needed(of):
        if key not in table and key != "policy":
            raise InvalidField(f"{prefix}{key} is missing; add it")
    return {key: _value(prefix + key, declared[key].kind, value) for key, value in table.items()}


def _needed(of: type) -> list[str]:
    return [each.name for each in settings_of(of) if each.default is MISSING]


def _hint(key: str, known: list[str]) -> str:
    if any(each.name == key for each in settings_of(Experiment)):
        return "move it above the first [section]"
    if close := get_close_matches(key.lower(), known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"use {', '.join(known)}"


def _value(field: str, kind: kinds.Kind, value: Any) -> Any:
    match kind:
        case kinds.Duration():
            return duration(field, str(value))
        case kinds.Names():
            names = _expect(field, value, (list, str), "a list of names in quotes")
            listed = [names] if isinstance(names, str) else names
            return [_expect(field, name, (str,), "names in quotes") for name in listed]
        case kinds.Number() if is_share(kind):
            return share(field, str(value))
        case kinds.Number():
            return _expect(field, value, (int, float), "a number without quotes")
        case kinds.Flag():
            return _expect(field, value, (bool,), "true or false")
        case kinds.Group(of) if needed := _needed(of):
            wanted = f"{{ {', '.join(f'{key} = …' for key in needed)} }}"
            return _group(field, _expect(field, value, (dict,), wanted), of)
        case kinds.Group(of):
            _expect(field, value, (bool, dict), f"true, or an [{field}] section")
            return value if isinstance(value, bool) else _group(field, value, of)
        case kinds.GroupList(of):
            items = _expect(field, value, (list,), f"a list, or [[{field}]] sections")
            return [_group(f"{field}[{index}]", item, of) for index, item in enumerate(items)]
    return _expect(field, value, (str,), "text in quotes")


def _group(field: str, value: Any, of: type) -> Any:
    _expect(field, value, (str, dict), "a name in quotes")
    table = {"name": value} if isinstance(value, str) else value
    return client_type(of)(**_table(f"{field}.", table, of))


def _expect(field: str, value: Any, types: tuple[type, ...], wanted: str) -> Any:
    if type(value) not in types:
        shown = _OTHER_TYPES.get(type(value)) or str(value).lower()
        shown = quote(value) if type(value) is str else shown
        raise InvalidField(f"{field} is {shown}; use {wanted}")
    return value
