"""Reading the log.

An event's position is the number of decisions, and of other events, up to and including it. A
stream entry holds a run of events and has the last one's position as its id. A cursor adds the
event's time, because after a failover another event may have the same position.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from banditd_service.domain.errors import CursorExpired, InvalidField, quote
from banditd_service.domain.events import ArmCounts, Body, Checkpoint, Counts, Event, Reward, Totals
from banditd_service.store.codec import decode_change
from banditd_service.store.handle import Handle
from banditd_service.store.scripts import script
from banditd_service.store.serve_answers import read_decisions

_ENTRIES_PER_PAGE = 100
_CURSOR = re.compile("[0-9a-f]{8}-([0-9]{1,18}-[0-9]{1,18})-[0-9]{1,18}")


class Position(NamedTuple):
    rounds: int
    events: int

    @classmethod
    def parse(cls, text: str) -> "Position":
        return cls(*map(int, text.split("-")))

    def __str__(self) -> str:
        return f"{self.rounds}-{self.events}"


async def read_ends(handle: Handle) -> tuple[Event, Event]:
    """The checkpoint and the totals, at one instant."""
    now_ms, totals, checkpoint = await handle.run(script("read_head"))
    return (
        _counts(handle, Checkpoint, checkpoint),
        _counts(handle, Totals, totals)._replace(time_ms=now_ms),
    )


async def read_page(handle: Handle, after: str, last: str) -> Iterator[Event]:
    """Some of the events between two cursors, decoded as they are asked for."""
    position = _position_of(after)
    args = (str(position), str(_position_of(last)), _ENTRIES_PER_PAGE)
    start, entries = await handle.run(script("read_log"), args)
    events = (
        Event(_cursor(handle, at, time_ms), time_ms, body)
        for entry_id, (_, text) in entries
        for at, time_ms, body in _decode(handle, Position.parse(entry_id), text)
        if at >= position
    )
    start_time, start_position = start.split(" ")
    if after == _cursor(handle, start_position, start_time):
        return (event for event in events if event.cursor != after)
    if position > Position.parse(start_position) and any(
        event.cursor == after for event in islice(events, 1)
    ):
        return events
    raise CursorExpired(
        f"the log does not hold the cursor {quote(after)}: it was trimmed, lost in a failover, or "
        "is another experiment's; export again from the start"
    )


def _cursor(handle: Handle, position: Position | str, time_ms: int | str) -> str:
    return f"{handle.signer.incarnation}-{position}-{time_ms}"


def _position_of(cursor: str) -> Position:
    if found := _CURSOR.fullmatch(cursor):
        return Position.parse(found[1])
    raise InvalidField(f"after is {quote(cursor)}; pass an event's cursor, unchanged")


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
    return Event(_cursor(handle, position, time_ms), int(time_ms), counts)
