"""Searching a long list, and showing one page of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: Sequence[T]
    search: str
    number: int  # from 1
    skipped: int
    matches: int
    total: int

    @property
    def has_next(self) -> bool:
        return self.skipped + len(self.items) < self.matches


def find_page(
    items: Sequence[T], name_of: Callable[[T], str], query: Mapping[str, str], size: int
) -> Page[T]:
    """Items whose names hold every word of `q`. A `page` out of range gives the nearest one."""
    search = query.get("q", "")
    found = items
    for word in set(search.casefold().split()):
        found = [item for item in found if word in name_of(item).casefold()]
    try:
        asked = int(query.get("page", "1"))
    except ValueError:
        asked = 1
    number = max(1, min(asked, (len(found) + size - 1) // size))
    skipped = (number - 1) * size
    return Page(found[skipped : skipped + size], search, number, skipped, len(found), len(items))
