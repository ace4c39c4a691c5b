"""`banditd serve`."""

import base64
import os
import re
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal

from banditd_service.app.config import Config, Endpoint, Tls, Webhook
from banditd_service.cli.commands import run_async
from banditd_service.cli.options import duration, env_flag
from banditd_service.domain.errors import CannotStart, quote

_SEVERAL = "Repeat it, or use commas."


def serve(
    listen: Annotated[
        str, env_flag("--listen HOST:PORT", "Where to serve gRPC; port 0 takes a free one.")
    ] = "127.0.0.1:50051",
    http: Annotated[
        str, env_flag("--http HOST:PORT", "For calls, the dashboard, metrics and health; or off.")
    ] = "127.0.0.1:8080",
    workers: Annotated[
        int, env_flag("--workers", "Processes that share the ports, on Linux.", min=1, max=64)
    ] = Config.workers,
    redis: Annotated[
        str | None, env_flag("--redis URL", "The Redis to use. Default: a private one.")
    ] = None,
    data_dir: Annotated[
        Path | None,
        env_flag(
            "--data-dir", "Where state is kept without --redis. Default: ~/.local/share/banditd."
        ),
    ] = None,
    key_prefix: Annotated[
        str, env_flag("--key-prefix", "Starts every key, so that deployments can share a Redis.")
    ] = Config.key_prefix,
    wait_replicas: Annotated[
        int, env_flag("--wait-replicas", "Answer once so many Redis replicas have a write.", min=0)
    ] = Config.wait_replicas,
    max_calls: Annotated[
        int, env_flag("--max-calls", "Calls in progress beyond which more are refused.", min=1)
    ] = Config.max_calls,
    max_waiting_calls: Annotated[
        int,
        env_flag(
            "--max-waiting-calls",
            "Calls waiting for CPU beyond which gRPC sheds.",
            min=16,
            max=10**6,
        ),
    ] = Config.max_waiting_calls,
    max_connection_age: Annotated[
        str | None,
        env_flag(
            "--max-connection-age DURATION",
            "Have gRPC clients reconnect this often, to find new replicas. From 1s to 7d.",
        ),
    ] = None,
    cache_mb: Annotated[
        int, env_flag("--cache-mb", "MiB for experiments' definitions.", min=8, max=10**6)
    ] = Config.cache_mb,
    drain_seconds: Annotated[
        float, env_flag("--drain-seconds", "After SIGTERM, serve on as unhealthy.", min=0, max=3600)
    ] = Config.drain_seconds,
    tls_cert: Annotated[Path | None, env_flag("--tls-cert", "A PEM chain, for both ports.")] = None,
    tls_key: Annotated[Path | None, env_flag("--tls-key", "The certificate's PEM key.")] = None,
    tls_client_ca: Annotated[
        Path | None, env_flag("--tls-client-ca", "Require callers' certificates, from this CA.")
    ] = None,
    allow_anonymous: Annotated[
        bool, env_flag("--allow-anonymous", "Listen beyond loopback with no token set.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        env_flag(
            "--allow-host NAME", f"With no token set, answer HTTP under this name. {_SEVERAL}"
        ),
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        env_flag("--cors-origin ORIGIN", f"Let this site's pages call. {_SEVERAL}"),
    ] = None,
    webhook: Annotated[
        str | None,
        env_flag("--webhook URL", "POST winners, warnings and changes here, as to a chat."),
    ] = None,
    log_format: Annotated[
        Literal["text", "json"], env_flag("--log-format", "One record a line, on standard error.")
    ] = "text",
    seed: Annotated[
        int | None, env_flag("--seed", "Make random choices repeatable. For tests only.")
    ] = None,
) -> None:
    """Run the service.

    Tokens come from BANDITD_ADMIN_TOKEN (for everything), BANDITD_CLIENT_TOKEN (selections and
    reports) and BANDITD_VIEWER_TOKEN (reading), several with commas; or from the files that the
    same variables name with _FILE at the end. BANDITD_WEBHOOK_SECRET signs the webhook's messages.

    --redis takes redis://, redis+sentinel://, redis+cluster://, those with rediss for TLS, unix://
    or memory://. If the URL has a password, use the variable, which `ps` does not show.

    --max-calls, --max-waiting-calls and --cache-mb apply to each worker. Use a worker for each core
    that Redis does not need. A definition of 10,000 short arms takes about 3 MiB.
    """
    from banditd_service.cli.hosting import configure_logs, run_replica
    from banditd_service.cli.workers import run_parent

    configure_logs(log_format)
    data_home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    web = None if http.lower() == "off" else _endpoint("--http", http)
    own_name = {web.host.lower().removesuffix(".")} if web else set()
    config = Config(
        listen=_endpoint("--listen", listen),
        http=web,
        redis=redis,
        data_dir=data_dir or data_home / "banditd",
        key_prefix=key_prefix,
        wait_replicas=wait_replicas,
        max_calls=max_calls,
        max_waiting_calls=max_waiting_calls,
        max_connection_age_ms=_age_ms(max_connection_age) if max_connection_age else None,
        cache_mb=cache_mb,
        drain_seconds=drain_seconds,
        tls=_tls(tls_cert, tls_key, tls_client_ca),
        allow_anonymous=allow_anonymous,
        cors_origins=frozenset(map(_origin, _items(cors_origin))),
        allowed_hosts=frozenset(map(_host, _items(allow_host))) | own_name,
        webhook=_webhook(webhook) if webhook else None,
        seed=seed,
        workers=workers,
    )
    run_async(run_replica(config) if workers == 1 else run_parent(config, log_format))


def _endpoint(flag: str, text: str) -> Endpoint:
    host, _, port = text.rpartition(":")
    with suppress(ValueError):  # as for a name with an empty part
        if (host := host.strip("[]")) and re.fullmatch("[0-9]+", port) and int(port) < 2**16:
            return Endpoint(host.encode("idna").decode(), int(port))
    raise CannotStart(f"{flag} is {quote(text)}; use HOST:PORT, such as 127.0.0.1:50051")


def _items(values: list[str] | None) -> list[str]:
    return " ".join(values or ()).replace(",", " ").split()


def _host(text: str) -> str:
    """As a browser writes it. Any port is left out, since a site does not own a port."""
    from yarl import URL

    with suppress(ValueError):
        if re.fullmatch(r"[^/?#@*]+", text) and (name := URL(f"//{text}").raw_host):
            return name.removesuffix(".")
    raise CannotStart(
        f"--allow-host is {quote(text)}; give each name whole, such as ab.example.com"
    )


def _origin(text: str) -> str:
    """As a browser writes it: in lower case and ASCII, and without a default port."""
    from yarl import URL

    with suppress(ValueError):
        if re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]*://[^/?#@*]+/?", text):
            return str(URL(text).origin())
    raise CannotStart(
        f"--cors-origin is {quote(text)}; name each site by its scheme, host and any port, "
        "such as https://shop.example"
    )


def _webhook(text: str) -> Webhook:
    """No message quotes the address or the secret."""
    from yarl import URL

    secret = os.environ.get("BANDITD_WEBHOOK_SECRET", "").strip().removeprefix("whsec_")
    try:
        key = base64.b64decode(secret, validate=True)
    except ValueError:
        raise CannotStart(
            "BANDITD_WEBHOOK_SECRET is not base64; make one with `openssl rand -base64 32`"
        ) from None
    with suppress(ValueError):
        if (url := URL(text.strip())).scheme in ("http", "https") and url.host:
            return Webhook(str(url), key)
    raise CannotStart("--webhook is no web address; give it whole, starting with https://")


def _age_ms(text: str) -> int:
    age = duration("--max-connection-age", text)
    if not timedelta(seconds=1) <= age <= timedelta(days=7):
        raise CannotStart(f"--max-connection-age is {quote(text)}; use from 1s to 7d")
    return age // timedelta(milliseconds=1)


def _tls(cert: Path | None, key: Path | None, client_ca: Path | None) -> Tls | None:
    if cert and key:
        return Tls(cert, key, client_ca)
    if cert or key or client_ca:
        raise CannotStart("TLS is half set up; pass both --tls-cert and --tls-key")
    return None
