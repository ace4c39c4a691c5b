"""Calls over HTTP, as JSON by the Connect protocol."""

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import aiohttp
import grpc
from google.protobuf import json_format
from google.protobuf.message import Message
from yarl import URL

from banditd.v1 import banditd_pb2 as pb
from banditd_service.cli.commands.load.callers import TIMEOUT_SECONDS, Methods, failure
from banditd_service.cli.remote import Remote
from banditd_service.domain.errors import InvalidField, quote

_SERVICE = pb.DESCRIPTOR.services_by_name["BanditService"].full_name
_PROXY_STATUSES = (429, 502, 503, 504)  # which the protocol reads as UNAVAILABLE


@asynccontextmanager
async def http_methods(remote: Remote, address: str) -> AsyncIterator[Methods]:
    """Each call in flight has a connection to itself."""
    tls = remote.ssl_context()
    url = _url("https" if tls else "http", address)
    headers = {"content-type": "application/json", "connect-timeout-ms": f"{TIMEOUT_SECONDS}000"}
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=tls or True),
        headers=headers | dict(remote.authorization()),
        timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
    ) as session:

        def method(name: str, answer: type[Message]) -> Callable[[Any], Awaitable[Any]]:
            return partial(_call, session, url / _SERVICE / name, answer)

        methods = Methods(
            method("SelectArm", pb.SelectArmResponse),
            method("ReportReward", pb.ReportRewardResponse),
            method("Batch", pb.BatchResponse),
        )
        try:
            await methods.batch(pb.BatchRequest())
        except grpc.aio.AioRpcError as error:
            raise InvalidField(
                f"--http is {quote(address)}, where a call failed ({error.details()}); "
                "give the address that `banditd serve --http` has"
            ) from None
        yield methods


def _url(scheme: str, address: str) -> URL:
    with suppress(ValueError):
        if re.fullmatch(r"[^/?#@]+:[0-9]+", address):
            return URL(f"{scheme}://{address}")
    raise InvalidField(f"--http is {quote(address)}; use HOST:PORT, such as 127.0.0.1:8080")


async def _call(
    session: aiohttp.ClientSession, url: URL, answer: type[Message], request: Message
) -> Message:
    sent = json.dumps(json_format.MessageToDict(request)).encode()
    try:
        async with session.post(url, data=sent, allow_redirects=False) as response:
            body = await response.read()
    except TimeoutError:
        raise failure(grpc.StatusCode.DEADLINE_EXCEEDED, "no answer in time") from None
    except aiohttp.ClientResponseError:  # whose text is the bytes that came
        raise failure(grpc.StatusCode.UNAVAILABLE, "the answer is not HTTP/1.1") from None
    except (aiohttp.ClientError, OSError) as error:
        raise failure(grpc.StatusCode.UNAVAILABLE, " ".join(str(error).split())) from None
    with suppress(ValueError, LookupError, TypeError, AttributeError, json_format.ParseError):
        values = json.loads(body)
        if response.status == 200:
            return json_format.ParseDict(values, answer(), ignore_unknown_fields=True)
        raise failure(grpc.StatusCode[values["code"].upper()], values["message"])
    is_passing = response.status in _PROXY_STATUSES
    code = grpc.StatusCode.UNAVAILABLE if is_passing else grpc.StatusCode.UNKNOWN
    raise failure(code, f"HTTP status {response.status}, with no answer of banditd's")
