"""Finds the table in rows of cells, for workbooks too, and reads CSV and TSV, in which every cell stays text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from statistics import median_low
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.files.data_files import DataFile, Record, folded, is_blank
from harness.files.text import MOST_COLUMNS, MOST_DATA_BYTES, TOO_WIDE
from harness.wording import counted

ROWS_SEARCHED = 30  # for the header
_WIDEST_TITLE = 2  # cells, as in a label and its value
_LONGEST_NAME = 200  # characters

_SEPARATOR_LINE = re.compile(r'\A"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
_QUOTING = 'Put a cell that holds the separator, a line break or a quote in quotes, and write a quote in it as "".'


class MissingColumnError(InputError):
    """No header names a wanted column. The caller adds which setting would name it."""


class Row(NamedTuple):
    place: str
    cells: Sequence[Any]

    @property
    def filled(self) -> list[Any]:
        return [cell for cell in self.cells if not is_blank(cell)]


def read_csv(file: DataFile) -> Iterator[Record]:
    csv.field_size_limit(MOST_DATA_BYTES)
    text = file.text
    separators = "\t,;|" if file.file_type == "tsv" else ",;\t|"
    stated = _SEPARATOR_LINE.match(text)
    if stated:
        text = text[stated.end() :]
        separators = stated[1]
    tops = {separator: _top_rows(text, separator, file, padded=file.has_header) for separator in separators}
    if file.has_header:
        separator, is_padded = _separator_of_header(text, tops, file)
    else:
        separator, is_padded = max(tops, key=lambda separator: _regularity(tops[separator])), False
    header, rows = split_header(tops[separator], _all_rows(text, separator, file, is_padded), file)
    return table_records(header, _as_wide_as(header, rows, file), file)


def split_header(top: Sequence[Row], rows: Iterator[Row], file: DataFile) -> tuple[Row, Iterator[Row]]:
    """Parts a table's header from the rows below it. `top` repeats the first of `rows`."""
    index = find_header(top, file) if file.has_header else None
    if index is None:
        header, start = _numbered_header(top, file)
        return header, itertools.islice(rows, start, None)
    *titles, header = itertools.islice(rows, index + 1)
    if any(row.filled for row in titles):
        file.note(f"{file.path}: the header is {header.place}, and what is above it is left out.")
    return header, rows


def table_records(header: Row, rows: Iterable[Row], file: DataFile) -> Iterator[Record]:
    if len(header.cells) > MOST_COLUMNS:
        raise file.error(header.place, TOO_WIDE)
    names = ["" if is_blank(cell) else str(cell).strip() for cell in header.cells]
    for name, count in Counter(map(folded, filter(None, names))).items():
        if count > 1:
            raise file.error(header.place, f"the column {name} appears twice.")
    named = [(index, name) for index, name in enumerate(names) if name]
    for row in rows:
        cells = row.cells
        if all(map(is_blank, cells)):
            continue
        if len(named) > 1 and cells == header.cells:
            raise file.error(row.place, "the header is repeated here. Remove it.")
        fields = {name: cells[index] if index < len(cells) else None for index, name in named}
        if len(cells) > len(named) or len(named) < len(names):
            unnamed = (index for index in range(len(cells)) if index >= len(names) or not names[index])
            fields |= {f"column {index + 1}": cells[index] for index in unnamed if not is_blank(cells[index])}
        yield Record(row.place, fields)


def find_header(rows: Sequence[Row], file: DataFile) -> int | None:
    """The index of the header. A title may have a label such as "Problem", but is set apart or narrower."""
    index = _first_header(rows, file.strong_names)
    if index and len(rows[index - 1].filled) < len(rows[index].filled):
        return index
    return _first_header(rows, file.names)


def names_field(row: Row, names: Collection[str]) -> bool:
    return any(isinstance(cell, str) and len(cell) < _LONGEST_NAME and folded(cell) in names for cell in row.cells)


def no_header(rows: Sequence[Row], file: DataFile) -> InputError:
    if not any(row.filled for row in rows):
        return InputError(f"{file.path} is empty.")
    widest = max(rows, key=lambda row: len(row.filled))
    cells = ", ".join(repr(str(cell)[:40]) for cell in widest.filled[:12])
    return MissingColumnError(
        f"{file.path}: no header names a column {' or '.join(file.names)}. Its {widest.place} holds {cells}."
    )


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


def _numbered_header(rows: Sequence[Row], file: DataFile) -> tuple[Row, int]:
    """The header c1, c2, ... for a table that has none, and the index of its first row below any title."""
    if not any(row.filled for row in rows):
        raise no_header(rows, file)
    start = _table_start(rows, file)
    first = rows[start]
    if any(row.filled for row in rows[:start]):
        file.note(f"{file.path}: the table begins on {first.place}, and what is above it is left out.")
    if find_header([first], file) is not None:
        file.note(f"Warning: {file.path}, {first.place} looks like a header, but is read as a record.")
    width = max(index for row in rows[start:] for index, cell in enumerate(row.cells) if not is_blank(cell)) + 1
    return Row(first.place, [f"c{number}" for number in range(1, width + 1)]), start


def _table_start(rows: Sequence[Row], file: DataFile) -> int:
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
        file.note(f"Warning: {file.path}, {rows[first].place} may be a title, but is read as a record.")
    return first


def _regularity(top: Sequence[Row]) -> tuple[int, int]:
    """The most rows that have one width, and that width."""
    widths = Counter(len(row.cells) for row in top if row.filled and len(row.cells) > 1)
    return max(((rows, width) for width, rows in widths.items()), default=(0, 0))


def _separator_of_header(text: str, tops: Mapping[str, list[Row]], file: DataFile) -> tuple[str, bool]:
    """Takes the separator that gives the highest header, then the widest, then the one with the first of the names.

    It also tells whether a space follows each separator.
    """
    ranks = {}
    for separator, top in tops.items():
        index = find_header(top, file)
        if index is None:
            continue
        header = _top_rows(text, separator, file, padded=False)[index]
        later = [cell for cell in header.cells[1:] if cell]
        is_padded = bool(later) and all(cell.startswith(" ") for cell in later)
        names = set(map(folded, header.cells))
        ranks[separator, is_padded] = (-index, len(header.filled), [name in names for name in file.names])
    if not ranks:
        raise no_header(max(tops.values(), key=lambda top: len(top[0].filled) if top else 0), file)
    return max(ranks, key=ranks.__getitem__)


def _top_rows(text: str, separator: str, file: DataFile, padded: bool) -> list[Row]:
    """Tries a separator on the first rows. It may be the wrong one, so stray quotes pass."""
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))  # StringIO would copy the whole text
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded)
    return list(itertools.islice(_rows(reader, file), ROWS_SEARCHED))


def _all_rows(text: str, separator: str, file: DataFile, padded: bool) -> Iterator[Row]:
    quote = '"' if separator != "\t" or _has_sound_quotes(text, file) else None
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=padded, strict=True, quotechar=quote)
    yield from _rows(reader, file)


def _rows(reader: Any, file: DataFile) -> Iterator[Row]:
    line = 1
    try:
        for cells in reader:
            yield Row(f"line {line}", cells)
            line = reader.line_num + 1
    except csv.Error as error:
        problem = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
        raise file.error(f"line {line}", f"{problem}.\n{_QUOTING}") from None


def _has_sound_quotes(text: str, file: DataFile) -> bool:
    """Tells whether the text's quotes can be read as quoting. Spreadsheets quote in TSV, and many programs do not."""
    rows = _rows(csv.reader(io.StringIO(text), delimiter="\t", strict=True), file)
    try:
        joined = [row for row in rows if _may_be_several(row)]
    except InputError:
        file.note(f"{file.path}: its quotes do not enclose cells, so each is read as text.")
        return False
    if joined:
        raise file.error(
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


def _as_wide_as(header: Row, rows: Iterable[Row], file: DataFile) -> Iterator[Row]:
    """Refuses a row of another width. It has an unquoted separator or line break, which would shift its cells."""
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
            others = "the header has" if file.has_header else "other rows have"
            cells = counted(len(odd.cells), "cell")
            raise file.error(odd.place, f"it has {cells}, and {others} {expected}.\n{_QUOTING}")
        yield row
