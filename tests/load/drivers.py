"""Load generators. Each sends a fixed amount to loopback and gives its rate."""

import json
import random
import re
import select
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

from banditd.v1 import banditd_pb2 as pb


class Run(NamedTuple):
    rate: float  # calls a second
    median_rate: float  # one over the median latency
    answer_bytes: int


def h2load(address, method, request, calls, in_flight, connections=1):
    """h2load cannot see a gRPC status, so callers check the effect of the calls."""
    body = request.SerializeToString()
    flags = [f"-c{connections}", f"-m{in_flight // connections}"]
    flags += ["-Hcontent-type: application/grpc", "-Hte: trailers"]
    return _h2load(address, method, b"\0" + len(body).to_bytes(4) + body, calls, flags)


def h2load_json(address, method, request, calls, in_flight):
    """Over HTTP/1.1, which takes a connection for each call in flight."""
    flags = ["--h1", f"-c{in_flight}", "-Hcontent-type: application/json"]
    return _h2load(address, method, json.dumps(request).encode(), calls, flags)


def _h2load(address, method, body, calls, flags):
    with tempfile.TemporaryDirectory() as folder:
        data, log = Path(folder, "request"), Path(folder, "log")
        data.write_bytes(body)
        command = ["h2load", f"-n{calls}", f"-d{data}", f"--log-file={log}", *flags]
        command += [f"http://{address}/banditd.v1.BanditService/{method}"]
        report = subprocess.run(command, capture_output=True, text=True, timeout=900).stdout
        microseconds = [int(line.split()[2]) for line in log.read_text().splitlines()]
    assert f" {calls} succeeded" in report, report
    rate, size = re.search(r"([\d.]+) req/s", report)[1], re.search(r"\((\d+)\) data", report)[1]
    return Run(float(rate), 1e6 / median(microseconds), int(size))


@contextmanager
def renaming_relay(address, names):
    """h2load sends one fixed request. This relays one connection and, wherever it sees the first
    of the names, puts each of them in turn. They must be of one length."""
    marker, turns = names[0].encode(), cycle(name.encode() for name in names)
    host, port = address.split(":")

    def relay():
        with listener.accept()[0] as near, socket.create_connection((host, int(port))) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for end in select.select([near, far], [], [])[0]:
                    if not (data := end.recv(1 << 16)):
                        return
                    if end is near:
                        far.sendall(re.sub(marker, lambda _: next(turns), data))
                    else:
                        near.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def selections(name, size, contexts):
    each = islice(cycle(contexts), size)
    return pb.BatchRequest(selects=[{"experiment": name, "context": context} for context in each])


def _rates(context):
    """Phones like the arms in the opposite order."""
    is_phone = context.get("device") == "phone"
    return {str(arm): 0.1 + 0.04 * (9 - arm if is_phone else arm) for arm in range(10)}


def select_then_reward(api, name, batches, contexts=({},), with_request_ids=True):
    """Pairs a second. Rewards need real ids, which rules out h2load."""
    size, in_flight = 100, 4
    send, selects = api.stubs["Batch"], selections(name, size, contexts)
    template = pb.BatchRequest(rewards=[{"experiment": name}] * size)

    def work(seed):
        chance = random.Random(seed).random
        asking, telling = (
            pb.BatchRequest.FromString(m.SerializeToString()) for m in (selects, template)
        )
        rewards, rates = list(telling.rewards), [_rates(each.context) for each in asking.selects]
        for _ in range(batches // in_flight):
            if with_request_ids:
                asking.request_id, telling.request_id = uuid.uuid4().hex, uuid.uuid4().hex
            for reward, result, own in zip(rewards, send(asking).selects, rates, strict=True):
                decision = result.response
                reward.decision_id = decision.decision_id
                reward.reward = chance() < own[decision.arm]
            send(telling)

    started = time.perf_counter()
    with ThreadPoolExecutor(in_flight) as pool:
        list(pool.map(work, range(in_flight)))
    return batches * size / (time.perf_counter() - started)
