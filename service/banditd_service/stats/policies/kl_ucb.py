"""KL-UCB: the largest q with n kl(mean, q) ≤ ln t. Garivier and Cappé (2011), with c = 0."""

from banditd_service.domain.experiment import Policy
from banditd_service.stats.arrays import Floats, kl_upper
from banditd_service.stats.model import View

POLICY = Policy("kl_ucb", "KL-UCB")


def score(view: View) -> Floats:
    return kl_upper(view.mean, view.log_t / view.nonzero_n)
