"""What the dashboard and the Prometheus page file an audit's warnings under."""

from banditd_service.domain.audit import Audit, AuditWarning, WarningKind

GUARDRAIL_WAIT = "guardrail_wait"
TOPICS = (*WarningKind, GUARDRAIL_WAIT)


def by_topic(audit: Audit) -> list[tuple[str, AuditWarning]]:
    """A warning's topic is its kind, except that waiting for a guardrail is set apart from harm."""
    harmful = {harm.arm for harm in audit.harms} | {arm.name for arm in audit.arms if arm.retired}

    def topic(warning: AuditWarning) -> str:
        is_wait = warning.kind is WarningKind.GUARDRAIL and warning.arm not in harmful
        return GUARDRAIL_WAIT if is_wait else warning.kind.value

    return [(topic(each), each) for each in audit.warnings]
