"""Which situation each run of a batch meets in a round."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.simulation.scenario import Scenario


class Situations:
    """The situations of all a batch's scenarios, in one numbering. Each run has one scenario."""

    def __init__(self, scenarios: Sequence[Scenario]) -> None:
        distinct = {scenario: number for number, scenario in enumerate(dict.fromkeys(scenarios))}
        self.levels = np.concatenate([scenario.levels for scenario in distinct])
        self.gaps = np.concatenate([scenario.gaps for scenario in distinct])
        self._scenario = np.array([distinct[scenario] for scenario in scenarios])
        sizes = np.array([len(scenario.levels) for scenario in distinct])
        self._first = (sizes.cumsum() - sizes)[self._scenario]
        self._changes = scenarios[0].changes
        self._values: Ints | None = None
        if contexts := [scenario.contexts for scenario in distinct if scenario.contexts]:
            self._values = np.concatenate([each.values for each in contexts])
            # The contexts of scenario s divide the stretch from s to s + 1 by their shares.
            self._starts: Floats = np.concatenate(
                [s + (each.shares.cumsum() - each.shares) for s, each in enumerate(contexts)]
            )

    def draw(self, round_: int, runs: int, rng: np.random.Generator) -> Ints:
        """For the first so many runs."""
        if self._values is not None:
            points: Floats = self._scenario[:runs] + rng.random(runs)
            return self._starts.searchsorted(points, "right") - 1
        first: Ints = self._first[:runs]
        return first + bisect_left(self._changes, round_) if self._changes else first

    def values(self, situations: Ints) -> Ints | None:
        return None if self._values is None else self._values[situations]
