"""The audit of each value of an attribute: the policy's favourite there, and the arms' lifts."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from banditd_service.domain.audit import SegmentArmAudit, SegmentAudit
from banditd_service.domain.history import Snapshot, ripe_ms, slot_ms
from banditd_service.domain.memory import EVERYONE, segment_row
from banditd_service.domain.segments import Segment
from banditd_service.stats.arrays import Mask
from banditd_service.stats.audit import evidence
from banditd_service.stats.audit.comparisons import (
    Comparisons,
    Moments,
    pair_error,
    pair_sums,
    pairs_with,
)
from banditd_service.stats.audit.contest import Margin, margins_of
from banditd_service.stats.audit.winner import Standings
from banditd_service.stats.model import Model


def breakdown(
    snapshot: Snapshot, model: Model, confidence: float, *, is_early_look: bool = False
) -> Iterator[SegmentAudit]:
    """Every segment shown is another chance of a false lift, so they share the error."""
    experiment, active = snapshot.experiment, evidence.active_arms(snapshot)
    error = pair_error(confidence, len(experiment.arms)) / max(len(snapshot.segments), 1)
    t = int(snapshot.totals.pulls.sum()) + 1
    for segment in snapshot.segments:
        rows = np.array([[EVERYONE, segment_row(segment.attribute, segment.number)]])
        view = model.view_in(t, active, snapshot.now_ms, rows)
        is_known = active & (view.n[0] > 0)
        # An active arm that is untried ranks below every mean, and a retired one lower still.
        favourite = np.where(is_known, view.mean[0], active - 2).argmax()
        margins = _margins(snapshot, segment, error, is_early_look)
        yield SegmentAudit(
            experiment.segment_by[segment.attribute],
            segment.value,
            int(segment.pulls.sum()),
            experiment.arms[favourite].name,
            tuple(
                SegmentArmAudit(
                    experiment.arms[arm].name, int(segment.pulls[arm]), *margins.get(arm, Margin())
                )
                for arm in experiment.active_arms
            ),
        )


def _margins(
    snapshot: Snapshot, segment: Segment, error: float, is_early: bool
) -> dict[int, Margin]:
    """Uniform decisions treat all arms alike at every moment, so they need no periods."""
    experiment = snapshot.experiment
    control = experiment.control_index
    pairs = pairs_with(control, np.setdiff1d(experiment.active_arms, [control]))[::-1]
    # A slot that ends later than any of today's can is a longer one, of format 2.
    age_ms = snapshot.now_ms - segment.slot_ends_ms
    ripe = (age_ms >= ripe_ms(experiment)) | (age_ms < -slot_ms(experiment))
    counted = ripe | is_early | _is_nearly_complete(snapshot, segment)

    def compare(is_final: Mask) -> Comparisons:
        pulls, reports, total, squares = np.moveaxis(segment.uniform[counted], -1, 0)
        defaults = (pulls - reports) * (is_final[counted, None] & (not experiment.ignore_missing))
        default = experiment.rewards.default
        by_slot = reports + defaults, total + defaults * default, squares + defaults * default**2
        sums = pair_sums(Moments(*np.sum(by_slot, axis=1)), pairs)
        return Comparisons(pairs[0], pairs[1], sums, error, is_randomized=True)

    direct = replace(compare(ripe | is_early), if_unreported=compare(counted))
    return margins_of(Standings(direct), direct.is_known, direct.difference, experiment.rewards)


def _is_nearly_complete(snapshot: Snapshot, segment: Segment) -> Mask:
    """Whether each slot may count before it is ripe."""
    totals, (pulls, reports) = snapshot.totals, segment.uniform[..., :2].sum(axis=1).T
    fewest = evidence.fewest_to_count_early(totals.pulls.sum(), totals.observations.sum())
    complete: Mask = (pulls >= fewest) & (reports >= evidence.NEARLY_COMPLETE * pulls)
    return complete & (not evidence.may_grow(snapshot))
