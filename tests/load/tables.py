"""The benchmark's output, as Markdown."""

from typing import NamedTuple


class Result(NamedTuple):
    """A figure beside its target."""

    label: str
    figure: str
    target: str
    is_met: bool


def show(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(title, header, rows):
    print(f"\n## {title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(cells), "|", flush=True)
