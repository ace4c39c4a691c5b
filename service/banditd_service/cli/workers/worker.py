"""A worker: a replica's service, on ports that it shares. Its standard input is its link."""

import asyncio
import os
import socket
import sys
from contextlib import suppress
from typing import NamedTuple

from banditd_service.app.access import Access
from banditd_service.app.config import Config
from banditd_service.app.metrics import Metrics
from banditd_service.cli import hosting, loop
from banditd_service.cli.output.service_log import LogFormat, configure_logs
from banditd_service.cli.workers.link import Link, LinkError
from banditd_service.cli.workers.totals import Reading
from banditd_service.domain.errors import CannotStart


class Assignment(NamedTuple):
    number: int
    config: Config
    log_format: LogFormat


def main() -> None:
    with suppress(LinkError):
        loop.run(_work())


async def _work() -> None:
    link = await Link.over(socket.socket(fileno=os.dup(sys.stdin.fileno())))
    metrics = Metrics(page_from_parent=lambda: link.call("page"))

    async def reading() -> Reading:
        return list(metrics.registry.collect())

    async def follow_parent() -> None:
        await link.serve({"reading": reading})
        os._exit(1)  # the parent was killed, and a kill is for the whole replica

    following = asyncio.create_task(follow_parent())
    try:
        await _serve(await link.call("assignment"), link, metrics)
    except CannotStart as error:
        await link.call("cannot_start", str(error))
    finally:
        following.cancel()


async def _serve(assignment: Assignment, link: Link, metrics: Metrics) -> None:
    number, config, log_format = assignment
    configure_logs(log_format, worker=number)
    async with hosting.host(config, Access(os.environ), metrics) as hosted:
        signals = hosting.watch_signals()
        hosting.tune_interpreter()
        await link.call("serving")
        await hosting.drain(hosted.service, config, await signals.get())
