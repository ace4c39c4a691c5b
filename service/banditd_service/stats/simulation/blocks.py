"""Many runs of a bandit, played a period at a time, so that heavy traffic costs no more than light.

A period's decisions are shared out among the arms, and only the sums of their rewards are drawn.
The policy hears of those when the period ends or, if they are prompt, after each piece of it.
"""

import math
from dataclasses import replace

import numpy as np

from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Tallies
from banditd_service.stats import policies
from banditd_service.stats.arrays import Floats, Ints, Mask, Numbers, kl
from banditd_service.stats.audit.comparisons import SUMS, Moments, pair_sums
from banditd_service.stats.model import Model, Occasion, View
from banditd_service.stats.policies import thompson
from banditd_service.stats.simulation.scenario import Coins, Outcomes, Revenue

# Of the decisions so far. Within a block a score must fall about linearly, pull by pull.
_LARGEST_BLOCK, _FINE_ENOUGH = 1 / 16, 1 / 500
_MOST_PIECES = 4  # of a period, once it is smaller than the largest block
_FALLS = 1e-12, 1e3  # the least and the most that one pull takes off a score
_FAR_BEHIND = 1e15  # in place of an infinite difference of scores
_DRAWS, _KNOTS = 100_000, 9  # an amount's variance is drawn at so many levels, and interpolated
_Z = np.linspace(-9, 9, 361)
_LOG_BELOW = np.log([math.erfc(-z / 2**0.5) / 2 for z in _Z])  # of a normal draw's chance
_CUTS = np.array([-3.5, -1.5, 0, 1.5, 3]).reshape(-1, 1, 1)  # in standard deviations


class Blocks:
    """One run for each row of `levels`. `sums` are what its periods add up to for the `pairs`."""

    def __init__(
        self,
        experiment: Experiment,
        outcomes: Outcomes,
        levels: Floats,
        pairs: Ints,
        rng: np.random.Generator,
        *,
        is_prompt: bool,
    ) -> None:
        self._experiment, self._pairs, self._rng, self.rounds = experiment, pairs, rng, 0
        self._truth = np.array(np.broadcast_arrays(*_truth(outcomes, levels, rng)))
        self._truth[1].clip(0, 1, out=self._truth[1])  # a lift may round past the range's end
        self._is_amount, self._is_prompt = not isinstance(outcomes, Coins), is_prompt
        # The more a pending pull drags its arm's mean down, the sooner the arms change places.
        drag = (self.means.min() - experiment.rewards.default) / experiment.rewards.scale
        self._pieces = min(1 + int(_MOST_PIECES * max(drag, is_prompt)), _MOST_PIECES)
        self.ledger = np.zeros((4, *levels.shape))  # the pulls, and then the rewards' Moments
        self.sums = np.zeros((SUMS, len(levels), pairs.shape[1]))
        self.keep(np.full(len(levels), True))

    @property
    def means(self) -> Floats:
        means: Floats = self._truth[0]
        return means

    def keep(self, runs: Mask) -> None:
        """The others stop for good. Runs lie side by side, which makes sums over arms fast."""
        self._truth, self.ledger, self.sums = (
            each.swapaxes(1, 2).compress(runs, axis=2).swapaxes(1, 2)
            for each in (self._truth, self.ledger, self.sums)
        )
        self._model = Model(self._experiment, Tallies(*self.ledger[:3]))

    def play_period(self, decisions: int) -> None:
        pulls, end, before = self.ledger[0], self.rounds + decisions, self.ledger[1:].copy()
        fine_enough = 0 if self._is_prompt else _FINE_ENOUGH * self.rounds
        piece = math.ceil(max(decisions / self._pieces, fine_enough))
        while (left := end - self.rounds) > 0:
            block = min(left, piece, max(pulls.shape[1], int(_LARGEST_BLOCK * self.rounds)))
            pulls += self._share_out(block)
            self.rounds += block
            if self._is_prompt or self.rounds == end:
                self._hear()
        self.sums += pair_sums(Moments(*(self.ledger[1:] - before)), self._pairs)

    def _hear(self) -> None:
        self.ledger[1:] += self._draw(self.ledger[0] - self.ledger[1])
        if self._experiment.needs_spread:
            (n, total, squares), rewards = self.ledger[1:].sum(axis=2), self._experiment.rewards
            squares -= rewards.offset * (2 * total - n * rewards.offset)
            self._model.memory.squares[:, 0] = squares / rewards.scale**2

    def _share_out(self, block: int) -> Numbers:
        """Each arm's pulls in so many decisions, while no reward comes."""
        experiment, rng, (runs, arms) = self._experiment, self._rng, self.means.shape
        uniform, even = experiment.uniform_share, np.full(arms, 1 / arms)
        if uniform == 1:
            return rng.multinomial(block, even, runs)
        view = self._model.view(self.rounds + 1, np.full(arms, True), Occasion(0))
        drawn = rng.binomial(np.full(runs, block), uniform)
        evenly = rng.multinomial(drawn, even) if uniform else 0
        return evenly + share_out(experiment, view, block - drawn, rng, is_prompt=self._is_prompt)

    def _draw(self, n: Floats) -> Moments:
        _, chance, amount, variance, otherwise = self._truth
        hits = self._rng.binomial(n.T.astype(np.int64), chance.T).T.astype(float)
        total = hits * amount
        if self._is_amount:
            total += np.sqrt(hits * variance) * self._rng.standard_normal(n.T.shape).T
        squares = total**2 / np.maximum(hits, 1) + np.maximum(hits - 1, 0) * variance
        return Moments(hits, total, squares).plus(n - hits, otherwise[0, 0])


def _truth(outcomes: Outcomes, levels: Floats, rng: np.random.Generator) -> list[Floats | float]:
    """The mean; the chance of an amount, its mean and its variance; and the reward otherwise."""
    means = np.vectorize(outcomes.mean, otypes=[np.float64])(levels)
    if isinstance(outcomes, Coins):
        return [means, outcomes.chance(levels), outcomes.high, 0, outcomes.low]
    if isinstance(outcomes, Revenue):
        return [means, levels, outcomes.mean(1), outcomes.draw(np.ones(_DRAWS), rng).var(), 0]
    knots = np.linspace(levels.min(), levels.max(), _KNOTS)
    variances = [outcomes.draw(np.full(_DRAWS, knot), rng).var() for knot in knots]
    return [means, 1, means, np.interp(levels, knots, variances), 0]


def share_out(
    experiment: Experiment,
    view: View,
    decisions: Ints,
    rng: np.random.Generator,
    *,
    is_prompt: bool,
) -> Numbers:
    """Each arm's pulls in each run's next decisions, if the policy learns nothing in them."""
    if experiment.policy == thompson.POLICY:
        return rng.multinomial(decisions, _chances_of_best(view))
    if is_prompt:  # no pull is pending for long enough to drag a mean down
        view = replace(view, pull_worth=math.nan)
    # The others take the best score each time, perhaps after tossing a coin.
    policy, parameters = experiment.policy, experiment.parameters
    *on_heads, scores = policies.rankings(policy, view, parameters)
    tails = {"heads": False} if on_heads else {}
    after = policies.bars(policy, view, parameters | tails, np.arange(view.n.shape[1])[np.newaxis])
    falls = np.clip(scores - after.score, 0, _FALLS[1]) + _FALLS[0]
    heads = rng.binomial(decisions, 0.5) if on_heads else 0
    # The best score gets a whole pull, which rounding would delay for an arm that is seldom tried.
    rest = np.maximum(decisions - heads - 1, 0)
    first = np.arange(scores.shape[1]) == scores.argmax(axis=1, keepdims=True)
    first &= (decisions > heads)[:, np.newaxis]
    pulls = first + _level(scores - first * falls, falls, rest)
    if on_heads:
        pulls[np.arange(len(pulls)), on_heads[0].argmax(axis=1)] += heads
    # Rounded at random, so that each run's add up to its decisions.
    whole: Floats = np.floor(pulls.cumsum(axis=1) + rng.random((len(pulls), 1)))
    whole[:, 1:] -= whole[:, :-1]
    return whole


def _level(scores: Floats, falls: Floats, decisions: Ints) -> Floats:
    """The pulls that bring the best scores down to one level, if each takes its fall off."""
    scores = np.minimum(scores, np.finfo(float).max / 2)
    behind = np.minimum(scores.max(axis=1, keepdims=True) - scores, _FAR_BEHIND)
    # The level cannot sink further than if one arm had all the decisions.
    is_pulled = behind <= (behind + falls * decisions[:, np.newaxis]).min(axis=1, keepdims=True)
    while True:
        room = is_pulled / falls
        depth = (decisions + (room * behind).sum(axis=1)) / room.sum(axis=1)
        pulls: Floats = room * (depth[:, np.newaxis] - behind)
        if pulls.min() >= 0:
            return pulls
        is_pulled &= pulls >= 0


def _chances_of_best(view: View) -> Floats:
    """Thompson sampling's, which can be far too small to find by drawing.

    The range of the best draw is cut into a few stretches. The chance that it falls in one is
    shared among the arms by how much the logarithm of their distribution functions rises there.
    Those come from Peizer and Pratt's normal approximation, which holds far into a Beta's tail.
    """
    n = view.n + 4 / 3
    median = (view.n * view.mean + 2 / 3) / n
    cuts = (median + _CUTS * np.sqrt(median * (1 - median) / n)).max(axis=-1, keepdims=True)
    cuts = cuts.clip(1e-12, 1 - 1e-12)
    m = view.n + 1
    centre = (view.n * view.mean + 0.5) / m
    root = np.sqrt(2 * m * np.maximum(kl(centre, cuts), 0) / (1 + 1 / (6 * m)))
    z = n / m * (cuts - median) * root / np.maximum(abs(cuts - centre), 1e-300)
    log_below = np.interp(z, _Z, _LOG_BELOW)
    rises = np.maximum(np.diff(log_below, axis=0, append=0), 1e-300)
    within = np.diff(np.exp(log_below.sum(axis=-1, keepdims=True)), axis=0, append=1).clip(0)
    chances: Floats = (within * rises / rises.sum(axis=-1, keepdims=True)).sum(axis=0)
    chances /= chances.sum(axis=-1, keepdims=True)
    return chances
