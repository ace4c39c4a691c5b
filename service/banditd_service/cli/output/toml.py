"""An experiment as the file that would define it."""

from typing import Any

import tomli_w

from banditd_service.domain import kinds
from banditd_service.domain.definition import as_stated
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.settings import settings_of


def as_toml_file(experiment: Experiment) -> str:
    """Without the settings that are at their defaults, or characters that steer a terminal."""
    table = _table(as_stated(experiment))
    if experiment.auto_conclude and not experiment.uniform_share:
        del table["auto_conclude"]["basis"]  # there is only one that it can be
    text = tomli_w.dumps(table)
    return "".join(
        char if char.isprintable() or char == "\n" else f"\\U{ord(char):08x}" for char in text
    )


def _table(group: Any) -> dict[str, Any]:
    return {
        each.name: _value(each.kind, value)
        for each in settings_of(group.__class__)
        if (value := getattr(group, each.attribute)) != each.default
    }


def _value(kind: kinds.Kind, value: Any) -> object:
    match kind:
        case kinds.Group():
            return _table(value)
        case kinds.GroupList():
            return list(map(_table, value))
        case kinds.Duration() | kinds.Choice() | kinds.PolicyChoice():
            return kind.describe(value)
    return value
