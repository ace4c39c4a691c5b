"""Leaving out the rows that only add up others."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from banditd_service.cli.files.csv_table import Table
from banditd_service.cli.files.rows import TOTAL_NAMES, Label, Rows
from banditd_service.domain.errors import quote
from banditd_service.stats.arrays import Mask


@dataclass(slots=True)
class _Sum:
    rows: int = 0
    pulls: float = 0.0
    reward: float = 0.0

    def add(self, pulls: float, reward: float) -> None:
        self.rows += 1
        self.pulls += pulls
        self.reward += reward

    def equals(self, pulls: float, reward: float) -> bool:
        return self.rows > 1 and pulls == self.pulls and _is_close(reward, self.reward)


def without_totals(table: Table, rows: Rows) -> Rows:
    """Drops each row that is both labelled as a total and the sum of rows above it.

    Those are the file's, its test's, its arm's, or all since the last total.
    """
    labelled = _labelled_as_total(rows)
    if not labelled.any():
        return rows
    kept = np.full(len(labelled), True)
    sums, latest = defaultdict[tuple[str | None, ...], _Sum](_Sum), _Sum()
    for row, number in enumerate(rows.label):
        test, arm, _ = rows.labels[number]
        figures = float(rows.pulls[row]), float(rows.reward[row])
        wholes = latest, sums[()], sums[test,], sums[test, arm]
        if labelled[row] and any(whole.equals(*figures) for whole in wholes):
            kept[row], latest = False, _Sum()
            continue
        if "total" in arm.casefold() and _names_total(arm):
            raise table.error(
                rows.line[row],
                f"{quote(arm)} is not the sum of the rows above; remove or rename the row",
            )
        for whole in wholes:
            whole.add(*figures)
    return rows.only(kept)


def without_last_total(rows: Rows) -> Rows:
    """For rows of one decision each, whose total has no number of pulls to know it by."""
    if len(rows.label) < 3 or not _labelled_as_total(rows)[-1]:
        return rows
    is_only_one = rows.says_total.sum() == rows.says_total[-1] == 1 or (
        (rows.label == rows.label[-1]).sum() == 1
    )
    if is_only_one and _is_close(rows.reward[-1], rows.reward[:-1].sum()):
        return rows.only(np.arange(len(rows.label) - 1))
    return rows


def _labelled_as_total(rows: Rows) -> Mask:
    by_label = np.array([_is_labelled(label) for label in rows.labels], dtype=bool)
    labelled: Mask = by_label[rows.label] | rows.says_total
    return labelled


def _is_labelled(label: Label) -> bool:
    return not label.arm or any(map(_names_total, (label.arm, *label.context)))


def _names_total(text: str) -> bool:
    return text.casefold().rstrip(":") in TOTAL_NAMES


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-12, abs_tol=0.01)
