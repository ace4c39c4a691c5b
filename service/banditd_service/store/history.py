"""Reading and merging the time buckets."""

import asyncio
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditd_service.domain.errors import ConcurrentChange
from banditd_service.domain.history import Bucket, Cells, Snapshot, Tallies
from banditd_service.store.handle import Handle
from banditd_service.store.scripts import script

_CELLS_PER_PAGE = 2000
_CELL_COLUMNS = 7  # bucket, arm, uniform; pulls, observations, sum, sum of squares
_COUNT_COLUMNS = 4  # active, pulls, observations, sum
_MOST_TRIES = 20

Table = NDArray[np.float64]


async def read_snapshot(handle: Handle) -> Snapshot:
    """Reads in pages, so that no script call is long however many arms there are."""
    for _ in range(_MOST_TRIES):
        if snapshot := await _read_unless_merged(handle):
            return snapshot
    raise ConcurrentChange("the experiment's history kept being compacted while read; ask again")


async def _read_unless_merged(handle: Handle) -> Snapshot | None:
    lua = script("read_history")
    cursor, page, merges, head = await handle.run(lua, (0, _CELLS_PER_PAGE))
    pages = [_table(page, _CELL_COLUMNS)]
    while cursor != "0":
        cursor, page, merges_now = await handle.run(lua, (cursor, _CELLS_PER_PAGE))
        if merges_now != merges:
            return None
        pages.append(_table(page, _CELL_COLUMNS))

    now_ms, late, counts_text, members = head
    totals = _tallies(_table(counts_text.replace(",", " "), _COUNT_COLUMNS)[:, 1:])
    buckets = _buckets(members)
    cells = await asyncio.to_thread(_cells, pages, buckets, int(totals.pulls.sum()))
    return Snapshot(handle.experiment, now_ms, totals, int(late), buckets, cells)


def _table(text: str, columns: int) -> Table:
    return np.array(text.split(), dtype=np.float64).reshape(-1, columns)


def _tallies(table: Table) -> Tallies:
    return Tallies(table[:, 0].astype(np.int64), table[:, 1].astype(np.int64), table[:, 2])


def _cells(pages: list[Table], buckets: tuple[Bucket, ...], rounds: int) -> Cells:
    table = np.concatenate(pages)
    # Not the placeholder, nor a bucket opened since the first page.
    table = table[(table[:, 0] >= 1) & (table[:, 0] <= rounds)]
    first_round, arm, uniform = table[:, :3].astype(np.int64).T
    # A scan may return a field twice.
    _, rows = np.unique((first_round << 15) + (arm << 1) + uniform, return_index=True)
    starts = np.array([bucket.first_round for bucket in buckets], dtype=np.int64)
    return Cells(
        bucket=np.searchsorted(starts, first_round[rows], side="right") - 1,
        arm=arm[rows] - 1,
        uniform=uniform[rows] == 1,
        tallies=_tallies(table[rows, 3:]),
    )


def _buckets(members: Sequence[str]) -> tuple[Bucket, ...]:
    return tuple(Bucket(*map(int, member.split(" "))) for member in members)


class Outline(NamedTuple):
    now_ms: int
    position: str  # of the log's end
    buckets: tuple[Bucket, ...]


async def read_outline(handle: Handle) -> Outline:
    now_ms, position, members = await handle.run(script("read_outline"))
    return Outline(now_ms, position, _buckets(members))


async def merge(handle: Handle, earlier: Bucket, later: Bucket) -> None:
    """Merges two neighbours, unless another replica has changed either."""
    buckets = (earlier, later, replace(earlier, end_ms=later.end_ms))
    members = [" ".join(map(str, astuple(bucket))) for bucket in buckets]
    while await handle.run(script("merge"), (len(handle.experiment.arms), *members)) != [1]:
        pass
