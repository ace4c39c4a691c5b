"""The client of banditd, a service that gives out A/B traffic with multi-armed bandits."""

# `Name as Name` tells type checkers that the name is public.
# ruff: noqa: I001
from banditd import testing as testing
from banditd._audits import (
    ArmAudit as ArmAudit,
    Audit as Audit,
    AuditWarning as AuditWarning,
    Bounds as Bounds,
    Estimate as Estimate,
    MetricAudit as MetricAudit,
    SegmentArmAudit as SegmentArmAudit,
    SegmentAudit as SegmentAudit,
    TimelinePoint as TimelinePoint,
    WarningKind as WarningKind,
    WinnerBasis as WinnerBasis,
)
from banditd._clients import AsyncClient as AsyncClient, Client as Client
from banditd._decisions import (
    Counters as Counters,
    Decision as Decision,
    Outcome as Outcome,
    Reason as Reason,
    Receipt as Receipt,
    Selection as Selection,
    TrackedReport as TrackedReport,
)
from banditd._errors import (
    AccessDenied as AccessDenied,
    BanditError as BanditError,
    Conflict as Conflict,
    DeadlineExceeded as DeadlineExceeded,
    InvalidArgument as InvalidArgument,
    NotFound as NotFound,
    Overloaded as Overloaded,
    Unavailable as Unavailable,
)
from banditd._events import (
    ArmCounts as ArmCounts,
    Change as Change,
    ChangeKind as ChangeKind,
    Checkpoint as Checkpoint,
    FieldChange as FieldChange,
    LogEvent as LogEvent,
    LoggedCancel as LoggedCancel,
    LoggedChange as LoggedChange,
    LoggedDecision as LoggedDecision,
    LoggedMetric as LoggedMetric,
    LoggedReport as LoggedReport,
    LoggedReward as LoggedReward,
    MetricCounts as MetricCounts,
    Totals as Totals,
)
from banditd._experiments import (
    Aggregation as Aggregation,
    Arm as Arm,
    AutoConclude as AutoConclude,
    Experiment as Experiment,
    Metric as Metric,
    Policy as Policy,
    Prior as Prior,
    State as State,
)

__all__ = [name for name in dir() if name[0].isupper()]
