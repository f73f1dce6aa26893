"""Excel workbooks. Numbers stay numbers; dates, percentages and padded numbers become the text that they stand for."""

import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from harness.errors import InputError, first_line
from harness.files.data_files import DataFile, Record, Unreadable
from harness.files.tables import ROWS_SEARCHED, Row, find_header, names_field, no_header, split_header, table_records
from harness.files.text import MOST_COLUMNS, MOST_DATA_BYTES, MOST_RECORDS, TOO_WIDE, too_large, too_many
from harness.wording import suggest

_PLAIN_ESCAPE = re.compile(r"_x00[01][0-9A-F]_")  # of a control character


def read_workbook(file: DataFile) -> list[Record]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it drops
            return list(_records(file))
    except InputError:
        raise
    except Exception as error:  # a damaged archive fails in many ways
        raise InputError(
            f"{file.path} is no readable workbook ({first_line(error)}). Save it as .xlsx, with no password."
        ) from error


class _Workbook:
    def __init__(self, file: DataFile) -> None:
        if sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(file.data)).infolist()) > MOST_DATA_BYTES:
            raise too_large(file.path)
        self._file = file
        self.book = openpyxl.load_workbook(io.BytesIO(file.data), read_only=True)

    @cached_property
    def _results(self) -> Any:
        """The workbook with the last result of each formula in its place."""
        return openpyxl.load_workbook(io.BytesIO(self._file.data), read_only=True, data_only=True)

    def rows(self, title: str) -> Iterator[Row]:
        results: Iterator[tuple[int, Any]] | None = None
        for number, cells in self._cells(self.book, title):
            place = f"sheet {title}, row {number}"
            if number > MOST_RECORDS:
                raise too_many(self._file.path)
            if any(cell.value is not None for cell in cells[MOST_COLUMNS:]):
                raise self._file.error(place, TOO_WIDE)
            values = [_value(cell) for cell in cells[:MOST_COLUMNS]]
            formulas = [index for index, cell in enumerate(cells[:MOST_COLUMNS]) if cell.data_type == "f"]
            if formulas:
                results = results or self._cells(self._results, title)
                stored = next(row for at, row in results if at == number)
                for index in formulas:
                    has_result = stored[index].value is not None or stored[index].data_type == "str"
                    values[index] = _value(stored[index]) if has_result else Unreadable(cells[index].value)
            yield Row(place, values)

    @staticmethod
    def _cells(book: Any, title: str) -> Iterator[tuple[int, Any]]:
        book[title].reset_dimensions()  # some programs state a wrong size, which would cut the table
        return enumerate(book[title].iter_rows(), start=1)


def _records(file: DataFile) -> Iterator[Record]:
    workbook = _Workbook(file)
    titles = [sheet.title for sheet in workbook.book.worksheets]
    if file.sheet is not None and file.sheet not in titles:
        raise InputError(f"{file.path} has no sheet {file.sheet}. {suggest(file.sheet, titles)}")
    searched = titles if file.sheet is None else [file.sheet]
    tops = {title: list(itertools.islice(workbook.rows(title), ROWS_SEARCHED)) for title in searched}
    title = _sheet_with_table(tops, file)
    others = [other for other, top in tops.items() if other != title and any(row.filled for row in top)]
    if others:
        file.note(f"{file.path}: the sheet {title} is read, and not {', '.join(others)}.")
    header, rows = split_header(tops[title], workbook.rows(title), file)
    return table_records(header, rows, file)


def _sheet_with_table(tops: Mapping[str, list[Row]], file: DataFile) -> str:
    """Picks the one sheet that has a table, from the first rows of each."""
    if file.has_header:
        indices = {title: find_header(top, file) for title, top in tops.items()}
        headers = {title: tops[title][index] for title, index in indices.items() if index is not None}
        # A sheet of notes may well have a column "Problem".
        titles = [title for title, header in headers.items() if names_field(header, file.strong_names)]
        titles = titles or list(headers)
    else:
        titles = [title for title, top in tops.items() if any(row.filled for row in top)]
    if not titles:
        raise no_header([row for top in tops.values() for row in top], file)
    if len(titles) > 1:
        raise InputError(f"{file.path} has a table on the sheets {', '.join(titles)}. Pick one by prompts.sheet.")
    return titles[0]


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        if cell.data_type == "e":
            return Unreadable(value)
        return _PLAIN_ESCAPE.sub(lambda match: unescape(match[0]), value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        if "%" in cell.number_format:
            scales = "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format)  # a quoted sign is only printed
            return f"{value * (100 if scales else 1):.12g}%"
        if isinstance(value, int) and re.fullmatch("00+", cell.number_format):
            return str(value).zfill(len(cell.number_format))
        return value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)
