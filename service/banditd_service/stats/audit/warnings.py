"""The one table of warnings: what each says, and whether it holds a winner back.

The verdict, `auto_conclude` and the dashboard all go by it. signs.py says when each is raised.
"""

from typing import NamedTuple

from banditd_service.domain.audit import AuditWarning
from banditd_service.domain.audit import WarningKind as Kind
from banditd_service.stats.wording import named

HOLDS, INFORMS = True, False


class Row(NamedTuple):
    kind: Kind
    holds_winner_back: bool
    happened: str
    step: str  # which must make sense alone, since it may open the verdict

    def raised(self, arm: str = "", holds: bool | None = None, **words: object) -> AuditWarning:
        holds = self.holds_winner_back if holds is None else holds
        happened, step = (text.format(arm=named(arm), **words) for text in self[2:])
        return AuditWarning(self.kind, f"{happened} {step}", arm, holds, happened, step)


UNKNOWN_UNITS = Row(
    Kind.UNKNOWN_UNITS,
    INFORMS,
    "{unknown:,} of {reports:,} reports by unit matched no decision and were ignored.",
    "Check that selections and reports use the same ids for units, not a cookie and an account.",
)
NO_REWARDS = Row(
    Kind.NO_REWARDS,
    HOLDS,
    "{decisions:,} decisions have had time to earn a reward, and none has counted.",
    "Check that your application reports its rewards, to this experiment and within its window.",
)
SILENT_ARM = Row(
    Kind.SILENT_ARM,
    HOLDS,
    "{arm} has had no report in {pulls}, which the other arms' rates make implausible.{more}",
    "Check that {arm} works and reports its rewards, or retire it.",
)
UNEVEN_CANCELS = Row(
    Kind.UNEVEN_CANCELS,
    HOLDS,
    "{arm} has had {own} of its decisions cancelled and {other} {its}, so those that are left "
    "may not be alike.",
    "Check why the decisions for {arm} are cancelled more often.",
)
LOCKSTEP = Row(
    Kind.LOCKSTEP,
    HOLDS,
    "The experiment {twin} has given out its arms in the same order, so either one's effect would "
    "be credited to both.",
    "Set the uniform share to 1, so that the arms are drawn at random.",
)
REVERSAL = Row(
    Kind.REVERSAL,
    HOLDS,
    "The rewards of {arm} {moved} around {time} and those of {other} did not follow, so the lead "
    "may not be real.",
    "Check what changed for {arm} around {time}, such as its tracking.",
)
FALLEN_ALONE = Row(
    Kind.REVERSAL,
    HOLDS,
    "The rewards of {arm} fell around {time} to below what {other} had before, and nothing shows "
    "yet that {other} fell too.",
    "Check what changed for {arm} around {time}, and use a uniform share to try the other arms.",
)
HARM = Row(
    Kind.GUARDRAIL,
    HOLDS,  # if it is the leader's
    "{arm} is clearly worse than the control on the guardrail {metric}: {margin}.",
    "Retire {arm}, or widen the margin of {metric} if you accept the harm.",
)
HARM_WITH_SALES = HARM._replace(
    step="Judge {metric} for each buyer, by a guardrail with per_reward in its place: the reward "
    "of {arm} is up by as much."
)
LOOKS_HARMFUL = Row(
    Kind.GUARDRAIL,
    HOLDS,
    "On the reports so far, {arm} looks worse than the control on the guardrail {metric}.",
    "Keep it running until the guardrail {metric} can be judged.",
)
AWAITED = Row(
    Kind.GUARDRAIL,
    HOLDS,
    "Reports of the guardrail {metric} may still come for most decisions.",
    "Keep it running until {time} at the latest, to give {metric} time to show.",
)
CATCHING_UP = Row(
    Kind.CATCHING_UP,
    HOLDS,
    "{arm} earns more than {other} after a decision's first hour, and may yet catch up.",
    "Keep it running until {time} at the latest, to give the late rewards of {arm} time to come.",
)
RETIRED = Row(
    Kind.GUARDRAIL,
    INFORMS,
    "The service retired {arm} at {time}, since it harmed the guardrail {metric}.",
    "If that was wrong, add {arm} again.",
)
HARMFUL_ARM = Row(
    Kind.HARMFUL_ARM,
    INFORMS,
    "{arm} is clearly worse than the control, and still gets {share} of the traffic.",
    "Retire {arm}.",
)
TOO_MANY_VALUES = Row(
    Kind.TOO_MANY_VALUES,
    INFORMS,
    "The attribute {attribute} has had over {most} values, and the later ones all count as {rest}.",
    "Send a few broad values, not an id or a number.",
)
ARM_EDITED = Row(
    Kind.ARM_EDITED,
    INFORMS,
    "The payload of {arm} changed after round {round:,}. Its comparisons started afresh then, but "
    "its totals, which the policy goes by, mix both variants.",
    "Next time add a new arm.",
)
DRIFT = Row(
    Kind.DRIFT,
    INFORMS,
    "Reward rates change over time.",
    "Go by the lift: each arm's own interval, regret and gain assume steady rates.",
)
LATE_REWARDS = Row(
    Kind.LATE_REWARDS,
    INFORMS,  # unless it is about a guardrail
    "{late:,} of {reports} of {what} came after the window of {window} and did not count.",
    "Report {what} sooner, or use a longer window in a new experiment.",
)
REGRET_ABOVE_BOUND = Row(
    Kind.REGRET_ABOVE_BOUND,
    INFORMS,
    "Regret is at least {regret}, above UCB1's bound of {bound}.",
    "Look for slow rewards, changing rates or a sigma that is too small.",
)
POLICY_ADVICE = Row(
    Kind.POLICY_ADVICE,
    INFORMS,
    "Every arm's mean is in the lowest {low:.0%} of the reward range, where UCB1 does little "
    "better than an even split.",
    "Bayes-UCB earns more there, and keeps what has been learnt: run `banditd update {arguments}`.",
)
