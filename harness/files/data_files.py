"""A user's data file, and the records that it is read as."""

import hashlib
import unicodedata
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.files.text import decode, read_bytes, text_sha256
from harness.wording import Note

FILE_TYPES = {
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "xlsx": (".xlsx", ".xlsm"),
    "parquet": (".parquet", ".pq"),
    "yaml": (".yaml", ".yml"),
    "text": (".txt", ".text"),
}
BINARY_TYPES = ("xlsx", "parquet")
TABLE_TYPES = ("csv", "tsv", "xlsx")  # whose cells hold no lists

LIST_FIELDS = ("turns", "messages", "conversations", "conversation", "multi_turns")  # of one conversation
WEAK_FIELDS = ("problem", "query", "input")  # hold the prompt only where no other field does


class Record(NamedTuple):
    place: str  # as in "line 3"
    fields: dict[str, Any]  # JSON's types


class Unreadable(str):
    """Stands for a value that holds no data, such as a spreadsheet's #N/A."""


@dataclass(frozen=True)
class DataFile:
    path: Path
    file_type: str
    names: tuple[str, ...]  # folded. A table's header holds one of them, and a bare text gets the first
    note: Note
    encoding: str | None = None
    sheet: str | None = None
    has_header: bool = True  # of a table

    @cached_property
    def data(self) -> bytes:
        return read_bytes(self.path)

    @cached_property
    def text(self) -> str:
        return decode(read_bytes(self.path), self.path, self.encoding)

    @property
    def sha256(self) -> str:
        """A text is hashed as decoded, so that neither its encoding nor its line ends matter."""
        return hashlib.sha256(self.data).hexdigest() if self.file_type in BINARY_TYPES else text_sha256(self.text)

    @property
    def strong_names(self) -> frozenset[str]:
        return frozenset(self.names).difference(WEAK_FIELDS)

    def error(self, place: str, problem: str) -> InputError:
        return InputError(f"{self.path}, {place}: {problem}")


def file_type_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return next((name for name, suffixes in FILE_TYPES.items() if suffix in suffixes), None)


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """One spelling for names that differ only in case, padding, or spaces for underscores."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
