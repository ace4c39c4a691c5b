"""What a verdict says of segments. Each function gives a sentence, or an empty text."""

from banditd_service.domain.audit import Audit, SegmentAudit
from banditd_service.domain.history import Snapshot
from banditd_service.stats import wording
from banditd_service.stats.wording import named


def exception_to_winner(audit: Audit, snapshot: Snapshot) -> str:
    """The largest segment in which the winner is clearly not the best."""
    control = snapshot.experiment.control
    for segment in sorted(audit.segments, key=lambda each: -each.pulls):
        for arm in filter(lambda arm: arm.difference, segment.arms):
            assert arm.difference
            if arm.name == audit.winner and arm.difference.upper < 0:
                return f"But {_where(segment)} it trails the control."
            if audit.winner == control and arm.difference.lower > 0:
                return f"But {_where(segment)} {named(arm.name)} beats it."
    return ""


def reason_not_to_conclude(audit: Audit, snapshot: Snapshot) -> str:
    """A conclusion gives everybody one arm."""
    if not snapshot.personalises:
        return ""
    regret = audit.regret
    if regret.upper < 0:
        low, size, high = -regret.upper, -regret.estimate, -regret.lower
        amount = wording.format_for((low, size, high))
        return (
            f"Do not conclude: personalising has earned about {amount(size)} more ({amount(low)} "
            f"to {amount(high)}) than the best single arm would have."
        )
    if regret.estimate < 0:
        return (
            "Do not conclude for now: personalising seems to earn more than any single arm would, "
            "though that is not yet certain."
        )
    dissent = [each for each in audit.segments if audit.winner not in ("", each.favourite)]
    if not dissent:
        return ""
    largest = max(dissent, key=lambda each: each.pulls)
    return (
        f"Keep it running: {_where(largest)} the policy prefers {named(largest.favourite)}, and a "
        "conclusion would end that."
    )


def _where(segment: SegmentAudit) -> str:
    return f"where {segment.attribute} is {named(segment.value) if segment.value else 'missing'}"
