"""Turning audits into HTML. This is heavy work, so the pages' arguments are cheap to pickle."""

import math
import pickle
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from banditd_service.app.audits import GUARDRAIL_WAIT, by_topic
from banditd_service.domain.audit import (
    ArmAudit,
    Audit,
    Estimate,
    SegmentArmAudit,
    SegmentAudit,
    WarningKind,
)
from banditd_service.domain.checks import describe_duration
from banditd_service.domain.experiment import HEADLINE_SETTINGS, Experiment, State
from banditd_service.domain.history import Snapshot, ripe_ms
from banditd_service.domain.settings import settings_of
from banditd_service.stats import wording
from banditd_service.stats.audit.regret import coverage
from banditd_service.stats.wording import Format
from banditd_service.store.definitions import ChangePage
from banditd_service.web.dashboard import charts
from banditd_service.web.dashboard.listing import MILD_WARNINGS

_ARMS_PER_PAGE = 20
_ARMS_BESIDE_A_FAVOURITE = 3
_SETTINGS_IN_TEMPLATES = HEADLINE_SETTINGS | {
    *("reward_window", "uniform_share", "traffic_share", "auto_conclude")
}
_WAITS = GUARDRAIL_WAIT, WarningKind.CATCHING_UP
_STYLE_ID = re.compile(rb"""getElementById\(["']([0-9a-f]{64})["']\)""")

# Any other warning goes by its name.
_WARNING_TITLES: dict[str, str] = {
    WarningKind.DRIFT: "Rates are changing",
    WarningKind.GUARDRAIL: "Guardrail harmed",
    GUARDRAIL_WAIT: "Waiting for a guardrail",
    WarningKind.CATCHING_UP: "An arm may catch up",
    WarningKind.UNEVEN_CANCELS: "Uneven cancellations",
    WarningKind.LOCKSTEP: "In step with another experiment",
    WarningKind.MISSING_IDS: "Visitors without an id",
    WarningKind.REGRET_ABOVE_BOUND: "High regret",
    WarningKind.POLICY_ADVICE: "Another policy may earn more",
}


class SearchPage(NamedTuple):
    """One page of the things in a long list that a search finds."""

    items: Sequence[Any]
    search: str
    number: int  # from 1
    skipped: int
    matches: int
    total: int


def find_page(items: Sequence[Any], query: Mapping[str, str], size: int) -> SearchPage:
    """Items whose names hold every word of `q`. A `page` out of range gives the nearest one."""
    search = query.get("q", "")
    found = items
    for word in set(search.casefold().split()):
        found = [item for item in found if word in item.name.casefold()]
    try:
        asked = int(query.get("page", "1"))
    except ValueError:
        asked = 1
    number = max(1, min(asked, (len(found) + size - 1) // size))
    start = (number - 1) * size
    return SearchPage(found[start : start + size], search, number, start, len(found), len(items))


def render(template: str, values: Mapping[str, object]) -> bytes:
    return _templates().get_template(template).render(values).encode()


def details(snapshot: Snapshot, audit: Audit) -> bytes:
    """What all viewers of an experiment share. It stays pickled until `render_experiment`."""
    experiment = snapshot.experiment

    def rank(arm: ArmAudit) -> tuple[bool, bool, bool, float, float, int]:
        # By lower ends, so that a lucky first reward does not top the table.
        surely = arm.difference.lower if arm.difference else -math.inf
        is_control, is_leader = arm.name == experiment.control, arm.name == audit.leader
        return not is_control, not is_leader, arm.retired, -surely, -arm.lower, -arm.pulls

    pending = sum(arm.pending for arm in audit.arms)
    # A plain A/B test, in which no bandit has a say.
    is_fixed = experiment.uniform_share == 1 and bool(snapshot.cells.uniform.all())
    has_costs = not snapshot.has_exclusions or bool(snapshot.is_costed.any())
    timeline = audit.timeline if has_costs and pending < audit.rounds else ()
    # Two warnings are not listed: one that the verdict tells in full, and advice on the policy once
    # there is a winner or the experiment has stopped.
    topics = by_topic(audit)
    cause = next((topic for topic, each in topics if each.step.text == audit.step.text), "")
    is_running = experiment.state is State.RUNNING
    warnings = [
        (topic, each)
        for topic, each in topics
        if not (each.happened in audit.grounds and (topic == cause or not is_running))
        and ((is_running and not audit.winner) or topic != WarningKind.POLICY_ADVICE)
    ]
    is_undone = experiment.state is State.CONCLUDED and audit.step.action
    is_won = audit.winner and not audit.step.doubts_winner and experiment.state is not State.PAUSED
    tone = "trouble" if is_undone or cause not in ("", *_WAITS) else "won" if is_won else ""
    values = {
        "experiment": experiment,
        "audit": replace(audit, timeline=()),  # which is long, and is in the chart
        "time_ms": snapshot.now_ms,
        "ripe_ms": ripe_ms(experiment),  # the age at which a decision counts at the latest
        "observations": sum(arm.observations for arm in audit.arms),
        "pending": pending,
        "is_fixed": is_fixed,
        "personalises": snapshot.personalises,
        "has_comparison": any(arm.difference for arm in audit.arms),
        "has_costs": has_costs,
        "ranking": sorted(audit.arms, key=rank),
        "share_chart": charts.share_chart(snapshot, audit.leader),
        "regret_chart": charts.regret_chart(timeline, is_fixed=is_fixed),
        "other_settings": _other_settings(experiment),
        "warnings": [each for each in warnings if each[0] not in MILD_WARNINGS],
        "notes": [each for each in warnings if each[0] in MILD_WARNINGS],
        "tone": tone,
        "names": _names_in(snapshot, audit),
        "is_binary": [snapshot.is_binary(n) for n in range(len(experiment.measures))],
        "values_left_out": snapshot.values_left_out,
        "harmed": {harm.arm: harm.metric for harm in audit.past_harms},
        "harming": {harm.arm for harm in audit.harms},
        "caveats": f"{wording.describe_cuts(audit.arms)} {coverage(snapshot)}".strip(),
    }
    return pickle.dumps(values)


def render_experiment(
    shared: bytes, history: ChangePage, query: Mapping[str, str], may_act: bool
) -> bytes:
    """The control heads every page and every search, since the others are measured against it."""
    values = pickle.loads(shared)
    control, page = values["ranking"][0], find_page(values["ranking"], query, _ARMS_PER_PAGE)
    rows = [control, *(arm for arm in page.items if arm is not control)]
    measured = [arm for arm in rows if arm.pulls > arm.pending]
    values |= {
        "history": history,
        "page": page,
        "rows": rows,
        "plot": charts.lift_plot(rows),
        "mean_format": _mean_format(measured, unit="%" * values["is_binary"][0]),
        "may_act": may_act,
        "choices": _choices(values["experiment"], values["audit"], rows),
        "prose": partial(_prose, values["names"]),
        "beside_favourite": partial(_beside_favourite, rows if page.search else values["ranking"]),
    }
    return render("experiment.html", values)


def _choices(experiment: Experiment, audit: Audit, rows: Sequence[ArmAudit]) -> dict[str, str]:
    """The active arms on the page and the next step's, each with what bears on choosing it."""
    stepped = [arm for arm in audit.arms if arm.name == audit.step.arm]

    def remark(arm: ArmAudit) -> str:
        remarks = {
            "harms a guardrail": any(harm.arm == arm.name for harm in audit.harms),
            "the winner": arm.name == audit.winner and not audit.step.doubts_winner,
            "the control": arm.name == experiment.control,
            "worse than the control": arm.difference and arm.difference.upper < 0,
        }
        return ", ".join(words for words, applies in remarks.items() if applies)

    return {arm.name: remark(arm) for arm in (*rows, *stepped) if not arm.retired}


def _beside_favourite(wanted: Sequence[ArmAudit], segment: SegmentAudit) -> list[SegmentArmAudit]:
    """The most notable, in the order of the definition."""
    names = {arm.name for arm in wanted}
    others = [arm for arm in wording.notable_arms(segment)[1:] if arm.name in names]
    return sorted(others[:_ARMS_BESIDE_A_FAVOURITE], key=segment.arms.index)


def _names_in(snapshot: Snapshot, audit: Audit) -> list[str]:
    """The users' names that the audit's sentences have, as they have them, the longest first."""
    text = audit.verdict + "".join(each.message for each in audit.warnings)
    values = (each.value for each in audit.segments)
    known = [*snapshot.experiment.arm_index, *values, snapshot.experiment.reward_event]
    found = (name for name in map(wording.named, filter(None, known)) if name in text)
    return sorted(found, key=len, reverse=True)


def _prose(names: Sequence[str], text: str) -> Markup:
    """With each name set apart, so that one which runs right to left takes no words along, and each
    time marked, so that the browser can give it in its own zone."""
    pieces = re.split(f"({'|'.join([*map(re.escape, names), wording.MOMENT.pattern])})", text)
    for at in range(1, len(pieces), 2):
        if (piece := pieces[at]) in names:
            pieces[at] = Markup("{0}<bdi>{1}</bdi>{0}").format(piece[0], piece[1:-1])
        else:
            html = Markup('<time class="rough" datetime="{0}T{1}Z">{0} {1} {2}</time>')
            pieces[at] = html.format(*piece.split())
    return Markup().join(pieces)


def _other_settings(experiment: Experiment) -> dict[str, str]:
    """The settings that the page has no words of its own for, unless at their defaults."""
    return {
        each.label.capitalize(): each.kind.describe(value)
        for each in settings_of(Experiment)
        if each.name not in _SETTINGS_IN_TEMPLATES
        and (value := getattr(experiment, each.attribute)) != each.default
    }


@cache
def static_files() -> dict[str, Path]:
    """By name. plotly.js is found without importing plotly, which is slow."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("the dashboard needs plotly; reinstall banditd", name="plotly")
    plotly = Path(spec.origin).parent / "package_data" / "plotly.min.js"
    return {path.name: path for path in (*(Path(__file__).parent / "static").iterdir(), plotly)}


@cache
def version_of(name: str) -> str:
    """A static file's address changes with its content, so that browsers can keep it."""
    return f"{zlib.crc32(static_files()[name].read_bytes()):08x}"


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("banditd_service.web.dashboard"),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # plotly.js adds inline styles for its maps, unless the page has elements with these ids. The
    # content security policy would refuse them, and log an error.
    style_ids = _STYLE_ID.findall(static_files()["plotly.min.js"].read_bytes())
    templates.globals.update(
        plotly_style_ids=[each.decode() for each in style_ids],
        static=lambda name: f"static/{name}?v={version_of(name)}",
        change_format=_change_format,
        format_for=_format_for,
        link=_link,
        whole_format=lambda value: _typeset(f"{value:z,.0f}"),
    )
    templates.tests.update(bounded=_is_bounded, mild=lambda kind: kind in MILD_WARNINGS)
    templates.filters.update(
        amount=_format_for(),
        arm_colour=charts.colour,
        counted=wording.count,
        describe_metric=wording.describe_metric,
        duration=describe_duration,
        interval=_interval,
        percent=wording.percent,
        printable=wording.printable,
        share=_share,
        traits=wording.traits,
        utc=lambda time_ms: datetime.fromtimestamp(time_ms // 1000, UTC),
        warning_title=lambda kind: _WARNING_TITLES.get(kind, kind.replace("_", " ").capitalize()),
        whole="{:,}".format,
    )
    return templates


def _link(path: str, **query: str | int) -> str:
    given = urlencode({key: value for key, value in query.items() if value})
    return f"{path}?{given}" if given else path


# Numbers as the pages show them: as in verdicts, with a real minus sign and no small exponents.


def _format_for(*groups: Iterable[float], unit: str = "") -> Format:
    """With enough digits that the values within each group read differently. A unit, such as %,
    stands for a hundredth."""
    scale = 100 if unit else 1
    plain = wording.format_for(*([scale * value for value in each] for each in groups))
    return lambda value: _typeset(plain(scale * value)) + unit


def _mean_format(arms: Sequence[ArmAudit], unit: str) -> Format:
    """Means within a hundredth of the narrowest interval may read the same. Otherwise the digits
    would come and go as similar arms pass each other."""
    figures = [each for arm in arms for each in (arm, arm.difference) if each and _is_bounded(each)]
    step = min((each.upper - each.lower for each in figures), default=0) / 100
    means = [arm.estimate // step * step if step else arm.estimate for arm in arms]
    return _format_for(means, *((arm.lower, arm.upper) for arm in arms), unit=unit)


def _change_format(figure: Estimate, is_relative: bool, is_binary: bool) -> Format:
    """For a lift or a difference, with its sign."""
    ends, unit = (figure.lower, figure.upper), "\N{NO-BREAK SPACE}pt" * is_binary
    plain = wording.lift_format(figure) if is_relative else _format_for(ends, unit=unit)
    return wording.signed(lambda value: _typeset(plain(value)))


def _is_bounded(figure: Estimate | ArmAudit) -> bool:
    return math.isfinite(figure.lower) and math.isfinite(figure.upper)


def _interval(figure: Estimate | ArmAudit, show: Format, top: float = math.inf) -> str:
    """An upper end at the `top` of the range says only that rewards may still come."""
    if figure.lower == figure.upper:
        return "exactly"
    if _is_bounded(figure) and figure.upper < top:
        return f"{show(figure.lower)} to {show(figure.upper)}"
    if math.isfinite(figure.lower):
        return f"at least {show(figure.lower)}"
    if math.isfinite(figure.upper):
        return f"at most {show(figure.upper)}"
    return "could be anything"


def _share(part: int, whole: int) -> str:
    """Never rounds some to none, nor most to all."""
    if part in (0, whole):
        return "100%" if part else "0%"
    ratio = part / whole
    return "<0.1%" if ratio < 0.001 else ">99.9%" if ratio > 0.999 else f"{ratio:.1%}"


def _typeset(text: str) -> str:
    number = text.removesuffix("%")
    if "e-0" in number:
        text = text.replace(number, f"{Decimal(number):f}")
    return text.replace("-", "−")
