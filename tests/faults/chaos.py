"""`make chaos`: every fault many times, then failovers. Prints the tables of the manual."""

import random
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median

from tests.faults.failover import LAG_SECONDS, fail_over
from tests.faults.rig import FAULTS, Rig

ROUNDS = 12
FAILOVERS = 3


def run_faults(folder):
    order = FAULTS * ROUNDS
    random.Random(1).shuffle(order)
    ledgers = defaultdict(list)
    with Rig(folder) as rig:
        for seed, fault in enumerate(order):
            ledgers[fault].append(rig.survive(fault, f"chaos-{seed}", seed=seed))
    print("| fault | runs | decisions | rewards | failed tries |\n| --- | --- | --- | --- | --- |")
    for fault in FAULTS:
        runs = [(len(x.decisions), len(x.rewards), x.failures.total()) for x in ledgers[fault]]
        sums = " | ".join(f"{sum(column):,}" for column in zip(*runs, strict=True))
        print(f"| {fault.__name__.replace('_', ' ')} | {len(runs)} | {sums} |")
    print(f"\nAfter each of {len(order)} faults the log equalled the ledger.\n", flush=True)


def run_failovers(folder):
    print("| `--wait-replicas` | the replica | decisions | of them lost | rewards lost | outage |")
    print("| --- | --- | --- | --- | --- | --- |")
    for wait, lagging in product((0, 1), (False, True)):
        runs = [
            fail_over(folder / f"{wait}{lagging}{n}", wait_replicas=wait, lagging=lagging, seed=n)
            for n in range(FAILOVERS)
        ]
        ledgers, losses, outages = zip(*runs, strict=True)
        decisions, rewards = map(sum, zip(*losses, strict=True))
        state = f"cut off {LAG_SECONDS} s before" if lagging else "in step"
        print(
            f"| {wait} | {state} | {sum(len(ledger.decisions) for ledger in ledgers):,} "
            f"| {decisions:,} | {rewards:,} | {median(outages):.1f} s |",
            flush=True,
        )
        assert not wait or decisions == rewards == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_faults(Path(scratch, "faults"))
        run_failovers(Path(scratch))
