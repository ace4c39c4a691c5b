"""The opaque `model` of a log's counts and changes, from which a replay starts or goes on.

It is JSON. Both have the *steering*: the policy, its parameters, the half-life, and any weights
other than 1, by their arms' indexes. A change also has the `noise` that its model starts from, and
counts have the model's memory, if there is any.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any

import numpy as np

from banditd_service.domain.experiment import Experiment
from banditd_service.domain.memory import Memory, Pace
from banditd_service.stats.policies import POLICIES

Handover = dict[str, Any]

_SUMS = ("squares", "arms", "segments")


def steering_of(experiment: Experiment) -> Handover:
    weights = {str(at): arm.weight for at, arm in enumerate(experiment.arms) if arm.weight != 1}
    return policy_of(experiment) | ({"weights": weights} if weights else {})


def policy_of(experiment: Experiment) -> Handover:
    """The part of the steering that the policy's own choices depend on."""
    return {
        "policy": experiment.policy.name,
        "parameters": experiment.parameters,
        "half_life_ms": experiment.half_life_ms,
        "had_half_life": experiment.had_half_life,
    }


def steered(experiment: Experiment, steering: Handover) -> Experiment:
    weights = {int(at): float(weight) for at, weight in dict(steering.get("weights", {})).items()}
    arms = ((arm, weights.get(at, 1.0)) for at, arm in enumerate(experiment.arms))
    return replace(
        experiment,
        arms=tuple(arm if arm.weight == due else replace(arm, weight=due) for arm, due in arms),
        policy=POLICIES[steering["policy"]],
        half_life_ms=steering["half_life_ms"],
        had_half_life=steering["had_half_life"],
        **dict.fromkeys(experiment.parameters) | steering["parameters"],
    )


def write(handover: Handover) -> str:
    return json.dumps(handover, separators=(",", ":"))


def packed(memory: Memory, values: Sequence[Mapping[int, str]]) -> Handover:
    """`values` has each attribute's values by number. The largest result fits one message."""
    rows = np.flatnonzero(memory.segments.any(axis=(0, 2, 3)))
    used = replace(memory, segments=memory.segments[:, rows])
    return {
        "paces": memory.paces,
        "unit_at": memory.unit_at,
        "rows": rows.tolist(),
        "values": [{mark_of(text): number for number, text in each.items()} for each in values],
        **{
            name: base64.b64encode(getattr(used, name).astype("<f8").tobytes()).decode()
            for name in _SUMS
        },
    }


def unpacked(handover: Handover, experiment: Experiment) -> Memory:
    """The memory in a handover, with room for any arms that were added since."""
    memory = Memory.empty(experiment, (1, len(experiment.arms)))
    if "unit_at" not in handover:
        return memory
    memory.paces, memory.unit_at = [Pace(*each) for each in handover["paces"]], handover["unit_at"]
    squares, arms, segments = (np.frombuffer(base64.b64decode(handover[n]), "<f8") for n in _SUMS)
    count, rows = len(arms) // memory.arms.shape[1], handover["rows"]
    memory.squares[0], memory.arms[0, :, :count] = squares, arms.reshape(-1, count)
    memory.segments[0, rows, :, : 1 + count] = segments.reshape(len(rows), 2, 1 + count)
    return memory


def mark_of(value: str) -> str:
    """A short hash that stands for a value in a handover, since a value may have 256 bytes."""
    return blake2b(value.encode(), digest_size=8).hexdigest()
