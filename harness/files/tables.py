"""Finds the table in rows of cells, and reads CSV and TSV. Every cell stays text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import median_low
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.files.reader import Reading, Record, folded
from harness.files.text import MOST_COLUMNS, MOST_DATA_BYTES, TOO_WIDE
from harness.wording import counted

# ~ Finds the table in rows of cells, for CSV and workbooks alike.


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


# ~ CSV and TSV. Every cell stays text.


_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'\A"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
_QUOTING = 'Put a cell that holds the separator, a line break or a quote in quotes, and write a quote in it as "".'


class _Dialect(NamedTuple):
    separator: str
    is_padded: bool  # a space follows each separator
    header_index: int


def read_csv(text: str, reading: Reading, usual: str = ",") -> Iterator[Record]:
    csv.field_size_limit(MOST_DATA_BYTES)
    separators = list(dict.fromkeys(usual + _SEPARATORS))
    stated = _SEPARATOR_LINE.match(text)
    if stated:
        text = text[stated.end() :]
        separators = [stated[1]]
    if not reading.has_header:
        return _without_header(text, separators, reading)
    dialect = _find_dialect(text, separators, reading)
    rows = _all_rows(text, dialect.separator, reading, dialect.is_padded)
    *titles, header = itertools.islice(rows, dialect.header_index + 1)
    return table_records(titles, header, _as_wide_as(header, rows, reading), reading)


def read_tsv(text: str, reading: Reading) -> Iterator[Record]:
    return read_csv(text, reading, "\t")


def _without_header(text: str, separators: Iterable[str], reading: Reading) -> Iterator[Record]:
    """Takes the separator that gives the most rows one width, and of several such, the widest table."""
    tops = {separator: _top_rows(text, separator, reading) for separator in separators}

    def regularity(separator: str) -> tuple[int, int]:
        widths = Counter(len(row.cells) for row in tops[separator] if row.filled and len(row.cells) > 1)
        return max(((rows, width) for width, rows in widths.items()), default=(0, 0))

    separator = max(tops, key=regularity)
    header, start = numbered_header(tops[separator], reading)
    rows = itertools.islice(_all_rows(text, separator, reading), start, None)
    return table_records([], header, _as_wide_as(header, rows, reading), reading)


def _find_dialect(text: str, separators: Iterable[str], reading: Reading) -> _Dialect:
    """Takes the separator that gives the highest header, then the widest, then the one with the first of the names."""
    tops = {separator: _top_rows(text, separator, reading, padded=True) for separator in separators}
    ranks = {}
    for separator, top in tops.items():
        index = find_header(top, reading)
        if index is None:
            continue
        header = _top_rows(text, separator, reading)[index]
        later = [cell for cell in header.cells[1:] if cell]
        is_padded = bool(later) and all(cell.startswith(" ") for cell in later)
        names = set(map(folded, header.cells))
        dialect = _Dialect(separator, is_padded, index)
        ranks[dialect] = (-index, len(header.filled), [name in names for name in reading.names])
    if not ranks:
        widest = max(tops.values(), key=lambda top: len(top[0].filled) if top else 0)
        raise no_header(widest, reading)
    return max(ranks, key=ranks.__getitem__)


def _top_rows(text: str, separator: str, reading: Reading, padded: bool = False) -> list[Row]:
    """Tries a separator on the first rows. It may be the wrong one, so stray quotes pass."""
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))  # StringIO would copy the whole text
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded)
    return list(itertools.islice(_rows(reader, reading), ROWS_SEARCHED))


def _all_rows(text: str, separator: str, reading: Reading, padded: bool = False) -> Iterator[Row]:
    quote = '"' if separator != "\t" or _has_sound_quotes(text, reading) else None
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=padded, strict=True, quotechar=quote)
    return _rows(reader, reading)


def _rows(reader: Any, reading: Reading) -> Iterator[Row]:
    line = 1
    try:
        for cells in reader:
            yield Row(f"line {line}", cells)
            line = reader.line_num + 1
    except csv.Error as error:
        problem = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
        raise reading.error(f"line {line}", f"{problem}.\n{_QUOTING}") from None


def _has_sound_quotes(text: str, reading: Reading) -> bool:
    """Tells whether the text's quotes can be read as quoting. Spreadsheets quote in TSV, and many programs do not."""
    rows = _rows(csv.reader(io.StringIO(text), delimiter="\t", strict=True), reading)
    try:
        joined = [row for row in rows if _may_be_several(row)]
    except InputError:
        reading.note(f"{reading.path}: its quotes do not enclose cells, so each is read as text.")
        return False
    if joined:
        raise reading.error(
            joined[0].place,
            "a quote opens a cell that takes in later lines, which look like records of their own.\n"
            'If the quotes are text, put each such cell in quotes and double its own, as in """Hi"" she said". '
            "If it is one cell, save the table as CSV or JSONL.",
        )
    return True


def _may_be_several(row: Row) -> bool:
    """Tells whether two stray quotes may have joined records. Lines that a tab merely indents are none."""
    if not any("\n" in cell and "\t" in cell for cell in row.cells):
        return False
    first, *later = "\t".join(row.cells).split("\n")
    as_wide = [line for line in later if line.count("\t") == len(row.cells) - 1]
    return any(first.startswith("\t") or not line.startswith("\t") for line in as_wide)


def _as_wide_as(header: Row, rows: Iterable[Row], reading: Reading) -> Iterator[Row]:
    """Refuses a row of another width than the header.

    It has an unquoted separator or line break, which would shift its cells.
    """
    named = max(index for index, cell in enumerate(header.cells) if not is_blank(cell)) + 1
    first: Row | None = None
    for row in rows:
        if all(map(is_blank, row.cells)):
            continue
        first = first or row
        count = len(row.cells)
        expected = len(header.cells)
        if count < named or not all(map(is_blank, row.cells[expected:])) or count != len(first.cells):
            odd = first if count == expected else row
            others = "the header has" if reading.has_header else "other rows have"
            cells = counted(len(odd.cells), "cell")
            raise reading.error(odd.place, f"it has {cells}, and {others} {expected}.\n{_QUOTING}")
        yield row
