"""A scenario played against a real service."""

from collections.abc import Sequence

import numpy as np

from banditd import AsyncClient, BanditError, Decision, Selection
from banditd_service.cli.commands.simulate.sources import Source


class Visitors:
    """The rewards that it tells of are expected ones, for the visitors sent so far."""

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
