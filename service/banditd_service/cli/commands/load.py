"""`banditd load`: a load test that checks its own work."""

import asyncio
import math
import random
import secrets
import time
from array import array
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from hashlib import blake2b
from itertools import count, cycle, islice
from typing import Annotated, Any, Literal, NamedTuple

import grpc
import typer

from banditd import Audit
from banditd._arguments import parse_targets
from banditd.v1 import banditd_pb2 as pb
from banditd_service.cli.callers import LoadCaller, over_grpc, over_http
from banditd_service.cli.commands import run_interruptibly
from banditd_service.cli.options import PolicyName, duration, listed, option
from banditd_service.cli.output import AsJson, figure, print_facts, print_json
from banditd_service.cli.remote import Remote
from banditd_service.domain import checks, limits
from banditd_service.domain.errors import InvalidField

_Send = Callable[[pb.BatchRequest], Awaitable[pb.BatchResponse]]

_LONGEST_MS = 3_600_000
_WINDOW_MARGIN_SECONDS = 120
_MOST_UNITS = 10**9
_CONNECTIONS = 16  # by gRPC to each replica, so that all its workers get some
_WORTH_RESENDING = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "RESOURCE_EXHAUSTED"}
_RESEND_SECONDS = 15  # well inside the minute for which a request id is remembered
_RESEND_PAUSE_SECONDS = 0.1
_VALUES = [f"value-{number}" for number in range(5)]  # of each attribute
_STORED = (pb.OUTCOME_RECORDED, pb.OUTCOME_DUPLICATE)
_PULLS = (pb.REASON_POLICY, pb.REASON_UNIFORM)
_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}
_PERCENTILES = {"p50": 0.5, "p99": 0.99, "p99_9": 0.999}


def load(
    remote: Remote,
    mode: Annotated[
        Literal["unary", "batch", "stream"],
        typer.Option(help="Which calls to make; HTTP has no stream."),
    ] = "unary",
    http: Annotated[
        str | None,
        option("HOST:PORT", "Send JSON to this HTTP port of --server, or several with commas."),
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
            help="Segment by so many, each with five values; at most 100 arms.",
        ),
    ] = 0,
    reward_delay: Annotated[
        str, option("DURATION", "From a decision to its reward; at most 1h.")
    ] = "0s",
    seed: Annotated[int, typer.Option(help="Seeds the units, contexts and rewards.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Load-test a service on a scratch experiment, and check its totals.

    It needs the admin's token, and exits with 1 if the totals differ from what was acknowledged or
    it got no decision. A call that may have taken effect is sent again, for up to 15 s. With
    --rate, latency counts from when a call was due. The arms' true rates run from 0.1 to 0.5.
    """
    if rate is not None:
        checks.check_number("--rate", rate, 0.001)
    if http is not None and mode == "stream":
        raise InvalidField("--http has no streams; use --mode batch, or drop --http")
    if attributes and arms > limits.MAX_ARMS_WITH_SEGMENTS:
        raise InvalidField(
            f"--arms is {arms:,}; with --attributes give at most {limits.MAX_ARMS_WITH_SEGMENTS}"
        )
    generator = _Generator(
        experiment=f"load-{secrets.token_hex(6)}",
        means={f"arm-{index}": 0.1 + 0.4 * index / (arms - 1) for index in range(arms)},
        seconds=_seconds("--duration", duration_, least_ms=1),
        batch_size=1 if mode == "unary" else batch_size,
        rate=rate,
        reward_delay=_seconds("--reward-delay", reward_delay, least_ms=0),
        seed=seed,
        units=units,
        attributes=[f"attribute-{index}" for index in range(attributes)],
    )
    concurrency = concurrency or (64 if mode == "unary" else 4)
    window = generator.reward_delay + _WINDOW_MARGIN_SECONDS
    with remote.client() as client:
        client.create(
            generator.experiment,
            list(generator.means),
            policy=policy,
            reward_window=window,
            log_retention=0,
            segment_by=generator.attributes,
        )
        try:
            run_interruptibly(generator.run(remote, http, mode, concurrency))
            result = generator.result(
                client.audit(generator.experiment, true_means=generator.means)
            )
        finally:
            client.delete(generator.experiment)
    if as_json:
        print_json(result)
    else:  # with segments, regret rests on the few uniform decisions
        _print_result(result, with_regret=not attributes)
    if result["mismatches"] or not result["decisions"]:
        raise typer.Exit(1)


def _seconds(flag: str, text: str, least_ms: int) -> float:
    seconds = duration(flag, text).total_seconds()
    checks.check_duration(flag, round(seconds * 1000), least_ms, _LONGEST_MS)
    return seconds


class _Owed(NamedTuple):
    due: float
    request: pb.BatchRequest
    are_pulls: Sequence[bool]  # by report


@dataclass
class _Generator:
    """Sends selections and their rewards, and keeps count of what was acknowledged.

    Every answer gets a report, but only a pull's is counted. A unit that returns reports the same
    reward again, so the totals are the same whichever of its reports arrives first.
    """

    experiment: str
    means: Mapping[str, float]
    seconds: float
    batch_size: int
    rate: float | None  # decisions a second; None sends the next call when one returns
    reward_delay: float
    seed: int
    units: int | None  # how many there are to draw from
    attributes: Sequence[str]

    def __post_init__(self) -> None:
        self._chance = random.Random(self.seed)
        self._blank = [pb.SelectArmRequest(experiment=self.experiment)] * self.batch_size
        self._numbers = count()
        self._owed: deque[_Owed] = deque()
        self._start, self._elapsed, self._reasons = 0.0, self.seconds, Counter[int]()
        self._pulls, self._observations, self._successes = (Counter[str]() for _ in range(3))
        self._errors = Counter[str]()  # failed tries, by status
        self._select_seconds, self._reward_seconds = array("f"), array("f")

    async def run(self, remote: Remote, http: str | None, mode: str, concurrency: int) -> None:
        if http is None:
            ways = [over_grpc(remote, each) for each in parse_targets(remote.server) * _CONNECTIONS]
        else:
            ways = [over_http(remote, each) for each in listed("--http", [http])]
        async with AsyncExitStack() as stack:
            transports = [await stack.enter_async_context(way) for way in ways[:concurrency]]
            callers = map(LoadCaller, islice(cycle(transports), concurrency))
            self._start = time.perf_counter()
            await asyncio.gather(*(self._work(getattr(caller, mode)) for caller in callers))

    async def _work(self, send: _Send) -> None:
        end = self._start + self.seconds
        while (now := time.perf_counter()) < end:
            number = next(self._numbers)
            # Latency counts from the intended start, so a server that falls behind cannot hide it.
            intended = self._start + number * self.batch_size / self.rate if self.rate else now
            if intended >= end:
                break
            if intended > now:
                await asyncio.sleep(intended - now)
            await self._select(send, number, min(intended, time.perf_counter()))
            while self._owed and self._owed[0].due <= time.perf_counter():
                await self._reward(send, self._owed.popleft())
        while self._owed:
            owed = self._owed.popleft()
            await asyncio.sleep(owed.due - time.perf_counter())
            await self._reward(send, owed)

    async def _select(self, send: _Send, number: int, intended: float) -> None:
        request = self._selections(number)
        answer = await self._send_until_known(send, request)
        now = time.perf_counter()
        self._select_seconds.append(now - intended)
        self._elapsed = max(self._elapsed, now - self._start)
        rewards, are_pulls = pb.BatchRequest(), []
        for sent, result in zip(request.selects, answer.selects, strict=False):
            if not (arm := (decision := result.response).arm):
                continue
            are_pulls.append(is_pull := decision.reason in _PULLS)
            self._pulls[arm] += is_pull
            self._reasons[decision.reason] += 1
            rewards.rewards.add(
                experiment=self.experiment,
                decision_id=decision.decision_id,
                reward=self._luck(sent.unit) < self.means[arm],
            )
        if are_pulls:
            self._owed.append(_Owed(now + self.reward_delay, rewards, are_pulls))

    def _selections(self, number: int) -> pb.BatchRequest:
        request = pb.BatchRequest(selects=self._blank, request_id=f"s{number}")
        if units := self.units:
            for select in request.selects:
                select.unit = f"unit-{self._chance.randrange(units)}"
        for attribute in self.attributes:
            for select in request.selects:
                select.context[attribute] = self._chance.choice(_VALUES)
        return request

    def _luck(self, unit: str) -> float:
        """Uniform from 0 to 1, and for a unit the same at every visit."""
        if not unit:
            return self._chance.random()
        digest = blake2b(f"{self.seed} {unit}".encode(), digest_size=6).digest()
        return int.from_bytes(digest) / 2**48

    async def _reward(self, send: _Send, owed: _Owed) -> None:
        started = time.perf_counter()
        answer = await self._send_until_known(send, owed.request)
        self._reward_seconds.append(time.perf_counter() - started)
        if not answer.rewards and started > self._start + self.seconds:
            self._owed.clear()  # the service is gone, and the test is to end
        for sent, is_pull, result in zip(
            owed.request.rewards, owed.are_pulls, answer.rewards, strict=False
        ):
            if is_pull and result.response.outcome in _STORED:
                self._observations[result.response.arm] += 1
                self._successes[result.response.arm] += int(sent.reward)

    async def _send_until_known(self, send: _Send, request: pb.BatchRequest) -> pb.BatchResponse:
        """A call that failed may have taken effect, so it is sent again until that is known."""
        give_up, answer = time.perf_counter() + _RESEND_SECONDS, pb.BatchResponse()
        while True:
            try:
                answer = await send(request)
                results: Sequence[pb.SelectResult | pb.RewardResult]
                results = answer.selects or answer.rewards
                codes = {_CODE_NAMES[r.error.code] for r in results if r.HasField("error")}
            except grpc.aio.AioRpcError as error:
                codes = {error.code().name}
            self._errors.update(codes)
            if not codes & _WORTH_RESENDING or time.perf_counter() > give_up:
                return answer
            await asyncio.sleep(_RESEND_PAUSE_SECONDS)

    def result(self, audit: Audit) -> dict[str, Any]:
        """What `--json` prints. A mismatch is a total of the service's that differs from ours."""
        mismatches = []
        for arm in audit.arms:
            totals = (
                ("pulls", arm.pulls, self._pulls[arm.name]),
                ("rewards", arm.observations, self._observations[arm.name]),
                ("successes", round(arm.mean * arm.pulls), self._successes[arm.name]),
            )
            for what, theirs, ours in totals:
                if theirs != ours:
                    mismatches.append(f"{arm.name} has {theirs} {what}, {ours} acknowledged")
        decisions = self._reasons.total()
        return {
            "seconds": self._elapsed,
            "decisions": decisions,
            "sticky": self._reasons[pb.REASON_STICKY],
            "rewards": self._observations.total(),
            "decisions_per_second": decisions / self._elapsed,
            "select_latency_ms": _percentiles(self._select_seconds),
            "reward_latency_ms": _percentiles(self._reward_seconds),
            "errors": dict(self._errors),
            "regret": audit.regret,
            "true_regret": audit.true_regret,
            "mismatches": mismatches,
        }


def _percentiles(seconds: Sequence[float]) -> dict[str, float] | None:
    """In milliseconds, by nearest rank."""
    if not (ordered := sorted(seconds)):
        return None
    ranks = {name: math.ceil(len(ordered) * share) - 1 for name, share in _PERCENTILES.items()}
    return {name: round(ordered[rank] * 1000, 3) for name, rank in ranks.items()}


def _print_result(result: dict[str, Any], *, with_regret: bool) -> None:
    def latency(key: str) -> str:
        percentiles = result[key] or {}
        return ", ".join(f"{p.replace('_', '.')} {ms:.1f} ms" for p, ms in percentiles.items())

    regret, errors = result["regret"], result["errors"]
    rewarded = "each new one" if result["sticky"] else "each"
    sticky = f" ({result['sticky']:,} of them sticky)" if result["sticky"] else ""
    facts: dict[str, object] = {
        "throughput": f"{result['decisions_per_second']:,.0f} decisions/s, "
        f"{rewarded} with its reward",
        "sent": f"{result['decisions']:,} decisions{sticky} and {result['rewards']:,} rewards "
        f"in {result['seconds']:.1f} s",
        "select calls": latency("select_latency_ms"),
        "reward calls": latency("reward_latency_ms"),
        "errors": ", ".join(f"{number:,} {code}" for code, number in errors.items()) or "none",
        "regret": f"{figure(regret.estimate)} ({figure(regret.lower)} to {figure(regret.upper)}); "
        f"at the true rates {figure(result['true_regret'])}",
        "totals": "; ".join(result["mismatches"][:5]) or "equal to what was acknowledged",
    }
    print_facts(facts if with_regret else facts | {"regret": None})
