"""The client's experiments as the service holds them, so that a command can apply its rules.

They go through the messages that a call would carry, and so mean just what they would to it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import banditd
from banditd._messages import encode
from banditd._messages.decode import decode
from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.experiment import Experiment, State
from banditd_service.domain.settings import settings_of
from banditd_service.rpc.messages.requests import read_experiment
from banditd_service.rpc.messages.writing import write


def from_arguments(arguments: Mapping[str, Any]) -> Experiment:
    """What the client's `create` would make of these."""
    settings = dict(arguments)
    return read_experiment(encode.experiment(settings.pop("name"), settings))


def to_arguments(experiment: Experiment) -> dict[str, Any]:
    return _settings(decode(banditd.Experiment, write(pb.Experiment, experiment)))


def from_service(live: banditd.Experiment) -> Experiment:
    defined = from_arguments(_settings(live))
    both = zip(defined.arms, live.arms, strict=True)
    arms = tuple(replace(arm, retired_for=its.retired_for) for arm, its in both)
    kept = {name: getattr(live, name) for name in ("winner", "etag", "defaults_version")}
    return replace(defined, arms=arms, state=State(live.state), **kept)


def _settings(experiment: banditd.Experiment) -> dict[str, Any]:
    return {each.name: getattr(experiment, each.name) for each in settings_of(Experiment)}
