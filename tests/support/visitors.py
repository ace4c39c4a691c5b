"""Visitors with contexts, served and rewarded in batches."""

import random
from collections import Counter


class Visitors:
    """`reward(context, arm, rng)` says what a visitor does."""

    def __init__(self, api, name, contexts, reward, seed=0):
        self._api, self._name, self._contexts, self._reward = api, name, contexts, reward
        self._rng, self.earned = random.Random(seed), 0

    def come(self, count, at_once=200):
        """Gives how often each arm was given, by the context's values and then the arm."""
        api, rng, given = self._api, self._rng, Counter()
        for _ in range(count // at_once):
            contexts = rng.choices(self._contexts, k=at_once)
            selects = [{"experiment": self._name, "context": each} for each in contexts]
            decisions = [each.response for each in api.call("Batch", selects=selects).selects]
            pairs = list(zip(contexts, decisions, strict=True))
            rewards = [float(self._reward(context, each.arm, rng)) for context, each in pairs]
            api.report_many(self._name, zip(decisions, rewards, strict=True))
            given.update((*context.values(), each.arm) for context, each in pairs)
            self.earned += sum(rewards)
        return given
