"""How commands reach a server: the options that they share, and a client made from them."""

import getpass
import inspect
import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import grpc

from banditd import Client
from banditd_service.cli.options import env_flag
from banditd_service.domain.errors import InvalidField, cut
from banditd_service.domain.limits import MAX_ACTOR_BYTES
from banditd_service.stats.wording import printable

_TIMEOUT_SECONDS = 10.0
_TOKEN_VARIABLES = (
    "BANDITD_TOKEN",
    "BANDITD_ADMIN_TOKEN",
    "BANDITD_VIEWER_TOKEN",
    "BANDITD_CLIENT_TOKEN",
)

VARIABLES_HELP = (
    "The token is BANDITD_TOKEN, or the file BANDITD_TOKEN_FILE, or else one from the variables of "
    "`serve`, the admin's first. The history names you as BANDITD_ACTOR, or by your login."
)

_flag = partial(env_flag, rich_help_panel="Connection")


@dataclass(frozen=True, slots=True)
class Remote:
    server: Annotated[
        str, _flag("--server HOST:PORT", "The service's gRPC port, or several with commas.")
    ] = "127.0.0.1:50051"
    tls: Annotated[bool, _flag("--tls", "Use TLS. The next three imply it.")] = False
    ca: Annotated[Path | None, _flag("--ca FILE", "Trust this CA, not the public ones.")] = None
    cert: Annotated[Path | None, _flag("--cert FILE", "A certificate, for mutual TLS.")] = None
    key: Annotated[Path | None, _flag("--key FILE", "The client certificate's key.")] = None

    def client(self) -> Client:
        return Client(
            self.server,
            token=self.token(),
            credentials=self.credentials(),
            timeout=_TIMEOUT_SECONDS,
            management_timeout=_TIMEOUT_SECONDS,
            actor=_actor() or None,
        )

    def token(self) -> str | None:
        """There is no flag for it, since `ps` would show that to other users of the machine."""
        for variable in _TOKEN_VARIABLES:
            text = os.environ.get(variable, "")
            if path := os.environ.get(f"{variable}_FILE"):
                text += " " + Path(path).read_text("utf-8-sig", errors="replace")
            if tokens := text.replace(",", " ").split():
                return tokens[0]
        return None

    def authorization(self) -> tuple[tuple[str, str], ...]:
        """As headers, for calls that are made without a client."""
        return (("authorization", f"Bearer {token}"),) if (token := self.token()) else ()

    def credentials(self) -> grpc.ChannelCredentials | None:
        if not self._uses_tls():
            return None
        files = (self.ca, self.key, self.cert)
        return grpc.ssl_channel_credentials(
            *(path.read_bytes() if path else None for path in files)
        )

    def ssl_context(self) -> ssl.SSLContext | None:
        """The same for HTTP."""
        if not self._uses_tls():
            return None
        context = ssl.create_default_context(cafile=self.ca)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 refuses CAs that gRPC takes
        if self.cert:
            context.load_cert_chain(self.cert, self.key, password="")
        return context

    def _uses_tls(self) -> bool:
        if (self.key is None) != (self.cert is None):
            raise InvalidField("a client certificate is half set up; pass both --cert and --key")
        return self.tls or bool(self.ca or self.cert)


def _actor() -> str:
    """Cut and cleaned, since the service would refuse even a pause for a name that is invalid."""
    try:
        name = os.environ.get("BANDITD_ACTOR") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have none
        return ""
    return cut(printable(" ".join(name.split())), MAX_ACTOR_BYTES)


def remote_command(command: Callable[..., None]) -> Callable[..., None]:
    """Turns a command's first parameter, a Remote or a Client, into the connection options."""
    first, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(Remote).parameters

    @wraps(command)
    def run(**arguments: Any) -> None:
        remote = Remote(**{name: arguments.pop(name) for name in shared})
        if first.annotation is Remote:
            return command(remote, **arguments)
        with remote.client() as client:
            return command(client, **arguments)

    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
