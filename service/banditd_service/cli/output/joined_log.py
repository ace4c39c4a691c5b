"""Joins each decision to its reward and metrics, in constant memory.

A reward may follow its decision by a whole window of traffic, so open decisions wait on disk.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from typing import Any

from banditd import (
    Experiment,
    LogEvent,
    LoggedCancel,
    LoggedDecision,
    LoggedMetric,
    LoggedReward,
    Totals,
)
from banditd_service.cli.output import note
from banditd_service.domain.checks import EXPORT_COLUMNS

_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)
_EVENTS_PER_FLUSH = 10_000


def columns(experiment: Experiment) -> list[str]:
    metrics = (metric.name for metric in experiment.metrics)
    return [*EXPORT_COLUMNS, *context_columns(experiment), *metrics]


def context_columns(experiment: Experiment) -> list[str]:
    return [f"context:{attribute}" for attribute in experiment.segment_by]


def joined_rows(
    events: Iterable[LogEvent], experiment: Experiment, *, settled: bool
) -> Iterator[dict[str, Any]]:
    """Rows in the order of their rounds. With `settled`, only those whose window has closed."""
    window_ms, names = experiment.reward_window // _MILLISECOND, columns(experiment)
    metrics = {metric.name: f"metric{place}" for place, metric in enumerate(experiment.metrics)}
    with closing(sqlite3.connect("")) as waiting:  # "" is a temporary file
        waiting.execute("PRAGMA journal_mode = OFF")
        known = "time, arm, reason, propensity, decision_id, cursor, excluded, context"
        later = ", ".join(["reward", "reward_time", "is_cancelled", *metrics.values()])
        waiting.execute(f"CREATE TABLE decision (round INTEGER PRIMARY KEY, {known}, {later})")
        insert = f"INSERT INTO decision (round, {known}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"

        def update(round_: int, assignments: str, *values: float) -> None:
            waiting.execute(f"UPDATE decision SET {assignments} WHERE round = ?", (*values, round_))

        for count, event in enumerate(events, 1):
            now_ms = (event.time - _EPOCH) // _MILLISECOND
            if isinstance(event, LoggedDecision):
                excluded = json.dumps(event.exclude_arms) if event.exclude_arms else None
                facts = event.arm, event.reason, event.propensity, event.decision_id, event.cursor
                values = [event.context[attribute] for attribute in experiment.segment_by]
                context = json.dumps(values) if values else None
                waiting.execute(insert, (event.round, now_ms, *facts, excluded, context))
            elif isinstance(event, LoggedReward):
                first_time = "reward_time = coalesce(reward_time, ?)"
                update(event.round, f"reward = ?, {first_time}", event.reward, now_ms)
            elif isinstance(event, LoggedMetric):
                update(event.round, f"{metrics[event.metric]} = ?", event.value)
            elif isinstance(event, LoggedCancel):
                update(event.round, "is_cancelled = 1")
            is_last = isinstance(event, Totals)
            if is_last or count % _EVENTS_PER_FLUSH == 0:
                for row in _take(waiting, now_ms - window_ms, open_too=is_last and not settled):
                    yield dict(zip(names, row, strict=True))
        if left := waiting.execute("SELECT count(*) FROM decision").fetchone()[0]:
            note(
                f"Decisions left out until their reward windows close: {left:,}. "
                "To archive a log that may be trimmed before then, use --events."
            )


def _take(
    waiting: sqlite3.Connection, closed_until_ms: int, *, open_too: bool
) -> Iterator[tuple[Any, ...]]:
    taken = 0
    with closing(waiting.execute("SELECT * FROM decision ORDER BY round")) as rows:
        for round_, time_ms, arm, reason, propensity, id_, cursor, excluded, *later in rows:
            is_open = time_ms > closed_until_ms
            if is_open and not open_too:
                break
            taken = round_
            context, reward, reward_ms, is_cancelled, *metrics = later
            if reward is not None:
                delay, status = (reward_ms - time_ms) / 1000, "rewarded"
            else:
                delay = None
                status = "cancelled" if is_cancelled else "pending" if is_open else "expired"
            time = (_EPOCH + time_ms * _MILLISECOND).isoformat(timespec="milliseconds")
            decision = time, round_, arm, reason, propensity
            yield (
                *decision,
                reward,
                delay,
                status,
                id_,
                cursor,
                excluded and json.loads(excluded),
                *(json.loads(context) if context else ()),
                *metrics,
            )
    waiting.execute("DELETE FROM decision WHERE round <= ?", (taken,))
