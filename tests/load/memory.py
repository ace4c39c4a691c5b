"""What Redis holds for a decision, a unit and each feature."""

import time

from banditd.v1 import banditd_pb2 as pb
from tests.load.stand import Stand
from tests.load.tables import print_header, print_row, show


def memory(scratch):
    with Stand(scratch / "memory") as stand:
        return footprint(stand)


def redis_bytes(stand, action):
    def used():
        time.sleep(0.3)  # for Redis to finish rehashing and to free its buffers
        return stand.redis.client.info("memory")["used_memory"]

    before = used()
    action()
    return used() - before


def footprint(stand):
    """Prints what Redis holds, and says whether that meets its target."""
    api, (paired, lone, plain, sticky) = stand.api, (stand.fresh() for _ in range(4))

    def select_for_units(name, with_units):
        for start in range(0, 100_000, 1000):
            units = (str(start + i) if with_units else "" for i in range(1000))
            api.call("Batch", selects=[{"experiment": name, "unit": unit} for unit in units])

    def one_at_a_time(request_ids):
        for index in range(5000):
            api.report(lone, api.select(lone, request_id=str(index) * request_ids), index % 2)

    pair = redis_bytes(stand, lambda: stand.pairs(paired, 2000)) / 200_000
    remembered = stand.redis.client.memory_usage(f"banditd:{{{paired}}}:requests", 0) / 200_000
    single = redis_bytes(stand, lambda: one_at_a_time(False)) / 5000
    request_id = redis_bytes(stand, lambda: one_at_a_time(True)) / 5000 - single
    unit = redis_bytes(stand, lambda: select_for_units(sticky, True))
    unit = (unit - redis_bytes(stand, lambda: select_for_units(plain, False))) / 100_000
    print_header("in Redis", "bytes")
    print_row(
        "a decision and its 0/1 reward, in batches with request ids (target ≤ 80)", show(pair)
    )
    print_row("of which remembered answers, which go after about a minute", show(remembered))
    print_row("a decision and its reward, one call at a time", show(single))
    print_row("a unary call's request id, for about a minute", show(request_id))
    print_row("a unit", show(unit))
    for label, more in extra_bytes(stand).items():
        print_row(label, show(more))
    return pair <= 80


def extra_bytes(stand):
    """What each feature adds, for each decision that uses it."""
    api, count = stand.api, 20_000
    name = stand.fresh(reward_max=499, aggregation=pb.AGGREGATION_SUM, metrics=[{"name": "m"}])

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
        return added("log", lambda: stand.pairs(own, count // 100, contexts), own)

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
