"""Which arms harm a guardrail, and whether the arm that would win has been shown to be safe."""

from collections.abc import Iterator

import numpy as np

from banditd_service.domain.audit import Harm
from banditd_service.domain.experiment import Metric
from banditd_service.stats.arrays import Floats, Mask, sum_by
from banditd_service.stats.audit.comparisons import Comparisons
from banditd_service.stats.audit.contest import Contest

_SUSPICIOUS = 1.645  # standard errors, which an arm at the margin exceeds at one look in twenty


def guardrails(contest: Contest) -> Iterator[tuple[int, Metric]]:
    """Each with the number of its measure."""
    metrics = enumerate(contest.snapshot.experiment.metrics, 1)
    return ((number, metric) for number, metric in metrics if metric.guardrail)


def harms(contest: Contest) -> Iterator[Harm]:
    """In the order of the metrics, and for each in the order of the arms."""
    experiment = contest.snapshot.experiment
    for number, metric in guardrails(contest):
        compared = contest.periods[number].compared
        is_harm = _is_worse(compared, metric, metric.margin)
        is_harm &= contest.active[compared.arm] & (compared.rival == experiment.control_index)
        if not is_harm.any():
            continue
        # Selling more brings more refunds, unless the metric is a mean over the buyers.
        is_explained = np.zeros_like(is_harm)
        if metric.lower_is_better and not (metric.per_reward or metric.ignore_missing):
            own, other = contest.early_looks[0].compared.means
            # A starved control brings no more evidence to wait for, so one look must decide.
            errors = _SUSPICIOUS if contest.starves else None
            with np.errstate(all="ignore"):
                lift = np.where(own > other, (own - other) / np.abs(other), 0)
                is_explained = ~_is_worse(compared, metric, lift, errors)
        for arm, by_sales in sorted(zip(compared.arm[is_harm], is_explained[is_harm], strict=True)):
            is_pardoned = metric.name in experiment.arms[arm].pardoned
            yield Harm(experiment.arms[arm].name, metric.name, bool(by_sales), is_pardoned)


def looks_harmful(contest: Contest, number: int, metric: Metric) -> bool:
    """Whether the reports so far make the leader look worse than the margin. It is no proof."""
    seen, control = contest.early_looks[number].compared, contest.snapshot.experiment.control_index
    seen = seen.only((seen.arm == contest.leader) & (seen.rival == control))
    return bool(_is_worse(seen, metric, metric.margin, _SUSPICIOUS).any())


def is_awaited(contest: Contest, number: int) -> bool:
    """Whether most decisions may still get a report of this measure."""
    snapshot, cells = contest.snapshot, contest.snapshot.cells_of(number)
    is_done = contest.periods[number].nearly_complete(snapshot.settled)
    decisions = sum_by(cells.bucket, cells.tallies.pulls, len(is_done))
    return bool(decisions[~is_done].sum() >= decisions[is_done].sum())


def _is_worse(
    compared: Comparisons, metric: Metric, share: Floats | float, errors: float | None = None
) -> Mask:
    """Than the rival, by over this share of its mean: by the interval, or by so many errors."""
    side = 1 if metric.lower_is_better else -1
    is_worse = side * compared.excess(side * share) > (errors or compared.boundary)
    if compared.if_unreported:
        return is_worse & _is_worse(compared.if_unreported, metric, share, errors)
    return is_worse
