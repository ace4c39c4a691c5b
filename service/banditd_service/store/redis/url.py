"""Redis URLs: one server, Sentinel, Cluster, or the in-process stand-in."""

import asyncio
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from banditd_service.domain.errors import CannotStart
from banditd_service.store.redis.connection import Address, Dial, Dialler, MemoryLink, describe

MEMORY_URL = "memory://"

_TLS_OPTIONS = (
    *("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"),
    *("ssl_server_hostname", "ssl_exclude_verify_flags"),
)
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
# Never the URL itself: when it is malformed there is no telling which part is the password.
_FORMS = (
    "use redis://[USER:PASSWORD@]HOST[:PORT][/DB], redis+sentinel://HOST:PORT,.../MASTER[/DB], "
    "redis+cluster://HOST:PORT,..., unix:///PATH or memory://, with rediss for TLS and any "
    "punctuation in a password percent-encoded"
)


class Layout(Enum):
    """By what follows the "+" in a URL's scheme."""

    MEMORY = None
    SINGLE = ""
    SENTINEL = "sentinel"
    CLUSTER = "cluster"


@dataclass(frozen=True, slots=True)
class RedisUrl:
    layout: Layout
    seeds: tuple[Address, ...]
    label: str  # fit for a log line
    dial: Dial = field(repr=False)
    dial_sentinel: Dial | None = field(default=None, repr=False)
    master_name: str = ""


def parse_url(url: str) -> RedisUrl:
    try:
        parts = urlsplit(url)
        if parts.scheme == "memory":
            return _memory()
        return _unix(parts) if parts.scheme == "unix" else _tcp(parts)
    except (ValueError, KeyError):
        raise CannotStart(f"the Redis URL is malformed; {_FORMS}") from None


def _memory() -> RedisUrl:
    link = MemoryLink()
    return RedisUrl(Layout.MEMORY, (("memory", 0),), MEMORY_URL, lambda _: asyncio.sleep(0, link))


def _unix(parts: SplitResult) -> RedisUrl:
    path = unquote(parts.path)
    if not path or parts.hostname:
        raise ValueError
    db = int(_options(parts, ("db",)).get("db", 0))
    return RedisUrl(Layout.SINGLE, ((path, 0),), path, Dialler(*_login(parts), db))


def _tcp(parts: SplitResult) -> RedisUrl:
    scheme, _, variant = parts.scheme.partition("+")
    tls, layout = {"redis": False, "rediss": True}[scheme], Layout(variant)
    sentinel = layout is Layout.SENTINEL
    options = _options(parts, _TLS_OPTIONS * tls + _SENTINEL_OPTIONS * sentinel)
    hosts = parts.netloc.rpartition("@")[2]
    seeds = tuple(_address(host, 26379 if sentinel else 6379) for host in hosts.split(","))
    path = [unquote(part) for part in parts.path.split("/") if part]
    master_name = path.pop(0) if sentinel and path else ""
    db = int(path.pop()) if path else 0
    if path or parts.fragment or sentinel != bool(master_name):
        raise ValueError
    if (layout is Layout.SINGLE and len(seeds) > 1) or (layout is Layout.CLUSTER and db):
        raise ValueError
    if options.get("ssl_exclude_verify_flags") not in (None, "VERIFY_X509_STRICT"):
        raise CannotStart("the Redis URL's ssl_exclude_verify_flags takes only VERIFY_X509_STRICT")
    context = partial(_tls_context, options) if tls else None
    dialler = partial(Dialler, tls=context, certified_name=options.get("ssl_server_hostname", ""))
    label, dial = ",".join(map(describe, seeds)), dialler(*_login(parts), db)
    username, password = (options.get(name, "") for name in _SENTINEL_OPTIONS)
    dial_sentinel = dialler(username, password) if sentinel else None
    return RedisUrl(layout, seeds, label, dial, dial_sentinel, master_name)


def _tls_context(options: Mapping[str, str]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if "ssl_ca_certs" in options:
        context.load_verify_locations(options["ssl_ca_certs"])
    if "ssl_certfile" in options or "ssl_keyfile" in options:
        context.load_cert_chain(options.get("ssl_certfile", ""), options.get("ssl_keyfile"), "")
    if "ssl_exclude_verify_flags" in options:
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _address(host: str, default_port: int) -> Address:
    parts = urlsplit(f"//{host}")
    if not parts.hostname or parts.port == 0:
        raise ValueError
    return parts.hostname, parts.port or default_port


def _options(parts: SplitResult, known: tuple[str, ...]) -> dict[str, str]:
    options = dict(parse_qsl(parts.query, strict_parsing=True))
    if not options.keys() <= set(known):
        raise CannotStart(
            "the Redis URL has an unknown option after its '?'; "
            f"this kind of URL takes {', '.join(known) or 'none'}"
        )
    return options


def _login(parts: SplitResult) -> tuple[str, str]:
    return unquote(parts.username or ""), unquote(parts.password or "")
