"""The options that say which columns of a file of past results hold what."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from banditd_service.cli.files.csv_table import Column, column_key
from banditd_service.cli.options.values import listed
from banditd_service.domain.errors import InvalidField, quote
from banditd_service.domain.limits import MAX_ATTRIBUTES

ArmColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column of arms in --counts. Default: arm.")
]
RewardColumn = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The column of rewards. Without --pulls-column, each row is one decision. "
        "Default: clicks.",
    ),
]
PullsColumn = Annotated[
    str | None,
    Option(
        metavar="NAME", help="The column with a row's number of decisions. Default: impressions."
    ),
]
SegmentColumns = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="A column to learn the best arm by. Repeat it, or use commas."),
]


@dataclass(frozen=True, slots=True)
class Columns:
    arm: Column
    reward: Column
    pulls: Column | None  # None if each row is one decision
    segments: tuple[Column, ...]
    is_reward_named: bool

    @property
    def all(self) -> tuple[Column, ...]:
        return (self.arm, *filter(None, [self.pulls]), self.reward, *self.segments)


def name_columns(
    file: Path | None,
    test: str | None,
    arm: str | None,
    reward: str | None,
    pulls: str | None,
    segments: Sequence[str] | None,
) -> Columns:
    """Checks the options that describe the file."""
    given = {
        "--test": test,
        "--arm-column": arm,
        "--reward-column": reward,
        "--pulls-column": pulls,
        "--segment-column": segments or None,
    }
    for option, value in given.items():
        if file is None and value is not None:
            raise InvalidField(f"{option} is set without --counts; give the file, or remove it")
    if len(segments := listed("--segment-column", segments)) > MAX_ATTRIBUTES:
        raise InvalidField(
            f"--segment-column names {len(segments)} columns; give at most {MAX_ATTRIBUTES}"
        )
    has_pulls = reward is None or pulls is not None
    columns = Columns(
        _column("--arm-column", arm, "arm"),
        _column("--reward-column", reward, "clicks"),
        _column("--pulls-column", pulls, "impressions") if has_pulls else None,
        tuple(_column("--segment-column", name) for name in segments),
        is_reward_named=reward is not None,
    )
    taken: dict[str, Column] = {}
    for column in columns.all:
        if (first := taken.setdefault(column.key, column)) is not column:
            raise InvalidField(
                f"{first.option} and {column.option} are both {quote(column.name)}; "
                "give each its own column"
            )
    return columns


def _column(option: str, name: str | None, default: str = "") -> Column:
    if name is not None and not column_key(name):
        raise InvalidField(f"{option} is empty; give a name from the file's header")
    return Column(default if name is None else name.strip(), option)
