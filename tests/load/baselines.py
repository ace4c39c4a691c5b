"""What banditd is measured against: `python -m tests.load.baselines KIND ADDRESS REDIS_URL`."""

import sys
import uuid
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import redis
import uvloop

from banditd.v1 import banditd_pb2 as pb
from banditd.v1 import banditd_pb2_grpc as stubs

ARMS = 10


class Empty(stubs.BanditServiceServicer):
    """All that grpc.aio can do."""

    async def SelectArm(self, request, context):  # noqa: N802
        return pb.SelectArmResponse(arm="0")


class Textbook(stubs.BanditServiceServicer):
    """The obvious UCB1 service: read the counts, take the argmax, write. It is not atomic."""

    def __init__(self, url):
        self._redis = redis.Redis.from_url(url)
        self._unrewarded = deque()

    def SelectArm(self, request, context):  # noqa: N802
        counts = self._redis.hgetall("textbook:counts")
        pulls = np.array([int(counts.get(b"n%d" % arm, 0)) for arm in range(ARMS)])
        sums = np.array([float(counts.get(b"s%d" % arm, 0)) for arm in range(ARMS)])
        tried = np.maximum(pulls, 1)
        index = sums / tried + np.sqrt(2 * np.log(pulls.sum() + 1) / tried)
        arm, decision_id = int(np.where(pulls > 0, index, np.inf).argmax()), uuid.uuid4().hex
        writes = self._redis.pipeline(transaction=False).hincrby("textbook:counts", f"n{arm}")
        writes.set(f"textbook:{decision_id}", arm, ex=86_400).execute()
        self._unrewarded.append(decision_id)
        return pb.SelectArmResponse(arm=str(arm), decision_id=decision_id)

    def ReportReward(self, request, context):  # noqa: N802
        # h2load sends one fixed request, so the id comes from here. The work is the same.
        arm = int(self._redis.getdel(f"textbook:{self._unrewarded.popleft()}"))
        writes = self._redis.pipeline(transaction=False).hincrby("textbook:counts", f"o{arm}")
        writes.hincrbyfloat("textbook:counts", f"s{arm}", request.reward).execute()
        return pb.ReportRewardResponse(outcome=pb.OUTCOME_RECORDED, arm=str(arm))


async def serve_empty(address):
    server = grpc.aio.server()
    stubs.add_BanditServiceServicer_to_server(Empty(), server)
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


def serve_textbook(address, url):
    server = grpc.server(ThreadPoolExecutor(8))
    stubs.add_BanditServiceServicer_to_server(Textbook(url), server)
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    kind, address, url = sys.argv[1:]
    uvloop.run(serve_empty(address)) if kind == "empty" else serve_textbook(address, url)
