"""Adds each arm's prior to a view. Its twin is store/lua/modules/priors.lua."""

from dataclasses import replace

import numpy as np

from banditd_service.domain.experiment import Experiment, Prior
from banditd_service.stats.arrays import Floats
from banditd_service.stats.model.plain import divided, scaled
from banditd_service.stats.model.view import View


def priors_of(experiment: Experiment) -> tuple[Floats, Floats]:
    """Each arm's pulls and scaled mean."""
    priors = [arm.prior or Prior(0, 0) for arm in experiment.arms]
    pulls, means = np.array([(prior.pulls, prior.mean) for prior in priors], dtype=np.float64).T
    return pulls, scaled(experiment.rewards, means)


def with_priors(view: View, pulls: Floats, means: Floats) -> View:
    pulls = pulls * view.eligible
    n = view.n + pulls
    mean = view.mean + divided(pulls, n, 0) * (means - view.mean)
    return replace(view, n=n, mean=mean, t=view.t + pulls.sum(axis=-1))
