"""Which arms are clearly worse than the control on a guardrail metric, and which look it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from banditd_service.domain.experiment import Metric, WinnerBasis
from banditd_service.stats.audit.comparer import Comparer
from banditd_service.stats.audit.comparisons import Comparisons
from banditd_service.stats.audit.evidence import active_arms

_SUSPICIOUS = 1.645  # standard errors, which an equal arm exceeds at one look in twenty


@dataclass(frozen=True, slots=True)
class Harm:
    """An arm that is clearly worse than the control on a guardrail.

    It has no basis if only an early look at the reports so far shows it. That keeps the arm from
    winning, since a reward may be final long before a refund is. But it does not take the arm out
    of the others' way, since an early look favours whichever arm's reports come later.
    """

    arm: int
    metric: Metric
    basis: WinnerBasis | None  # the strongest that shows it
    shown_by: Comparer


def harms(comparers: Iterable[Comparer]) -> Iterator[Harm]:
    """In the order of the metrics, and for each in the order of the arms."""
    for comparer in comparers:
        metric = comparer.snapshot.experiment.metrics[comparer.measure - 1]
        if not metric.guardrail:
            continue
        counted = _harming(comparer, comparer.adaptive, metric)
        randomized = _harming(comparer, comparer.on(WinnerBasis.RANDOMIZED), metric)
        for arm in sorted(counted | _harming(comparer, comparer.early_look, metric)):
            basis = WinnerBasis.RANDOMIZED if arm in randomized else WinnerBasis.ADAPTIVE
            yield Harm(arm, metric, basis if arm in counted else None, comparer)


def suspected(comparers: Iterable[Comparer], arm: int) -> Metric | None:
    """The first guardrail on which the reports so far make the arm look worse. It is no proof."""
    for comparer in comparers:
        experiment = comparer.snapshot.experiment
        metric = experiment.metrics[comparer.measure - 1]
        if not metric.guardrail:
            continue
        seen = comparer.early_look
        scores = seen.only((seen.arm == arm) & (seen.rival == experiment.control_index)).z_scores
        if ((scores if metric.lower_is_better else -scores) > _SUSPICIOUS).any():
            return metric
    return None


def _harming(comparer: Comparer, comparisons: Comparisons, metric: Metric) -> set[int]:
    experiment, ends = comparer.snapshot.experiment, comparisons.intervals
    is_worse = ends.lower > 0 if metric.lower_is_better else ends.upper < 0
    is_worse &= comparisons.rival == experiment.control_index
    is_worse &= active_arms(comparer.snapshot)[comparisons.arm]
    return set(comparisons.arm[is_worse].tolist())
