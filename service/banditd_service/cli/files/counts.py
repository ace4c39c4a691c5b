"""Past A/B tests from a CSV, with a row for each decision or with sums of them."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from banditd_service.cli.files.columns import Columns
from banditd_service.cli.files.csv_table import Column, Table, clean
from banditd_service.cli.files.rows import Rows, read_rows
from banditd_service.cli.files.totals import without_last_total, without_totals
from banditd_service.domain import checks, limits
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.stats.arrays import Floats, Ints, sum_by
from banditd_service.stats.wording import count

_MAX_CONTEXTS = 20_000  # over all tests


@dataclass(frozen=True, slots=True)
class PastTest:
    name: str  # empty when the file has no test column
    arms: tuple[str, ...]
    contexts: tuple[tuple[str, ...], ...]  # without segment columns, one that is empty
    pulls: Floats  # by context and arm
    reward_sum: Floats
    rewards: Floats | None  # each decision's, if the file has them, sorted by context and then arm


@dataclass(frozen=True, slots=True)
class Counts:
    tests: list[PastTest]
    notes: list[str]  # what was assumed


def read_counts(
    path: Path, columns: Columns, test: str | None = None, *, sums_are_amounts: bool = False
) -> Counts:
    """Every test in the file, in its order, or just the one named."""
    table = Table(path, columns.all)
    rows = read_rows(table, columns, sums_are_amounts=sums_are_amounts)
    rows = without_totals(table, rows) if columns.pulls else without_last_total(rows)
    if not len(rows.label):
        raise InvalidField(f"{path} has no rows below its header; add one for each arm")
    by_test = _rows_by_test(table, rows)
    if test is not None:
        by_test = {clean(test): _pick(path, by_test, clean(test))}
    if columns.segments:
        _check_contexts(path, rows)
    tests = [_past_test(table, columns, name, rows.only(own)) for name, own in by_test.items()]
    notes = [] if columns.pulls else _notes_on_decisions(table, columns, rows)
    return Counts(tests, notes + _note_on_spellings(tests))


def _rows_by_test(table: Table, rows: Rows) -> dict[str, Ints]:
    in_order = dict.fromkeys(label.test for label in rows.labels)
    names = {name: number for number, name in enumerate(in_order)}
    test = np.array([names[label.test] for label in rows.labels], dtype=np.int32)[rows.label]
    groups = np.split(test.argsort(kind="stable"), np.bincount(test).cumsum()[:-1])
    tests = {name: own for name, own in zip(names, groups, strict=False) if len(own)}
    if "" in tests:
        raise table.error(rows.line[tests[""][0]], "test is empty; name the test on every row")
    return {name or "": own for name, own in tests.items()}


def _pick(path: Path, tests: dict[str, Ints], test: str) -> Ints:
    if "" in tests:
        raise InvalidField(f"--test is {quote(test)}, but {path} has no test column; drop it")
    if test not in tests:
        shown = ", ".join(map(quote, list(tests)[:4])) + (", …" if len(tests) > 4 else "")
        raise InvalidField(f"--test is {quote(test)}, which is not in {path}; use one of {shown}")
    return tests[test]


def _check_contexts(path: Path, rows: Rows) -> None:
    if (contexts := len({(label.test, label.context) for label in rows.labels})) > _MAX_CONTEXTS:
        raise InvalidField(
            f"{path} has {contexts:,} contexts, and the limit is {_MAX_CONTEXTS:,}; "
            "leave out the --segment-column with the most values"
        )


def _past_test(table: Table, columns: Columns, name: str, rows: Rows) -> PastTest:
    used, first_rows, label = np.unique(rows.label, return_index=True, return_inverse=True)
    arm_lines: dict[str, int] = {}
    contexts: dict[tuple[str, ...], int] = {}
    labels = [rows.labels[number] for number in used]
    for (_, arm, context), line in zip(labels, rows.line[first_rows], strict=True):
        place = f"{table.path}, line {line}"
        checks.check_arm_name(f"{place}: {columns.arm.name}", arm)
        for column, value in zip(columns.segments, context, strict=True):
            checks.check_size(f"{place}: {column.name}", value, limits.MAX_VALUE_BYTES)
        arm_lines.setdefault(arm, line)
        contexts.setdefault(context, len(contexts))

    arms = {arm: number for number, arm in enumerate(arm_lines)}
    subject = f"test {quote(name)}" if name else "the file"
    most = limits.MAX_ARMS_WITH_SEGMENTS if columns.segments else limits.MAX_ARMS
    if not limits.MIN_ARMS <= len(arms) <= most:
        raise table.error(
            rows.line[-1],
            f"{subject} needs {limits.MIN_ARMS} to {most:,} arms, "
            f"and has {len(arms):,} in {columns.arm.name}",
        )
    if not columns.pulls and len(rows.label) == len(arms):
        raise table.error(
            rows.line[-1],
            f"{subject} has one row for each arm, which would be one decision; "
            "name the number of decisions with --pulls-column",
        )

    cell = np.array([contexts[one.context] * len(arms) + arms[one.arm] for one in labels])[label]
    pulls, reward_sum = (
        sum_by(cell, values, len(contexts) * len(arms)).reshape(-1, len(arms))
        for values in (rows.pulls, rows.reward)
    )
    for (arm, line), total in zip(arm_lines.items(), pulls.sum(axis=0), strict=True):
        if columns.pulls and not total:
            raise table.error(
                line, f"arm {quote(arm)} has no {columns.pulls.name}, so no rate; remove the row"
            )
    seen = np.flatnonzero(pulls.any(axis=1))
    return PastTest(
        name,
        tuple(arms),
        tuple(compress(contexts, pulls.sum(axis=1))),
        pulls[seen],
        reward_sum[seen],
        None if columns.pulls else rows.reward[cell.argsort(kind="stable")],
    )


def _notes_on_decisions(table: Table, columns: Columns, rows: Rows) -> list[str]:
    notes = []
    if table.has(Column("impressions", "--pulls-column")):
        notes.append("Each row is one decision. If rows are sums, add --pulls-column impressions.")
    if unreported := int((np.signbit(rows.reward) & (rows.reward == 0)).sum()):
        notes.append(f"Read as 0: {count(unreported, 'row')} with no {columns.reward.name}.")
    return notes


def _note_on_spellings(tests: Sequence[PastTest]) -> list[str]:
    """The service would keep them apart too, but in a file they are likely a slip."""
    for test in tests:
        for texts in test.arms, *zip(*test.contexts, strict=True):
            spellings: dict[str, str] = {}
            for text in texts:
                key = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
                if (first := spellings.setdefault(key, text)) != text:
                    return [
                        f"{quote(first)} and {quote(text)} are kept apart. "
                        "If they are one, spell them alike."
                    ]
    return []
