"""UCB1 as the textbook has it, sharing no code with the service."""

import math


def ucb1_choice(pulls, sums, alpha=2.0, arms=None):
    """`pulls` and `sums` map arms to counts. Ties go to the fewest pulls, then the earliest."""
    t = sum(pulls.values()) + 1

    def rank(arm):
        n = pulls[arm]
        return (sums[arm] / n + math.sqrt(alpha * math.log(t) / n) if n else math.inf), -n

    return max(arms or pulls, key=rank)
