"""What the service holds, and what Redis holds for a decision, a unit and each feature."""

import time

import grpc

from banditd.v1 import banditd_pb2 as pb
from tests.load.stand import Stand
from tests.load.tables import Result, print_table, show

_MOST_MEGABYTES, _MOST_BYTES = 200, 80
_PAIR = "a decision and its 0/1 reward, in batches with request ids"


def memory(scratch, options):
    cases = {
        "the service's memory, at most, over 10 million decisions": _while_ageing,
        "the service's memory after 2,000 refused requests of 4 MB, eight at a time": _refusing,
    }
    results = []
    for label in filter(options.wants, cases if options.all else ()):
        with Stand(scratch) as stand:
            results.append(Result(label, *cases[label](stand)))
    rows = [each[:2] for each in results]
    if options.all and options.wants(label := f"Redis's memory for {_PAIR}"):
        with Stand(scratch) as stand:
            sizes = _footprint(stand) | _extra_bytes(stand)
        rows += [(what, f"{show(size)} bytes") for what, size in sizes.items()]
        pair = sizes[_PAIR]
        results.append(
            Result(label, f"{show(pair)} bytes", f"≤ {_MOST_BYTES}", pair <= _MOST_BYTES)
        )
    if rows:
        print_table("Memory", ["what", "size"], rows)
    return results


def _while_ageing(stand):
    name, sizes = stand.fresh(), []
    for _ in range(10):
        stand.batches(name, 10_000)
        stand.api.audit(name)  # as a dashboard would, so that any process for that is counted
        sizes.append(stand.megabytes())
    is_met = max(sizes) < _MOST_MEGABYTES and sizes[-1] < 1.05 * sizes[2]
    figure = f"{show(max(sizes))} MB; {sizes[-1] / sizes[2] - 1:+.1%} in the last 7 million"
    return figure, f"< {_MOST_MEGABYTES} MB; < +5%", is_met


def _refusing(stand):
    request = pb.BatchRequest(selects=[{"experiment": "any", "unit": "u" * 390}] * 10_001)
    assert 4e6 <= request.ByteSize() <= 4.1e6
    for _ in range(250):
        calls = [stand.api.stubs["Batch"].future(request, timeout=60) for _ in range(8)]
        assert {call.code() for call in calls} == {grpc.StatusCode.INVALID_ARGUMENT}
    size = stand.megabytes()
    return f"{show(size)} MB", f"< {_MOST_MEGABYTES} MB", size < _MOST_MEGABYTES


def _footprint(stand):
    def added(count, action):
        """Redis's bytes for each of the items that `action` adds to a new experiment."""

        def used():
            time.sleep(0.3)  # for Redis to finish rehashing and to free its buffers
            return stand.redis.client.info("memory")["used_memory"]

        name, before = stand.fresh(), used()
        action(name)
        return (used() - before) / count

    def one_at_a_time(name, with_request_ids=False):
        for index in range(5000):
            decision = stand.api.select(name, request_id=str(index) if with_request_ids else "")
            stand.api.report(name, decision, index % 2)
        stand.pulls += 5000
        stand.rewards += 5000

    # Request ids come last, so that none is forgotten while something else is measured.
    plain = added(100_000, lambda name: stand.enrol(name, [""] * 100_000))
    unit = added(100_000, lambda name: stand.enrol(name, list(map(str, range(100_000)))))
    link = added(5000, lambda name: [stand.api.link(f"a{n}", f"b{n}", name) for n in range(5000)])
    single = added(5000, one_at_a_time)
    bare_pair = added(200_000, lambda name: stand.pairs(name, 2000, with_request_ids=False))
    pair = added(200_000, lambda name: stand.pairs(name, 2000))
    remembered = added(5000, lambda name: one_at_a_time(name, with_request_ids=True))
    return {
        _PAIR: pair,
        "of which remembered answers, which go after about a minute": pair - bare_pair,
        "a decision and its reward, one call at a time": single,
        "a unary call's request id, for about a minute": remembered - single,
        "a unit": unit - plain,
        "a link of two ids, in each experiment": link,
    }


def _extra_bytes(stand):
    """What each feature adds, for each decision that uses it."""
    api, count = stand.api, 20_000
    summing = {"reward_max": 499, "aggregation": pb.AGGREGATION_SUM, "metrics": [{"name": "m"}]}
    name = api.create("features", map(str, range(10)), **summing).name

    def added(part, action, name=name):
        def used():
            time.sleep(0.3)
            return stand.redis.client.memory_usage(f"banditd:{{{name}}}:{part}", 0)

        before = used()
        action()
        return (used() - before) / count

    def select(**fields):
        return [each for _ in range(count // 100) for each in api.select_many(name, 100, **fields)]

    def report(decisions, value, **fields):
        for start in range(0, count, 100):
            api.report_many(name, [(d, value) for d in decisions[start : start + 100]], **fields)

    def cancel(decisions):
        for start in range(0, count, 100):
            ids = (each.decision_id for each in decisions[start : start + 100])
            api.call("Batch", cancels=[{"experiment": name, "decision_id": each} for each in ids])

    def logged_pair(**fields):
        own, contexts = stand.fresh(**fields), [dict.fromkeys("abc", "value")]
        return added("log", lambda: stand.pairs(own, count // 100, contexts=contexts), own)

    summed, measured, unseen = select(), select(), select()
    return {
        "a sum's first report, until the window closes": added(
            "reports", lambda: report(summed, 29.99, event_id="1")
        ),
        "each further one": added("reports", lambda: report(summed, 29.99, event_id="2")),
        "a first report that is a 0/1 metric, until the window closes": added(
            "reports", lambda: report(measured, 1, metric="m")
        ),
        "a summed report, in the log": added("log", lambda: report(summed, 29.99, event_id="3")),
        "two excluded arms, in the log": added("log", lambda: select(exclude_arms="12"))
        - added("log", select),
        "a cancel, in the log": added("log", lambda: cancel(unseen)),
        "three attributes on a decision and its reward, in the log": logged_pair(segment_by="abc")
        - logged_pair(),
    }
