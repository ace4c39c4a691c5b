"""Past results taken as the truth. Tables are by context and arm."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from banditd_service.domain.limits import MAX_VALUES
from banditd_service.domain.memory import OTHER, RESERVED
from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.simulation.scenario import Contexts, Scenario

_DRAWS = 20_000


def means(pulls: Floats, reward_sum: Floats) -> Floats:
    """An arm that a context never got is average there, and so adds nothing to personalising."""
    average = reward_sum.sum(axis=1, keepdims=True) / pulls.sum(axis=1, keepdims=True)
    return np.where(pulls > 0, reward_sum / np.maximum(pulls, 1), average)


def pools(pulls: Floats) -> tuple[Ints, Ints]:
    """Where the rewards behind each of those means start and stop, among all sorted by cell."""
    sizes = pulls.astype(np.int64)
    stops = sizes.cumsum().reshape(sizes.shape)
    starts = stops - sizes
    return np.where(sizes, starts, starts[:, :1]), np.where(sizes, stops, stops[:, -1:])


def contexts(texts: Sequence[tuple[str, ...]], pulls: Floats) -> Contexts:
    """The service tells apart the values that come first, which tend to be the commonest."""
    shares = pulls.sum(axis=1) / pulls.sum()
    columns = []
    for values in zip(*texts, strict=True):
        traffic = defaultdict[str, float](float)
        for value, share in zip(values, shares.tolist(), strict=True):
            traffic[value] += share
        named = [value for value in traffic if value not in RESERVED]
        common = sorted(named, key=traffic.__getitem__, reverse=True)[:MAX_VALUES]
        numbers = RESERVED | {value: number for number, value in enumerate(common, start=1)}
        columns.append([numbers.get(value, OTHER) for value in values])
    return Contexts(shares, np.array(columns, dtype=np.int64).T)


def personalising_by_chance(scenario: Scenario, pulls: Floats, rng: np.random.Generator) -> float:
    """What a decision would seem to gain by the best arm for its context, over the best single arm.

    That is, if the arms differed alike in every context, and each mean came from so many pulls.
    """
    shares = scenario.decisions(1)
    cells = rng.choice(len(shares), _DRAWS, p=shares), rng.integers(scenario.arms, size=_DRAWS)
    rewards = scenario.outcomes.draw(scenario.levels[cells], rng)
    errors = rewards.std() / np.sqrt(np.where(pulls > 0, pulls, np.inf))
    seen = rng.normal(scenario.steady_means, errors, (max(1, _DRAWS // pulls.size), *pulls.shape))
    return float((seen.max(axis=-1) @ shares - (shares @ seen).max(axis=-1)).mean())
