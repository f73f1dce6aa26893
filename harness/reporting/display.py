"""What a table for people is made of."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.results import number_formats as formats
from harness.results.columns import Column

Rows = Sequence[Mapping[Any, Any]]

BUSY = "busy machine"
THROUGHPUT_NOTE = "Throughput is the new tokens of all rows, over the time of prefill and decoding."


@dataclass(frozen=True)
class Entry:
    text: str
    value: float | None = None  # what it sorts by, if not its text
    below: str = ""  # a number's interval, or a remark


@dataclass(frozen=True)
class DisplayTable:
    name: str
    title: str
    names: Sequence[str]  # the headings of its columns of text, which come first
    headings: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    caption: str


def shown_columns(rows: Rows, columns: Iterable[Column]) -> list[Column]:
    """Keeps the columns that have a heading and hold something."""

    def holds_something(column: Column) -> bool:
        present = [row[column.name] for row in rows if pd.notna(row[column.name])]
        return any(present) if column.hides_zeros else bool(present)

    return [column for column in columns if column.heading and holds_something(column)]


def entries(rows: Rows, columns: Sequence[Column]) -> list[list[Entry]]:
    def entry(row: Mapping[Any, Any], column: Column) -> Entry:
        value = row[column.name]
        if pd.isna(value):
            return Entry("")
        return Entry(column.show(value), value, formats.interval(row, column.name, column.show))

    return [[entry(row, column) for column in columns] for row in rows]


def number_column(name: str, heading: str, show: formats.Show) -> Column:
    return Column(name, "float64", heading=heading, show=show)


def headings_of(columns: Sequence[Column]) -> list[str]:
    return [str(column.heading) for column in columns]


def side_by_side(*parts: Sequence[Sequence[Entry]]) -> list[list[Entry]]:
    return [list(itertools.chain(*row)) for row in zip(*parts, strict=True)]
