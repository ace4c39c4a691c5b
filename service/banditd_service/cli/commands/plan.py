"""`banditd plan`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

from banditd_service.cli.commands import simulate
from banditd_service.cli.options import PolicyName, decisions, fraction, share
from banditd_service.cli.output import print_json, print_table, say
from banditd_service.domain import checks, limits
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.experiment import DEFAULT_CONFIDENCE
from banditd_service.stats.wording import amount, count, percent, rough_share, roughly

if TYPE_CHECKING:
    from banditd_service.stats.simulation.plan import Plan

_MOST_PER_DAY = 10**9
_MOST_LIFT = 10
_RUNS = "half of runs", "80% of runs"
_TIMINGS = (
    "If rewards come about an hour after the visit, as purchases do:",
    "If they come within seconds, as clicks do:",
)


class _Answer(NamedTuple):
    fields: Mapping[str, object]
    headers: list[str]
    rows: list[list[str]]


def plan(
    *,
    rate: Annotated[
        str,
        Option(
            metavar="MEAN",
            help="The control's rate, such as 0.03 or 3%, or its mean score. Above 0.",
        ),
    ],
    lift: Annotated[
        str | None,
        Option(
            metavar="SHARE",
            help="How much better one arm is: 0.1 or 10% turns a rate of 3% into 3.3%. Over -100% "
            "and up to 1000%; beyond 100% it needs the percent sign. "
            "Default: find the smallest lift that 1, 2 and 4 weeks would show.",
        ),
    ] = None,
    per_day: Annotated[
        int,
        Option(
            parser=decisions,
            metavar="N",
            help="The new units that enter the experiment each day, up to a billion. With a "
            "traffic share of 5%, that is 5% of your new visitors.",
        ),
    ],
    arms: Annotated[
        int, Option(help="2 to 32. One has the lift, and the rest equal the control.")
    ] = 2,
    policy: PolicyName = "ucb1",
    uniform_share: simulate.UniformShare = "0.0",
    sigma: simulate.Sigma = None,
    spend: simulate.Spend = None,
    reward_min: simulate.RewardMin = None,
    reward_max: simulate.RewardMax = None,
    confidence: simulate.Confidence = DEFAULT_CONFIDENCE,
    tolerance: simulate.Tolerance = 0.0,
    seed: simulate.Seed = 0,
    as_json: Annotated[
        bool,
        Option(
            "--json",
            help="Print JSON: days_50 and days_80, which are null if over 365, or else "
            "smallest_lifts. prompt_rewards has the same for the second table.",
        ),
    ] = False,
) -> None:
    """Say how many days a test will take to find its winner, with no server."""
    from banditd_service.cli.commands.simulate.sources import RewardFlags
    from banditd_service.stats.audit.comparisons import MOST_ARMS_FOR_ALL_PAIRS
    from banditd_service.stats.simulation.plan import LEAST_LIFT, Plan

    checks.check_number("--per-day", per_day, 1, _MOST_PER_DAY)
    checks.check_number("--arms", arms, limits.MIN_ARMS, MOST_ARMS_FOR_ALL_PAIRS)
    checks.check_number("--seed", seed, 0)
    rewards = RewardFlags(reward_min, reward_max, sigma, spend)
    outcomes, base, (low, high) = rewards.outcomes(), _number("--rate", rate), rewards.levels
    rewards.check_level("--rate", base)
    if base < limits.MIN_SCALE:
        raise InvalidField(f"--rate is {base:g}; a lift is a share of it, so make it above 0")
    gain = None if lift is None else _lift(lift)
    lifted, most = float(f"{base * (1 + (gain or 0)):.15g}"), min(high / base - 1, _MOST_LIFT)
    if not low <= lifted <= high:
        raise InvalidField(f"--lift takes --rate to {lifted:g}; keep it from {low:g} to {high:g}")
    if gain is None and most <= LEAST_LIFT:
        raise InvalidField(f"--rate is {base:g}, which leaves no room for a lift; make it less")
    settings = rewards.settings(min(base, lifted))
    settings["uniform_share"] = share("--uniform-share", uniform_share)
    (experiment,) = simulate.experiments_for([policy], None, settings)
    standard = simulate.standard_of(confidence, tolerance)
    asked = Plan(experiment, outcomes, base, per_day, arms, standard, seed)

    show = amount if rewards.gives_amounts else percent
    subject = f"The smallest lift on {show(base)}"
    if gain is not None:
        subject = f"A lift of {100 * gain:+,g}%, from {show(base)} to {show(lifted)}"
    answers = _answers(
        asked, lambda case: _lifts(case, most) if gain is None else _days(case, gain)
    )
    if as_json:
        given = {"rate": base, "lift": gain, "per_day": per_day, "arms": arms, "seed": seed}
        given |= {"uniform_share": experiment.uniform_share, **standard._asdict()}
        usual, *others = (each.fields for each in answers)
        prompt = others[0] if others else usual
        print_json({"policy": str(experiment.policy), **given, **usual, "prompt_rewards": prompt})
        return
    say(f"{subject}: {_setting(asked)}.")
    for timing, answer in zip(_TIMINGS, answers, strict=False):
        say()
        if asked.depends_on_timing:
            say(timing)
        print_table(answer.headers, answer.rows)
    say()
    for line in _assumptions(asked):
        say(line, "dim")


def _answers(asked: "Plan", answer: Callable[["Plan"], _Answer]) -> Iterator[_Answer]:
    """For each of _TIMINGS that differs. Prompt rewards are slow to play, and shorten no test."""
    yield (usual := answer(asked))
    if asked.depends_on_timing:
        is_endless = usual.fields.get("days_50", 0) is None
        yield usual if is_endless else answer(replace(asked, is_prompt=True))


def _days(asked: "Plan", lift: float) -> _Answer:
    days = asked.days(lift)
    rows = [
        [runs, amount(x, 2), f"{roughly(x * asked.per_day):,}"]
        if x
        else [runs, f"over {asked.most_days}", ""]
        for runs, x in zip(_RUNS, days, strict=True)
    ]
    fields = {"days_50": days[0], "days_80": days[1], "most_days": asked.most_days}
    return _Answer(fields, ["the right winner in", "days", "units"], rows)


def _lifts(asked: "Plan", most: float) -> _Answer:
    lifts = asked.smallest_lifts(most).items()
    found = [{"days": span, "lift_50": half, "lift_80": usual} for span, (half, usual) in lifts]
    rows = [
        [count(span // 7, "week"), *(f"{'over ' * (not x)}+{rough_share(x or most)}" for x in each)]
        for span, each in lifts
    ]
    return _Answer({"smallest_lifts": found}, ["found within", *(f"in {r}" for r in _RUNS)], rows)


def _number(flag: str, text: str) -> float:
    try:
        return fraction(text)
    except ValueError:
        raise InvalidField(f"{flag} is {quote(text)}; use a number, such as 0.05 or 5%") from None


def _lift(text: str) -> float:
    lift = _number("--lift", text)
    if "%" not in text and 1 < abs(lift) < 100:
        raise InvalidField(
            f"--lift is {lift:g}, which would mean {100 * lift:+,g}%; give a percentage, "
            f"such as {lift:g}%"
        )
    if not -1 < lift <= _MOST_LIFT:
        raise InvalidField(f"--lift is {quote(text)}; use over -100%, up to {_MOST_LIFT:.0%}")
    return lift


def _setting(asked: "Plan") -> str:
    uniform, way = asked.experiment.uniform_share, str(asked.experiment.policy)
    if uniform:
        way = "an even split" if uniform == 1 else f"{way} with a uniform share of {uniform:g}"
    return f"{asked.arms} arms, {count(asked.per_day, 'new unit')} a day, {way}"


def _assumptions(asked: "Plan") -> Iterator[str]:
    counting = "all reported, so they count at once"
    if asked.wait:
        counting = "only conversions reported, so they count a day later"
    yield f"Assumed: {asked.outcomes}; {counting}."
    if asked.arms > limits.MIN_ARMS:
        yield "One arm has the lift, and the rest equal the control."
    if asked.depends_on_timing:
        yield "To decide sooner, try --uniform-share 1 or --policy top-two."
