"""What a verdict says of segments. Each function gives a sentence, or an empty text."""

from collections import Counter

from banditd_service.domain.audit import Audit, Estimate, SegmentAudit
from banditd_service.domain.history import Snapshot
from banditd_service.stats import wording
from banditd_service.stats.audit.regret import since_when
from banditd_service.stats.wording import named

_ENOUGH_TO_MISS = 100  # decisions


def exception_to_winner(audit: Audit, snapshot: Snapshot) -> str:
    """Names the largest segment in which the winner is clearly not the best."""
    control = snapshot.experiment.control
    for segment in sorted(audit.segments, key=lambda each: -each.pulls):
        margins = {arm.name: arm.difference for arm in segment.arms if arm.difference}
        margins[control] = Estimate()
        best = max(margins, key=lambda name: margins[name].lower)
        if audit.winner in margins and margins[audit.winner].upper < margins[best].lower:
            rival = "the control" if best == control else named(best)
            return f"But {_where(segment)}, it trails {rival}."
    return ""


def unsent_attribute(audit: Audit) -> str:
    values = Counter(each.attribute for each in audit.segments)
    for each in audit.segments:
        if values[each.attribute] == 1 and not each.value and each.pulls >= _ENOUGH_TO_MISS:
            return f"Check the context: no selection has had the attribute {named(each.attribute)}."
    return ""


def reason_not_to_conclude(audit: Audit, snapshot: Snapshot) -> str:
    """What speaks against concluding, which would give everybody one arm."""
    if not snapshot.personalises:
        if not exception_to_winner(audit, snapshot):
            return ""
        return (
            "Lower the uniform share to give each context its own arm, or conclude the experiment "
            f"on {named(audit.winner)}."
        )
    regret = audit.regret
    if regret.upper < 0:
        low, size, high = -regret.upper, -regret.estimate, -regret.lower
        amount = wording.format_for((low, size, high))
        return (
            f"Do not conclude: personalising has earned about {amount(size)} more ({amount(low)} "
            f"to {amount(high)}) than the best single arm would have{since_when(snapshot)}."
        )
    dissent = [each for each in audit.segments if audit.winner not in ("", each.favourite)]
    if not dissent:
        return ""
    largest = max(dissent, key=lambda each: each.pulls)
    return (
        f"Keep it running: {_where(largest)}, the policy prefers {named(largest.favourite)}, and a "
        "conclusion would end that."
    )


def _where(segment: SegmentAudit) -> str:
    return f"where {segment.attribute} is {named(segment.value) if segment.value else 'missing'}"
