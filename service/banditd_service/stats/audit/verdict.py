"""An audit in a few plain sentences: the lift, who has won, and what to do and when."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property

from banditd_service.domain.audit import ArmAudit, Audit, Standard, WarningKind
from banditd_service.domain.checks import describe_duration
from banditd_service.domain.events import AUTOMATIC, ChangeKind
from banditd_service.domain.experiment import AutoConclude, State, WinnerBasis
from banditd_service.domain.history import UNMATCHED
from banditd_service.domain.limits import DAY_MS
from banditd_service.stats import wording
from banditd_service.stats.audit.comparisons import MOST_ARMS_FOR_ALL_PAIRS
from banditd_service.stats.audit.contest import Contest
from banditd_service.stats.audit.guardrails import suspected
from banditd_service.stats.audit.personalising import (
    exception_to_winner,
    reason_not_to_conclude,
    unsent_attribute,
)
from banditd_service.stats.audit.regret import since_when
from banditd_service.stats.audit.warnings import often_late
from banditd_service.stats.wording import count, named, percent

_LONG = 10  # times the decisions so far
_STARVED = 0.05  # of the recent traffic, for all arms but the favourite
_ENOUGH_TO_TELL = 1000  # recent decisions
_OFTEN_CLIPPED, _FEW_CLIPPED = 0.1, 20


def verdict(audit: Audit, contest: Contest) -> str:
    """The audit's differences and lifts must be those that count, not an early look."""
    return " ".join(filter(None, _Verdict(audit, contest).sentences()))


class _Verdict:
    def __init__(self, audit: Audit, contest: Contest) -> None:
        self._audit, self._contest = audit, contest
        self._snapshot, self._experiment = contest.snapshot, contest.snapshot.experiment
        self._active = [arm for arm in audit.arms if not arm.retired]
        self._harming = {audit.arms[harm.arm].name for harm in contest.harms}

    def sentences(self) -> list[str]:
        if self._audit.rounds == 0:
            start = "Select arms and report their rewards to start learning."
            return ["No decision has been counted yet.", self._state() or start]
        if len(self._active) == 1:
            only = named(self._active[0].name)
            return [
                f"{only} is the only active arm, so there is nothing to compare.",
                self._state() or "Add an arm, or conclude the experiment.",
            ]
        step = self._state() or self._repair() or self._with_retirement(self._next_step())
        findings = (
            self._guardrails(),
            self._finding(),
            exception_to_winner(self._audit, self._snapshot),
            self._suspicion,
        )
        return [*findings, *self._doubts(), step, self._earnings()]

    def _finding(self) -> str:
        audit, decisions = self._audit, count(self._audit.rounds, "decision")
        if reversal := self._contest.reversal:
            verb = "trailed" if reversal.is_direct else "fallen below the earlier mean of"
            return (
                f"{named(audit.leader)} leads overall, but has {verb} "
                f"{named(audit.arms[reversal.rival].name)} in the latest "
                f"{count(reversal.decisions, 'decision')}, so there is no winner."
            )
        featured = self._featured()
        if audit.winner:
            return self._victory(featured)
        is_ahead = featured and featured.difference and featured.difference.lower > 0
        if featured and is_ahead and featured.name not in self._harming:
            return f"{_against_control(featured)}. Another arm may still be better."
        if featured:
            return f"{_against_control(featured)}."
        if not any(arm.observations for arm in audit.arms):
            return f"No arm leads yet: no reward has arrived for the {decisions} so far."
        if not self._contest.steady and self._contest.periods.has_long:
            return (
                "Rates change over time, and the history so far is kept in spans too long to "
                "compare the arms fairly."
            )
        leads = f"{named(audit.leader)} leads after {decisions}, but there"
        return (
            f"{leads if audit.leader else f'After {decisions} there'} is too little evidence to "
            "compare the arms with the control."
        )

    def _guardrails(self) -> str:
        if not self._contest.harms:
            return ""
        first, others = self._contest.harms[0], len(self._harming) - 1
        harms = f"harms the guardrail {named(first.metric.name)}"
        harms += "" if first.basis else ", on the reports so far,"
        likewise = f" Nor can {count(others, 'other arm')}, for the same kind of reason."
        arm = named(self._audit.arms[first.arm].name)
        return f"{arm} {harms} and cannot win.{likewise if others else ''}"

    @cached_property
    def _suspicion(self) -> str:
        """Of the leader, or of the arm that personalising gives most, which may be another."""
        names = [self._audit.leader]
        if self._snapshot.personalises:
            names.append(max(self._active, key=lambda arm: arm.pulls).name)
        for name in names:
            if not name or name in self._harming:
                continue
            if metric := suspected(self._contest.comparers[1:], self._experiment.arm_index[name]):
                can_hasten = self._experiment.uniform_share < 1
                return (
                    f"{named(name)} looks worse than the control on the guardrail "
                    f"{named(metric.name)}, but that cannot be judged yet: more decisions would "
                    f"tell{', sooner with a higher uniform share' if can_hasten else ''}."
                )
        return ""

    def _featured(self) -> ArmAudit | None:
        """The leader if it was compared with the control, else the control's strongest rival."""
        audit = self._audit
        is_open = audit.winner in ("", self._experiment.control)
        compared = [
            (arm.name == audit.leader, arm.name not in self._harming, arm.difference.lower, place)
            for place, arm in enumerate(self._active)
            if arm.difference and (is_open or arm.name == audit.winner)
        ]
        return self._active[max(compared)[-1]] if compared else None

    def _victory(self, featured: ArmAudit | None) -> str:
        audit, tolerance = self._audit, self._contest.standard.tolerance
        rank = f"within {wording.amount(tolerance)} of the best" if tolerance else "the best arm"
        rank += " of those left" if self._harming else ""
        rank += ", taking all contexts together," if self._experiment.segment_by else ""
        is_checked = (
            audit.winner_basis is WinnerBasis.RANDOMIZED and not self._contest.reward.is_even_split
        )
        basis = ", on the randomized decisions alone" if is_checked else ""
        wins = f"wins: it is {rank} with {percent(audit.confidence)} confidence{basis}."
        winner, gap = named(audit.winner), featured and featured.difference
        if not (featured and gap):
            return f"{winner} {wins}"
        # Other evidence may have named the winner.
        if gap.lower <= 0 <= gap.upper and not tolerance and featured.name not in self._harming:
            return f"{winner} {wins} The margin is less certain: {_against_control(featured)}."
        subject = "It" if featured.name == audit.winner else f"The control, {winner},"
        return f"{_against_control(featured)}. {subject} {wins}"

    def _state(self) -> str:
        experiment, winner = self._experiment, self._audit.winner
        if experiment.state is State.PAUSED:
            return (
                f"The experiment is paused and everyone gets {named(experiment.control)}: "
                "resume it when you are ready."
            )
        if experiment.state is State.CONCLUDED:
            status = f"The experiment is concluded and everyone gets {named(experiment.winner)}"
            if winner != experiment.winner and self._concluded_by_itself:
                status = (
                    f"{named(experiment.winner)} had won by the experiment's rule when it "
                    "concluded by itself, so everyone gets that arm"
                )
            if winner and winner != experiment.winner:
                return f"{status}: consider concluding it on {named(winner)} instead."
            return f"{status}: reopen it only if you need to learn more."
        return ""

    @property
    def _concluded_by_itself(self) -> bool:
        changes = (each.change for each in reversed(self._snapshot.changes))
        latest = next((each for each in changes if each.kind is ChangeKind.CONCLUDED), None)
        return latest is not None and latest.note == AUTOMATIC

    def _doubts(self) -> Iterator[str]:
        if self._warned(WarningKind.UNKNOWN_UNITS):
            yield "Check that selections and reports use the same ids for units."
        yield unsent_attribute(self._audit)
        for metric, _, _ in often_late(self._snapshot):
            if metric.guardrail:
                yield f"The guardrail {named(metric.name)} misses its late reports."
        clipped = int(self._snapshot.extras.clipped[0].sum())
        rewarded = int(self._snapshot.totals.observations.sum())
        if clipped > max(_OFTEN_CLIPPED * rewarded, _FEW_CLIPPED):
            yield (
                f"Check the reward range: {clipped:,} reports were cut to it, "
                f"for {count(rewarded, 'rewarded decision')}."
            )

    def _repair(self) -> str:
        """The step to take first if rewards are missing, which casts doubt on everything else."""
        if self._warned(WarningKind.NO_REWARDS):
            return "Check that your application reports its rewards."
        if silent := self._warned(WarningKind.SILENT_ARM):
            return f"Check that {named(silent[0])} reports its rewards before you act on this."
        return ""

    def _with_retirement(self, step: str) -> str:
        if not (harmful := self._warned(WarningKind.HARMFUL_ARM)):
            return step
        arms = f"{named(harmful[0])}, which is worse than the control"
        if len(harmful) > 1:
            arms = f"{named(harmful[0])} and the other arms that are worse than the control"
        if step.startswith("Conclude"):
            return f"{step.removesuffix('.')}, or at least retire {arms}."
        if len(self._active) == 2:  # a lone arm never wins
            return f"{step} To end it sooner, retire {arms}, and conclude by hand."
        return f"Retire {arms}. {step}"

    def _next_step(self) -> str:
        audit, rule = self._audit, self._experiment.auto_conclude
        if reversal := self._contest.reversal:
            if not reversal.is_direct and not self._experiment.uniform_share:
                return "Find out what changed, and set a uniform share to try the other arms again."
            return "Find out what changed, and keep it running."
        if not rule and (reason := reason_not_to_conclude(audit, self._snapshot)):
            return reason
        if audit.winner and not rule:
            proviso = " only if you accept that risk" if self._suspicion else ""
            return f"Conclude the experiment on {named(audit.winner)}{proviso}."
        step = self._automatic_step(rule) if rule else self._forecast()
        return step if audit.winner else f"{step} {self._shortcut()}".strip()

    def _forecast(self) -> str:
        needed = self._audit.decisions_needed
        if needed:
            return f"Keep it running: a winner needs {self._more(needed)} if these estimates hold."
        if self._waits_for_window or needed == 0:
            return f"Keep it running: {self._settling}."
        return "Keep it running: there is no telling yet how long a winner will take."

    def _shortcut(self) -> str:
        """What would bring a winner, if none is in sight."""
        contest, needed = self._contest, self._audit.decisions_needed
        untried = [arm.name for arm in self._active if not arm.pulls]
        if (
            untried
            and self._snapshot.has_exclusions
            and self._audit.rounds >= _ENOUGH_TO_TELL + len(self._active)
        ):
            return (
                f"No arm can win while {named(untried[0])} is always excluded: retire it for now."
            )
        if self._waits_for_window or (needed is not None and needed <= _LONG * self._audit.rounds):
            return ""
        cells = self._snapshot.cells
        if 2 * cells.tallies.pulls[cells.group == UNMATCHED].sum() > self._audit.rounds:
            return "Most decisions cannot be compared: selections exclude too many different sets."
        if len(self._active) > MOST_ARMS_FOR_ALL_PAIRS and not contest.can_win_by_own_interval:
            is_for_edits = contest.by_arm and not self._snapshot.has_exclusions
            return (
                f"For any arm but the control to win, retire all but {MOST_ARMS_FOR_ALL_PAIRS} arms"
                f"{', or those that were edited' if is_for_edits else ''}."
            )
        recent = contest.periods.recent_pulls.sum(axis=0)
        others = recent.sum() - recent.max(initial=0)
        is_starved = recent.sum() >= _ENOUGH_TO_TELL and others < _STARVED * recent.sum()
        if is_starved and not self._experiment.uniform_share:
            return "The policy rarely tries other arms now: for a winner, set a uniform share."
        if self._snapshot.has_exclusions and not self._experiment.uniform_share:
            return (
                "With exclusions the policy may misjudge arms: for a winner, set a uniform share."
            )
        compared = sum(arm.difference is not None for arm in self._active)
        if compared == len(self._active) - 1 and not contest.standard.tolerance:
            return "Give a tolerance if a nearly best arm will do."
        return ""

    def _automatic_step(self, rule: AutoConclude) -> str:
        earliest_ms = self._experiment.create_time_ms + rule.min_duration_ms
        wait_ms = earliest_ms - self._snapshot.now_ms
        date = f"{datetime.fromtimestamp(earliest_ms // 1000, UTC):%Y-%m-%d %H:%M} UTC"
        floor = f", and not before {date}" if wait_ms > 0 else ""
        opening = "Keep it running: it will conclude by itself"
        if self._contest.standard != Standard(rule.confidence, rule.tolerance):
            return f"{opening} once its own rule is met{floor}."
        if rule.accepts(self._audit.winner_basis):
            if wait_ms <= 0:
                return "It is about to conclude by itself."
            return f"{opening} at {date}, in {wording.rough_time(wait_ms)}, if the lead holds."
        if needed := self._contest.decisions_needed(rule.basis or WinnerBasis.RANDOMIZED):
            return f"{opening} after {self._more(needed)} if these estimates hold{floor}."
        proof = (
            "the uniform share alone shows" if rule.basis is WinnerBasis.RANDOMIZED else "it has"
        )
        if self._waits_for_window:
            return f"{opening} once {proof} a winner{floor}; {self._settling}."
        return f"{opening} once {proof} a winner{floor}."

    def _earnings(self) -> str:
        """The gain, only if its sign is certain: short of that it is mostly the leader's luck."""
        gain, contest = self._audit.gain, self._contest
        is_fair = contest.steady and not (self._snapshot.has_exclusions or self._harming)
        if contest.reward.is_even_split or not is_fair or gain.lower <= 0 <= gain.upper:
            return ""
        low, size, high = sorted(map(abs, (gain.lower, gain.estimate, gain.upper)))
        amount = wording.format_for((low, size, high))
        who = "personalising" if self._snapshot.personalises else "the bandit"
        return (
            f"Against an even split, {who} has {'gained' if gain.lower > 0 else 'cost'} "
            f"about {amount(size)} in reward ({amount(low)} to {amount(high)})"
            f"{since_when(self._snapshot)}."
        )

    def _more(self, decisions: int) -> str:
        more = f"about {count(wording.roughly(decisions), 'more decision')}"
        time_ms = self._time_for(decisions)
        return more if time_ms is None else f"{more} ({wording.rough_time(time_ms)} at this pace)"

    def _time_for(self, decisions: int) -> float | None:
        """The milliseconds that they would take at the last day's pace, if it had any."""
        snapshot = self._snapshot
        for bucket, end_ms in zip(snapshot.buckets, snapshot.ends_ms, strict=True):
            if end_ms > snapshot.now_ms - DAY_MS:
                made = snapshot.last_round + 1 - bucket.first_round
                return decisions * (snapshot.now_ms - bucket.start_ms) / made
        return None

    @property
    def _waits_for_window(self) -> bool:
        is_open = self._is_sum or any(arm.pending for arm in self._audit.arms)
        return is_open and 2 * self._contest.periods.uncounted > self._audit.rounds

    @property
    def _is_sum(self) -> bool:
        return self._experiment.measures[0].is_sum

    @property
    def _settling(self) -> str:
        window = describe_duration(self._experiment.reward_window_ms)
        if self._is_sum:
            return f"a decision's sum counts once its {window} window has closed"
        return f"decisions count once nearly all have a reward, or after the {window} window"

    def _warned(self, kind: WarningKind) -> list[str]:
        """The arm of each such warning."""
        return [warning.arm for warning in self._audit.warnings if warning.kind is kind]


def _against_control(arm: ArmAudit) -> str:
    figure = arm.lift or arm.difference
    assert figure
    unit = "" if arm.lift else " in mean reward"
    if figure.lower <= 0 <= figure.upper:
        values = (figure.lower, figure.estimate, figure.upper)
        show = wording.lift_format(figure) if arm.lift else wording.format_for(values)
        low, size, high = map(wording.signed(show), values)
        return f"{named(arm.name)} is at {size} ({low} to {high}){unit} against the control"
    verb = "beats" if figure.lower > 0 else "trails"
    size = wording.margin(figure, is_relative=bool(arm.lift))
    return f"{named(arm.name)} {verb} the control by {size}{unit}"
