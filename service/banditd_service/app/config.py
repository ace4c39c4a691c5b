"""All that an operator can set. `banditd serve` gives each a flag, a variable and its help."""

import errno
import resource
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any, NamedTuple

from banditd_service.domain.errors import CannotStart

_ENOUGH_DESCRIPTORS = 65_536
_MOST_FOR_HTTP = 2048


@dataclass(frozen=True, slots=True)
class Endpoint:
    host: str
    port: int

    @property
    def ip(self) -> IPv4Address | IPv6Address | None:
        """None if the host is a name."""
        try:
            return ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.ip.is_loopback if self.ip else self.host == "localhost"

    def addresses(self) -> list[tuple[socket.AddressFamily, tuple[Any, ...]]]:
        """A name such as localhost may have several, of which the machine may lack a kind."""
        flags = 0 if self.ip else socket.AI_ADDRCONFIG
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM, flags=flags)
        return list(dict.fromkeys((each[0], each[4]) for each in found))

    def unavailable(self, flag: str, error: Exception) -> CannotStart:
        in_use = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        why = "the port is in use" if in_use else str(error)
        return CannotStart(f"cannot listen on {self}: {why}; pass another {flag}")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Tls:
    cert: Path
    key: Path
    client_ca: Path | None  # makes it mutual

    def context(self) -> ssl.SSLContext:
        """For the HTTP port, where calls need a client certificate but pages and probes do not."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert, self.key, password="")
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
                context.verify_mode = ssl.CERT_OPTIONAL
        except OSError as error:
            raise CannotStart(
                f"cannot use the TLS files ({error.strerror}); "
                "give --tls-cert, --tls-key and any --tls-client-ca as PEM files, "
                "with a key that has no password and matches the certificate"
            ) from None
        return context


class Webhook(NamedTuple):
    url: str
    key: bytes  # empty if messages are not signed


@dataclass(frozen=True)
class Config:
    listen: Endpoint
    http: Endpoint | None
    redis: str | None = field(repr=False)  # None: a private one, in `data_dir`
    data_dir: Path
    key_prefix: str = "banditd"
    wait_replicas: int = 0
    max_calls: int = 4096  # a second or two of one replica's work
    max_waiting_calls: int = 260  # just enough for all open streams on one connection
    max_connection_age_ms: int | None = None
    cache_mb: int = 128
    drain_seconds: float = 1.0  # for load balancers to see the failing health check
    tls: Tls | None = None
    allow_anonymous: bool = False
    cors_origins: frozenset[str] = frozenset()  # as browsers write them
    allowed_hosts: frozenset[str] = frozenset()  # likewise
    webhook: Webhook | None = field(default=None, repr=False)
    seed: int | None = None
    workers: int = 1
    # No flag: a parent sets it, once it holds the ports and has tried Redis.
    is_worker: bool = False

    @property
    def needs_certificate(self) -> bool:
        return bool(self.tls and self.tls.client_ca)

    @property
    def is_loopback(self) -> bool:
        return self.listen.is_loopback and (self.http is None or self.http.is_loopback)


class ConnectionLimits(NamedTuple):
    grpc: int
    http: int


def raise_descriptor_limit() -> None:
    """The usual 1,024 is a soft limit, which a process may raise by itself."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH_DESCRIPTORS)), hard)
        )


def most_connections() -> ConnectionLimits:
    """Shares out the file descriptors, so that no port can use up those of the other. An eighth is
    left for Redis and for files."""
    limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _ENOUGH_DESCRIPTORS)
    return ConnectionLimits(grpc=limit * 3 // 4, http=min(limit // 8, _MOST_FOR_HTTP))
