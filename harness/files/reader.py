"""What every reader is given, and what it yields."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.wording import Note

LIST_FIELDS = ("turns", "messages", "conversations", "conversation", "multi_turns")  # of one conversation
WEAK_FIELDS = ("problem", "query", "input")  # hold the prompt only where no other field does


class Record(NamedTuple):
    place: str  # as in "line 3"
    fields: dict[str, Any]  # JSON's types


class Unreadable(str):
    """Stands for a value that holds no data, such as a spreadsheet's #N/A."""


@dataclass(frozen=True)
class Reading:
    path: Path
    names: tuple[str, ...]  # folded. A table's header holds one of them, and a bare text gets the first
    note: Note
    sheet: str | None = None
    has_header: bool = True  # of a table

    @property
    def strong_names(self) -> frozenset[str]:
        return frozenset(self.names).difference(WEAK_FIELDS)

    def error(self, place: str, problem: str) -> InputError:
        return InputError(f"{self.path}, {place}: {problem}")


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """Gives one spelling for names that differ only in case, padding, or spaces for underscores."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def as_records(items: Iterable[tuple[str, Any]], reading: Reading) -> Iterator[Record]:
    """Makes records of the items of a JSON or YAML list, each with its place."""
    for place, item in items:
        if isinstance(item, str):
            yield Record(place, {reading.names[0]: item})
        elif isinstance(item, list) and item and all(isinstance(message, dict) for message in item):
            yield Record(place, {"messages": item})
        elif isinstance(item, dict):
            yield Record(place, item)
        else:
            raise reading.error(place, f'a record is one object, such as {{"{reading.names[0]}": "..."}}, or a text.')


def as_rows(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Reads a list of objects that is stored as an object of lists, as the hub's data sets often are."""
    lengths = {len(column) if isinstance(column, list) else None for column in columns.values()}
    if len(lengths) != 1 or None in lengths:
        raise InputError(f"{', '.join(columns)} must be lists of one length.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def wrapped_list(document: dict[str, Any], reading: Reading) -> str | None:
    """Gives the key under which a document keeps its records, as in {"data": [...]}. None if it is a record itself."""
    lists = [name for name, value in document.items() if isinstance(value, list) and value]
    fields = set(map(folded, document))
    if fields & reading.strong_names:
        return None
    if fields.intersection(reading.names) and not any(_lists_prompts(name, document[name], reading) for name in lists):
        return None
    if len(lists) > 1:
        raise InputError(f"{reading.path} holds several lists ({', '.join(lists)}). Save the one to run on its own.")
    if lists and len(document) > 1:
        others = ", ".join(name for name in document if name != lists[0])
        reading.note(f"{reading.path}: only the list `{lists[0]}` is read, and not {others}.")
    return next(iter(lists), None)


def _lists_prompts(name: str, items: list[Any], reading: Reading) -> bool:
    """Tells whether a list plainly holds prompts, by its name or by its first item's fields."""
    names = {folded(name).removesuffix("s")}
    if isinstance(items[0], dict):
        names.update(map(folded, items[0]))
    return bool(names & reading.strong_names - {"text"})  # a record's choices and answers have a text too


def from_columns(document: Any, reading: Reading) -> list[tuple[str, Any]] | None:
    """Gives the records of a table that is stored by column, as pandas and datasets write one. None for any other."""
    names = [name for name in document if folded(name) in reading.names] if isinstance(document, dict) else []
    if not names or any(folded(name) in LIST_FIELDS for name in names):
        return None
    columns = {name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in document.items()}
    rows = columns[names[0]]
    if not isinstance(rows, dict) or not all(isinstance(cell, str | None) for cell in rows.values()):
        return None
    if isinstance(document[names[0]], dict) and not all(str(row).isdigit() for row in rows):
        return None
    if not all(isinstance(cells, dict) and cells.keys() == rows.keys() for cells in columns.values()):
        raise InputError(
            f"{reading.path}: {names[0]} could be several prompts, or the turns of one. "
            "Name it turns, or write a list of records."
        )
    return [
        (f"record {number}", {name: cells[row] for name, cells in columns.items()})
        for number, row in enumerate(rows, start=1)
    ]
