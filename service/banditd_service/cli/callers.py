"""How `banditd load` sends a batch: by gRPC or HTTP, as single calls, whole, or on a stream.

It does without the client, which would merge and retry the calls.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from google.protobuf.message import Message

from banditd._transport import proxy_options
from banditd.v1 import banditd_pb2 as pb
from banditd.v1.banditd_pb2_grpc import BanditServiceStub
from banditd_service.cli.remote import Remote
from banditd_service.domain.errors import InvalidField, quote

# Calls the method of that name with a request. Over HTTP too, it fails with gRPC's error.
Transport = Callable[[str, Message | None], Any]

_TIMEOUT_SECONDS = 10
_SERVICE = pb.DESCRIPTOR.services_by_name["BanditService"].full_name
_PROXY_STATUSES = (429, 502, 503, 504)  # which the Connect protocol reads as UNAVAILABLE


class LoadCaller:
    """Makes one call at a time. It has a method for each `--mode`."""

    def __init__(self, transport: Transport) -> None:
        self._call = transport
        self._stream: Any = None

    async def batch(self, batch: pb.BatchRequest) -> pb.BatchResponse:
        answer: pb.BatchResponse = await self._call("Batch", batch)
        return answer

    async def unary(self, batch: pb.BatchRequest) -> pb.BatchResponse:
        """Takes batches of one."""
        if batch.rewards:
            receipt = await self._call("ReportReward", batch.rewards[0])
            return pb.BatchResponse(rewards=[pb.RewardResult(response=receipt)])
        batch.selects[0].request_id = batch.request_id
        decision = await self._call("SelectArm", batch.selects[0])
        return pb.BatchResponse(selects=[pb.SelectResult(response=decision)])

    async def stream(self, batch: pb.BatchRequest) -> pb.BatchResponse:
        """After a failure, the next batch opens a new stream."""
        stream, self._stream = self._stream or self._call("Stream", None), None
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await _write(stream, batch)
                answer = await stream.read()
        except TimeoutError:
            raise _failure("DEADLINE_EXCEEDED") from None
        if not isinstance(answer, pb.StreamResponse):
            raise _failure("UNAVAILABLE")
        self._stream = stream
        return answer.batch


async def _write(stream: Any, batch: pb.BatchRequest) -> None:
    try:
        await stream.write(pb.StreamRequest(batch=batch))
    except asyncio.InvalidStateError:
        pass  # it has ended, and `read` says why
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.INTERNAL:  # grpc.aio's own word for a lost connection
            raise _failure("UNAVAILABLE") from None
        raise


@asynccontextmanager
async def over_grpc(remote: Remote, address: str) -> AsyncIterator[Transport]:
    """On a connection of its own."""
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

        def call(method: str, request: Message | None) -> Any:
            timeout = None if method == "Stream" else _TIMEOUT_SECONDS
            return getattr(stub, method)(request, timeout=timeout, metadata=metadata)

        yield call


@asynccontextmanager
async def over_http(remote: Remote, address: str) -> AsyncIterator[Transport]:
    """As JSON, by the Connect protocol. Each call in flight has a connection to itself."""
    import aiohttp
    from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

    if not re.fullmatch(r"[^/?#@]+:[0-9]+", address):
        raise InvalidField(f"--http is {quote(address)}; use HOST:PORT, such as 127.0.0.1:8080")
    tls = remote.ssl_context()
    url = f"{'https' if tls else 'http'}://{address}/{_SERVICE}/"
    headers = {"content-type": "application/json", "connect-timeout-ms": f"{_TIMEOUT_SECONDS}000"}

    async def call(method: str, request: Any) -> Any:
        sent = json.dumps(MessageToDict(request)).encode()
        try:
            async with session.post(url + method, data=sent, allow_redirects=False) as response:
                body = await response.read()
        except TimeoutError:
            raise _failure("DEADLINE_EXCEEDED", "no answer in time") from None
        except aiohttp.ClientResponseError:  # whose text is the bytes that came
            raise _failure("UNAVAILABLE", "the answer is not HTTP/1.1") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _failure("UNAVAILABLE", " ".join(str(error).split())) from None
        with suppress(ValueError, LookupError, TypeError, AttributeError, ParseError):
            values, answer = json.loads(body), getattr(pb, f"{method}Response")()
            if response.status == 200:
                return ParseDict(values, answer, ignore_unknown_fields=True)
            raise _failure(values["code"].upper(), values["message"])
        code = "UNAVAILABLE" if response.status in _PROXY_STATUSES else "UNKNOWN"
        raise _failure(code, f"HTTP status {response.status}, with no answer of banditd's")

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=tls or True),
        headers=headers | dict(remote.authorization()),
        timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
    ) as session:
        try:
            await call("Batch", pb.BatchRequest())
        except grpc.aio.AioRpcError as error:
            raise InvalidField(
                f"--http is {quote(address)}, where a call failed ({error.details()}); "
                "give the address that `banditd serve --http` has"
            ) from None
        yield call


def _failure(code: str, details: str = "") -> grpc.aio.AioRpcError:
    nothing = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(grpc.StatusCode[code], nothing, nothing, details)
