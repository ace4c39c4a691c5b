"""Scenarios from typed means, or from a file of past results."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from banditd_service.cli.commands.simulate.rewards import RewardFlags
from banditd_service.cli.files.columns import Columns
from banditd_service.cli.files.counts import PastTest, read_counts
from banditd_service.domain import limits
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.stats.arrays import Floats
from banditd_service.stats.simulation import observed
from banditd_service.stats.simulation.scenario import Coins, Resampled, Scenario

_MAX_CHANGES = 1000
# Chance is worth a note from this share of the gain from personalising, and of the mean reward.
_NOTED_SHARE_OF_GAIN = 0.2
_NOTED_SHARE_OF_REWARD = 0.01


@dataclass(frozen=True, slots=True)
class Source:
    title: str  # the file and test, as the user named them; empty for --means
    scenarios: Sequence[Scenario]
    settings: dict[str, Any]  # that an experiment needs for them
    tests: Sequence[PastTest] = ()  # behind the scenarios
    notes: Sequence[str] = ()  # what was assumed


def from_means(means: str, changes: Sequence[str], flags: RewardFlags, horizon: int) -> Source:
    if len(changes) > _MAX_CHANGES:
        raise InvalidField(f"--means-after is given too often; give at most {_MAX_CHANGES:,}")
    outcomes, schedule = flags.outcomes(), {0: _parse_means("--means", means, flags)}
    for change in changes:
        if not (found := re.fullmatch(r"\s*(\d{1,15})\s*=(.*)", change)):
            raise InvalidField(
                f"--means-after is {quote(change)}; use DECISIONS=MEANS, such as 5000=0.04,0.03"
            )
        after, levels = int(found[1]), _parse_means("--means-after", found[2], flags)
        if after in schedule or after >= horizon:
            raise InvalidField(
                f"--means-after is {quote(change)}; give each change its own number of decisions, "
                f"above 0 and below --horizon, which is {horizon:,}"
            )
        if len(levels) != len(schedule[0]):
            raise InvalidField(
                f"--means-after is {quote(change)}; give {len(schedule[0]):,} means, as in --means"
            )
        schedule[after] = levels
    starts = sorted(schedule)
    table = np.array([schedule[start] for start in starts])
    scenario = Scenario(table, horizon, outcomes, changes=tuple(starts[1:]))
    return Source("", [scenario], flags.settings(float(scenario.means.min())))


def _parse_means(flag: str, text: str, flags: RewardFlags) -> list[float]:
    try:
        means = [float(part) for part in text.split(",")]
    except ValueError:
        means = []
    if not limits.MIN_ARMS <= len(means) <= limits.MAX_ARMS:
        raise InvalidField(
            f"{flag} is {quote(text)}; give {limits.MIN_ARMS} to {limits.MAX_ARMS:,} numbers "
            "with commas between them, such as 0.03,0.04"
        )
    for level in means:
        flags.check_level(flag, level)
    return means


def from_file(
    path: Path, columns: Columns, test: str | None, flags: RewardFlags, horizon: int | None = None
) -> Source:
    outcomes = flags.outcomes() if columns.pulls or flags.spend is not None else Coins()
    if flags.gives_amounts and not columns.is_reward_named:
        raise InvalidField(
            "--sigma or a range is set, but clicks are Bernoulli; remove it, add --spend, "
            "or name a column of amounts with --reward-column"
        )
    counts = read_counts(path, columns, test, sums_are_amounts=flags.gives_amounts)
    tests = counts.tests
    by_row = [past.rewards for past in tests if past.rewards is not None]
    if by_row and (flags.gives_amounts or not all(np.isin(own, (0, 1)).all() for own in by_row)):
        outcomes, levels = _resampled(tests, np.concatenate(by_row), flags)
        flags = flags._replace(low=outcomes.low, high=outcomes.high)
    else:
        levels = [observed.means(past.pulls, past.reward_sum) for past in tests]
        for extreme in min(map(np.min, levels)), max(map(np.max, levels)):
            flags.check_level(f"the mean of {columns.reward.name}", float(extreme))

    scenarios = [
        Scenario(
            own,
            horizon or int(past.pulls.sum()),
            outcomes,
            contexts=observed.contexts(past.contexts, past.pulls) if columns.segments else None,
        )
        for past, own in zip(tests, levels, strict=True)
    ]
    settings = flags.settings(min(float(scenario.means.min()) for scenario in scenarios))
    notes = counts.notes
    if columns.segments:
        settings["segment_by"] = _attributes(columns)
        notes = [*notes, *_note_on_gaps(tests), *_note_on_chance(tests, scenarios)]
    title = path.name if test is None else f"{path.name}, test {test}"
    return Source(title, scenarios, settings, tests, notes)


def _resampled(
    tests: Sequence[PastTest], rewards: Floats, flags: RewardFlags
) -> tuple[Resampled, list[Floats]]:
    """The outcomes, and each test's levels."""
    if flags.sigma is not None or flags.spend is not None:
        flag = "--sigma" if flags.spend is None else "--spend"
        raise InvalidField(f"{flag} is set, but the file has each decision's reward; remove it")
    low, high = flags._replace(
        low=min(float(rewards.min()), 0) if flags.low is None else flags.low,
        high=max(float(rewards.max()), 0) if flags.high is None else flags.high,
    ).range()
    spans, levels, rows, pools = [], [], 0, 0
    for past in tests:
        spans.append(rows + np.reshape(observed.pools(past.pulls), (2, -1)))
        levels.append(pools + np.arange(past.pulls.size, dtype=float).reshape(past.pulls.shape))
        rows, pools = rows + int(past.pulls.sum()), pools + past.pulls.size
    starts, stops = np.concatenate(spans, axis=1)
    return Resampled(rewards, starts, stops, low, high), levels


def _attributes(columns: Columns) -> tuple[str, ...]:
    """The columns' names, as far as an attribute's may have their characters."""
    names: list[str] = []
    for number, column in enumerate(columns.segments, start=1):
        name = re.sub(r"[^A-Za-z0-9._-]", "_", column.name)[: limits.MAX_NAME_LENGTH - 10]
        while name in names:
            name += str(number)
        names.append(name)
    return tuple(names)


def _note_on_gaps(tests: Sequence[PastTest]) -> list[str]:
    lacking = np.concatenate([(past.pulls == 0).any(axis=1) for past in tests])
    note = (
        f"An arm is missing from {lacking.sum():,} of {len(lacking):,} contexts, "
        "and is taken to be average there."
    )
    return [note] if lacking.any() else []


def _note_on_chance(tests: Sequence[PastTest], scenarios: Sequence[Scenario]) -> list[str]:
    seen = chance = reward = 0.0
    rng = np.random.default_rng(0)
    for past, scenario in zip(tests, scenarios, strict=True):
        seen += scenario.best_reward - scenario.best_single_arm_reward
        chance += scenario.horizon * observed.personalising_by_chance(scenario, past.pulls, rng)
        reward += abs(scenario.even_split_reward)
    if min(seen, chance) <= _NOTED_SHARE_OF_REWARD * reward or chance < _NOTED_SHARE_OF_GAIN * seen:
        return []
    return [
        "The file has few decisions for each context: chance alone could explain about "
        f"{min(round(chance / seen, 1), 1):.0%} of what personalising can gain in it. "
        "Expect less of a real site, or use fewer segment columns."
    ]
