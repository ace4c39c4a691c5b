"""Three ways to send a batch. They use bare stubs: the client would merge and retry the calls."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Protocol, TypeAlias

import grpc

from banditd._core import proxy_options
from banditd.v1 import banditd_pb2 as pb
from banditd.v1.banditd_pb2_grpc import BanditServiceStub
from banditd_service.cli.remote import Remote

_Stream: TypeAlias = "grpc.aio.StreamStreamCall[pb.StreamRequest, pb.StreamResponse]"
TIMEOUT_SECONDS = 10


class Mode(StrEnum):
    UNARY = "unary"
    BATCH = "batch"
    STREAM = "stream"


@dataclass(frozen=True, slots=True)
class Methods:
    """A replica's, over gRPC or HTTP. Either way, they fail with gRPC's error."""

    select_arm: Callable[[pb.SelectArmRequest], Awaitable[pb.SelectArmResponse]]
    report_reward: Callable[[pb.ReportRewardRequest], Awaitable[pb.ReportRewardResponse]]
    batch: Callable[[pb.BatchRequest], Awaitable[pb.BatchResponse]]
    stream: Callable[[], _Stream] | None = None  # HTTP has none


@asynccontextmanager
async def grpc_methods(remote: Remote, address: str) -> AsyncIterator[Methods]:
    """On a connection of their own."""
    options = (
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.use_local_subchannel_pool", 1),  # or channels to one address would share one
        *proxy_options(address),
    )
    credentials, metadata = remote.credentials(), remote.authorization()
    async with (
        grpc.aio.secure_channel(address, credentials, options)
        if credentials
        else grpc.aio.insecure_channel(address, options)
    ) as channel:
        stub = BanditServiceStub(channel)
        yield Methods(
            partial(stub.SelectArm, timeout=TIMEOUT_SECONDS, metadata=metadata),
            partial(stub.ReportReward, timeout=TIMEOUT_SECONDS, metadata=metadata),
            partial(stub.Batch, timeout=TIMEOUT_SECONDS, metadata=metadata),
            partial(stub.Stream, metadata=metadata),
        )


class Caller(Protocol):
    """Makes one call at a time."""

    async def send(self, batch: pb.BatchRequest) -> pb.BatchResponse: ...


@dataclass
class BatchCaller:
    methods: Methods

    async def send(self, batch: pb.BatchRequest) -> pb.BatchResponse:
        return await self.methods.batch(batch)


@dataclass
class UnaryCaller:
    """Takes batches of one."""

    methods: Methods

    async def send(self, batch: pb.BatchRequest) -> pb.BatchResponse:
        if batch.rewards:
            receipt = await self.methods.report_reward(batch.rewards[0])
            return pb.BatchResponse(rewards=[pb.RewardResult(response=receipt)])
        batch.selects[0].request_id = batch.request_id
        decision = await self.methods.select_arm(batch.selects[0])
        return pb.BatchResponse(selects=[pb.SelectResult(response=decision)])


@dataclass
class StreamCaller:
    methods: Methods
    _call: "_Stream | None" = None

    async def send(self, batch: pb.BatchRequest) -> pb.BatchResponse:
        assert self.methods.stream
        call, self._call = self._call or self.methods.stream(), None
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await _write(call, batch)
                answer = await call.read()
        except TimeoutError:
            raise failure(grpc.StatusCode.DEADLINE_EXCEEDED) from None
        if not isinstance(answer, pb.StreamResponse):
            raise failure(grpc.StatusCode.UNAVAILABLE)
        self._call = call
        return answer.batch


async def _write(call: _Stream, batch: pb.BatchRequest) -> None:
    try:
        await call.write(pb.StreamRequest(batch=batch))
    except asyncio.InvalidStateError:
        pass  # it has ended, and `read` says why
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.INTERNAL:  # grpc.aio's own word for a lost connection
            raise failure(grpc.StatusCode.UNAVAILABLE) from None
        raise


def failure(code: grpc.StatusCode, details: str = "") -> grpc.aio.AioRpcError:
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


CALLERS: dict[Mode, Callable[[Methods], Caller]] = {
    Mode.UNARY: UnaryCaller,
    Mode.BATCH: BatchCaller,
    Mode.STREAM: StreamCaller,
}
