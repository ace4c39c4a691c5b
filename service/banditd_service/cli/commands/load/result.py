"""What a load test found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from banditd import Audit, Estimate
from banditd_service.cli.commands.load.generator import Acknowledged
from banditd_service.cli.output import figure, print_facts


@dataclass(frozen=True, slots=True)
class Latency:
    p50: float
    p99: float
    p99_9: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency | None":
        """In milliseconds, by nearest rank."""
        ordered = sorted(seconds)
        ranks = (math.ceil(len(ordered) * share) - 1 for share in (0.5, 0.99, 0.999))
        return cls(*(round(ordered[rank] * 1000, 3) for rank in ranks)) if ordered else None

    def __str__(self) -> str:
        return f"p50 {self.p50:.1f} ms, p99 {self.p99:.1f} ms, p99.9 {self.p99_9:.1f} ms"


@dataclass(frozen=True, slots=True)
class LoadResult:
    seconds: float
    decisions: int
    sticky: int  # of the decisions
    rewards: int
    decisions_per_second: float
    select_latency_ms: Latency | None
    reward_latency_ms: Latency | None
    errors: dict[str, int]
    regret: Estimate
    true_regret: float | None
    mismatches: list[str]


def result_of(acknowledged: Acknowledged, audit: Audit) -> LoadResult:
    mismatches = []
    for arm in audit.arms:
        stored = (arm.pulls, arm.observations, round(arm.mean * arm.pulls))
        counted = (acknowledged.pulls, acknowledged.observations, acknowledged.successes)
        for what, theirs, ours in zip(
            ("pulls", "rewards", "successes"), stored, counted, strict=True
        ):
            if theirs != ours[arm.name]:
                mismatches.append(f"{arm.name} has {theirs} {what}, {ours[arm.name]} acknowledged")
    decisions = acknowledged.pulls.total() + acknowledged.sticky
    return LoadResult(
        seconds=acknowledged.seconds,
        decisions=decisions,
        sticky=acknowledged.sticky,
        rewards=acknowledged.observations.total(),
        decisions_per_second=decisions / acknowledged.seconds,
        select_latency_ms=Latency.of(acknowledged.select_seconds),
        reward_latency_ms=Latency.of(acknowledged.reward_seconds),
        errors=dict(acknowledged.errors),
        regret=audit.regret,
        true_regret=audit.true_regret,
        mismatches=mismatches,
    )


def print_result(result: LoadResult, *, with_regret: bool) -> None:
    regret = (
        f"{figure(result.regret.estimate)} ({figure(result.regret.lower)} to "
        f"{figure(result.regret.upper)}); at the true rates {figure(result.true_regret)}"
    )
    rewarded = "each new one" if result.sticky else "each"
    sticky = f" ({result.sticky:,} of them sticky)" if result.sticky else ""
    print_facts(
        {
            "throughput": f"{result.decisions_per_second:,.0f} decisions/s, "
            f"{rewarded} with its reward",
            "sent": f"{result.decisions:,} decisions{sticky} and {result.rewards:,} rewards "
            f"in {result.seconds:.1f} s",
            "select calls": result.select_latency_ms,
            "reward calls": result.reward_latency_ms,
            "errors": ", ".join(f"{n:,} {code}" for code, n in result.errors.items()) or "none",
            "regret": regret if with_regret else None,
            "totals": "; ".join(result.mismatches[:5]) or "equal to what was acknowledged",
        }
    )
