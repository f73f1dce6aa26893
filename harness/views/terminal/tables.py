"""Prints text, and tables of figures that fit the terminal with each interval beneath its number."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.table import Column as RichColumn
from rich.table import Table
from rich.text import Text

from harness.analysis.columns import Column
from harness.views.display import DisplayTable, Entry, Rows, entries, headings_of
from harness.views.terminal.progress import printable

_Cells = Sequence[Sequence[Text]]

_COLUMN_GAP = 2
_MOST_LABEL_LINES = 2
# What stands between the ends of an interval.
_ON_ONE_LINE = "…"
_ON_TWO_LINES = "…\n"


def show(*parts: RenderableType) -> None:
    Console(highlight=False).print(*parts)


def say(text: str, style: str = "", wrap: bool = True) -> None:
    """Prints text that may come from a user or a model. A path is not wrapped, so that it can be copied."""
    Console(highlight=False).print(Text(printable(text), style), soft_wrap=not wrap)


def label_with(name: str, *remarks: str, style: str = "yellow") -> Text:
    return Text.assemble(printable(name), *((printable(f" ({remark})"), style) for remark in remarks if remark))


def plain_table(*columns: RichColumn, show_header: bool = True) -> Table:
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_header=show_header, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False
    )


def number_table(
    names: Sequence[str], headings: Sequence[str], labels: Sequence[Text], rows: Sequence[Sequence[Entry]]
) -> RenderableType:
    """`names` head the columns of text. `labels` fill the first, and `rows` all the rest.

    A label stands beside its figures if there is room, and else on a line above them. Columns that still do not fit
    go into a second table, so that no number is cut.
    """
    first, *other_names = names
    layouts = []
    for separator in (_ON_ONE_LINE, _ON_TWO_LINES):
        cells = _cells(rows, separator)
        layouts.append((_columns(other_names, headings, cells), cells))
    for columns, cells in layouts:
        if _fit_within(labels, _room_beside(columns)):
            return _labels_beside(first, columns, labels, cells)
    for columns, cells in layouts:
        if len(first) <= _room_beside(columns) or len(headings) < 2:
            return Group(*_labels_above(first, columns, labels, cells))

    half = (len(headings) + 1) // 2
    cut = len(other_names) + half
    left = number_table(names, headings[:half], labels, [row[:cut] for row in rows])
    right = number_table(names, headings[half:], labels, [[*row[: len(other_names)], *row[cut:]] for row in rows])
    return Group(left, "", right)


def without_intervals(row: Sequence[Entry]) -> list[Entry]:
    return [replace(entry, below="") for entry in row]


def print_display(table: DisplayTable | None) -> None:
    if table is None or not table.headings:
        return
    labels = [label_with(row[0].text, row[0].below) for row in table.rows]
    say(f"\n{table.title}", "bold")
    show(number_table(table.names, table.headings, labels, [row[1:] for row in table.rows]))
    if table.caption:
        say(table.caption, "dim")


def fitting_columns(
    rows: Rows, columns: Sequence[Column], labels: Sequence[Text], spare: Sequence[str]
) -> list[Column]:
    """Leaves out the `spare` columns, in that order, until the longest word of a label fits beside the rest."""
    kept = list(columns)
    for name in spare:
        cells = _cells(map(without_intervals, entries(rows, kept)), _ON_ONE_LINE)
        if _longest_word(labels) <= _room_beside(_columns([], headings_of(kept), cells)):
            break
        kept = [column for column in kept if column.name != name]
    return kept


def _cells(rows: Iterable[Sequence[Entry]], separator: str) -> _Cells:
    def cell(entry: Entry) -> Text:
        text = Text.assemble((printable(entry.text or "-"), "bold" if entry.is_best else ""))
        if entry.below:
            text.append("\n" + re.sub("%? to ", separator, entry.below), "dim")
        return text

    return [list(map(cell, row)) for row in rows]


def _columns(names: Sequence[str], headings: Sequence[str], cells: _Cells) -> list[RichColumn]:
    """The columns after the labels. Those of text wrap at half the terminal's width."""
    columns = []
    for index, heading in enumerate([*names, *map(_on_two_lines, headings)]):
        header = Text(printable(heading))
        texts = [header, *(row[index] for row in cells)]
        width = max(cell_len(line) for text in texts for line in text.plain.split("\n"))
        if index < len(names):
            columns.append(RichColumn(header, width=min(width, Console().width // 2), overflow="fold"))
        else:
            columns.append(RichColumn(header, width=width, justify="right", no_wrap=True))
    return columns


def _on_two_lines(heading: str) -> str:
    """Breaks a heading at the space or underscore that leaves it narrowest."""
    heading = heading.replace(", ", " ")
    breaks = [match.start() for match in re.finditer("[ _]", heading)]
    if not breaks:
        return heading
    at = min(breaks, key=lambda index: max(index, len(heading) - index - 1))
    return f"{heading[:at]}\n{heading[at + 1 :]}"


def _fit_within(labels: Sequence[Text], width: int) -> bool:
    if _longest_word(labels) > width:
        return False
    console = Console()
    return all(len(label.wrap(console, width)) <= _MOST_LABEL_LINES for label in labels)


def _longest_word(labels: Sequence[Text]) -> int:
    return max((cell_len(word) for label in labels for word in label.plain.split()), default=1)


def _room_beside(columns: Sequence[RichColumn]) -> int:
    return Console().width - sum(_COLUMN_GAP + (column.width or 0) for column in columns)


def _labels_beside(name: str, columns: Sequence[RichColumn], labels: Sequence[Text], cells: _Cells) -> Table:
    table = plain_table(RichColumn(name, max_width=_room_beside(columns), overflow="fold"), *columns)
    for label, row in zip(labels, cells, strict=True):
        table.add_row(label, *row)
    return table


def _labels_above(
    name: str, columns: Sequence[RichColumn], labels: Sequence[Text], cells: _Cells
) -> Iterator[RenderableType]:
    """Lays out the headings and each label's rows as tables of their own, since no cell of rich's can span a row."""
    columns = [RichColumn(name, width=len(name)), *columns]
    yield plain_table(*(column.copy() for column in columns))
    for label, rows in itertools.groupby(zip(labels, cells, strict=True), key=lambda pair: pair[0]):
        table = plain_table(*(column.copy() for column in columns), show_header=False)
        for _, row in rows:
            table.add_row("", *row)
        yield label
        yield table
