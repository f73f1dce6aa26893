"""CSV and TSV. Every cell stays text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

from harness.errors import InputError
from harness.files.limits import MOST_DATA_BYTES
from harness.readers.base import Reading, Record, folded
from harness.readers.grid import ROWS_SEARCHED, Row, find_header, is_blank, no_header, numbered_header, table_records
from harness.wording import counted

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'\A"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
_QUOTING = 'Put a cell that holds the separator, a line break or a quote in quotes, and write a quote in it as "".'


def read_csv(text: str, reading: Reading, usual: str = ",") -> Iterator[Record]:
    csv.field_size_limit(MOST_DATA_BYTES)
    separators = dict.fromkeys(usual + _SEPARATORS)
    stated = _SEPARATOR_LINE.match(text)
    if stated:
        text = text[stated.end() :]
        separators = {stated[1]: None}
    if not reading.has_header:
        return _without_header(text, separators, reading)
    separator, padded, index = _dialect(text, separators, reading)
    quoted = separator != "\t" or _has_sound_quotes(text, reading)
    rows = _rows(text, separator, reading, padded, quoted)
    *titles, header = itertools.islice(rows, index + 1)
    return table_records(titles, header, _as_wide_as(header, rows, reading), reading)


def read_tsv(text: str, reading: Reading) -> Iterator[Record]:
    return read_csv(text, reading, "\t")


def _without_header(text: str, separators: Iterable[str], reading: Reading) -> Iterator[Record]:
    """Takes the separator that gives the most rows one width, and of several such, the widest table."""
    tops = {
        separator: list(itertools.islice(_rows(text, separator, reading, strict=False), ROWS_SEARCHED))
        for separator in separators
    }

    def regularity(separator: str) -> tuple[int, int]:
        widths = Counter(len(row.cells) for row in tops[separator] if row.filled and len(row.cells) > 1)
        return max(((rows, width) for width, rows in widths.items()), default=(0, 0))

    separator = max(tops, key=regularity)
    header, start = numbered_header(tops[separator], reading)
    rows = _rows(text, separator, reading, quoted=separator != "\t" or _has_sound_quotes(text, reading))
    return table_records([], header, _as_wide_as(header, itertools.islice(rows, start, None), reading), reading)


def _dialect(text: str, separators: Iterable[str], reading: Reading) -> tuple[str, bool, int]:
    """Gives the separator under which there is a header, whether a space follows it, and the header's index."""
    tops = []
    found = []
    for separator in separators:
        top = list(itertools.islice(_rows(text, separator, reading, padded=True, strict=False), ROWS_SEARCHED))
        tops.append(top)
        index = find_header(top, reading)
        if index is not None:
            header = next(itertools.islice(_rows(text, separator, reading, strict=False), index, None))
            later = [cell for cell in header.cells[1:] if cell]
            padded = bool(later) and all(cell.startswith(" ") for cell in later)
            names = {folded(cell) for cell in header.cells}
            found.append(
                ((-index, len(header.filled), [name in names for name in reading.names]), (separator, padded, index))
            )
    if found:
        return max(found, key=lambda option: option[0])[1]
    raise no_header(max(tops, key=lambda top: max((len(row.filled) for row in top[:1]), default=0)), reading)


def _rows(
    text: str, separator: str, reading: Reading, padded: bool = False, quoted: bool = True, strict: bool = True
) -> Iterator[Row]:
    lines = io.StringIO(text) if strict else (line[0] for line in re.finditer(r".*\n|.+", text))
    reader = csv.reader(
        lines, delimiter=separator, skipinitialspace=padded, strict=strict, quotechar='"' if quoted else None
    )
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
    with suppress(InputError):
        spanning = [
            row.place for row in _rows(text, "\t", reading) if any("\n" in cell and "\t" in cell for cell in row.cells)
        ]
        if spanning:
            reading.note(f"Warning: {reading.path}, {spanning[0]}: quotes join several lines with tabs into one cell.")
        return True
    reading.note(f"{reading.path}: its quotes do not enclose cells, so each is read as text.")
    return False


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
