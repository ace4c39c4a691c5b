"""KL-UCB: the largest q with n kl(mean, q) ≤ ln t. Garivier and Cappé (2011), with c = 0."""

from banditd_service.domain.experiment import Rewards
from banditd_service.stats.arrays import Floats
from banditd_service.stats.divergence import kl_upper
from banditd_service.stats.policies.situation import Situation

DETERMINISTIC = True


def score(situation: Situation) -> Floats:
    return kl_upper(situation.means, situation.log_round / situation.divisor)


def index(scores: Floats, rewards: Rewards) -> Floats:
    return rewards.offset + rewards.scale * scores
