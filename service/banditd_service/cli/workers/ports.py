"""Holding a port for the workers.

Each listens with SO_REUSEPORT, and Linux shares the connections out among them. It would as gladly
share them with another server of the same user, so the parent first takes the port as a lone server
would. It keeps it with a socket that does not listen: that gets no connections, but makes the port
"in use" for the next server even while no worker is up.
"""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from banditd_service.app.config import Endpoint


@contextmanager
def held(listen: Endpoint, flag: str, *, dual_stack: bool = False) -> Iterator[Endpoint]:
    """Yields where, with port 0 settled. With `dual_stack`, either wildcard stands for both."""
    everywhere = dual_stack and listen.ip and listen.ip.is_unspecified
    hosts = ("0.0.0.0", "::") if everywhere and socket.has_dualstack_ipv6() else (listen.host,)
    port = listen.port
    with ExitStack() as stack:
        try:
            for host in hosts:
                for family, (ip, _, *scope) in replace(listen, host=host).addresses():
                    holder = stack.enter_context(socket.socket(family))
                    port = _take(holder, (ip, port, *scope))
        except OSError as error:
            raise listen.unavailable(flag, error) from None
        yield replace(listen, port=port)


def _take(holder: socket.socket, address: tuple[Any, ...]) -> int:
    """SO_REUSEADDR gets past an earlier run's closed connections, and lets the trial listener in.
    It is taken off while that still has the port, so of two servers that start together one fails.
    """
    if holder.family == socket.AF_INET6:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    holder.bind(address)
    with socket.create_server(holder.getsockname(), family=holder.family):
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
    return int(holder.getsockname()[1])
