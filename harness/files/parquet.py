"""Parquet, as the Hugging Face hub serves datasets."""

import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow
import pyarrow.parquet

from harness.errors import InputError, first_line
from harness.files.reader import Reading, Record, Unreadable
from harness.files.text import MOST_DATA_BYTES, MOST_RECORDS, too_large, too_many

# One stored value may stand for every row's, so the size shows only as the rows are unpacked.
_ROWS_AT_ONCE = 128


def read_parquet(data: bytes, reading: Reading) -> Iterator[Record]:
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        metadata = file.metadata
        names = file.schema_arrow.names
        if metadata.num_rows > MOST_RECORDS:
            raise too_many(reading.path)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        if sum(group.total_byte_size for group in groups) > MOST_DATA_BYTES:
            raise too_large(reading.path)
        if len(set(names)) < len(names):
            raise InputError(f"{reading.path}: the column {max(names, key=names.count)} appears twice.")
        sizes = itertools.accumulate(batch.nbytes for batch in file.iter_batches(_ROWS_AT_ONCE))
        if any(size > MOST_DATA_BYTES for size in sizes):
            raise too_large(reading.path)
        yield from arrow_records(file.iter_batches())
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{reading.path} is no readable Parquet file: {first_line(error)}") from error


def arrow_records(batches: Iterable[Any]) -> Iterator[Record]:
    rows = (row for batch in batches for row in batch.to_pylist())
    return (Record(f"row {number}", _plain(row)) for number, row in enumerate(rows, start=1))


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()  # older writers do not mark text as such
        except UnicodeDecodeError:
            return Unreadable(f"{len(value):,} bytes of binary data")
    return str(value)
