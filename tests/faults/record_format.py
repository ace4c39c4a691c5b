"""Records today's storage format: `python -m tests.faults.record_format > formats/N.json`."""

import json
import tempfile

from google.protobuf.json_format import MessageToDict

from banditd.v1 import banditd_pb2 as pb
from tests.support.redis_server import RedisServer
from tests.support.server import Server

_DAY = 86_400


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
    writers = {
        "string": client.set,
        "hash": lambda key, value: client.hset(key, mapping=value),
        "list": lambda key, value: client.rpush(key, *value),
        "zset": client.zadd,
        "stream": lambda key, value: [client.xadd(key, entry, at) for at, entry in value.items()],
    }
    for key, typed in keys.items():
        for kind, value in typed.items():
            writers[kind](key, value)


def record(api, client):
    decade = {"seconds": 3650 * _DAY}
    api.create(
        "shop",
        ["blue", {"name": "grün", "payload": '{"size": 2}'}, "red"],
        policy=pb.POLICY_KL_UCB,
        reward_min=-1,
        reward_max=3,
        default_reward=0,
        reward_window={"seconds": 90 * _DAY},
        unit_ttl=decade,
        log_retention=decade,
        uniform_share=0.25,
        auto_conclude={"confidence": 0.99, "tolerance": 0.01, "min_duration": decade},
    )
    ann = api.select("shop", unit="ann", request_id="first")
    unrewarded, *others = api.select_many("shop", 5)
    api.call("AddArm", name="shop", arm={"name": "gold"})
    api.call("RetireArm", name="shop", arm="red")
    others += api.select_many("shop", 3)
    api.report_many("shop", [(d, d.round / 3 - 0.5) for d in (ann, *others)])
    return {
        "experiment": MessageToDict(api.get("shop")),
        "log": [MessageToDict(event) for event in api.export("shop")[:-1]],
        "arms": [[arm.pulls, arm.observations, arm.mean] for arm in api.audit("shop").arms],
        "ann": ann.decision_id,
        "unrewarded": unrewarded.decision_id,
        "keys": dump(client),
    }


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(folder) as redis,
        Server(redis.url) as server,
    ):
        print(json.dumps(record(server.api, redis.client), indent=1))
