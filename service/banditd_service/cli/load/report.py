"""What a load test found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from banditd import Audit, Estimate
from banditd_service.cli.load.generator import Ledger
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
class Report:
    seconds: float
    decisions: int
    rewards: int
    decisions_per_second: float
    select_latency_ms: Latency | None
    reward_latency_ms: Latency | None
    errors: dict[str, int]
    regret: Estimate
    true_regret: float | None
    mismatches: list[str]


def report_on(ledger: Ledger, audit: Audit) -> Report:
    mismatches = []
    for arm in audit.arms:
        stored = (arm.pulls, arm.observations, round(arm.mean * arm.pulls))
        counted = (ledger.pulls, ledger.observations, ledger.successes)
        for what, theirs, ours in zip(
            ("pulls", "rewards", "successes"), stored, counted, strict=True
        ):
            if theirs != ours[arm.name]:
                mismatches.append(f"{arm.name} has {theirs} {what}, {ours[arm.name]} acknowledged")
    return Report(
        seconds=ledger.seconds,
        decisions=ledger.pulls.total(),
        rewards=ledger.observations.total(),
        decisions_per_second=ledger.pulls.total() / ledger.seconds,
        select_latency_ms=Latency.of(ledger.select_seconds),
        reward_latency_ms=Latency.of(ledger.reward_seconds),
        errors=dict(ledger.errors),
        regret=audit.regret,
        true_regret=audit.true_regret,
        mismatches=mismatches,
    )


def print_report(report: Report) -> None:
    regret = report.regret
    print_facts(
        {
            "throughput": f"{report.decisions_per_second:,.0f} decisions/s, each with its reward",
            "sent": f"{report.decisions:,} decisions and {report.rewards:,} rewards "
            f"in {report.seconds:.1f} s",
            "select calls": report.select_latency_ms,
            "reward calls": report.reward_latency_ms,
            "errors": ", ".join(f"{n:,} {code}" for code, n in report.errors.items()) or "none",
            "regret": f"{figure(regret.estimate)} ({figure(regret.lower)} to "
            f"{figure(regret.upper)}); at the true rates {figure(report.true_regret)}",
            "totals": "; ".join(report.mismatches[:5]) or "equal to what was acknowledged",
        }
    )
