"""Thompson sampling (1933): the largest draw from Beta(1 + n mean, 1 + n (1 − mean))."""

from banditd_service.stats.arrays import Floats
from banditd_service.stats.policies.situation import Situation

DETERMINISTIC = False


def score(situation: Situation) -> Floats:
    if situation.rng is None:
        raise ValueError("Thompson sampling needs a random generator")
    means, pulls = situation.means, situation.pulls
    return situation.rng.beta(1 + pulls * means, 1 + pulls * (1 - means))
