"""A replica under strain: beyond its capacity, beside other work, and in a long audit."""

import random
import subprocess
import time
from functools import partial
from statistics import mean, median, quantiles

from banditd.v1 import banditd_pb2 as pb
from tests.load.open_loop import offer, offer_http
from tests.load.stand import Stand
from tests.load.tables import Result, print_table, show
from tests.support.calendar import Calendar

_OVERLOAD_SECONDS = 4
_STEADY_RATE = 500
_SHORT_QUEUE = "--max-waiting-calls", "100"  # as the manual advises for a slow machine


def _grpc_calls(stand):
    """This and the next two give a function that measures the capacity, one that offers a rate,
    and the experiments in each of which a call makes a pull."""
    name = stand.fresh()
    load = stand.server.address, "SelectArm", pb.SelectArmRequest(experiment=name)
    return (
        lambda: stand.unary(stand.fresh(), 6000).rate,
        lambda rate: offer(*load, rate, lambda seconds: seconds > _OVERLOAD_SECONDS),
        [name],
    )


def _http_calls(stand):
    return _over_http(stand, "SelectArm", lambda names: {"experiment": names[0]}, 1, 12_000)


def _http_batches(stand):
    def request(names):
        return {"selects": [{"experiment": name} for name in names]}

    return _over_http(stand, "Batch", request, 6, 3000)


def _over_http(stand, method, request, experiments, calls):
    measured, overloaded = ([stand.fresh() for _ in range(experiments)] for _ in range(2))
    load = stand.server.http_address, method, request(overloaded)
    return (
        lambda: stand.json(method, request(measured), calls).rate,
        lambda rate: offer_http(*load, rate, _OVERLOAD_SECONDS),
        overloaded,
    )


def _overload(stand, traffic, times, turns):
    """Goodput in each turn as a share of capacity, and the rest of a row of the table."""
    capacity, offer_at, names = traffic(stand)
    capacity()  # warms the service up
    rates, runs = [capacity()], []
    for _ in range(turns):  # the machine's speed drifts, so capacity is measured on both sides
        runs.append(offer_at(times * rates[-1]))
        time.sleep(1)  # work left over would lower the capacity, and so flatter the goodput
        rates.append(capacity())
    shares = [run.goodput / mean(rates[turn : turn + 2]) for turn, run in enumerate(runs)]
    pulls, answers = stand.totals(names)[0], sum(len(run.latencies) for run in runs) * len(names)
    assert answers <= pulls <= sum(run.sent for run in runs) * len(names)
    stand.pulls += pulls
    return shares, [
        show(mean(rates)),
        show(mean(run.calls / run.seconds for run in runs)),
        show(mean(run.sent / run.seconds for run in runs)),
        f"{mean(shares):.0%}",
        f"{1 - answers / max(pulls, 1):.1%}",
    ]


def overloads(scratch, options):
    cases = [  # what is sent, how, at how many times the capacity, the least goodput, and to what
        ("HTTP, batches of six", _http_batches, 3, 0.6, {}),
        ("HTTP, single calls", _http_calls, 3, 0.6, {}),
    ]
    if options.all:
        short = {"flags": _SHORT_QUEUE}
        cases += [
            ("HTTP, batches of six, the release", _http_batches, 3, None, {"release": True}),
            ("HTTP, single calls, the release", _http_calls, 3, None, {"release": True}),
            ("gRPC", _grpc_calls, 1.5, 0.85, {}),
            ("gRPC", _grpc_calls, 3, 0.6, {}),
            (f"gRPC, `{' '.join(_SHORT_QUEUE)}`", _grpc_calls, 1.5, 0.85, short),
            (f"gRPC, `{' '.join(_SHORT_QUEUE)}`", _grpc_calls, 3, 0.6, short),
        ]
    rows, results = [], []
    for name, traffic, times, least, kind in cases:
        if not options.wants(label := f"goodput at {times} times the capacity: {name}"):
            continue
        with Stand(scratch, **kind) as stand:
            turns = min(options.turns, 6 if options.all else 2)
            shares, cells = _overload(stand, traffic, times, turns)
        rows.append([f"{name}, at {times} times", *cells])
        if least:
            figure = f"{mean(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
            results.append(Result(label, figure, f"≥ {least:.0%}", mean(shares) >= least))
    if rows:
        header = ["load", "capacity", "due a second", "sent a second", "goodput", "unseen pulls"]
        print_table("Under strain", header, rows)
    return results


def _beside(command, stand):
    stand.pairs(old := stand.fresh(), 5000)  # half a million decisions, and their rewards
    load = stand.server.address, "SelectArm", pb.SelectArmRequest(experiment=stand.fresh())
    with stand.start_command(command, old, stdout=subprocess.DEVNULL) as process:
        run = offer(*load, _STEADY_RATE, lambda _: process.poll() is not None)
    assert process.returncode == 0
    stand.names.pop()  # a late call may or may not have been a pull
    share, slowest = len(run.latencies) / run.calls, quantiles(run.latencies, n=100)[-1]
    figure = f"{share:.2%} of {run.calls:,}; 99% within {show(slowest * 1000)} ms"
    return figure, "≥ 99.9%", share >= 0.999


def _long_audit(stand):
    """All the hourly periods of a 90-day reward window are still open."""
    hours, visitors, name = 90 * 24, 80, "ninety-days"
    api, calendar, chance = stand.api, Calendar(stand.server, stand.redis.client), random.Random(1)
    metrics = [
        {"name": "refunds", "lower_is_better": True, "guardrail": True},
        {"name": "latency", "max": 1000, "lower_is_better": True, "ignore_missing": True},
    ]
    window = {"seconds": hours * 3600}
    calendar.create(name, map(str, range(10)), reward_window=window, metrics=metrics)
    for _ in range(hours):
        calendar.wait(1 + 1 / 2048)  # just over an hour, so that each step starts a new period
        given = api.select_many(name, visitors)
        buyers = [each for each in given if chance.random() < 0.1 + 0.002 * int(each.arm)]
        api.report_many(name, [(each, 1) for each in buyers])
        api.report_many(name, [(each, 1) for each in buyers[::5]], metric="refunds")
        api.report_many(name, [(each, chance.uniform(50, 400)) for each in given], metric="latency")
    times = []
    for _ in range(9):
        api.select(name)  # so that no audit can be a copy of the one before
        started = time.perf_counter()
        rounds = api.audit(name).rounds
        times.append(time.perf_counter() - started)
        assert rounds == hours * visitors + len(times)
    figure = f"{show(median(times))} s ({show(min(times))} to {show(max(times))})"
    return figure, "< 0.5 s", median(times) < 0.5


def other_work(scratch, options):
    in_time = f"selections within 250 ms, at {_STEADY_RATE} a second"
    cases = {
        f"{in_time}, beside `export` of a million events": partial(_beside, "export"),
        f"{in_time}, beside `verify` of a million events": partial(_beside, "verify"),
        "an audit of 90 days of hourly traffic, ten arms, two metrics": _long_audit,
    }
    results = []
    for label in filter(options.wants, cases if options.all else ()):
        with Stand(scratch) as stand:
            results.append(Result(label, *cases[label](stand)))
    if results:
        print_table("Other work", ["measure", "result"], [each[:2] for each in results])
    return results
