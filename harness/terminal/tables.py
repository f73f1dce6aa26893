"""Prints a table of numbers in few columns, with each interval on a line beneath its number."""

import re
from collections.abc import Sequence
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.reporting.display import DisplayTable, Entry, Rows, entries, headings_of
from harness.results.columns import Column
from harness.terminal.escaping import printable

_COLUMN_GAP = 2


def plain_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def number_table(
    names: Sequence[str], headings: Sequence[str], labels: Sequence[Text], rows: Sequence[Sequence[Entry]]
) -> Table:
    """Makes a table of figures.

    `names` head the columns of text. `labels` fill the first of them, and `rows` all the rest.
    """
    separator = "…" if _leaves_room(headings, labels, rows) else "…\n"
    table = plain_table()
    for name in names:
        table.add_column(name, overflow="fold")
    for heading in headings:
        table.add_column(Text(printable(_on_two_lines(heading))), justify="right", no_wrap=True)
    for label, row in zip(labels, rows, strict=True):
        table.add_row(label, *(Text(printable(entry.text or "-"), "bold" if entry.is_best else "") for entry in row))
        if any(entry.below for entry in row):
            table.add_row("", *(_compact(entry.below, separator) for entry in row), style="dim")
    return table


def without_intervals(row: Sequence[Entry]) -> list[Entry]:
    return [replace(entry, below="") for entry in row]


def print_display(table: DisplayTable | None) -> None:
    if table is None or not table.headings:
        return
    labels = [Text(printable(row[0].text)) for row in table.rows]
    for label, row in zip(labels, table.rows, strict=True):
        if row[0].below:
            label.append(f" ({row[0].below})", "yellow")
    numbers = number_table(table.names, table.headings, labels, [row[1:] for row in table.rows])
    title = Text(printable(f"\n{table.title}"), "bold")
    caption = [Text(printable(table.caption), "dim")] if table.caption else []
    Console(highlight=False).print(title, numbers, *caption)


def _on_two_lines(heading: str) -> str:
    """Breaks a heading at the space or underscore that leaves it narrowest."""
    heading = heading.replace(", ", " ")
    breaks = [match.start() for match in re.finditer("[ _]", heading)]
    if not breaks:
        return heading
    at = min(breaks, key=lambda index: max(index, len(heading) - index - 1))
    return f"{heading[:at]}\n{heading[at + 1 :]}"


def _compact(interval: str, separator: str) -> str:
    return interval.replace("% to ", separator).replace(" to ", separator)


def fitting_columns(
    rows: Rows, columns: Sequence[Column], labels: Sequence[Text], spare: Sequence[str]
) -> list[Column]:
    """Leaves out the `spare` columns, in that order, until no word of a label has to be broken."""
    kept = list(columns)
    for name in spare:
        if _leaves_room(headings_of(kept), labels, [without_intervals(row) for row in entries(rows, kept)]):
            break
        kept = [column for column in kept if column.name != name]
    return kept


def _leaves_room(headings: Sequence[str], labels: Sequence[Text], rows: Sequence[Sequence[Entry]]) -> bool:
    """Tells whether no word of a label has to be broken while each interval is on one line."""
    needed = max((len(word) for label in labels for word in label.plain.split()), default=0)
    for column, heading in enumerate(headings, start=-len(headings)):
        texts = [text for row in rows for text in (row[column].text, _compact(row[column].below, "…"))]
        needed += _COLUMN_GAP + max(map(len, [*texts, *_on_two_lines(heading).split("\n")]))
    return needed <= Console().width
