"""The template engine, and the words and functions that templates use."""

from datetime import UTC, datetime
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from banditd_service.domain.audit import WarningKind
from banditd_service.domain.checks import describe_duration
from banditd_service.stats import wording
from banditd_service.web.dashboard import numbers
from banditd_service.web.dashboard.assets import Assets
from banditd_service.web.dashboard.charts.arms import colour
from banditd_service.web.dashboard.listing import MILD_WARNINGS
from banditd_service.web.topics import GUARDRAIL_WAIT

# Any other warning goes by its name.
_WARNING_TITLES: dict[str, str] = {
    WarningKind.DRIFT: "Rates are changing",
    WarningKind.GUARDRAIL: "Guardrail harmed",
    GUARDRAIL_WAIT: "Waiting for a guardrail",
    WarningKind.CATCHING_UP: "An arm may catch up",
    WarningKind.UNEVEN_CANCELS: "Uneven cancellations",
    WarningKind.LOCKSTEP: "In step with another experiment",
    WarningKind.REGRET_ABOVE_BOUND: "High regret",
    WarningKind.POLICY_ADVICE: "Another policy may earn more",
}


def environment(assets: Assets) -> Environment:
    templates = Environment(
        loader=PackageLoader("banditd_service.web.dashboard"),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        assets=assets,
        change_format=numbers.change_format,
        format_for=numbers.format_for,
        link=_link,
    )
    templates.tests.update(bounded=numbers.is_bounded, mild=lambda kind: kind in MILD_WARNINGS)
    templates.filters.update(
        amount=numbers.amount,
        arm_colour=colour,
        counted=wording.count,
        describe_metric=wording.describe_metric,
        duration=describe_duration,
        interval=numbers.interval,
        percent=wording.percent,
        roughly=wording.roughly,
        share=numbers.share,
        traits=wording.traits,
        utc=lambda time_ms: datetime.fromtimestamp(time_ms // 1000, UTC),
        warning_title=lambda kind: _WARNING_TITLES.get(kind, kind.replace("_", " ").capitalize()),
        whole="{:,}".format,
    )
    return templates


def _link(path: str, **query: str | int) -> str:
    given = urlencode({key: value for key, value in query.items() if value})
    return f"{path}?{given}" if given else path
