"""An experiment's definition from a TOML file, as arguments for the client's `create`."""

import codecs
import tomllib
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from banditd import Arm, AutoConclude
from banditd_service.cli.values import duration
from banditd_service.domain.errors import InvalidField, quote

Reader = Callable[[str, Any], Any]


def read_experiment_file(path: Path) -> dict[str, Any]:
    raw = path.read_bytes()
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        document = tomllib.loads(raw.decode("utf-16" if is_utf16 else "utf-8-sig"))
        return _table("", document, _EXPERIMENT, required=("name", "arms"))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InvalidField(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidField(f"{path} is not valid TOML: {error}") from None
    except InvalidField as error:
        raise InvalidField(f"{path}: {error}") from None


def _table(
    prefix: str,
    table: dict[str, Any],
    readers: Mapping[str, Reader],
    required: tuple[str, ...] = (),
) -> dict[str, Any]:
    for key in table:
        if key not in readers:
            raise InvalidField(f"{quote(prefix + key)} is no setting; {_hint(key, readers)}")
    for key in required:
        if key not in table:
            raise InvalidField(f"{prefix}{key} is missing; add it")
    return {key: readers[key](prefix + key, value) for key, value in table.items()}


def _hint(key: str, readers: Mapping[str, Reader]) -> str:
    if key in _EXPERIMENT:
        return "move it above the first [section]"
    if close := get_close_matches(key.lower(), readers, n=1):
        return f"did you mean {close[0]!r}?"
    return f"use {', '.join(readers)}"


def _expect(field: str, value: Any, kinds: tuple[type, ...], wanted: str) -> Any:
    if type(value) not in kinds:
        raise InvalidField(f"{field} is {quote(str(value))}; use {wanted}")
    return value


def _of(*kinds: type, wanted: str) -> Reader:
    return lambda field, value: _expect(field, value, kinds, wanted)


_text = _of(str, wanted="text in quotes")
_number = _of(int, float, wanted="a number without quotes")


def _duration(field: str, value: Any) -> Any:
    return duration(field, str(value))


def _arms(field: str, value: Any) -> list[Arm]:
    arms = []
    for index, arm in enumerate(_expect(field, value, (list,), "a list, or [[arms]] sections")):
        place = f"{field}[{index}]"
        table = _expect(place, arm, (str, dict), "a name in quotes")
        settings = {"name": arm} if isinstance(arm, str) else table
        arms.append(Arm(**_table(f"{place}.", settings, _ARM, required=("name",))))
    return arms


def _auto_conclude(field: str, value: Any) -> AutoConclude | bool:
    if isinstance(_expect(field, value, (bool, dict), "true, or an [auto_conclude] section"), bool):
        return bool(value)
    return AutoConclude(**_table(f"{field}.", value, _AUTO_CONCLUDE))


_ARM = {"name": _text, "payload": _text, "retired": _of(bool, wanted="true or false")}
_AUTO_CONCLUDE = {"confidence": _number, "tolerance": _number, "min_duration": _duration}
_EXPERIMENT: dict[str, Reader] = {
    "name": _text,
    "arms": _arms,
    "control": _text,
    "policy": _text,
    "alpha": _number,
    "reward_min": _number,
    "reward_max": _number,
    "sigma": _number,
    "default_reward": _number,
    "reward_window": _duration,
    "unit_ttl": _duration,
    "log_retention": _duration,
    "uniform_share": _number,
    "auto_conclude": _auto_conclude,
}
