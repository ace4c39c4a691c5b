"""What is known of each arm for one context. Its twin is store/lua/modules/segments.lua.

A context has a *level*, which is what an average arm earns there. Each pull adds its level to the
arm's *expected* reward, for everyone and for each of the context's values. An arm's mean is the
level, times its reward over what was expected of it, times the same ratio for each value. A value's
ratios count only as far as the arms have been seen to differ there from how they do for everyone.
docs/segments.md has the formulas.
"""

from dataclasses import replace

import numpy as np

from banditd_service.domain.memory import EVERYONE
from banditd_service.domain.segments import NUMBERS
from banditd_service.stats.arrays import Floats, Ints
from banditd_service.stats.model.view import View

# Each ratio starts as if it had earned this many rewards of 1, just as expected.
_LEVEL_START, _RATIO_START = 20, 8
_LEAST_NOISE = 1e-6
_LEAST_CHANCE = 0.01  # that a value matters; below it the value costs a decision less time
_ANYONE: Ints = np.array([[EVERYONE]])


def rows_of(values: Ints | None) -> Ints:
    """For each bandit, the rows of `Memory.segments` for everyone and for its context's values."""
    if values is None:
        return _ANYONE
    rows = np.full((len(values), 1 + values.shape[1]), EVERYONE)
    rows[:, 1:] = values + np.arange(1, values.shape[1] * NUMBERS, NUMBERS)
    return rows


def level_in(rows: Floats) -> tuple[Floats, Floats]:
    """The level for everyone and the level in the context, from each bandit's `rows_of`."""
    pulls, total = rows[:, :, 0, 0], rows[:, :, 1, 0]
    overall = (total[:, :1] + 0.5) / (pulls[:, :1] + 1)
    ratios = (total[:, 1:] + _LEVEL_START) / (pulls[:, 1:] * overall + _LEVEL_START)
    return overall, overall * ratios.prod(axis=1, keepdims=True)


def in_context(view: View, rows: Floats) -> View:
    overall, level = level_in(rows)
    noise = np.maximum(np.asarray(view.dispersion)[..., None] * (1 - overall), _LEAST_NOISE)
    start = _RATIO_START * noise
    earned = rows[:, 0, 1, 1:] + start
    ratio = earned / (rows[:, 0, 0, 1:] + start)

    noise, start = noise[..., None], start[..., None]
    expected = rows[:, 1:, 0, 1:] * ratio[:, None] + start
    there = rows[:, 1:, 1, 1:] + start
    surplus = there - expected
    shift = surplus / expected
    log_odds = (surplus * shift / noise - np.log(expected / start)).sum(axis=2, keepdims=True) / 2
    matters = np.maximum(1 / (1 + np.exp(-np.maximum(log_odds, -700))) - _LEAST_CHANCE, 0)

    mean = np.minimum(level * ratio * (1 + matters * shift).prod(axis=1), 1)
    doubt = mean * (1 / earned + (matters / there).sum(axis=1))
    return replace(view, n=np.minimum(view.n, 1 / doubt), mean=mean)
