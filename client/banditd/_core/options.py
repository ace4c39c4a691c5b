"""A client's options, checked once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from urllib.parse import quote

import grpc

from banditd._errors import AccessDenied, invalid
from banditd._messages import checks

Metadata = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Options:
    targets: tuple[str, ...]
    token: str | Callable[[], str] | None = field(repr=False)
    credentials: grpc.ChannelCredentials | None
    timeout: float
    management_timeout: float
    buffer_size: int
    actor: str | None
    sticky_cache: timedelta

    def __post_init__(self) -> None:
        if not (self.token is None or isinstance(self.token, str) or callable(self.token)):
            raise checks.wrong_type("token", "a string or a function", self.token)
        if not isinstance(self.credentials, grpc.ChannelCredentials | None):
            raise checks.wrong_type("credentials", "grpc.ChannelCredentials", self.credentials)
        if not isinstance(self.buffer_size, int):
            raise checks.wrong_type("buffer_size", "an integer", self.buffer_size)
        for name in ("timeout", "management_timeout", "buffer_size"):
            if getattr(self, name) <= 0:
                raise invalid(f"{name} must be above 0.")
        if not timedelta(0) <= self.sticky_cache <= timedelta(days=1):
            raise invalid("sticky_cache must be from 0, which is off, to 1 day.")

    def metadata(self) -> Metadata:
        """The headers for one call, with the token as it is now. No error quotes the token."""
        try:
            token = self.token() if callable(self.token) else self.token
        except Exception as error:
            message = f"The token function raised {type(error).__name__}."
            raise AccessDenied(message, "TOKEN_INVALID") from error
        actor = (("banditd-actor", quote(self.actor)),) if self.actor else ()
        if not token:
            return actor
        if not (isinstance(token, str) and token.isascii() and token.strip().isprintable()):
            raise AccessDenied("The token must be a string of printable ASCII.", "TOKEN_INVALID")
        return ("authorization", f"Bearer {token.strip()}"), *actor


def parse_targets(target: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(target, Iterable):
        raise checks.wrong_type("target", "a string or a list of strings", target)
    targets: list[str] = []
    for entry in [target] if isinstance(target, str) else target:
        entry = checks.text("target", entry).strip()
        # In these two of gRPC's schemes, commas belong to the one target.
        parts = [entry] if entry.startswith(("ipv4:", "ipv6:")) else entry.split(",")
        targets += filter(None, map(str.strip, parts))
    if not targets:
        raise invalid("target is empty. Give HOST:PORT, such as 'localhost:50051'.")
    if any(entry.startswith(("http://", "https://")) for entry in targets):
        raise invalid("target must be HOST:PORT, without http:// or https://.")
    return tuple(dict.fromkeys(targets))
