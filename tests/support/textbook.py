"""UCB1 as the textbook has it, and its near ties, sharing no code with the service."""

import math


def ucb1_choice(pulls, sums, alpha=2.0, arms=None):
    """`pulls` and `sums` map arms to counts. Ties go to the fewest pulls, then the earliest."""
    t = sum(pulls.values()) + 1

    def rank(arm):
        n = pulls[arm]
        return (sums[arm] / n + math.sqrt(alpha * math.log(t) / n) if n else math.inf), -n

    return max(arms or pulls, key=rank)


def ucb1_near_ties(pulls, sums, alpha=2.0, arms=None):
    """The arms to draw among while rewards are outstanding, where a pending pull is worth 0."""
    best, t = ucb1_choice(pulls, sums, alpha, arms), sum(pulls.values()) + 1
    if not pulls[best]:
        return [best]

    def score(arm, more=0):
        n = pulls[arm] + more
        return sums[arm] / n + math.sqrt(alpha * math.log(t) / n)

    bar = score(best, 1) + 1e-12
    near = [arm for arm in arms or pulls if arm == best or score(arm) > bar]
    return sorted(near, key=lambda arm: (-score(arm), pulls[arm]))[:16]
