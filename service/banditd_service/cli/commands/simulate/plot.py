"""A simulation's regret against the bounds, as one HTML file that needs no network."""

import html
from pathlib import Path

import plotly.graph_objects as go

from banditd_service.cli.commands.simulate.summary import SimulationSummary
from banditd_service.domain.errors import InvalidField, quote

_CONFIG = {"displaylogo": False, "showSendToCloud": False}


def write_plot(summary: SimulationSummary, path: Path) -> None:
    try:
        _figure(summary).write_html(path, include_plotlyjs=True, config=_CONFIG)
    except OSError as error:
        raise InvalidField(
            f"--plot is {quote(str(path))}, which cannot be written: {error.strerror}"
        ) from None


def _figure(summary: SimulationSummary) -> go.Figure:
    study, looks = summary.study, summary.study.looks
    figure = go.Figure()
    references: dict[str, list[float | None]] = {
        "even split": [study.even_split_regret(rounds) for rounds in looks]
    }
    for experiment, result in summary.results:
        figure.add_scatter(
            x=looks, y=result.regret_curve, name=str(experiment.policy), mode="lines"
        )
        curve = result.bounds_curve
        bounds = {
            "UCB1's problem-dependent bound": [point.problem_dependent for point in curve],
            "UCB1's problem-independent bound": [point.problem_independent for point in curve],
            "Lai–Robbins": [point.lai_robbins for point in curve],
        }
        references |= {name: values for name, values in bounds.items() if any(values)}
    dashes = "solid", "dash", "dashdot", "dot"
    for (name, values), dash in zip(references.items(), dashes, strict=False):
        line = {"color": "gray", "dash": dash, "width": 1.5}
        figure.add_scatter(x=looks, y=values, name=name, mode="lines", line=line)
    figure.update_layout(
        template="plotly_white",
        title=html.escape(summary.title, quote=False),  # plotly reads tags in its text
        xaxis_title="decisions" if len(study.scenarios) == 1 else "decisions in each test",
        yaxis_title="mean pseudo-regret",
        # The bounds are often a hundred times the regret. Equal arms have none to take a log of.
        yaxis_type="log" if study.even_split_regret() > 0 else "linear",
        yaxis_minorloglabels="complete",  # 20, where plotly would write 2
        hovermode="x unified",
    )
    return figure
