"""A model turns what has happened into the (n, mean, t) that a policy sees.

It is the twin of store/lua/modules/model.lua. The ledger holds the exact counts, for the audit and
for verification; a model reads it, and may keep a `Memory` of its own beside it.
"""

from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Tallies
from banditd_service.domain.memory import Memory
from banditd_service.domain.rewards import Measure
from banditd_service.stats.arrays import Floats, Mask, Numbers
from banditd_service.stats.model import missing, plain
from banditd_service.stats.model.learner import Model
from banditd_service.stats.model.occasion import Occasion
from banditd_service.stats.model.view import View

__all__ = ["Model", "Occasion", "View", "ledger_view", "load_model", "means"]


def load_model(experiment: Experiment, ledger: Tallies) -> Model:
    """It follows `ledger`, which has a row for each bandit, and starts with an empty memory."""
    return Model(experiment, ledger, Memory.empty(experiment, ledger.pulls.shape))


def ledger_view(measure: Measure, ledger: Tallies, t: float | Numbers, eligible: Mask) -> View:
    """The view that a model with neither memory nor priors gives."""
    of = missing.view if measure.ignore_missing else plain.view
    return of(measure.rewards, ledger, t, eligible)


def means(measure: Measure, ledger: Tallies) -> Floats:
    """The means of `ledger_view`, in reward units."""
    of = missing.means if measure.ignore_missing else plain.means
    return of(measure.rewards, ledger)
