"""AuditRegret's request and response, to and from domain values."""

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.audit import (
    ArmAudit,
    Audit,
    AuditOptions,
    Bounds,
    Estimate,
    TimelinePoint,
)
from banditd_service.domain.experiment import DEFAULT_CONFIDENCE


def audit_options(request: pb.AuditRegretRequest) -> AuditOptions:
    return AuditOptions(
        confidence=request.confidence if request.HasField("confidence") else DEFAULT_CONFIDENCE,
        tolerance=request.tolerance,
        true_means=dict(request.true_means),
        include_timeline=request.include_timeline,
    )


def audit_response(audit: Audit) -> pb.AuditRegretResponse:
    basis = audit.winner_basis.name if audit.winner_basis else "UNSPECIFIED"
    return pb.AuditRegretResponse(
        rounds=audit.rounds,
        winner=audit.winner,
        winner_basis=pb.WinnerBasis.Value(f"WINNER_BASIS_{basis}"),
        arms=map(_arm, audit.arms),
        regret=_estimate(audit.regret),
        gain=_estimate(audit.gain),
        true_regret=audit.true_regret,
        bounds=_bounds(audit.bounds),
        warnings=(
            pb.AuditWarning(
                kind=pb.WarningKind.Value(f"WARNING_KIND_{warning.kind.name}"),
                arm=warning.arm,
                message=warning.message,
            )
            for warning in audit.warnings
        ),
        timeline=map(_point, audit.timeline),
        verdict=audit.verdict,
        leader=audit.leader,
        confidence=audit.confidence,
    )


def _arm(arm: ArmAudit) -> pb.ArmAudit:
    return pb.ArmAudit(
        name=arm.name,
        pulls=arm.pulls,
        observations=arm.observations,
        pending=arm.pending,
        mean=arm.mean,
        estimate=arm.estimate,
        lower=arm.lower,
        upper=arm.upper,
        index=arm.index,
        gap=arm.gap,
        pull_bound=arm.pull_bound,
        retired=arm.retired,
    )


def _estimate(figure: Estimate) -> pb.Estimate:
    return pb.Estimate(estimate=figure.estimate, lower=figure.lower, upper=figure.upper)


def _bounds(bounds: Bounds) -> pb.Bounds:
    return pb.Bounds(
        problem_dependent=bounds.problem_dependent,
        problem_independent=bounds.problem_independent,
        lai_robbins=bounds.lai_robbins,
        note=bounds.note,
    )


def _point(point: TimelinePoint) -> pb.TimelinePoint:
    message = pb.TimelinePoint(
        rounds=point.rounds,
        pulls=point.pulls,
        regret=_estimate(point.regret),
        even_split_regret=_estimate(point.even_split_regret),
        bounds=_bounds(point.bounds),
    )
    message.time.FromMilliseconds(point.time_ms)
    return message
