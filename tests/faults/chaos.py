"""`make chaos`: each fault many times, failovers and slow spells. Prints the manual's tables."""

import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from tests.faults.failover import LAG_SECONDS, cluster, fail_over, one_address, sentinels
from tests.faults.rig import FAULTS, Rig
from tests.faults.slow_redis import slow_spell

CALLS = ("tracks", "links", "erasures")
ROUNDS = 10
RUNS_PER_FAILOVER = 3
SLOW_SECONDS = 25
FAILOVERS = [  # the layout, --wait-replicas, and whether the replica lags
    (one_address, 0, False),
    (one_address, 1, False),
    (sentinels, 0, False),
    (sentinels, 0, True),
    (sentinels, 1, True),
    (cluster, 0, True),
    (cluster, 1, True),
]


def run_faults(folder):
    order = FAULTS * ROUNDS
    random.Random(1).shuffle(order)
    ledgers = defaultdict(list)
    with Rig(folder) as rig:
        for seed, fault in enumerate(order):
            ledgers[fault].append(rig.survive(fault, f"chaos-{seed}", seed=seed))
    columns = ["fault", "runs", "decisions", "reports", "cancels", *CALLS, "failed tries"]
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    for fault in FAULTS:
        runs = [
            (
                *map(len, (x.decisions, x.reports, x.cancels)),
                *(x.calls[c] for c in CALLS),
                x.failures.total(),
            )
            for x in ledgers[fault]
        ]
        sums = " | ".join(f"{sum(column):,}" for column in zip(*runs, strict=True))
        print(f"| {fault.__name__.replace('_', ' ')} | {len(runs)} | {sums} |")
    print(f"\nAfter each of {len(order)} faults the log equalled the ledger.\n", flush=True)


def run_failovers(folder):
    print(
        "| failover | `--wait-replicas` | the replica | decisions | lost | others lost | outage |"
    )
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for row, (layout, wait, lagging) in enumerate(FAILOVERS):
        runs = [
            fail_over(layout, folder / f"{row}-{n}", wait_replicas=wait, lagging=lagging, seed=n)
            for n in range(RUNS_PER_FAILOVER)
        ]
        ledgers, losses, outages = zip(*runs, strict=True)
        decisions, rewards = map(sum, zip(*losses, strict=True))
        state = f"cut off {LAG_SECONDS} s before" if lagging else "in step"
        print(
            f"| {layout.__name__.replace('_', ' ')} | {wait} | {state} "
            f"| {sum(len(ledger.decisions) for ledger in ledgers):,} "
            f"| {decisions:,} | {rewards:,} | {median(outages):.1f} s |",
            flush=True,
        )
        if wait or layout is one_address:
            assert decisions == rewards == 0


def run_slow_spells(folder):
    print("\n| client | decisions that nobody saw | never cancelled | 95% gone after |")
    print("| --- | --- | --- | --- |")
    for kind in ("blocking", "asyncio"):
        unseen, left, seconds = slow_spell(folder / kind, kind, SLOW_SECONDS)
        print(f"| {kind} | {unseen:,} | {left:,} | {seconds:.1f} s |", flush=True)
        assert seconds <= 10


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_faults(Path(scratch, "faults"))
        run_failovers(Path(scratch))
        run_slow_spells(Path(scratch))
