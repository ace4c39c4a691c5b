"""A simulation's results as a table, as JSON and as a chart."""

import html
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from banditd_service.cli.output import denoised
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.rewards import Bounded
from banditd_service.stats.simulation import LOOKS, Measured, Performance, Study
from banditd_service.stats.simulation.runs import ROUND_MS
from banditd_service.stats.wording import amount, count, percent

_PLOT_CONFIG = {"displaylogo": False, "showSendToCloud": False}


@dataclass(frozen=True, slots=True)
class SimulationSummary:
    source: str  # the file and test, as the user named them; empty for --means
    study: Study
    results: Sequence[tuple[Experiment, Performance]]

    @property
    def title(self) -> str:
        study, settings = self.study, self._settings
        first, *others = study.scenarios
        subject = count(len(study.scenarios), "test") if others else count(first.arms, "arm")
        parts = [
            subject,
            str(first.outcomes),
            f"{count(study.runs, 'run')} of {count(study.rounds, 'decision')}",
        ]
        if first.changes:
            parts.append(f"{count(len(first.changes), 'change')} of means")
        if settings.segment_by:
            parts.append(f"segmented by {' and '.join(settings.segment_by)}")
        if self._half_life:
            parts.append(f"half-life {count(self._half_life, 'decision')}")
        if study.delay:
            parts.append(f"rewards {count(study.delay, 'decision')} late")
        if settings.uniform_share:
            parts.append(f"uniform share {settings.uniform_share:g}")
        return (f"{self.source}: " if self.source else "") + ", ".join(parts)

    def as_json(self) -> str:
        study = self.study
        document = {
            "tests": len(study.scenarios),
            "rounds": study.rounds,
            "runs": study.runs,
            "seed": study.seed,
            "sigma": getattr(study.scenarios[0].outcomes, "sigma", None),
            "delay": study.delay,
            "uniform_share": self._settings.uniform_share,
            "half_life": self._half_life,
            "segment_by": self._settings.segment_by,
            "confidence": study.standard.confidence,
            "tolerance": study.standard.tolerance,
            "even_split_regret": study.even_split_regret(),
            "policies": [
                {
                    "policy": str(experiment.policy),
                    "alpha": experiment.alpha,
                    "pseudo_regret": asdict(result.pseudo_regret),
                    "realized_regret": asdict(result.realized_regret),
                    "gain": asdict(result.gain),
                    "relative_gain": self._relative(result.gain.mean),
                    "bounds": asdict(result.bounds),
                    "winner_share": result.winner_share,
                    "wrong_winner_share": result.wrong_winner_share,
                    "median_winner_round": result.median_winner_round,
                }
                for experiment, result in self.results
            ],
        }
        return json.dumps(document, indent=2, allow_nan=False)

    def as_text(self) -> Group:
        table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for experiment, _ in self.results:
            table.add_column(str(experiment.policy), justify="right", overflow="fold")
        columns = [self._figures(result) for _, result in self.results]
        for label in columns[0]:
            if any(column[label] for column in columns):
                table.add_row(label, *(column[label] or "-" for column in columns))
        return Group(Text(self.title), table, *map(Text, self._notes()))

    def write_plot(self, path: Path) -> None:
        """Regret against the bounds, as one HTML file that needs no network."""
        import plotly.graph_objects as go

        study, looks = self.study, self.study.looks
        figure = go.Figure()
        references: dict[str, list[float | None]] = {
            "even split": [study.even_split_regret(rounds) for rounds in looks]
        }
        for experiment, result in self.results:
            name, curve = str(experiment.policy), result.bounds_curve
            figure.add_scatter(x=looks, y=result.regret_curve, name=name, mode="lines")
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
            title=html.escape(self.title, quote=False),  # plotly reads tags in its text
            xaxis_title="decisions" if len(study.scenarios) == 1 else "decisions in each test",
            yaxis_title="mean pseudo-regret",
            # The bounds are often a hundred times the regret. Equal arms have none, so no log.
            yaxis_type="log" if study.even_split_regret() > 0 else "linear",
            yaxis_minorloglabels="complete",  # 20, where plotly would write 2
            hovermode="x unified",
        )
        try:
            figure.write_html(path, include_plotlyjs=True, config=_PLOT_CONFIG)
        except OSError as error:
            problem = f"--plot is {quote(str(path))}, which cannot be written: {error.strerror}"
            raise InvalidField(problem) from None

    @property
    def _settings(self) -> Experiment:
        """Apart from the policy and alpha, all the experiments are alike."""
        return self.results[0][0]

    @property
    def _half_life(self) -> int | None:
        """In decisions."""
        return (half_life_ms := self._settings.half_life_ms) and half_life_ms // ROUND_MS

    def _relative(self, gain: float) -> float | None:
        """As a share of what an even split earns, where that has a true zero."""
        base = self.study.even_split_reward
        return gain / base if isinstance(self._settings.rewards, Bounded) and base > 0 else None

    def _figures(self, result: Performance) -> dict[str, str]:
        relative, bounds = self._relative(result.gain.mean), result.bounds
        median = result.median_winner_round
        judged = min([self.study.looks[-1], *self.study.scenarios[0].changes])
        return {
            "pseudo-regret": self._measured(result.pseudo_regret),
            "realized regret": self._measured(result.realized_regret),
            "gain over even split": self._measured(result.gain),
            "  in percent": "" if relative is None else f"{relative:+z.1%}",
            "dependent bound": _bound(bounds.problem_dependent),
            "independent bound": _bound(bounds.problem_independent),
            "Lai–Robbins": _bound(bounds.lai_robbins),
            "runs with a winner": f"{result.winner_share:.1%}",
            "  with a wrong one": f"{result.wrong_winner_share:.1%}",
            "median decisions to one": f"over {judged:,}" if median is None else f"{median:,}",
        }

    def _notes(self) -> list[str]:
        study, (confidence, tolerance) = self.study, self.study.standard
        best = self._gain(study.even_split_regret())
        single = sum(s.best_single_arm_reward - s.even_split_reward for s in study.scenarios)
        gains, scope = f"Always giving the best arm would gain {best}.", ""
        if study.scenarios[0].changes:
            gains = f"The best arm of the moment would gain {best}"
            scope = ", until the first change"
        elif self._settings.segment_by:
            gains = f"The best arm for each context would gain {best}"
            scope = ", in the uniform decisions alone"
        if scope:
            gains += f", and the best single arm {self._gain(single)}."
        results = [result for _, result in self.results]
        bounded = [result for result in results if result.bounds.problem_independent]
        return [
            f"{gains} ± is one standard error.",
            f"Winners are looked for up to {LOOKS} times in a run, at {percent(confidence)} "
            f"confidence with a tolerance of {tolerance:g}{scope}.",
            "For the days that a test would take, run `banditd plan`.",
            (bounded or results)[0].bounds.note,
        ]

    def _gain(self, gain: float) -> str:
        gain = self._denoised(max(gain, 0))
        relative = self._relative(gain)
        return amount(gain) + ("" if relative is None else f" ({relative:+z.1%})")

    def _measured(self, figure: Measured) -> str:
        mean = amount(self._denoised(figure.mean))
        if (error := figure.standard_error) is None:
            return mean
        return f"{mean} ± {amount(float(f'{self._denoised(error):.2g}'))}"

    def _denoised(self, reward: float) -> float:
        return denoised(reward, self.study.even_split_reward, self.study.even_split_regret())


def _bound(value: float | None) -> str:
    return "" if value is None else amount(value)
