"""`banditd create` and `banditd update`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from banditd import Arm, AutoConclude, Client
from banditd_service.cli.experiment_file import read_experiment_file
from banditd_service.cli.experiment_view import print_experiment
from banditd_service.cli.output import AsJson, print_json
from banditd_service.cli.remote import Name
from banditd_service.cli.values import POLICY_HELP, optional_duration, pairs
from banditd_service.domain.errors import InvalidField


def _number(help_: str) -> Any:
    return typer.Option(help=help_, metavar="NUMBER")


def _duration(help_: str) -> Any:
    return typer.Option(help=help_, metavar="DURATION")


Payloads = Annotated[
    list[str] | None, typer.Option(metavar="ARM=TEXT", help="An arm's payload. Repeatable.")
]
Control = Annotated[
    str | None, typer.Option(metavar="ARM", help="What everyone gets during a pause.")
]
UniformShare = Annotated[float | None, _number("The share of decisions drawn uniformly, 0 to 1.")]
LogRetention = Annotated[str | None, _duration("How long the log outlives the window.")]
Concludes = Annotated[
    bool | None,
    typer.Option(
        "--auto-conclude/--no-auto-conclude",
        help="Conclude once the uniform share shows a winner. The next three imply it.",
        show_default=False,
    ),
]
Confidence = Annotated[float | None, _number("How sure an automatic conclusion must be.")]
Tolerance = Annotated[float | None, _number("By how much its winner may trail the best arm.")]
MinDuration = Annotated[str | None, _duration("No automatic conclusion before this age.")]


def create(
    client: Client,
    name: Annotated[str | None, typer.Argument(help="The experiment.")] = None,
    arms: Annotated[list[str] | None, typer.Argument(help="Two or more arms.")] = None,
    file: Annotated[Path | None, typer.Option(help="Take all from this TOML file.")] = None,
    policy: Annotated[str | None, typer.Option(help=f"{POLICY_HELP} Default: ucb1.")] = None,
    payload: Payloads = None,
    control: Control = None,
    alpha: Annotated[float | None, _number("UCB1's exploration weight.")] = None,
    reward_min: Annotated[float | None, _number("The least reward. Default: 0.")] = None,
    reward_max: Annotated[float | None, _number("The greatest reward. Default: 1.")] = None,
    sigma: Annotated[float | None, _number("The noise of unbounded rewards.")] = None,
    default_reward: Annotated[float | None, _number("What no report is worth.")] = None,
    reward_window: Annotated[str | None, _duration("How long rewards count. Default: 1d.")] = None,
    unit_ttl: Annotated[str | None, _duration("How long units stick. Default: 90d.")] = None,
    log_retention: LogRetention = None,
    uniform_share: UniformShare = None,
    auto_conclude: Concludes = None,
    confidence: Confidence = None,
    tolerance: Tolerance = None,
    min_duration: MinDuration = None,
    as_json: AsJson = False,
) -> None:
    """Create an experiment. Repeating the same definition is harmless."""
    payloads = pairs("--payload", payload or (), arms or ())
    settings: dict[str, Any] = {
        "name": name,
        "arms": [Arm(arm, payloads.get(arm, "")) for arm in arms] if arms else None,
        "policy": policy,
        "control": control,
        "alpha": alpha,
        "reward_min": reward_min,
        "reward_max": reward_max,
        "sigma": sigma,
        "default_reward": default_reward,
        "reward_window": optional_duration("--reward-window", reward_window),
        "unit_ttl": optional_duration("--unit-ttl", unit_ttl),
        "log_retention": optional_duration("--log-retention", log_retention),
        "uniform_share": uniform_share,
        "auto_conclude": _rule(auto_conclude, confidence, tolerance, min_duration),
    }
    settings = {key: value for key, value in settings.items() if value is not None}
    if file and settings:
        raise InvalidField(f"--file is given beside {next(iter(settings))}; put it in the file")
    if not file and len(arms or ()) < 2:
        raise InvalidField("give two or more arms, as in `banditd create NAME ARM ARM`, or --file")
    experiment = client.create(**(read_experiment_file(file) if file else settings))
    (print_json if as_json else print_experiment)(experiment)


def update(
    client: Client,
    name: Name,
    payload: Payloads = None,
    control: Control = None,
    log_retention: LogRetention = None,
    uniform_share: UniformShare = None,
    auto_conclude: Concludes = None,
    confidence: Confidence = None,
    tolerance: Tolerance = None,
    min_duration: MinDuration = None,
    etag: Annotated[str | None, typer.Option(help="Fail if it has changed since.")] = None,
    as_json: AsJson = False,
) -> None:
    """Change the settings that are given, while the experiment runs."""
    current = client.get(name)
    experiment = client.update(
        name,
        payloads=pairs("--payload", payload, (a.name for a in current.arms)) if payload else None,
        control=control,
        uniform_share=uniform_share,
        auto_conclude=_rule(
            auto_conclude, confidence, tolerance, min_duration, current.auto_conclude
        ),
        log_retention=optional_duration("--log-retention", log_retention),
        etag=etag,
    )
    (print_json if as_json else print_experiment)(experiment)


def _rule(
    switch: bool | None,
    confidence: float | None,
    tolerance: float | None,
    min_duration: str | None,
    current: AutoConclude | None = None,
) -> AutoConclude | bool | None:
    """What the flags ask of auto_conclude. Parts that they leave out stay as they are."""
    parts: dict[str, Any] = {
        "confidence": confidence,
        "tolerance": tolerance,
        "min_duration": optional_duration("--min-duration", min_duration),
    }
    given = {part: value for part, value in parts.items() if value is not None}
    if given and switch is False:
        raise InvalidField(f"--no-auto-conclude is given beside {next(iter(given))}; drop one")
    return replace(current or AutoConclude(), **given) if given or switch else switch
