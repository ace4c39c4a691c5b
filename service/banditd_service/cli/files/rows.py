"""The rows of a file of past results, as labels and numbers."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from banditd_service.cli.files import numbers
from banditd_service.cli.files.columns import Columns
from banditd_service.cli.files.csv_table import Column, Table, clean
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.stats.arrays import Floats, Ints, Mask, Numbers

TEST = Column("test", "--test")
TOTAL_NAMES = {"total", "totals", "grand total", "subtotal", "sum", "all"}

_MAX_LABELS = 200_000
_TOTAL_CELLS = {
    spelling(name) + colon
    for name in TOTAL_NAMES
    for spelling in (str.lower, str.upper, str.title, str.capitalize)
    for colon in ("", ":")
}


class Label(NamedTuple):
    """What a row is about."""

    test: str | None  # None if the file has no such column
    arm: str
    context: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Rows:
    labels: list[Label]  # each once, in the file's order
    label: Numbers  # this and the rest are by row
    line: Numbers
    pulls: Floats
    reward: Floats
    says_total: Mask  # in a cell that may be no label, such as a date's

    def only(self, kept: Mask | Ints) -> "Rows":
        columns: list[Numbers] = [
            self.label,
            self.line,
            self.pulls,
            self.reward,
            self.says_total,
        ]
        return Rows(self.labels, *(column[kept] for column in columns))


def read_rows(table: Table, columns: Columns, *, sums_are_amounts: bool) -> Rows:
    """Where rows have pulls, their rewards count successes unless they are said to be amounts."""
    has_test = table.has(TEST) and TEST.key not in [column.key for column in columns.all]
    label_cells = itemgetter(
        *map(table.place, (columns.arm, *columns.segments, *[TEST] * has_test))
    )
    reward_place = table.place(columns.reward)
    pulls_place = table.place(columns.pulls) if columns.pulls else None
    read_reward: Callable[[str], numbers.Readings] = numbers.reward
    if columns.pulls:
        read_reward = numbers.amount if sums_are_amounts else numbers.count

    labels: dict[Label, int] = {}
    as_written: dict[str | tuple[str, ...], int] = {}
    label, lines, pulls, rewards, totals = (
        array("i"),
        array("i"),
        array("d"),
        array("d"),
        array("b"),
    )
    for line, cells in table.rows():
        if (written := label_cells(cells)) not in as_written:
            if len(as_written) == _MAX_LABELS:
                raise table.error(
                    line,
                    f"the file has over {_MAX_LABELS:,} combinations of test, arm and context; "
                    "check that --arm-column and --segment-column name no column of ids",
                )
            as_written[written] = labels.setdefault(_label(written, has_test), len(labels))
        label.append(as_written[written])
        lines.append(line)
        totals.append(not _TOTAL_CELLS.isdisjoint(cells if columns.pulls else cells[:1]))
        rewards.extend(read_reward(cells[reward_place]))
        if pulls_place is not None:
            pulls.extend(numbers.count(cells[pulls_place]))

    both_rewards = np.asarray(rewards).reshape(-1, 2)
    both_pulls = (
        np.asarray(pulls).reshape(-1, 2) if pulls else np.broadcast_to(1.0, (len(lines), 2))
    )
    readings = _Readings(
        table, columns, lines, both_pulls, both_rewards, read_reward is numbers.count
    )
    return Rows(
        list(labels),
        np.asarray(label),
        np.asarray(lines),
        *readings.settle(),
        np.asarray(totals) > 0,
    )


def _label(written: str | tuple[str, ...], has_test: bool) -> Label:
    arm, *rest = map(clean, [written] if isinstance(written, str) else written)
    return Label(rest.pop() if has_test else None, arm, tuple(rest))


@dataclass(frozen=True, slots=True)
class _Readings:
    """The file with a decimal point and with a decimal comma, along the last axis.

    Counts are whole and clicks do not exceed impressions, which nearly always leaves one reading.
    """

    table: Table
    columns: Columns
    lines: "array[int]"
    pulls: Floats
    reward: Floats
    is_count: bool  # of the reward

    def settle(self) -> tuple[Floats, Floats]:
        """The pulls and rewards of the one reading that makes sense."""
        wrong = np.isnan(self.pulls) | np.isnan(self.reward)
        if self.is_count:
            wrong |= self.reward > self.pulls
        sound = np.flatnonzero(~wrong.any(axis=0))
        if not len(sound):
            # The likelier reading is the one that gets further: by rows, and then within its row.
            rows = wrong.argmax(axis=0)
            reading = int((2 * rows + ~np.isnan(self.pulls[rows, [0, 1]])).argmax())
            raise self._mistake(int(rows[reading]), reading)
        for column, values in (self.columns.pulls, self.pulls), (self.columns.reward, self.reward):
            if column and (differs := values[:, sound[0]] != values[:, sound[-1]]).any():
                line = self.lines[differs.argmax()]
                is_count = self.is_count or column is self.columns.pulls
                fix = "the counts as plain digits" if is_count else "the column with two decimals"
                raise self.table.error(
                    line,
                    f"{column.name} is {quote(self.table.cell(line, column))}, "
                    f"where the separator may mark thousands or decimals; write {fix}",
                )
        return self.pulls[:, sound[0]], self.reward[:, sound[0]]

    def _mistake(self, row: int, reading: int) -> InvalidField:
        line, columns = self.lines[row], self.columns
        pulls, reward = self.pulls[row, reading], self.reward[row, reading]
        if columns.pulls and np.isnan(pulls):
            return self.table.error(line, self._not_a_count(line, columns.pulls))
        if not columns.pulls or not self.is_count:
            text = self.table.cell(line, columns.reward)
            fix = "use a number, such as 12.5" + ("" if columns.pulls else ", or TRUE or FALSE")
            if not np.isnan(self.reward[row]).all():
                fix = "use the same decimal separator as in the rows above"
            return self.table.error(line, f"{columns.reward.name} is {_found(text)}; {fix}")
        problem = (
            self._not_a_count(line, columns.reward)
            if np.isnan(reward)
            else f"{columns.reward.name} is {reward:,.0f}, more than the {pulls:,.0f} "
            f"{columns.pulls.name}; check the columns"
        )
        if columns.is_reward_named:
            problem += (
                ". If it adds up amounts, give --reward-max, the most that one decision earns"
            )
        return self.table.error(line, problem)

    def _not_a_count(self, line: int, column: Column) -> str:
        if numbers.may_be_rounded(text := self.table.cell(line, column)):
            return f"{column.name} is {quote(text)}, which may be rounded; write every digit"
        return f"{column.name} is {_found(text)}; use a whole number from 0, such as 2500"


def _found(text: str) -> str:
    return quote(text) if text else "empty"
