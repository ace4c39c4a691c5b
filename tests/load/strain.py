"""A replica under strain: beside other work, beyond its capacity, and refusing large requests."""

import subprocess
from statistics import mean, median, quantiles

import grpc
import psutil

from banditd.v1 import banditd_pb2 as pb
from tests.load.open_loop import offer
from tests.load.stand import Stand
from tests.load.tables import RUNS, print_header, print_target, show
from tests.support.server import BANDITD, Server, environment

_STEADY_RATE = 500
_OVERLOADS, _OVERLOAD_SECONDS = 3, 5  # in each run
_CAPACITY_CALLS = 6000
_SHORT_QUEUE = "--max-waiting-calls 100"  # as the manual advises for a slow machine
_LEAST_GOODPUT = {1.5: 0.85, 3: 0.6}


def selections(stand, rate, until):
    request = pb.SelectArmRequest(experiment=stand.fresh())
    return offer(stand.server.address, "SelectArm", request, rate, until)


def beside(stand, command, name):
    line = [*BANDITD, command, name, "--server", stand.server.address]
    with subprocess.Popen(line, env=environment(), stdout=subprocess.DEVNULL) as process:
        run = selections(stand, _STEADY_RATE, lambda _: process.poll() is not None)
    assert process.returncode == 0
    share, slowest = len(run.latencies) / run.calls, quantiles(run.latencies, n=100)[-1]
    return print_target(
        f"selections within 250 ms, at {_STEADY_RATE} a second, beside `{command}` of a million"
        " events",
        f"{share:.2%} of {run.calls:,}; 99% within {show(slowest * 1000)} ms",
        "≥ 99.9%",
        share >= 0.999,
    )


def overloaded(stand, times, least, condition=""):
    """The machine's speed drifts, so capacity is measured on both sides of each overload."""
    rates = [stand.unary(stand.fresh(), _CAPACITY_CALLS, 64).rate]

    def share():
        run = selections(stand, times * rates[-1], lambda seconds: seconds > _OVERLOAD_SECONDS)
        rates.append(stand.unary(stand.fresh(), _CAPACITY_CALLS, 64).rate)
        return run.goodput / mean(rates[-2:])

    shares = [mean(share() for _ in range(_OVERLOADS)) for _ in range(RUNS)]
    return print_target(
        f"goodput at {times} times the capacity, with 250 ms deadlines{condition}",
        f"{median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
        f" of {show(median(rates))} a second",
        f"≥ {least:.0%}",
        median(shares) >= least,
    )


def refusing(stand):
    request = pb.BatchRequest(selects=[{"experiment": "any", "unit": "u" * 390}] * 10_001)
    assert 4e6 <= request.ByteSize() <= 4.1e6
    with Server(stand.redis.url, "--key-prefix", "refusing", fresh=True) as server:
        for _ in range(250):
            calls = [server.api.stubs["Batch"].future(request, timeout=60) for _ in range(8)]
            assert {call.code() for call in calls} == {grpc.StatusCode.INVALID_ARGUMENT}
        megabytes = psutil.Process(server.process.pid).memory_info().rss / 1e6
    return print_target(
        "resident memory after 2,000 refused requests of 4 MB, eight at a time",
        f"{show(megabytes)} MB",
        "< 200 MB",
        megabytes < 200,
    )


def under_strain(scratch):
    """Prints a table, and says whether every target in it was met."""
    print_header("measure", "banditd", "target")
    with Stand(scratch / "strain") as stand:
        stand.pairs(old := stand.fresh(), 5000)  # half a million decisions, and their rewards
        met = [beside(stand, "export", old), beside(stand, "verify", old), refusing(stand)]
        met += [overloaded(stand, *row) for row in _LEAST_GOODPUT.items()]
    with Stand(scratch / "short", flags=_SHORT_QUEUE.split()) as stand:
        met += [overloaded(stand, *row, f" and `{_SHORT_QUEUE}`") for row in _LEAST_GOODPUT.items()]
    return all(met)
