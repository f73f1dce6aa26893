"""Which reader a file gets."""

import hashlib
import itertools
import pkgutil
from pathlib import Path

from harness.files.limits import MOST_RECORDS, too_many
from harness.files.text import Note, decode, read_bytes, text_sha256
from harness.readers.record import Reading, Record

# Each type's reader, which is imported when it is needed, and its suffixes.
_TYPES = {
    "json": ("json_records:read_json", (".json", ".jsonl", ".ndjson")),
    "csv": ("delimited:read_csv", (".csv",)),
    "tsv": ("delimited:read_tsv", (".tsv", ".tab")),
    "xlsx": ("workbook:read_workbook", (".xlsx", ".xlsm")),
    "parquet": ("parquet:read_parquet", (".parquet", ".pq")),
    "yaml": ("yaml_records:read_yaml", (".yaml", ".yml")),
    "text": ("lines:read_lines", (".txt", ".text")),
}
BINARY_TYPES = ("xlsx", "parquet")


def file_type_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return next((name for name, (_, suffixes) in _TYPES.items() if suffix in suffixes), None)


class DataFile:
    def __init__(self, path: Path, file_type: str, note: Note, encoding: str | None = None) -> None:
        data, self._file_type = read_bytes(path), file_type
        self.is_table = file_type in ("csv", "tsv", "xlsx")  # whose cells hold no lists
        self.content = data if file_type in BINARY_TYPES else decode(data, path, note, encoding)

    @property
    def sha256(self) -> str:
        """Of text as decoded, so that neither its encoding nor its line ends matter."""
        return text_sha256(self.content) if isinstance(self.content, str) else hashlib.sha256(self.content).hexdigest()

    def records(self, reading: Reading) -> list[Record]:
        reader = pkgutil.resolve_name(f"{__package__}.{_TYPES[self._file_type][0]}")
        records = list(itertools.islice(reader(self.content, reading), MOST_RECORDS + 1))
        if len(records) > MOST_RECORDS:
            raise too_many(reading.path)
        return records
