"""What each of an experiment's keys holds, in the terms of store/protocol.py.

    counts        ACTIVE,PULLS,OBSERVATIONS,SUM, for each arm, padded to 59 bytes
    log           entries, each under the POSITION of its last event:
                      d STAMP ODDS PULL…
                      r TIME REPORT…      ROUND,ARM,WORTH and, unless that is simply the reward that
                                          was sent, ,MEASURE,SENT,EARLIER_SUM,EVENT
                      x TIME ROUND,ARM…   cancels
                  With a half-life or segments, a reward or a cancel ends in its decision's
                  @TIME[VALUES]
                      c TIME CHANGE_AS_JSON
    checkpoints   TIME POSITION COUNTS, then ;ARM EXTRAS…, and then, if there is either, a line with
                  the steering and one with the fields and values of `model`
    buckets       FIRST_ROUND START END STRETCH
    cells         FIRST_ROUND ARM KIND → PULLS OBSERVATIONS SUM SQUARES
                  KIND has 256 × MEASURE added, or that of LATE_PART or TAKEN_BACK. A metric's cell
                  has pulls only with per_reward
    rewarded      WORD → a bit for each rewarded round, where WORD is ROUND ÷ 48
                  dWORD → such bits for the rounds whose reward has only been the default
                  cWORD → TIME, and such bits for cancelled rounds
                  tWORD → TIME, and five hex digits of each nonce whose entry left the log early
    units         keyed hash → DECISION or, for an alias, >PERSON; see lua/modules/units.lua
                  PERSON* → TIME ALIAS…, where TIME is that of their latest link
    requests      keyed hash, for a batch with :POSITION_OF_A_JOB → TIME FINGERPRINT IS_WHOLE ANSWER
                  keyed hash: → TIME, for a batch with selections whose first job is not at 0
                  keyed hash! → TIME, when its caller withdrew it
                  #ROUND → TIME and how many selections hold the decision, unless only its first
    reports       ROUND → TIME REPORTS MEASURE=SUM;… EVENT,…    only with a sum or a metric

model.py and definitions.py say how a model, segments and the history of changes are kept.

Fields of `meta` that an experiment has only once it needs them:

    steering                that of stats/handover.py, once any of it has changed
    steered_at              the last round before the policy, a parameter or the half-life did
    era_ends                ROUND …, the last before each of the latest changes of weights
    cells_since             TIME …, after which decisions add to `value_cells`, for each era
    reshared_at             with segments, the last round before the uniform share last changed
    edits                   {"ARM":ROUND,…}, the last round before each arm's payload last changed
    metric_starts           {"MEASURE":ROUND,…}, the last round before each metric was added
    unmeasured:MEASURE      [PULLS,…], each arm's pulls from before that
    changes                 the latest of the log's `c` entries, without their models, as lines
    folded, folded_before   rows of little-endian doubles in base64, for the periods before a round
    known_units, unknown_units    reports by unit that found a decision, and that found none
    lowest_share            the lowest traffic share from which it has been raised
    missing_ids             selections whose unit meant "no id"
    cancelled, withdrawn    how many decisions were cancelled; when a request was last withdrawn
    late:MEASURE            how many reports of a metric came after the window
    replaced:MEASURE        how many reports took the place of one that was the default
    earners:MEASURE:ARM     DECISIONS OBSERVATIONS SUM, of those that a per_reward metric is over
    counts:ROUND            TIME DIGEST, of the counts after a round; see history.py
    extras:ARM              CANCELLED CLIPPED, then OBSERVATIONS SUM CLIPPED for each metric
    group:GROUP             TIME SET, the exclusions that have the group, and when they last came

A reader of malformed text raises what `damage.reading` expects.
"""

import base64
import json
from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditd_service.domain import history
from banditd_service.domain.experiment import Experiment
from banditd_service.domain.history import Bucket, Extras, TimedChange
from banditd_service.store.codec import LARGEST_COUNT, decode_change, milliseconds, whole

KINDS = 256  # of cell, for each measure
LATE_PART, TAKEN_BACK = 9, 10  # in the place of a measure; see Snapshot in domain/history.py
_LARGEST_SUM = 1e48  # of the squares of 1e15 of the widest rewards, with room to spare

Table = NDArray[np.float64]


class Position(NamedTuple):
    rounds: int
    events: int

    @classmethod
    def read(cls, text: str) -> "Position":
        return cls(*map(int, text.split("-")))

    def __str__(self) -> str:
        return f"{self.rounds}-{self.events}"


def read_mark(text: str) -> tuple[int, Position, str]:
    """The time and position that start a checkpoint, and the counts if they follow."""
    time_ms, position, *counts = text.split(" ", 2)
    return milliseconds(time_ms), Position(*map(whole, position.split("-"))), "".join(counts)


def split_checkpoint(text: str) -> tuple[str, str, str, str]:
    """What follows a checkpoint's mark: counts, extras, steering and the model's memory."""
    ledger, steering, memory = text.split("\n") if "\n" in text else (text, "", "")
    counts, semicolon, extras = ledger.partition(";")
    return counts, semicolon + extras, steering, memory


def read_extras(experiment: Experiment, text: str) -> Extras:
    # After a 0 in front, each measure has three numbers: observations, sum and clipped. For the
    # reward, the cancels stand in the place of the sum.
    table = np.zeros((len(experiment.arms), 3 * len(experiment.measures)))
    for record in text.split(";")[1:]:
        arm, *numbers = record.split()
        table[int(arm) - 1, 1 : 1 + len(numbers)] = list(map(float, numbers))
    observations, sums, clipped = table.reshape(len(table), -1, 3).T
    counts = np.vstack([observations, sums[0], clipped])
    if not (np.isfinite(table).all() and ((counts >= 0) & (counts < LARGEST_COUNT)).all()):
        raise ValueError(text)
    return Extras(sums[0].astype(np.int64), clipped.astype(np.int64), observations[1:], sums[1:])


def read_counts(text: str) -> Table:
    """A row for each arm: active, pulls, observations, sum."""
    table = _table(text.replace(",", " "), counts=3, sums=1)
    if not ((table[:, 2] >= 0) & (table[:, 2] <= table[:, 1])).all():
        raise ValueError(text)
    return table


def read_cells(text: str) -> Table:
    """A row for each cell: first round, arm, kind; pulls, observations, sum, squares."""
    return _table(text, counts=5, sums=2)


def _table(text: str, counts: int, sums: int) -> Table:
    table = np.array(text.split(), dtype=np.float64).reshape(-1, counts + sums)
    if not (np.abs(table) < [LARGEST_COUNT] * counts + [_LARGEST_SUM] * sums).all():
        raise ValueError(text)
    return table


def read_buckets(members: Sequence[str]) -> tuple[Bucket, ...]:
    return tuple(
        Bucket(whole(first), milliseconds(start), milliseconds(end), whole(stretch))
        for first, start, end, stretch in map(str.split, members)
    )


def bucket_member(bucket: Bucket) -> str:
    return " ".join(map(str, astuple(bucket)))


def read_rounds(numbers: range, text: str | None) -> dict[int, int]:
    """`edits` or `metric_starts`, by the place of each stored number among these."""
    return {numbers.index(int(each)): whole(at) for each, at in json.loads(text or "{}").items()}


def read_changes(text: str | None) -> tuple[TimedChange, ...]:
    entries = (line.split(" ", 2) for line in (text or "").split("\n")[:-1])
    return tuple(
        TimedChange(milliseconds(time_ms), decode_change(change)) for _, time_ms, change in entries
    )


def read_folded(experiment: Experiment, text: str | None) -> Table:
    rows = np.frombuffer(base64.b64decode(text or "", validate=True), "<f8")
    rows = rows.reshape(-1, history.FOLDED_COLUMNS)
    ends = history.FOLDED_SETS * len(experiment.measures), *[len(experiment.arms)] * 2
    if not (np.isfinite(rows).all() and (rows[:, :3] >= 0).all() and (rows[:, :3] < ends).all()):
        raise ValueError(text)
    return rows


def folded_text(rows: Table) -> str:
    return base64.b64encode(rows.astype("<f8").tobytes()).decode()
