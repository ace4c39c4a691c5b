"""How many days a test takes until the audit names the right winner, and what lift it can find."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from banditd_service.domain.audit import Standard
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import (
    LONGEST_PERIOD_MS,
    SHARE_OF_AGE,
    period_decisions,
    ripe_ms,
)
from banditd_service.domain.limits import DAY_MS
from banditd_service.stats.arrays import Floats, Ints, Mask
from banditd_service.stats.audit import comparisons
from banditd_service.stats.simulation.blocks import Blocks
from banditd_service.stats.simulation.runs import is_wrong, reached_by, winners
from banditd_service.stats.simulation.scenario import Outcomes, Scores

SHARES = 0.5, 0.8  # of the runs
SPANS = 7, 14, 28  # in days
LEAST_LIFT = 1e-6

_FEWEST_CELLS, _MOST_CELLS = 1000, 6000  # runs × arms
_CELL_DAYS = 200_000  # the work that a quick test may spend on more runs
_ENOUGH_UNIFORM = 0.3  # of the decisions, for every period to have all arms
_FEW_ARMS = 8  # with more, comparing every pair would take too long


@dataclass(frozen=True, slots=True)
class Plan:
    """Every arm is at the `rate`, apart from the second, which has a lift."""

    experiment: Experiment
    outcomes: Outcomes
    rate: float
    per_day: int
    arms: int
    standard: Standard
    seed: int
    is_prompt: bool = False  # the policy has each reward at once, and not about an hour later

    most_days: ClassVar[int] = 365

    @property
    def depends_on_timing(self) -> bool:
        """With prompt rewards, a policy that goes by a score gives each arm in long runs. Arms are
        compared within the hour, so that costs evidence."""
        experiment = self.experiment
        return not experiment.policy.is_random and experiment.uniform_share < _ENOUGH_UNIFORM

    @property
    def wait(self) -> float:
        """The days until a decision counts. Only with scores does every one get a report."""
        return 0 if isinstance(self.outcomes, Scores) else ripe_ms(self.experiment) / DAY_MS

    def days(self, lift: float) -> list[float | None]:
        """For each of SHARES, or None if it is over `most_days`."""
        rng, most = np.random.default_rng(self.seed), self.most_days
        days = self._play(np.full(self._runs(_FEWEST_CELLS), lift), most, SHARES[-1], rng)
        length = reached_by(days, SHARES[-1]) or most
        if (
            cells := min(_CELL_DAYS / length / (1 + 2 * self.is_prompt), _MOST_CELLS)
        ) > 1.5 * _FEWEST_CELLS:
            days = self._play(np.full(self._runs(cells), lift), most, SHARES[-1], rng)
        return [reached_by(days, share) for share in SHARES]

    def smallest_lifts(self, most: float) -> dict[int, list[float | None]]:
        """For each of SPANS and SHARES, or None if no lift up to `most` would do.

        Each run has a lift of its own. A first round of them finds where a second should look.
        """
        rng, low, high = np.random.default_rng(self.seed), LEAST_LIFT, most
        for cells in 2 * _FEWEST_CELLS, _MOST_CELLS:
            lifts = np.geomspace(low, high, self._runs(cells))
            days = self._play(lifts, SPANS[-1], 1, rng)
            found = [[_first(lifts, days <= span, share) for share in SHARES] for span in SPANS]
            low, high = max((found[-1][0] or most) / 2, low), min((found[0][-1] or most) * 2, most)
        return dict(zip(SPANS, found, strict=True))

    def _runs(self, cells: float) -> int:
        return int(cells / max(self.arms, self._pairs(0).shape[1]))

    def _pairs(self, best: int) -> Ints:
        """Without a tolerance only the best arm can rightly win, so only its pairs are needed."""
        if self.standard.tolerance and self.arms <= _FEW_ARMS:
            return comparisons.pairs_to_compare(np.full(self.arms, True), control=0)
        return comparisons.pairs_with(best, np.delete(np.arange(self.arms), best))

    def _play(self, lifts: Floats, most: float, share: float, rng: np.random.Generator) -> Floats:
        """Each run's days, until this share has won. Without the right winner they are infinite."""
        levels = np.full((len(lifts), self.arms), self.rate, dtype=np.float64)
        levels[:, 1] *= 1 + lifts
        pairs, hourly = self._pairs(int(lifts[0] > 0)), self.per_day * LONGEST_PERIOD_MS / DAY_MS
        blocks = Blocks(
            self.experiment, self.outcomes, levels, pairs, rng, is_prompt=self.is_prompt
        )
        days, live = np.full(len(lifts), np.inf), np.arange(len(lifts))
        last, fewest = int((most - self.wait) * self.per_day), period_decisions(self.arms)
        while len(live) and blocks.rounds < last and np.isfinite(days).mean() < share:
            # Looks are the dearest step, so within the first hours they are further apart.
            made = blocks.rounds
            look = made + max(SHARE_OF_AGE * made, min(made / 4, hourly), 1)
            while blocks.rounds < min(look, last):
                # A period opens with a decision, and ends after an hour or once it is full.
                room = max(fewest, int(SHARE_OF_AGE * blocks.rounds))
                blocks.play_period(min(1 + rng.poisson(hourly), room, last - blocks.rounds))
            named = winners(self.experiment, self.standard, pairs, blocks.sums, blocks.ledger)
            is_named = named != comparisons.NOBODY
            is_right = is_named & ~is_wrong(named, blocks.means, self.standard.tolerance)
            days[live[is_right]] = blocks.rounds / self.per_day + self.wait
            live = live[~is_named]
            blocks.keep(~is_named)
        return days


def _first(lifts: Floats, is_found: Mask, share: float) -> float | None:
    """The least of these rising lifts around which this share of the runs found theirs."""
    window = np.bartlett(len(lifts) // 16 * 2 + 1)
    found, tried = (np.convolve(each, window, "same") for each in (is_found, np.ones(len(lifts))))
    return next(iter(lifts[found / tried >= share].tolist()), None)
