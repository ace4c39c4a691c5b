"""An audit, arranged as an experiment's page shows it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from banditd_service.domain.audit import ArmAudit, Audit, AuditWarning, Estimate
from banditd_service.domain.experiment import HEADLINE_SETTINGS, Experiment
from banditd_service.domain.history import Snapshot, ripe_ms
from banditd_service.domain.settings import settings_of
from banditd_service.stats.audit.regret import coverage
from banditd_service.stats.wording import Format, describe_cuts
from banditd_service.store.changes import ChangePage
from banditd_service.web.dashboard.charts.lift import LiftPlot, lift_plot
from banditd_service.web.dashboard.charts.regret import RegretChart, regret_chart
from banditd_service.web.dashboard.charts.share import ShareChart, share_chart
from banditd_service.web.dashboard.numbers import format_for
from banditd_service.web.topics import by_topic

_ARMS_IN_SEGMENTS = 6
_SETTINGS_IN_TEMPLATES = HEADLINE_SETTINGS | {"reward_window", "uniform_share", "auto_conclude"}


@dataclass(frozen=True, slots=True)
class Details:
    """All that viewers of the page share."""

    experiment: Experiment
    audit: Audit
    time_ms: int
    ripe_ms: int  # the age at which a decision counts at the latest
    observations: int
    pending: int
    is_even: bool  # a plain A/B test, in which no bandit has a say
    personalises: bool
    has_comparison: bool
    has_costs: bool  # some decision excluded no arm
    ranking: Sequence[ArmAudit]
    share: ShareChart | None
    regret: RegretChart | None
    other_settings: Mapping[str, str]
    warnings: Sequence[tuple[str, AuditWarning]]  # each with its topic
    harming: Collection[str]  # the active arms that harm a guardrail
    caveats: str
    history: ChangePage

    @property
    def gain_over_best(self) -> Estimate:
        return -self.audit.regret


@dataclass(frozen=True, slots=True)
class ArmTable:
    """The arms on one viewer's screen."""

    rows: Sequence[ArmAudit]
    plot: LiftPlot | None
    mean_format: Format

    @property
    def in_segments(self) -> list[str]:
        """The names of the arms that the segments' tables have room for."""
        return [arm.name for arm in self.rows if not arm.retired][:_ARMS_IN_SEGMENTS]


def details(snapshot: Snapshot, audit: Audit, history: ChangePage) -> Details:
    experiment = snapshot.experiment

    def rank(arm: ArmAudit) -> tuple[bool, bool, bool, float, float, int]:
        # By lower ends, so that a lucky first reward does not top the table.
        surely = arm.difference.lower if arm.difference else -math.inf
        is_control, is_leader = arm.name == experiment.control, arm.name == audit.leader
        return not is_control, not is_leader, arm.retired, -surely, -arm.lower, -arm.pulls

    pending = sum(arm.pending for arm in audit.arms)
    is_even = experiment.uniform_share == 1 and bool(snapshot.cells.uniform.all())
    has_costs = not snapshot.has_exclusions or bool(snapshot.is_costed.any())
    has_regret = has_costs and pending < audit.rounds
    return Details(
        experiment=experiment,
        audit=audit,
        time_ms=snapshot.now_ms,
        ripe_ms=ripe_ms(experiment),
        observations=sum(arm.observations for arm in audit.arms),
        pending=pending,
        is_even=is_even,
        personalises=snapshot.personalises,
        has_comparison=any(arm.difference for arm in audit.arms),
        has_costs=has_costs,
        ranking=sorted(audit.arms, key=rank),
        share=share_chart(snapshot, audit.leader),
        regret=regret_chart(audit.timeline, is_even=is_even) if has_regret else None,
        other_settings=_other_settings(experiment),
        warnings=by_topic(audit),
        harming={harm.arm for harm in audit.harms},
        caveats=f"{describe_cuts(audit.arms)} {coverage(snapshot)}".strip(),
        history=history,
    )


def arm_table(details: Details, found: Sequence[ArmAudit]) -> ArmTable:
    """The control heads every page and every search, since the others are measured against it."""
    control = details.ranking[0]
    rows = [control, *(arm for arm in found if arm is not control)]
    measured = [arm for arm in rows if arm.pulls > arm.pending]
    means = [arm.estimate for arm in measured]
    ends = ((arm.lower, arm.upper) for arm in measured)
    return ArmTable(rows, lift_plot(rows), format_for(means, *ends))


def _other_settings(experiment: Experiment) -> dict[str, str]:
    """The settings that the page has no words of its own for, unless at their defaults."""
    return {
        each.label.capitalize(): each.kind.describe(value)
        for each in settings_of(Experiment)
        if each.name not in _SETTINGS_IN_TEMPLATES
        and (value := getattr(experiment, each.attribute)) != each.default
    }
