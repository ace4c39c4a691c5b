"""The kinds of value that a setting can have, each with its limits and its words for people."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from banditd_service.domain import checks, limits
from banditd_service.domain.errors import InvalidField, quote


class Kind:
    def check(self, field: str, value: Any, owner: object) -> None:
        """Raises InvalidField. `owner` has this setting and those beside it."""

    def describe(self, value: Any) -> str:
        return str(value)


@dataclass(frozen=True)
class Text(Kind):
    rule: Callable[[str, str], None] = lambda field, text: None
    metavar: str = "TEXT"

    def check(self, field: str, value: str, owner: object) -> None:
        self.rule(field, value)


@dataclass(frozen=True)
class Names(Kind):
    """A tuple of distinct names."""

    most: int

    def check(self, field: str, value: Sequence[str], owner: object) -> None:
        if len(value) > self.most:
            raise InvalidField(f"{field} has {len(value):,} names; give at most {self.most}")
        for index, name in enumerate(value):
            checks.check_name(f"{field}[{index}]", name)
            if name in value[:index]:
                raise InvalidField(f"{field} has {quote(name)} twice; name each one once")

    def describe(self, value: Sequence[str]) -> str:
        return ", ".join(value)


class Flag(Kind):
    def describe(self, value: Any) -> str:
        return "on" if value else "off"


@dataclass(frozen=True)
class Number(Kind):
    low: float = -limits.MAX_MAGNITUDE
    high: float = limits.MAX_MAGNITUDE

    def check(self, field: str, value: float, owner: object) -> None:
        checks.check_number(field, value, self.low, self.high)

    def describe(self, value: float | None) -> str:
        return "unset" if value is None else repr(value).removesuffix(".0")


@dataclass(frozen=True)
class Parameter(Number):
    """A number that is refused unless the experiment's policy lists it."""

    taken_by: str = ""  # such a policy's label, for the message

    def check(self, field: str, value: float, owner: Any) -> None:
        if field not in owner.policy.parameters:
            raise InvalidField(
                f"{field} is set, but only {self.taken_by} takes it; "
                f"remove it or use {self.taken_by}"
            )
        super().check(field, value, owner)


class Confidence(Number):
    def check(self, field: str, value: float, owner: object) -> None:
        checks.check_confidence(field, value)


@dataclass(frozen=True)
class Duration(Kind):
    """In milliseconds, under an attribute that ends in `_ms`."""

    low: int | str = 0  # or the attribute of an earlier setting
    high: int = limits.MAX_DURATION_MS

    def check(self, field: str, value: int, owner: object) -> None:
        low = getattr(owner, self.low) if isinstance(self.low, str) else self.low
        checks.check_duration(field, value, low, self.high)

    def describe(self, value: int | None) -> str:
        return "unset" if value is None else checks.describe_duration(value)


@dataclass(frozen=True)
class Choice(Kind):
    """A member of an enum. The proto file and the client have one of the same name."""

    of: type[StrEnum]
    unspecified: StrEnum | None = None  # what a request that names none gets


class PolicyChoice(Kind):
    """A Policy, which outside the service goes by its name."""


@dataclass(frozen=True)
class Group(Kind):
    """A dataclass with settings of its own, or None for off."""

    of: type

    def describe(self, value: Any) -> str:
        return "on" if value else "off"


@dataclass(frozen=True)
class GroupList(Kind):
    """A tuple of such dataclasses, each with a name."""

    of: type
    fewest: int
    most: int

    def check(self, field: str, value: Sized, owner: object) -> None:
        if not self.fewest <= len(value) <= self.most:
            raise InvalidField(
                f"{field} has {len(value):,}; give {self.fewest} to {self.most:,} {field}"
            )

    def describe(self, value: Any) -> str:
        return ", ".join(item.name for item in value)
