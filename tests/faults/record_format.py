"""Records a release's storage format. With that release's files in the folder R:

    PYTHONPATH=R/client:R/service python -m tests.faults.record_format > tests/faults/formats/N.json

It plays recorded_traffic.py on a Redis with a clock of its own. A recording has the `keys` that
this left, their `time`, and the calls whose answers are `remembered` there. It also has calls that
were made next, `reads` and then `writes`. A call is its method, its request and what its answer
must hold. From format 3 on there are also the webhook's messages that were `delivered` and are
`unsent`, each as its id and its body. Recording takes a few minutes.
"""

import json
import math
import sys
import tempfile
import time
from pathlib import Path

import grpc
import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message_factory import GetMessageClass

from banditd.v1 import banditd_pb2 as pb
from tests.faults import recorded_traffic
from tests.support.api import METHODS
from tests.support.proxy import Proxy
from tests.support.receiver import Receiver
from tests.support.redis_server import RedisServer
from tests.support.server import Server, verified
from tests.support.waiting import wait_for

FORMATS = Path(__file__).with_name("formats")

# Fields of answers that are opaque.
_NOT_RECORDED = {"model"}
# The fields of an audit that are stored. The rest is statistics and words, which may improve.
_AUDITED_FACTS = {
    *("rounds", "arms", "name", "pulls", "observations", "retired", "cancelled", "clipped"),
    *("metrics", "segments", "attribute", "value", "mean", "unmatchedReports"),
}
_DUE, _UNSENT = "banditd:{@}:due", "banditd:{@}:unsent"
# Takes a number of events, and then the command line of `python -m banditd_service`.
_WITH_SHORT_LOGS = """
import runpy, sys
from banditd_service.domain import limits
limits.MAX_LOGGED_EVENTS, sys.argv[1:] = int(sys.argv[1]), sys.argv[5:]
runpy.run_module("banditd_service", run_name="__main__", alter_sys=True)
"""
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


def delivered_to(chat):
    """Each message once, as its id and its body, in the order of arrival."""
    taken = (each for each in chat.posts if each.status == 200)
    return list({each.headers["webhook-id"]: each.json for each in taken}.items())


def held(answer, expected):
    """The part of an answer that has the expected one's fields. A later release may add more."""
    if isinstance(answer, dict) and isinstance(expected, dict):
        return {name: held(answer.get(name), value) for name, value in expected.items()}
    if isinstance(answer, list) and isinstance(expected, list) and len(answer) == len(expected):
        return list(map(held, answer, expected))
    is_close = isinstance(answer, float) and answer == pytest.approx(expected, rel=1e-9)
    return expected if is_close else answer


class _Stage:
    """A replica, its Redis, whose time passes on command, and a chat for its webhook."""

    def __init__(self, redis, proxy, server, chat):
        self.redis, self.proxy, self.server, self.api = redis, proxy, server, server.api
        self.chat, self.now = chat, recorded_traffic.START

    def let_pass(self, seconds):
        self._step(seconds)
        self.restart()
        self._wait_for_upkeep()

    def let_pass_with_logs_of(self, events, seconds):
        """Upkeep then keeps so many events in place of millions, which no recording could hold."""
        self._step(seconds)
        with Server(self.redis.url, under=(sys.executable, "-c", _WITH_SHORT_LOGS, str(events))):
            self._wait_for_upkeep()
        self.restart()

    def _step(self, seconds):
        self.server.kill()  # a running replica would doubt the step
        self.now += seconds
        set_time(self.redis, self.now)

    def _wait_for_upkeep(self):
        # A lease is shorter than this, and the rest after a finished turn is longer, but for an
        # experiment that waits to conclude by itself.
        soon_ms = 1000 * (self.now + 15)
        wait_for(
            lambda: set(self.redis.client.zrangebyscore(_DUE, 0, soon_ms)) <= {"guarded"}, "upkeep"
        )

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

    def inherit(self, file, name, new_name):
        """Stores an experiment of an earlier recording, as its release left it."""
        keys = json.loads((FORMATS / file).read_text("utf-8"))["keys"]
        old, new = f"{{{name}}}", f"{{{new_name}}}"
        load(self.redis.client, {key.replace(old, new): keys[key] for key in keys if old in key})

    def start_webhook(self):
        self.server.add_flags("--webhook", self.chat.url)
        self.let_pass(60)
        wait_for(lambda: self.redis.client.hexists("banditd:{@}:told", "!since"), "the webhook")

    def break_webhook(self):
        wait_for(lambda: not self.unsent(), "the messages so far")
        self.chat.status = 503

    def wait_until_unsent(self, words):
        wait_for(lambda: any(words in body["text"] for _, body in self.unsent()), words)

    def unsent(self):
        stored = (each.split(maxsplit=4) for each in self.redis.client.zrange(_UNSENT, 0, -1))
        return [(id_, json.loads(body)) for *_, id_, body in stored]

    def call(self, method, request):
        return answer_to(self.api, method, request)


def _record(stage):
    remembered, writes = recorded_traffic.play(stage)
    listed = stage.api.call("ListExperiments").experiments
    stage.server.stop()
    resume_upkeep(stage.redis, "catalogue")  # the others keep their own schedules
    keys = {key: each for key, each in dump(stage.redis.client).items() if ":probe" not in key}
    messages = {"delivered": delivered_to(stage.chat), "unsent": stage.unsent()}
    after_all = stage.redis.client.time()[0] + 1
    stage.restart()

    methods = ("GetExperiment", "ListChanges", "ExportLog", "AuditRegret")
    asked = [(method, {"name": each.name}) for each in listed for method in methods]
    reads = [(*call, _lasting_part(call[0], stage.call(*call))) for call in asked]
    for method, request, expected in writes:
        answer = stage.call(method, request)
        assert held(answer, expected) == expected, (method, request, answer)
    assert all(verified(stage.server, each.name)["ok"] for each in listed)
    calls = {"remembered": remembered, "reads": reads, "writes": writes}
    return {"time": after_all, **calls, **messages, "keys": keys}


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
        with (
            Receiver() as chat,
            Proxy(redis.port) as proxy,
            Server(f"redis://{proxy.host_port}") as server,
        ):
            print(_as_json(_record(_Stage(redis, proxy, server, chat))))
