"""An audit in a few plain sentences: the one next step, and then how the leader stands."""

from collections import Counter
from collections.abc import Iterator

from banditd_service.domain.audit import (
    Action,
    ArmAudit,
    Audit,
    Estimate,
    SegmentAudit,
    Standard,
    Step,
    WarningKind,
)
from banditd_service.domain.changes import AUTOMATIC, ChangeKind
from banditd_service.domain.checks import describe_duration
from banditd_service.domain.experiment import AutoConclude, State
from banditd_service.domain.history import UNMATCHED, ripe_ms
from banditd_service.stats import wording
from banditd_service.stats.audit import evidence
from banditd_service.stats.audit.comparisons import MOST_ARMS_FOR_ALL_PAIRS, Moments
from banditd_service.stats.audit.contest import Contest
from banditd_service.stats.audit.regret import since_when
from banditd_service.stats.audit.warnings import FEWEST_UNKNOWN_UNITS
from banditd_service.stats.wording import count, named, percent

_BROKEN = WarningKind.SILENT_ARM, WarningKind.REVERSAL
_LONG = 10  # a forecast of over this many times the decisions so far calls for advice
_ENOUGH_TO_TELL = 1000  # decisions
_ENOUGH_TO_MISS = 100  # decisions, or reports
_OFTEN_UNMATCHED = 0.25  # of the reports by unit
_OFTEN_CLIPPED, _FEW_CLIPPED = 0.1, 20
_HIGH_SCORE, _VARIED = 0.4, 1e-6  # of the range


def verdict(audit: Audit, contest: Contest) -> tuple[Step, str]:
    """The next step and its grounds. The audit's lifts must be those that count, no early look."""
    step, sentences = _Verdict(audit, contest).parts()
    return step, " ".join(filter(None, sentences))


class _Verdict:
    """Each part gives a step or a sentence, or None or "" where it has nothing to say."""

    def __init__(self, audit: Audit, contest: Contest) -> None:
        self._audit, self._contest = audit, contest
        self._snapshot, self._experiment = contest.snapshot, contest.snapshot.experiment
        self._active = [arm for arm in audit.arms if not arm.retired]
        self._hold = next((each for each in audit.warnings if each.holds_winner_back), None)
        self._steps = {each.kind: each.step for each in reversed(audit.warnings)}  # the first wins

    def parts(self) -> tuple[Step, list[str]]:
        if self._audit.rounds == 0:
            start = Step("Select arms and report their rewards to start learning.")
            step = self._state() or self._enrolment() or self._steps.get(WarningKind.MISSING_IDS)
            return step or start, ["No decision has been counted yet.", *self._doubts()]
        if len(self._active) == 1:
            harms = (
                f"{named(arm.name)} harmed the guardrail {named(arm.retired_for)}."
                for arm in self._experiment.arms
                if arm.retired_for
            )
            last = self._active[0].name
            step = Step("Add an arm, or conclude the experiment.", Action.CONCLUDE, last)
            only = f"{named(last)} is the only active arm."
            return self._state() or step, [only, next(harms, ""), *self._doubts()]
        step = self._state() or self._next_step()
        cause = next(
            (each.happened for each in self._audit.warnings if each.step.text == step.text), ""
        )
        but = self._hold.happened if self._hold else self._exception()
        return step, [cause, self._standing(), "" if but == cause else but, *self._doubts()]

    def _state(self) -> Step | None:
        experiment, winner = self._experiment, self._audit.winner
        undoing = self._steps.get(WarningKind.HARMFUL_ARM) if experiment.winner else None
        if undoing and (experiment.state is State.PAUSED or winner in ("", experiment.winner)):
            return undoing
        if experiment.state is State.PAUSED:
            text = "Resume the experiment when you are ready: it is paused and everyone gets"
            return Step(f"{text} {named(experiment.control)}.", Action.RESUME)
        if experiment.state is not State.CONCLUDED:
            return None
        status = f"it is concluded and everyone gets {named(experiment.winner)}"
        changes = (each.change for each in reversed(self._snapshot.changes))
        latest = next((each for each in changes if each.kind is ChangeKind.CONCLUDED), None)
        if winner != experiment.winner and latest and latest.note == AUTOMATIC:
            status += ", which had won by its rule when it concluded by itself"
        elif self._hold and self._hold.kind in _BROKEN and self._hold.arm == experiment.winner:
            return Step(f"Check that {named(experiment.winner)} works: {status}.")
        elif self._is_waiting and not winner:
            wait = describe_duration(ripe_ms(experiment))
            return Step(f"Look again in {wait}, when its decisions count: {status}.")
        if winner and winner != experiment.winner:
            text = f"Conclude the experiment on {named(winner)} instead: {status}."
            return Step(text, Action.CONCLUDE, winner)
        return Step(f"There is nothing more to do: {status}.")

    def _next_step(self) -> Step:
        steps, is_due = self._steps, any(harm.calls_for_retiring for harm in self._audit.harms)
        is_guarded = self._hold and self._hold.kind is WarningKind.GUARDRAIL
        if is_guarded and self._contest.starves and not is_due:
            return Step(
                "Set a uniform share: without traffic to the control, harm cannot be judged."
            )
        if repair := steps.get(WarningKind.UNKNOWN_UNITS) or (self._hold and self._hold.step):
            return repair._replace(doubts_winner=True)
        if self._audit.winner:
            return self._conclusion()
        if advice := self._sampled_scores() or self._against_concluding():
            return Step(advice)
        return (
            steps.get(WarningKind.HARMFUL_ARM)
            or self._enrolment()
            or self._excluded_arm()
            or Step(self._shortcut() or f"Keep it running: {self._forecast()}.")
        )

    def _enrolment(self) -> Step | None:
        is_stuck = not self._experiment.traffic_share and self._audit.decisions_needed != 0
        return Step("Raise the traffic share to learn more.", Action.SHARE) if is_stuck else None

    def _conclusion(self) -> Step:
        if rule := self._experiment.auto_conclude:
            return Step(self._wait_for(rule))
        if advice := self._against_concluding():
            return Step(advice, doubts_winner=True)
        winner = self._audit.winner
        return Step(f"Conclude the experiment on {named(winner)}.", Action.CONCLUDE, winner)

    def _wait_for(self, rule: AutoConclude) -> str:
        if self._contest.standard != Standard(rule.confidence, rule.tolerance):
            return "Keep it running: it will conclude by itself once its own rule is met."
        earliest_ms = self._experiment.create_time_ms + rule.min_duration_ms
        if earliest_ms <= self._snapshot.now_ms:
            return "Leave it: it is about to conclude by itself."
        return (
            f"Keep it running: it will conclude by itself at {wording.moment(earliest_ms)}, in "
            f"{wording.rough_time(earliest_ms - self._snapshot.now_ms)}, if the lead holds."
        )

    def _against_concluding(self) -> str:
        """With segments, why not to conclude: a conclusion gives everybody the same arm."""
        audit, snapshot = self._audit, self._snapshot
        if not snapshot.personalises:
            return self._exception() and (
                "Lower the uniform share to give each context its own arm, or conclude the "
                f"experiment on {named(audit.winner)}."
            )
        if audit.regret.upper < 0:
            return (
                f"Do not conclude: personalising has earned about {_amounts(audit.regret, 'more')} "
                f"than the best single arm would have{since_when(snapshot)}."
            )
        dissent = [each for each in audit.segments if audit.winner not in ("", each.favourite)]
        if not dissent:
            return ""
        largest = max(dissent, key=lambda each: each.pulls)
        return (
            f"Keep it running: {_where(largest)}, the policy prefers {named(largest.favourite)}, "
            "and a conclusion would end that."
        )

    def _sampled_scores(self) -> str:
        """A hint if few decisions have a report, and those are high and varied like scores."""
        snapshot, rewards = self._snapshot, self._experiment.rewards
        ripe = snapshot.ripe[snapshot.cells.bucket]
        pulls, *reported = snapshot.cells.tallies
        seen = Moments(*(each[ripe].sum() for each in (*reported, snapshot.cells.squares)))
        if (
            not (self._experiment.ignore_missing or self._experiment.measures[0].is_sum)
            and _ENOUGH_TO_MISS <= seen.n < pulls[ripe].sum() / 2
            and seen.mean - rewards.default > _HIGH_SCORE * rewards.scale
            and seen.scatter > _VARIED * seen.n * rewards.scale**2
        ):
            share = wording.rough_share(float(seen.n / pulls[ripe].sum()))
            return (
                "If only a sample is scored, use ignore_missing in a new experiment: "
                f"{share} of the decisions have a reward, and the rest are {rewards.default:g}."
            )
        return ""

    def _excluded_arm(self) -> Step | None:
        untried = next((arm.name for arm in self._active if not arm.pulls), "")
        if not (untried and self._snapshot.has_exclusions and self._is_busy):
            return None
        text = f"{named(untried)} for now: no arm can win while it is always excluded."
        if untried == self._experiment.control:
            return Step(f"Make another arm the control, and retire {text}")
        return Step(f"Retire {text}", Action.RETIRE, untried)

    def _shortcut(self) -> str:
        """What would bring a winner, if none is in sight."""
        snapshot, contest, audit = self._snapshot, self._contest, self._audit
        needed = audit.decisions_needed
        if self._is_waiting or (needed is not None and needed <= _LONG * audit.rounds):
            return ""
        if 2 * snapshot.cells.tallies.pulls[snapshot.cells.group == UNMATCHED].sum() > audit.rounds:
            return "Exclude fewer different sets of arms: most decisions cannot be compared."
        if len(self._active) > MOST_ARMS_FOR_ALL_PAIRS and not contest.standings[0].own:
            return f"For any arm but the control to win, retire all but {MOST_ARMS_FOR_ALL_PAIRS}."
        if contest.starves:
            return "For a winner, set a uniform share: the policy rarely tries other arms now."
        if snapshot.has_exclusions and not self._experiment.uniform_share:
            return (
                "For a winner, set a uniform share: with exclusions the policy may misjudge arms."
            )
        compared = sum(arm.difference is not None for arm in self._active)
        if self._is_busy and compared == len(self._active) - 1 and not contest.standard.tolerance:
            return "Keep it running, or give a tolerance if a nearly best arm will do."
        return ""

    def _forecast(self) -> str:
        if needed := self._audit.decisions_needed:
            more = f"about {count(wording.roughly(needed), 'more decision')}"
            if (time_ms := self._contest.time_for(needed)) is not None:
                more += f" ({wording.rough_time(time_ms)} at this pace)"
            return f"a winner needs {more} if these estimates hold"
        if needed is None and not self._is_waiting:
            return "there is no telling yet how long a winner will take"
        when = "" if evidence.may_grow(self._snapshot) else "once nearly all have a reward, or "
        return f"decisions count {when}after {describe_duration(ripe_ms(self._experiment))}"

    @property
    def _is_busy(self) -> bool:
        return self._audit.rounds >= _ENOUGH_TO_TELL + len(self._active)

    @property
    def _is_waiting(self) -> bool:
        """Whether most decisions are too young to count."""
        return 2 * self._contest.periods[0].uncounted > self._audit.rounds

    def _standing(self) -> str:
        """Of the leader against the control or, if that leads, of its strongest rival."""
        audit, control = self._audit, self._experiment.control
        compared = [
            (arm.difference.lower, place)
            for place, arm in enumerate(self._active)
            if arm.difference and audit.leader in (arm.name, control)
        ]
        if not compared and not audit.winner:
            return self._lack_of_evidence()
        leader = (
            f"The control, {named(control)}," if audit.leader == control else named(audit.leader)
        )
        claim = f"{leader} {self._victory() if audit.winner else 'leads'}"
        if not compared:
            return f"{claim}."
        featured = self._active[max(compared)[1]]
        stop, it = (".", "It") if audit.winner else (":", "it")
        subject = it if featured.name == audit.leader else named(featured.name)
        return f"{claim}{stop} {subject} {versus(featured, self._snapshot.is_binary())}."

    def _victory(self) -> str:
        tolerance = self._contest.standard.tolerance
        rank = f"within {wording.amount(tolerance)} of the best" if tolerance else "the best arm"
        rank += ", taking all contexts together," if self._experiment.segment_by else ""
        is_part = self._contest.periods[0].is_randomized and not self._snapshot.cells.uniform.all()
        basis = ", on the randomized decisions alone" if is_part else ""
        return f"wins: it is {rank} with {percent(self._audit.confidence)} confidence{basis}"

    def _lack_of_evidence(self) -> str:
        audit, decisions = self._audit, count(self._audit.rounds, "decision")
        if not any(arm.observations for arm in audit.arms):
            return f"No arm leads yet: no reward has arrived for the {decisions} so far."
        if self._contest.drifts and self._contest.periods[0].is_long.any():
            return (
                "Rates change over time, and the history so far is kept in spans too long to "
                "compare the arms fairly."
            )
        if self._is_waiting:
            return "The arms cannot be compared yet: most decisions are too young to count."
        leads = f"{named(audit.leader)} leads after {decisions}, but there"
        return (
            f"{leads if audit.leader else f'After {decisions} there'} is too little evidence to "
            "compare the arms with the control."
        )

    def _exception(self) -> str:
        """Names the largest segment in which the winner is clearly not the best."""
        control, winner = self._experiment.control, self._audit.winner
        for segment in sorted(self._audit.segments, key=lambda each: -each.pulls):
            contrasts = {arm.name: arm.difference for arm in segment.arms if arm.difference}
            contrasts[control] = Estimate()
            best = max(contrasts, key=lambda name: contrasts[name].lower)
            if winner in contrasts and contrasts[winner].upper < contrasts[best].lower:
                rival = "the control" if best == control else named(best)
                return f"But {_where(segment)}, it trails {rival}."
        return ""

    def _doubts(self) -> Iterator[str]:
        if not self._experiment.traffic_share and self._experiment.state is State.RUNNING:
            yield "Enrolment is stopped, so no evidence will come from anybody new."
        values = Counter(each.attribute for each in self._audit.segments)
        for each in self._audit.segments:
            if values[each.attribute] == 1 and not each.value and each.pulls >= _ENOUGH_TO_MISS:
                yield f"No selection has had the attribute {named(each.attribute)} in its context."
        known, unknown = self._snapshot.unit_reports
        if unknown >= FEWEST_UNKNOWN_UNITS and unknown > _OFTEN_UNMATCHED * (known + unknown):
            yield (
                f"{unknown:,} of {known + unknown:,} reports by unit matched no decision: if "
                "people have two ids, link them at login; if a caller reports for everybody, "
                "use Track."
            )
        clipped = sum(arm.clipped for arm in self._audit.arms)
        rewarded = int(self._snapshot.totals.observations.sum())
        if clipped > max(_OFTEN_CLIPPED * rewarded, _FEW_CLIPPED):
            yield (
                f"The reward range may be too narrow: {clipped:,} reports were cut to it, "
                f"for {count(rewarded, 'rewarded decision')}."
            )


def versus(arm: ArmAudit, is_binary: bool) -> str:
    """How it stands against the control, which must be known."""
    figure = arm.lift or arm.difference
    assert figure
    unit = "" if arm.lift else " in mean reward"
    if is_binary and not arm.lift:
        figure, unit = figure * 100, " percentage points"
    if figure.lower <= 0 <= figure.upper:
        values = (figure.lower, figure.estimate, figure.upper)
        show = wording.lift_format(figure) if arm.lift else wording.format_for(values)
        low, size, high = map(wording.signed(show), values)
        return f"is at {size} ({low} to {high}){unit} against the control"
    verb = "beats" if figure.lower > 0 else "trails"
    return f"{verb} the control by {wording.magnitude(figure, is_relative=bool(arm.lift))}{unit}"


def _amounts(figure: Estimate, what: str) -> str:
    return wording.magnitude(figure, is_relative=False).replace(" ", f" {what} ", 1)


def _where(segment: SegmentAudit) -> str:
    return f"where {segment.attribute} is {named(segment.value) if segment.value else 'missing'}"
