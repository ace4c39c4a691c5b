"""Records a release's storage format. With that release's files in the folder R:

    PYTHONPATH=R/client:R/service python -m tests.faults.record_format > tests/faults/formats/N.json

It plays recorded_traffic.py on a Redis with a clock of its own. A recording has the `keys` that
this left, their `time`, and the requests whose answers are `remembered` there. It also has calls
that were made next, `reads` and then `writes`, each as its method, its request and what its answer
must hold. Recording takes a few minutes.
"""

import json
import math
import tempfile
import time
from functools import partial

import grpc
import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message_factory import GetMessageClass

from banditd.v1 import banditd_pb2 as pb
from banditd_service.domain.history import LONGEST_PERIOD_MS, UNMATCHED
from banditd_service.domain.limits import MAX_VALUES
from banditd_service.store.keys import KeySpace
from tests.faults import recorded_traffic
from tests.support.api import METHODS
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer
from tests.support.server import Server, verified
from tests.support.waiting import wait_for

# Fields that a recording must have in some experiment's `meta`.
_OPTIONAL_META = {
    *("steering", "steered_at", "cells_since", "reshared_at", "edits", "metric_starts"),
    *("unmeasured", "changes", "folded", "folded_before", "known_units", "unknown_units"),
    *("cancelled", "withdrawn", "late", "extras", "group", "recorded", "merging"),
}
# What starts a pull in the log: one letter for each way in which an arm may be chosen.
_PULL_LETTERS = set("pbutTPU")
# Fields of answers that are opaque.
_NOT_RECORDED = {"model"}
# The fields of an audit that are stored. The rest is statistics and words, which may improve.
_AUDITED_FACTS = {
    *("rounds", "arms", "name", "pulls", "observations", "retired", "cancelled", "clipped"),
    *("metrics", "segments", "attribute", "value"),
}
_DUE = "banditd:{@}:due"
_LONGEST_LINE = 400


def dump(client, pattern="*"):
    readers = {
        "string": client.get,
        "hash": client.hgetall,
        "list": lambda key: client.lrange(key, 0, -1),
        "zset": lambda key: {m: str(s) for m, s in client.zrange(key, 0, -1, withscores=True)},
        "stream": lambda key: dict(client.xrange(key)),
    }
    kinds = {key: client.type(key) for key in sorted(client.keys(pattern))}
    return {key: {kind: readers[kind](key)} for key, kind in kinds.items()}


def load(client, keys):
    def write_stream(key, entries):
        for at, entry in entries.items():
            client.xadd(key, entry, at)
        if not entries:  # a log that is trimmed to nothing still exists
            client.xadd(key, {"e": ""}, "0-1", maxlen=0, approximate=False)

    writers = {
        "string": client.set,
        "hash": lambda key, value: client.hset(key, mapping=value),
        "list": lambda key, value: client.rpush(key, *value),
        "zset": client.zadd,
        "stream": write_stream,
    }
    for key, typed in keys.items():
        for kind, value in typed.items():
            writers[kind](key, value)


def set_time(redis, seconds):
    """Never earlier, since an experiment's time would stand still until Redis caught up."""
    redis.set_clock(math.ceil(seconds - time.time()))


def hold_upkeep(redis, *names):
    """Until `resume_upkeep`, or until the experiment's definition changes."""
    redis.client.zadd(_DUE, dict.fromkeys(names, math.inf))


def resume_upkeep(redis, *names):
    redis.client.zadd(_DUE, dict.fromkeys(names, 0))


def let_upkeep_run(redis, names):
    """Waits until each has been tidied, and any merge that was half done is finished."""
    metas = [f"banditd:{{{name}}}:meta" for name in names]
    before = [redis.client.hget(meta, "tidied") for meta in metas]
    resume_upkeep(redis, *names)
    for meta, tidied in zip(metas, before, strict=True):
        wait_for(lambda m=meta, t=tidied: redis.client.hget(m, "tidied") != t, f"upkeep of {meta}")
        wait_for(lambda m=meta: not redis.client.hexists(m, "merging"), f"the merge in {meta}")


def answer_to(api, method, request):
    """Both are as JSON has them. An export is one list of events."""
    message = ParseDict(request, GetMessageClass(METHODS[method].input_type)())
    if method == "ExportLog":
        return MessageToDict(pb.ExportLogResponse(events=api.export(message.name)))
    return MessageToDict(api.stubs[method](message, timeout=30))


def held(answer, expected):
    """The part of an answer that has the expected one's fields. A later release may add more."""
    if isinstance(answer, dict) and isinstance(expected, dict):
        return {name: held(answer.get(name), value) for name, value in expected.items()}
    if isinstance(answer, list) and isinstance(expected, list) and len(answer) == len(expected):
        return list(map(held, answer, expected))
    is_close = isinstance(answer, float) and answer == pytest.approx(expected, rel=1e-9)
    return expected if is_close else answer


class _Stage:
    """A replica and its Redis, whose time passes on command."""

    def __init__(self, redis, proxy, server):
        self.redis, self.proxy, self.server, self.api = redis, proxy, server, server.api
        self.now = recorded_traffic.START

    def let_pass(self, seconds):
        self.server.kill()  # a running replica would doubt the step
        self.now += seconds
        set_time(self.redis, self.now)
        self.restart()
        # A lease is shorter than this, and the rest after a finished turn is longer, but for an
        # experiment that waits to conclude by itself.
        soon_ms = 1000 * (self.now + 15)
        due_soon = partial(self.redis.client.zrangebyscore, _DUE, 0, soon_ms)
        wait_for(lambda: set(due_soon()) <= {"guarded"}, "upkeep")

    def restart(self):
        self.server.start()
        wait_for(lambda: self.api.call("ListExperiments"), "the replica", ignoring=[grpc.RpcError])

    def hold_upkeep(self, name):
        hold_upkeep(self.redis, name)

    def die_within_a_merge(self, name):
        """Lets upkeep take one step of a merge and no more. Returns the later bucket's round."""

        def merging():
            return self.redis.client.hget(f"banditd:{{{name}}}:meta", "merging")

        self.proxy.bars = lambda _: merging()
        resume_upkeep(self.redis, name)
        _, later, _ = wait_for(merging, "a merge").split()
        self.server.kill()
        self.hold_upkeep(name)
        self.proxy.bars = lambda _: False
        self.restart()
        return int(later)

    def call(self, method, request):
        return answer_to(self.api, method, request)


def _record(stage):
    remembered, writes = recorded_traffic.play(stage)
    stage.server.stop()
    resume_upkeep(stage.redis, *recorded_traffic.NAMES)
    keys = {key: each for key, each in dump(stage.redis.client).items() if ":probe" not in key}
    _check_that_nothing_is_left_out(keys)
    after_all = stage.redis.client.time()[0] + 1
    stage.restart()

    methods = ("GetExperiment", "ListChanges", "ExportLog", "AuditRegret")
    asked = [(method, {"name": name}) for name in recorded_traffic.NAMES for method in methods]
    reads = [(*call, _lasting_part(call[0], stage.call(*call))) for call in asked]
    for method, request, expected in writes:
        assert held(stage.call(method, request), expected) == expected, (method, request)
    assert all(verified(stage.server, name)["ok"] for name in recorded_traffic.NAMES)
    calls = {"reads": reads, "writes": writes}
    return {"time": after_all, "remembered": remembered, **calls, "keys": keys}


def _check_that_nothing_is_left_out(keys):
    def contents(part):
        found = (typed for key, typed in keys.items() if key.endswith(f":{part}"))
        return [content for typed in found for content in typed.values()]

    parts = {key.decode().rpartition(":")[2] for key in KeySpace("banditd").possible("any").names}
    assert all(map(contents, parts))
    assert not _OPTIONAL_META - {name.partition(":")[0] for m in contents("meta") for name in m}

    entries = [entry["e"].split() for log in contents("log") for entry in log.values()]
    assert {entry[0] for entry in entries} == set("cdrx")
    assert {pull[0] for entry in entries if entry[0] == "d" for pull in entry[3:]} == _PULL_LETTERS

    cells = {tuple(map(int, name.split())): c for h in contents("cells") for name, c in h.items()}
    assert any(kind // 2 == UNMATCHED for _, _, kind in cells)
    assert any(cell.startswith("-") for cell in cells.values())  # a cancel in the middle of a merge
    assert any(str(MAX_VALUES) == values.get("1") for values in contents("values"))
    for name in ("shop", "catalogue"):  # by merging what is folded, and while still open
        buckets = (each.split() for each in keys[f"banditd:{{{name}}}:buckets"]["zset"])
        assert any(int(end) - int(start) > LONGEST_PERIOD_MS for _, start, end, _ in buckets)


def _lasting_part(method, answer):
    if isinstance(answer, list):
        return [_lasting_part(method, each) for each in answer]
    if not isinstance(answer, dict):
        return answer
    kept = answer.keys() - _NOT_RECORDED - ({"time"} if "totals" in answer else set())
    if method == "AuditRegret":
        kept &= _AUDITED_FACTS
    return {name: _lasting_part(method, value) for name, value in answer.items() if name in kept}


def _as_json(value, indent=""):
    """With a line for each event, change or field of a hash."""
    text, inner = json.dumps(value, ensure_ascii=False), indent + " "
    if len(text) <= _LONGEST_LINE or not isinstance(value, dict | list | tuple):
        return text
    if isinstance(value, dict):
        lines = (f"{json.dumps(name)}: {_as_json(each, inner)}" for name, each in value.items())
    else:
        lines = (_as_json(each, inner) for each in value)
    return f"{text[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{text[-1]}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder).with_own_clock() as redis:
        set_time(redis, recorded_traffic.START)
        with Proxy(redis.port) as proxy, Server(f"redis://{proxy.host_port}") as server:
            print(_as_json(_record(_Stage(redis, proxy, server))))
