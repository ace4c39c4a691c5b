"""Where simulated visitors come from: typed means, or past results that are taken as the truth."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from banditd import AsyncClient, BanditError, Decision, Selection
from banditd_service.cli.files.counts import Columns, PastTest, read_counts
from banditd_service.cli.options import fraction
from banditd_service.cli.output import figure
from banditd_service.domain import checks, limits
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.memory import OTHER, RESERVED
from banditd_service.stats.arrays import Floats
from banditd_service.stats.simulation.scenario import (
    Coins,
    Contexts,
    Outcomes,
    Resampled,
    Revenue,
    Scenario,
    Scores,
)
from banditd_service.stats.wording import count, named

_MAX_CHANGES = 1000
_ARMS_SHOWN = 20
# Chance is worth a note from this share of the gain from personalising, and of the mean reward.
_NOTED_SHARE_OF_GAIN = 0.2
_NOTED_SHARE_OF_REWARD = 0.01

_DRAWS = 20_000  # of rewards, to estimate that chance


class RewardFlags(NamedTuple):
    """Which kind of reward the flags ask for."""

    low: float | None
    high: float | None
    sigma: float | None
    spend: float | None

    @property
    def is_unbounded(self) -> bool:
        return self.sigma is not None and (self.low, self.high, self.spend) == (None,) * 3

    @property
    def gives_amounts(self) -> bool:
        """Whether a mean is in reward units of the user's choice, and so is no share."""
        return self.spend is None and any(value is not None for value in self)

    @property
    def levels(self) -> tuple[float, float]:
        """The least and the greatest that an arm may have."""
        if self.is_unbounded:
            return -limits.MAX_MAGNITUDE, limits.MAX_MAGNITUDE
        return (0, 1) if self.spend else self.range()

    def outcomes(self) -> Outcomes:
        for flag, value in (("--sigma", self.sigma), ("--spend", self.spend)):
            if value is not None:
                checks.check_number(flag, value, limits.MIN_SCALE)
        if self.spend is not None:
            return self._revenue(self.spend)
        if self.sigma is None:
            return Coins(*self.range())
        return Scores(self.sigma) if self.is_unbounded else Scores(self.sigma, *self.range())

    def check_level(self, source: str, level: float) -> None:
        low, high = self.levels
        if not self.is_unbounded and not low <= level <= high:
            remedy = "the share who buy" if self.spend else "or give --reward-min and --reward-max"
            raise InvalidField(f"{source} has {level!r}; use {low:g} to {high:g}, {remedy}")
        checks.check_number(source, level)

    def settings(self, least_mean: float) -> dict[str, Any]:
        """What an experiment needs for such rewards."""
        if self.is_unbounded:
            return {"sigma": self.sigma, "default_reward": least_mean}
        return {"reward_min": self.low, "reward_max": self.high}

    def range(self) -> tuple[float, float]:
        low, high = self.low or 0.0, 1.0 if self.high is None else self.high
        checks.check_number("--reward-min", low)
        checks.check_number("--reward-max", high)
        if high - low < limits.MIN_SCALE:
            raise InvalidField(f"--reward-max is {high:g}; make it greater than {low:g}")
        return low, high

    def _revenue(self, spend: float) -> Revenue:
        if self.low:
            raise InvalidField("--reward-min is set, but revenue starts at 0; remove it")
        if self.high is None:
            raise InvalidField("--reward-max is missing; with --spend, give the most that counts")
        return Revenue(spend, self.sigma or spend, self.range()[1])


@dataclass(frozen=True, slots=True)
class Source:
    title: str  # the file and test, as the user named them; empty for --means
    scenarios: Sequence[Scenario]
    settings: dict[str, Any]  # that an experiment needs for them
    tests: Sequence[PastTest] = ()  # behind the scenarios
    notes: Sequence[str] = ()  # what was assumed

    def describe_arms(self) -> Iterator[str]:
        """What was read, so that a wrong column or a stray comma shows."""
        if not self.tests:
            means = self.scenarios[0].levels[0]
            yield f"Means: {', '.join(f'{mean:g}' for mean in means[:_ARMS_SHOWN])}"
        arms = [
            f"{past.name and f'Test {named(past.name)}, '}{named(arm)}: "
            f"mean {figure(reward / pulls)} over {count(int(pulls), 'decision')}"
            for past in self.tests
            for arm, pulls, reward in zip(
                past.arms, past.pulls.sum(axis=0), past.reward_sum.sum(axis=0), strict=True
            )
        ]
        yield from arms[:_ARMS_SHOWN]
        if (more := sum(each.arms for each in self.scenarios) - _ARMS_SHOWN) > 0:
            yield f"… and {count(more, 'more arm')}"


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
        means = [fraction(part) for part in text.split(",")]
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


def from_files(
    paths: Sequence[Path],
    columns: Columns,
    test: str | None,
    flags: RewardFlags,
    horizon: int | None = None,
) -> Source:
    outcomes = flags.outcomes() if columns.pulls or flags.spend is not None else Coins()
    if flags.gives_amounts and not columns.is_reward_named:
        raise InvalidField(
            "--sigma or a range is set, but clicks are Bernoulli; remove it, add --spend, "
            "or name a column of amounts with --reward-column"
        )
    tests, notes = read_counts(paths, columns, test, sums_are_amounts=flags.gives_amounts)
    by_row = [past.rewards for past in tests if past.rewards is not None]
    if by_row and (flags.gives_amounts or not all(np.isin(own, (0, 1)).all() for own in by_row)):
        outcomes, levels = _resampled(tests, np.concatenate(by_row), flags)
        flags = flags._replace(low=outcomes.low, high=outcomes.high)
    else:
        levels = [_observed_means(past) for past in tests]
        for extreme in min(map(np.min, levels)), max(map(np.max, levels)):
            flags.check_level(f"the mean of {columns.reward.name}", float(extreme))

    scenarios = []
    for past, own in zip(tests, levels, strict=True):
        contexts = _contexts(past) if columns.segments else None
        scenarios.append(Scenario(own, horizon or int(past.pulls.sum()), outcomes, (), contexts))
    settings = flags.settings(min(float(scenario.means.min()) for scenario in scenarios))
    if columns.segments:
        settings["segment_by"] = _attributes(columns)
        notes = [*notes, *_note_on_gaps(tests), *_note_on_chance(tests, scenarios)]
    title = paths[0].name if len(paths) == 1 else count(len(paths), "file")
    title += "" if test is None else f", test {test}"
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
    # Each context and arm has a pool: a run of `rewards`. An empty one borrows its whole context's.
    starts, stops, levels, rows, pools = [], [], [], 0, 0
    for past in tests:
        sizes = past.pulls.astype(np.int64)
        ends = rows + sizes.cumsum().reshape(sizes.shape)
        starts.append(np.where(sizes, ends - sizes, (ends - sizes)[:, :1]).ravel())
        stops.append(np.where(sizes, ends, ends[:, -1:]).ravel())
        levels.append(pools + np.arange(sizes.size, dtype=float).reshape(sizes.shape))
        rows, pools = ends[-1, -1], pools + sizes.size
    return Resampled(rewards, np.concatenate(starts), np.concatenate(stops), low, high), levels


def _attributes(columns: Columns) -> tuple[str, ...]:
    """The columns' names, changed as little as makes them valid and distinct as attributes."""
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
        chance += scenario.horizon * _gain_by_chance(scenario, past.pulls, rng)
        reward += abs(scenario.even_split_reward)
    if min(seen, chance) <= _NOTED_SHARE_OF_REWARD * reward or chance < _NOTED_SHARE_OF_GAIN * seen:
        return []
    return [
        "The file has few decisions for each context: chance alone could explain about "
        f"{min(round(chance / seen, 1), 1):.0%} of what personalising can gain in it. "
        "Expect less of a real site, or use fewer segment columns."
    ]


def _observed_means(past: PastTest) -> Floats:
    """An arm that a context never got is average there, and so adds nothing to personalising."""
    average = past.reward_sum.sum(axis=1, keepdims=True) / past.pulls.sum(axis=1, keepdims=True)
    return np.where(past.pulls > 0, past.reward_sum / np.maximum(past.pulls, 1), average)


def _contexts(past: PastTest) -> Contexts:
    """The service tells apart the values that come first, which tend to be the commonest."""
    shares = past.pulls.sum(axis=1) / past.pulls.sum()
    columns = []
    for values in zip(*past.contexts, strict=True):
        traffic = defaultdict[str, float](float)
        for value, share in zip(values, shares.tolist(), strict=True):
            traffic[value] += share
        ordinary = [value for value in traffic if value not in RESERVED]
        common = sorted(ordinary, key=traffic.__getitem__, reverse=True)[: limits.MAX_VALUES]
        numbers = RESERVED | {value: number for number, value in enumerate(common, start=1)}
        columns.append([numbers.get(value, OTHER) for value in values])
    return Contexts(shares, np.array(columns, dtype=np.int64).T)


def _gain_by_chance(scenario: Scenario, pulls: Floats, rng: np.random.Generator) -> float:
    """What a decision would seem to gain by the best arm for its context, over the best single arm.

    That is, if the arms differed alike in every context, and each mean came from so many pulls.
    """
    shares = scenario.decisions(1)
    cells = rng.choice(len(shares), _DRAWS, p=shares), rng.integers(scenario.arms, size=_DRAWS)
    rewards = scenario.outcomes.draw(scenario.levels[cells], rng)
    errors = rewards.std() / np.sqrt(np.where(pulls > 0, pulls, np.inf))
    seen = rng.normal(scenario.steady_means, errors, (max(1, _DRAWS // pulls.size), *pulls.shape))
    return float((seen.max(axis=-1) @ shares - (shares @ seen).max(axis=-1)).mean())


class Visitors:
    """A scenario played against a real service. Its sums are expected rewards, of those sent."""

    def __init__(
        self, source: Source, arms: Sequence[str], contexts: Sequence[tuple[str, ...]], seed: int
    ) -> None:
        (self.scenario,) = source.scenarios
        self.settings, self.arms = source.settings, arms
        self.means = dict(zip(arms, self.scenario.steady_means.tolist(), strict=True))
        self.sent, self.expected_reward = 0, 0.0
        attributes = source.settings.get("segment_by", ())
        self._contexts = [dict(zip(attributes, values, strict=True)) for values in contexts]
        self._numbers = {arm: number for number, arm in enumerate(arms)}
        self._visits = np.zeros(len(contexts))
        self._rng = np.random.default_rng(abs(seed))

    @property
    def best_reward(self) -> float:
        return float(self._visits @ self.scenario.means.max(axis=1))

    @property
    def even_split_reward(self) -> float:
        return float(self._visits @ self.scenario.means.mean(axis=1))

    def single_arm_reward(self, arm: str) -> float:
        return float(self._visits @ self.scenario.means[:, self._numbers[arm]])

    async def visit(self, client: AsyncClient, experiment: str, count: int) -> None:
        scenario = self.scenario
        contexts = self._rng.choice(len(self._contexts), count, p=scenario.decisions(1))
        selections = [Selection(experiment, context=self._contexts[each]) for each in contexts]
        decisions: list[Decision] = []
        for answer in await client.select_many(selections):
            if isinstance(answer, BanditError):
                raise answer
            decisions.append(answer)
        # An arm that the user has added meanwhile gets no reports.
        known = [place for place, each in enumerate(decisions) if each.arm in self._numbers]
        cells = contexts[known], [self._numbers[decisions[place].arm] for place in known]
        rewards = scenario.outcomes.draw(scenario.levels[cells], self._rng).tolist()
        await client.report_many(zip([decisions[place] for place in known], rewards, strict=True))
        self.sent += count
        self.expected_reward += float(scenario.means[cells].sum())
        np.add.at(self._visits, contexts, 1)
