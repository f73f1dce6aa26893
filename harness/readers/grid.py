"""Finds the table in rows of cells, for CSV and workbooks alike."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import median_low
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.files.limits import MOST_COLUMNS, TOO_WIDE
from harness.readers.base import Reading, Record, folded

ROWS_SEARCHED = 30  # for the header
_WIDEST_TITLE = 2  # cells, as in a label and its value
_LONGEST_NAME = 200  # characters


class MissingColumnError(InputError):
    """No header names a wanted column. The caller adds which setting would name it."""


class Row(NamedTuple):
    place: str
    cells: Sequence[Any]

    @property
    def filled(self) -> list[Any]:
        return [cell for cell in self.cells if not is_blank(cell)]


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def names_field(row: Row, names: Collection[str]) -> bool:
    return any(isinstance(cell, str) and len(cell) < _LONGEST_NAME and folded(cell) in names for cell in row.cells)


def find_header(rows: Sequence[Row], reading: Reading) -> int | None:
    """Gives the index of the header. A title may have a label such as "Problem", but is set apart or narrower."""
    index = _first_header(rows, reading.strong_names)
    if index and len(rows[index - 1].filled) < len(rows[index].filled):
        return index
    return _first_header(rows, reading.names)


def _first_header(rows: Sequence[Row], names: Collection[str]) -> int | None:
    """Finds the first row that has one of the names, below nothing but a title. Data may say "question" too."""
    for index, row in enumerate(rows):
        if not names_field(row, names):
            continue
        width = len(row.filled)
        below = next((other for other in rows[index + 1 :] if other.filled), None)
        if width == 1 and below and len(below.filled) > 1 and names_field(below, names):
            continue  # a title, or the name of a group of columns
        widest_above = max((len(other.filled) for other in rows[:index]), default=0)
        if widest_above < max(width, 2) or (not rows[index - 1].filled and widest_above <= _WIDEST_TITLE):
            return index
    return None


def no_header(rows: Sequence[Row], reading: Reading) -> InputError:
    if not any(row.filled for row in rows):
        return InputError(f"{reading.path} is empty.")
    widest = max(rows, key=lambda row: len(row.filled))
    cells = ", ".join(repr(str(cell)[:40]) for cell in widest.filled[:12])
    return MissingColumnError(
        f"{reading.path}: no header names a column {' or '.join(reading.names)}. Its {widest.place} holds {cells}."
    )


def numbered_header(rows: Sequence[Row], reading: Reading) -> tuple[Row, int]:
    """Gives the header c1, c2, ... for a table that has none, and the index of its first row below any title."""
    if not any(row.filled for row in rows):
        raise no_header(rows, reading)
    start = _table_start(rows, reading)
    first = rows[start]
    if any(row.filled for row in rows[:start]):
        reading.note(f"{reading.path}: the table begins on {first.place}, and what is above it is left out.")
    if find_header([first], reading) is not None:
        reading.note(f"Warning: {reading.path}, {first.place} looks like a header, but is read as a record.")
    width = max(index for row in rows[start:] for index, cell in enumerate(row.cells) if not is_blank(cell)) + 1
    return Row(first.place, [f"c{number}" for number in range(1, width + 1)]), start


def _table_start(rows: Sequence[Row], reading: Reading) -> int:
    """Passes over the first rows if they have too few cells to be records. Where that is not clear, it warns."""
    widths = [len(row.filled) for row in rows]
    filled = list(filter(None, widths))
    usual = median_low(filled[len(filled) // 2 :])
    first = next(index for index, width in enumerate(widths) if width)
    start = next(index for index, width in enumerate(widths) if width >= min(usual, _WIDEST_TITLE + 1))
    # A record may lack its last cells, but an empty row sets a title apart.
    is_set_apart = start > first and not widths[start - 1]
    if is_set_apart or 0 < 2 * max(widths[:start], default=0) < usual:
        return start
    later = widths[first + 1 :]
    stands_alone = usual == 1 and len(later) > 2 and not later[0] and all(later[1:])
    if start > first or stands_alone:
        reading.note(f"Warning: {reading.path}, {rows[first].place} may be a title, but is read as a record.")
    return first


def table_records(titles: Sequence[Row], header: Row, rows: Iterable[Row], reading: Reading) -> Iterator[Record]:
    if len(header.cells) > MOST_COLUMNS:
        raise reading.error(header.place, TOO_WIDE)
    if any(row.filled for row in titles):
        reading.note(f"{reading.path}: the header is {header.place}, and what is above it is left out.")
    names = ["" if is_blank(cell) else str(cell).strip() for cell in header.cells]
    for name, count in Counter(map(folded, filter(None, names))).items():
        if count > 1:
            raise reading.error(header.place, f"the column {name} appears twice.")
    named = [(index, name) for index, name in enumerate(names) if name]
    for row in rows:
        cells = row.cells
        if all(map(is_blank, cells)):
            continue
        if len(named) > 1 and cells == header.cells:
            raise reading.error(row.place, "the header is repeated here. Remove it.")
        fields = {name: cells[index] if index < len(cells) else None for index, name in named}
        if len(cells) > len(named) or len(named) < len(names):
            unnamed = (index for index in range(len(cells)) if index >= len(names) or not names[index])
            fields |= {f"column {index + 1}": cells[index] for index in unnamed if not is_blank(cells[index])}
        yield Record(row.place, fields)
