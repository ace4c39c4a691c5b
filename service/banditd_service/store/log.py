"""Reading the log.

An event's position is the number of decisions, and of other events, up to and including it. A
stream entry holds a run of events and has the last one's position as its id.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from banditd_service.domain.errors import CursorExpired, InvalidField, quote
from banditd_service.domain.events import ArmCounts, Body, Checkpoint, Counts, Event, Reward, Totals
from banditd_service.store.codec import decode_change
from banditd_service.store.handle import Handle
from banditd_service.store.scripts import script
from banditd_service.store.serve_answers import read_decisions

_ENTRIES_PER_PAGE = 100
_NUMBER = "(?:0|[1-9][0-9]{0,17})"
_CURSOR = re.compile(f"([0-9a-f]{{8}})-({_NUMBER}-{_NUMBER})")


class Position(NamedTuple):
    rounds: int
    events: int

    @classmethod
    def parse(cls, text: str) -> "Position":
        return cls(*map(int, text.split("-")))

    def __str__(self) -> str:
        return f"{self.rounds}-{self.events}"


def position_of(handle: Handle, cursor: str) -> Position:
    found = _CURSOR.fullmatch(cursor)
    if not found:
        raise InvalidField(f"after is {quote(cursor)}; pass an event's cursor, unchanged")
    if found[1] != handle.signer.incarnation:
        raise expired(cursor, "belongs to another experiment, or to a deleted one")
    return Position.parse(found[2])


def expired(cursor: str, why: str) -> CursorExpired:
    return CursorExpired(f"the cursor {quote(cursor)} {why}; export again from the start")


async def read_ends(handle: Handle) -> tuple[Event, Event]:
    """The checkpoint and the totals, at one instant."""
    totals, checkpoint = await handle.run(script("read_head"))
    return _counts(handle, Checkpoint, checkpoint), _counts(handle, Totals, totals)


async def read_page(handle: Handle, after: str, last: str) -> Iterator[Event]:
    """Some of the events between two cursors, decoded as they are asked for."""
    position = position_of(handle, after)
    args = (str(position), str(position_of(handle, last)), _ENTRIES_PER_PAGE)
    start, entries = await handle.run(script("read_log"), args)
    if position < Position.parse(start) or not entries:
        raise expired(after, "lies before the part of the log that is retained")
    return (
        Event(f"{handle.signer.incarnation}-{at}", time_ms, body)
        for entry_id, (_, text) in entries
        for at, time_ms, body in _decode(handle, Position.parse(entry_id), text)
        if at > position
    )


def _decode(handle: Handle, end: Position, text: str) -> Iterator[tuple[Position, int, Body]]:
    kind, stamp, rest = text.split(" ", 2)
    time_ms = int(stamp.partition(",")[0])
    if kind == "d":
        before = end.rounds - rest.count(" ")
        for decision in filter(None, read_decisions(handle, f"{stamp},{before} {rest}")):
            yield Position(decision.round, end.events), time_ms, decision
    elif kind == "r":
        tokens = rest.split(" ")
        for events, token in enumerate(tokens, end.events - len(tokens) + 1):
            round_, arm, value = token.split(",")
            reward = Reward(int(round_), handle.experiment.arms[int(arm) - 1].name, float(value))
            yield Position(end.rounds, events), time_ms, reward
    else:
        yield end, time_ms, decode_change(rest)


def _counts(handle: Handle, kind: type[Counts], text: str) -> Event:
    time_ms, position, records = text.split(" ", 2)
    numbers = records.split(",")[:-1]
    columns = (numbers[start::4] for start in range(4))
    # A checkpoint may be older than the latest arms.
    arms = tuple(
        ArmCounts(arm.name, active == "0", int(pulls), int(observations), float(reward_sum))
        for arm, active, pulls, observations, reward_sum in zip(
            handle.experiment.arms, *columns, strict=False
        )
    )
    counts = kind(Position.parse(position).rounds, arms)
    return Event(f"{handle.signer.incarnation}-{position}", int(time_ms), counts)
