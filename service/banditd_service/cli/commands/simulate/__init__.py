"""`banditd simulate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from banditd import InvalidArgument
from banditd_service.cli.options import POLICY_HELP, POLICY_NAMES, decisions, listed, share
from banditd_service.cli.output import AsJson, console, note, printable, say, wide_console
from banditd_service.domain import checks, limits
from banditd_service.domain.audit import Standard
from banditd_service.domain.definition import define
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.experiment import DEFAULT_CONFIDENCE, Arm, Experiment

_DEFAULT_HORIZON = 10_000
_DEFAULT_RUNS = 100
_MAX_HORIZON = 10**9
_MAX_DELAY = 10**7
_MAX_RUNS = 10**6  # over all tests

# `demo` takes these too.
Counts = Annotated[
    list[Path] | None,
    Option(
        metavar="FILE",
        help="A CSV of past results, of up to 256 MiB. Repeat it to add files up, 1,000 at most.",
    ),
]
ArmColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column of arms in --counts. Default: arm.")
]
RewardColumn = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The column of rewards. Without --pulls-column, each row is one decision, and the "
        "range is by default that of the rows and 0. Default: clicks.",
    ),
]
PullsColumn = Annotated[
    str | None,
    Option(
        metavar="NAME", help="The column with a row's number of decisions. Default: impressions."
    ),
]
SegmentColumns = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="A column to learn the best arm by. For up to 8, repeat it or use commas. "
        "With any, a uniform share of 0 becomes 0.05.",
    ),
]

# `plan` takes these too.
Sigma = Annotated[
    float | None,
    Option(
        help="Gaussian scores with this standard deviation, cut to the range. Without a range, "
        "UCB1 only."
    ),
]
Spend = Annotated[
    float | None,
    Option(
        help="Revenue: an arm's rate or mean is the share who buy, and this is a buyer's mean "
        "amount, which is cut at --reward-max. --sigma is its standard deviation, by default "
        "as much."
    ),
]
RewardMin = Annotated[float | None, Option(help="The least reward. Default: 0.")]
RewardMax = Annotated[float | None, Option(help="The greatest reward. Default: 1.")]
UniformShare = Annotated[
    str,
    Option(metavar="SHARE", help="The share of decisions drawn uniformly; 1 is a plain A/B test."),
]
Confidence = Annotated[float, Option(help="How sure a winner must be.")]
Tolerance = Annotated[float, Option(help="By how much a winner may be worse than the best arm.")]
Seed = Annotated[int, Option(help="The same seed gives the same results.")]


def _in_decisions(help_: str) -> Any:
    return Option(parser=decisions, metavar="DECISIONS", help=help_)


def simulate(
    means: Annotated[
        str | None,
        Option(
            metavar="M1,M2,…",
            help="The true means of 2 to 10,000 arms, such as 0.03,0.04 or 3%,4%.",
        ),
    ] = None,
    means_after: Annotated[
        list[str] | None,
        Option(
            metavar="N=M1,M2,…",
            help="The means from N decisions on, such as 5000=0.04,0.03. Up to 1,000 times.",
        ),
    ] = None,
    counts: Counts = None,
    arm_column: ArmColumn = None,
    reward_column: RewardColumn = None,
    pulls_column: PullsColumn = None,
    segment_column: SegmentColumns = None,
    test: Annotated[
        str | None, Option(metavar="ID", help="One test of the file. Default: all, added up.")
    ] = None,
    policy: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"{POLICY_HELP} Repeat it, or use commas. Default: all."),
    ] = None,
    horizon: Annotated[
        int | None,
        _in_decisions(
            f"The length of a run, up to a billion. Default: {_DEFAULT_HORIZON:,}, or as many "
            "as each test of --counts had."
        ),
    ] = None,
    sigma: Sigma = None,
    spend: Spend = None,
    reward_min: RewardMin = None,
    reward_max: RewardMax = None,
    alpha: Annotated[
        float | None, Option(help="UCB1's exploration weight. Default: 2, or 6 with --sigma.")
    ] = None,
    half_life: Annotated[
        int | None,
        _in_decisions(
            "The age at which a decision has half its weight. Default: none is forgotten."
        ),
    ] = None,
    delay: Annotated[
        int, _in_decisions(f"How many are made before a reward arrives, up to {_MAX_DELAY:,}.")
    ] = 0,
    uniform_share: UniformShare = "0.0",
    confidence: Confidence = DEFAULT_CONFIDENCE,
    tolerance: Tolerance = 0.0,
    runs: Annotated[
        int | None,
        Option(
            help=f"Runs of each test, up to {_MAX_RUNS:,} in all. Default: {_DEFAULT_RUNS} in all, "
            "and at least 2 each."
        ),
    ] = None,
    seed: Seed = 0,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw regret and the bounds to this HTML file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare policies on known means, with no server: which one earns the most?"""
    from rich.progress import Progress

    from banditd_service.cli.commands.simulate import sources
    from banditd_service.cli.commands.simulate.summary import SimulationSummary
    from banditd_service.cli.files.counts import name_columns
    from banditd_service.stats import simulation
    from banditd_service.stats.simulation.runs import ROUND_MS

    if horizon is not None:
        checks.check_number("--horizon", horizon, 1, _MAX_HORIZON)
    if half_life is not None:
        checks.check_number("--half-life", half_life, 1, limits.MAX_DURATION_MS // ROUND_MS)
    checks.check_number("--delay", delay, 0, _MAX_DELAY)
    uniform = share("--uniform-share", uniform_share)
    checks.check_number("--seed", seed, 0)
    standard = standard_of(confidence, tolerance)
    rewards = sources.RewardFlags(reward_min, reward_max, sigma, spend)
    columns = name_columns(counts, test, arm_column, reward_column, pulls_column, segment_column)
    if counts is not None and (means is not None or means_after):
        flag = "--means-after" if means is None else "--means"
        raise InvalidField(f"{flag} is set beside --counts; give only one")
    if counts is not None:
        source = sources.from_files(counts, columns, test, rewards, horizon)
    elif means is not None:
        source = sources.from_means(means, means_after or (), rewards, horizon or _DEFAULT_HORIZON)
    else:
        raise InvalidField("there are no arms; give --means, such as 0.03,0.04, or --counts FILE")
    tests = len(source.scenarios)
    runs = max(2, _DEFAULT_RUNS // tests) if runs is None else runs
    checks.check_number("--runs", runs, 1, _MAX_RUNS // tests)
    study = simulation.Study(source.scenarios, runs, delay, seed, standard)
    settings = {"uniform_share": uniform, "half_life_ms": half_life and half_life * ROUND_MS}
    experiments = experiments_for(listed("--policy", policy), alpha, source.settings | settings)
    if plot is not None and plot.suffix.lower() not in (".html", ".htm"):
        raise InvalidField(f"--plot is {quote(str(plot))}; name a file that ends in .html")
    if plot is not None and (plot.is_dir() or not plot.parent.is_dir()):
        raise InvalidField(f"--plot is {quote(str(plot))}; name a file in a folder that exists")

    results = []
    stderr = console(stderr=True)
    for assumed in source.notes:
        note(assumed)
    for line in source.describe_arms():
        (note if as_json else say)(line)
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        task = progress.add_task("", total=study.rounds * runs * len(experiments))
        for experiment in experiments:
            progress.update(task, description=str(experiment.policy))
            performance = simulation.simulate(
                experiment, study, lambda n: progress.advance(task, n)
            )
            results.append((experiment, performance))

    summary = SimulationSummary(printable(source.title), study, results)
    if as_json:
        print(summary.as_json())
    else:
        wide_console().print(summary.as_text())
    if plot is not None:
        summary.write_plot(plot)


def standard_of(confidence: float, tolerance: float) -> Standard:
    checks.check_confidence("--confidence", confidence)
    checks.check_number("--tolerance", tolerance, 0)
    return Standard(confidence, tolerance)


def experiments_for(
    names: Sequence[str], alpha: float | None, settings: dict[str, Any]
) -> list[Experiment]:
    """The settings for each policy, under the rules of a real experiment."""
    from banditd_service.stats.policies import POLICIES

    by_name = {str(policy): policy for policy in POLICIES.values()}
    policies = [by_name[name] for name in dict.fromkeys(map(_policy_name, names or POLICY_NAMES))]
    if "sigma" in settings:
        if names and any(policy.needs_range for policy in policies):
            raise InvalidField("--sigma has no range, which only UCB1 takes; give --reward-max too")
        policies = [policy for policy in policies if not policy.needs_range]
    # Among several policies, alpha is for those that take it. If none does, `define` refuses it.
    taking_alpha = [policy for policy in policies if "alpha" in policy.parameters] or policies
    try:
        return [
            define(
                name="simulation",
                arms=(Arm("a"), Arm("b")),
                policy=policy,
                alpha=alpha if policy in taking_alpha else None,
                **settings,
            )
            for policy in policies
        ]
    except InvalidField as refusal:  # as a service would give it, so that its fields become flags
        raise InvalidArgument(str(refusal)) from None


def _policy_name(typed: str) -> str:
    if (name := typed.lower().replace("_", "-")) not in POLICY_NAMES:
        raise InvalidField(f"--policy is {quote(typed)}; use one of {', '.join(POLICY_NAMES)}")
    return name
