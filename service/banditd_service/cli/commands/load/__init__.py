"""`banditd load`: a load test that checks its own work."""

import secrets
from contextlib import AsyncExitStack
from itertools import cycle, islice
from typing import Annotated

import typer

from banditd._core import parse_targets
from banditd_service.cli.commands import run_interruptibly
from banditd_service.cli.commands.load.callers import CALLERS, Mode, grpc_methods
from banditd_service.cli.commands.load.generator import Acknowledged, Generator, Workload
from banditd_service.cli.commands.load.result import print_result, result_of
from banditd_service.cli.options import PolicyName, duration, listed
from banditd_service.cli.output import AsJson, print_json
from banditd_service.cli.remote import Remote
from banditd_service.domain import checks, limits
from banditd_service.domain.errors import InvalidField

_LONGEST_MS = 3_600_000
_WINDOW_MARGIN_SECONDS = 120
_MOST_UNITS = 10**9
_CONNECTIONS = 16  # to each replica, by gRPC: a connection stays with one of its workers


def load(
    remote: Remote,
    mode: Annotated[Mode, typer.Option(help="Which calls to make.")] = Mode.UNARY,
    http: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Send the traffic as JSON to this HTTP port of --server, or several with commas.",
        ),
    ] = None,
    duration_: Annotated[
        str, typer.Option("--duration", metavar="DURATION", help="How long; at most 1h.")
    ] = "10s",
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1, max=10_000, help="Most calls in flight. Default: 64 for unary, else 4."
        ),
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(help="Decisions a second, on a fixed schedule. Default: as fast as it can."),
    ] = None,
    batch_size: Annotated[
        int,
        typer.Option(
            min=1, max=limits.MAX_BATCH_ITEMS, help="Decisions in a batch, also on a stream."
        ),
    ] = 100,
    arms: Annotated[
        int, typer.Option(min=limits.MIN_ARMS, max=limits.MAX_ARMS, help="How many arms.")
    ] = 10,
    policy: PolicyName = "ucb1",
    units: Annotated[
        int | None,
        typer.Option(
            min=1, max=_MOST_UNITS, help="Draw each selection's unit from so many, so some return."
        ),
    ] = None,
    attributes: Annotated[
        int,
        typer.Option(
            min=0,
            max=limits.MAX_ATTRIBUTES,
            help="Segment by so many attributes, and send a context with each selection.",
        ),
    ] = 0,
    reward_delay: Annotated[
        str, typer.Option(metavar="DURATION", help="From a decision to its reward.")
    ] = "0s",
    seed: Annotated[int, typer.Option(help="Seeds the units, contexts and rewards.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Load-test a service on a scratch experiment, and check its totals."""
    if rate is not None:
        checks.check_number("--rate", rate, 0.001)
    if http is not None and mode is Mode.STREAM:
        raise InvalidField("--http has no streams; use --mode batch, or drop --http")
    if attributes and arms > limits.MAX_ARMS_WITH_SEGMENTS:
        raise InvalidField(
            f"--arms is {arms:,}; with --attributes give at most {limits.MAX_ARMS_WITH_SEGMENTS}"
        )
    workload = Workload(
        experiment=f"load-{secrets.token_hex(6)}",
        means={f"arm-{index}": 0.1 + 0.4 * index / (arms - 1) for index in range(arms)},
        seconds=_seconds("--duration", duration_, least_ms=1),
        batch_size=1 if mode is Mode.UNARY else batch_size,
        rate=rate,
        reward_delay=_seconds("--reward-delay", reward_delay, least_ms=0),
        seed=seed,
        units=units,
        attributes=[f"attribute-{index}" for index in range(attributes)],
    )
    concurrency = concurrency or (64 if mode is Mode.UNARY else 4)
    window = workload.reward_delay + _WINDOW_MARGIN_SECONDS
    with remote.client() as client:
        client.create(
            workload.experiment,
            list(workload.means),
            policy=policy,
            reward_window=window,
            log_retention=0,
            segment_by=workload.attributes,
        )
        try:
            acknowledged = run_interruptibly(_generate(remote, http, workload, mode, concurrency))
            result = result_of(
                acknowledged, client.audit(workload.experiment, true_means=workload.means)
            )
        finally:
            client.delete(workload.experiment)
    if as_json:
        print_json(result)
    else:  # with segments, regret rests on the few uniform decisions
        print_result(result, with_regret=not attributes)
    if result.mismatches or not result.decisions:
        raise typer.Exit(1)


def _seconds(flag: str, text: str, least_ms: int) -> float:
    seconds = duration(flag, text).total_seconds()
    checks.check_duration(flag, round(seconds * 1000), least_ms, _LONGEST_MS)
    return seconds


async def _generate(
    remote: Remote, http: str | None, workload: Workload, mode: Mode, concurrency: int
) -> Acknowledged:
    if http is None:
        ways = [grpc_methods(remote, each) for each in parse_targets(remote.server) * _CONNECTIONS]
    else:
        from banditd_service.cli.commands.load.http import http_methods

        ways = [http_methods(remote, each) for each in listed("--http", [http])]
    async with AsyncExitStack() as stack:
        opened = [await stack.enter_async_context(way) for way in ways[:concurrency]]
        callers = map(CALLERS[mode], islice(cycle(opened), concurrency))
        return await Generator(workload).run(list(callers))
