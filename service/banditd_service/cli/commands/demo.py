"""`banditd demo`."""

import asyncio
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import Progress

from banditd import AsyncClient, Audit, NotFound
from banditd_service.cli.commands import run_interruptibly
from banditd_service.cli.commands.simulate import (
    ArmColumn,
    Counts,
    PullsColumn,
    RewardColumn,
    RewardMax,
    RewardMin,
    SegmentColumns,
)
from banditd_service.cli.options import PolicyName
from banditd_service.cli.output import (
    AsJson,
    console,
    denoised,
    figure,
    note,
    plain,
    print_json,
    print_table,
    say,
)
from banditd_service.cli.output.audits import print_audit
from banditd_service.domain.errors import InvalidField

if TYPE_CHECKING:
    from banditd_service.cli.commands.simulate.sources import Visitors

_NAME = "demo"
_RATES = {"plain": 0.32, "free-shipping": 0.42, "countdown": 0.15, "reviews": 0.28}
_VISITORS = 20_000
_VISITORS_AT_ONCE = 50
_MOST_SECONDS = 18  # leaves time to start and to audit within half a minute
_KEEP_PAUSE_SECONDS = 0.25


def demo(
    counts: Counts = None,
    arm_column: ArmColumn = None,
    reward_column: RewardColumn = None,
    pulls_column: PullsColumn = None,
    segment_column: SegmentColumns = None,
    reward_min: RewardMin = None,
    reward_max: RewardMax = None,
    test: Annotated[
        str | None, typer.Option(metavar="ID", help="Which test, if the CSV has several.")
    ] = None,
    policy: PolicyName = "ucb1",
    seed: Annotated[int, typer.Option(help="Seeds the visitors and the policy.")] = 1,
    keep: Annotated[
        bool, typer.Option("--keep", help="Keep serving, and visitors coming, until Ctrl-C.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Watch a throwaway service learn from simulated visitors."""
    from banditd_service.cli.commands.simulate import sources
    from banditd_service.cli.files.counts import name_columns

    columns = name_columns(counts, test, arm_column, reward_column, pulls_column, segment_column)
    rewards = sources.RewardFlags(reward_min, reward_max, None, None)
    if counts is None:
        if rewards.gives_amounts:
            raise InvalidField("a range is set without --counts; give the file, or remove it")
        source = sources.from_means(",".join(map(str, _RATES.values())), (), rewards, _VISITORS)
        visitors = sources.Visitors(source, tuple(_RATES), ((),), seed)
    else:
        source = sources.from_files(counts, columns, test, rewards)
        first, *others = source.tests
        if others:
            raise InvalidField(
                f"--counts has {len(others) + 1:,} tests; pick one, such as --test {first.name}"
            )
        visitors = sources.Visitors(source, first.arms, first.contexts, seed)
    for assumed in source.notes:
        note(assumed)
    run_interruptibly(_run(visitors, policy, seed, keep, as_json))


async def _run(visitors: "Visitors", policy: str, seed: int, keep: bool, as_json: bool) -> None:
    from banditd_service.cli.hosting import throwaway_service

    notes, total = console(stderr=True), visitors.scenario.horizon
    async with (
        throwaway_service(seed) as (config, store),
        AsyncClient(str(config.listen), timeout=20) as client,
    ):
        await client.create(
            _NAME,
            visitors.arms,
            policy=policy,
            reward_window=60,
            log_retention=3600,
            **visitors.settings,
        )
        notes.print(f"Serving gRPC on {config.listen}, with state in {store}.\n")
        deadline = time.monotonic() + _MOST_SECONDS
        with Progress(console=notes, transient=notes.is_terminal) as progress:
            bar = progress.add_task(f"{total:,} visitors", total=total)
            while visitors.sent < total and time.monotonic() < deadline:
                await visitors.visit(client, _NAME, min(_VISITORS_AT_ONCE, total - visitors.sent))
                progress.update(bar, completed=visitors.sent)
        if visitors.sent < total:
            notes.print(f"Stopped after {visitors.sent:,} visitors, to keep the demo short.")
        # With contexts, an arm's overall mean does not say what a pull of it lost.
        true_means = None if visitors.scenario.contexts else visitors.means
        _print_result(await client.audit(_NAME, true_means=true_means), visitors, as_json)

        if keep:
            sys.stdout.flush()
            notes.print()
            note(f"Dashboard: http://{config.http}/experiment?name={_NAME}")
            note(f"Try: banditd audit {_NAME} --server {config.listen}")
            notes.print("Visitors keep coming until Ctrl-C.")
        while keep:
            with suppress(NotFound):  # the user may try `banditd delete`
                await visitors.visit(client, _NAME, _VISITORS_AT_ONCE)
            await asyncio.sleep(_KEEP_PAUSE_SECONDS)


def _print_result(audit: Audit, visitors: "Visitors", as_json: bool) -> None:
    means, best, even = visitors.means, visitors.best_reward, visitors.even_split_reward
    if as_json:
        truth = {
            "true_regret": best - visitors.expected_reward,
            "true_means": means,
            "even_split_regret": best - even,
        }
        return print_json({**plain(audit), **truth})
    print_audit(audit)
    say()
    best_arm = max(means, key=means.__getitem__)
    expected = {
        "an even split": even,
        "the bandit": visitors.expected_reward,
        f"always {best_arm}, the best arm": visitors.single_arm_reward(best_arm),
    }
    if visitors.scenario.contexts:
        expected["the best arm for each context"] = best
    rows = [
        (
            label,
            figure(denoised(reward, best, even)),
            figure(denoised(best - reward, best, even)),
            f"{reward / even - 1:+z.1%}" if even > 0 else "-",
        )
        for label, reward in expected.items()
    ]
    return print_table(("at the true rates", "expected reward", "regret", "against even"), rows)
