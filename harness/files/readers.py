"""Reads a data file's records, whatever its format. Tables have files of their own."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from harness.errors import InputError, first_line
from harness.files.data_files import LIST_FIELDS, DataFile, Record, Unreadable, folded
from harness.files.tables import read_csv
from harness.files.text import MOST_DATA_BYTES, MOST_DEPTH, MOST_RECORDS, TOO_DEEP, TOO_MANY_DIGITS, too_large, too_many
from harness.files.yaml_text import YamlReader

_GAP = re.compile(r"\s*")
_HALF_CHARACTER = re.compile(r"\\u[dD][89a-fA-F]")
_NOT_MESSAGES = re.compile(r'\[(?!\s*\{\s*"(role|content|from|value)"\s*:)')
# In Parquet one stored value may stand for every row's, so the size shows only as the rows are unpacked.
_ROWS_AT_ONCE = 128


def read_records(file: DataFile) -> list[Record]:
    records: Iterable[Record]
    match file.file_type:
        case "json":
            records = _as_records(_json_items(file), file)
        case "yaml":
            records = _as_records(_yaml_items(file), file)
        case "csv" | "tsv":
            records = read_csv(file)
        case "xlsx":
            from harness.files.workbook import read_workbook

            records = read_workbook(file)
        case "parquet":
            records = _read_parquet(file)
        case _:
            records = _read_lines(file)
    records = list(itertools.islice(records, MOST_RECORDS + 1))
    if len(records) > MOST_RECORDS:
        raise too_many(file.path)
    return records


def other_type(file: DataFile) -> str | None:
    """The format that a file named .txt seems to have. Excel gives that name to its TSV."""
    first = re.match(r"\s*(.{0,1000})", file.text)
    assert first is not None
    if re.match(r'\[?\s*\{\s*"|\[$', first[1]):
        return "json"
    cells = re.split(r"[\t,;]", first[1])
    names_field = any(folded(cell.strip('"')) in file.names for cell in cells)
    if not names_field or max(map(len, cells)) >= 30:
        return None
    return "tsv" if "\t" in first[1] else "csv"


def read_object(line: str, example: str) -> dict[str, Any]:
    try:
        record = parse_json(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"not JSON at column {error.colno} ({error.msg}).\nEach line needs an object like {example}"
        ) from None
    if not isinstance(record, dict):
        raise InputError(f"each line needs one object like {example}")
    return record


def parse_json(text: str) -> Any:
    value, end = _value_at(text, len(text) - len(text.lstrip()))
    if text[end:].strip():
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def arrow_records(batches: Iterable[Any]) -> Iterator[Record]:
    rows = (row for batch in batches for row in batch.to_pylist())
    return (Record(f"row {number}", _plain(row)) for number, row in enumerate(rows, start=1))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = {}
    for name, value in pairs:
        if name in record:
            raise InputError(f'the field "{name}" appears twice.')
        record[name] = value
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _value_at(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
        if text.count("[", start, end) + text.count("{", start, end) > MOST_DEPTH and _is_too_deep(value):
            raise RecursionError
        if _HALF_CHARACTER.search(text, start, end):
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError("a \\u escape holds half of a character.") from None
    except RecursionError:
        raise InputError(f"{TOO_DEEP}.") from None
    except (InputError, json.JSONDecodeError):
        raise
    except ValueError:
        raise InputError(f"{TOO_MANY_DIGITS}. Put it in quotes.") from None
    return value, end


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [inner for item in nested for inner in item]
        if not level:
            return False
    return True


class _Scanner:
    """Goes from value to value, and so knows the line of each."""

    def __init__(self, file: DataFile) -> None:
        self.text = file.text
        self.at = 0
        self._line = 1
        self._file = file
        self._move(0)

    @property
    def has_ended(self) -> bool:
        return self.at == len(self.text)

    def skips(self, mark: str) -> bool:
        found = self.text.startswith(mark, self.at)
        if found:
            self._move(self.at + len(mark))
        return found

    def value(self) -> tuple[str, Any]:
        place = f"line {self._line}"
        try:
            value, end = _value_at(self.text, self.at)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}"
            if error.lineno != self._line:
                where = f"line {error.lineno}, {where}"
            raise self.error(f"not JSON at {where} ({error.msg.removesuffix(' at')}).{self._hint(error)}") from None
        except InputError as error:
            raise self.error(str(error)) from None
        self._move(end)
        return place, value

    def error(self, problem: str) -> InputError:
        return self._file.error(f"line {self._line}", problem)

    def _hint(self, error: json.JSONDecodeError) -> str:
        rest = self.text[error.pos : error.pos + 3]
        if rest.startswith(("//", "/*", "#", "```")):
            return " JSON has no comments or code fences: remove the line."
        if rest.startswith(("}", "]", ",")):
            return " Look for a comma too many."
        if rest.startswith("'"):
            return " JSON needs double quotes."
        return "" if rest else " The file may have been cut short."

    def _move(self, position: int) -> None:
        gap = _GAP.match(self.text, position)
        assert gap is not None
        self._line += self.text.count("\n", self.at, gap.end())
        self.at = gap.end()


def _json_items(file: DataFile) -> Iterator[tuple[str, Any]]:
    """JSON and JSON Lines are often named for each other, so the content decides."""
    scanner = _Scanner(file)
    if _NOT_MESSAGES.match(file.text, scanner.at):
        yield from _array_items(scanner)
    elif not scanner.has_ended:
        place, first = scanner.value()
        yield from _document_items(place, first, file) if scanner.has_ended else [(place, first)]
        while not scanner.has_ended:
            yield scanner.value()


def _document_items(place: str, document: Any, file: DataFile) -> list[tuple[str, Any]]:
    """Reads a file's only value, which wraps a list of records, is a table by columns, or is a record itself."""
    key = _wrapped_list(document, file) if isinstance(document, dict) else None
    if key:
        return [(f"record {number}", item) for number, item in enumerate(document[key], start=1)]
    return _from_columns(document, file) or [(place, document)]


def _array_items(scanner: _Scanner) -> Iterator[tuple[str, Any]]:
    scanner.skips("[")
    while not scanner.skips("]"):
        yield scanner.value()
        if not scanner.skips(",") and not scanner.text.startswith("]", scanner.at):
            raise scanner.error(f"not JSON: {'the list is cut short' if scanner.has_ended else 'a comma is missing'}.")
    if not scanner.has_ended:
        raise scanner.error("more follows the list. A file holds one list, or one object on each line.")


def _yaml_items(file: DataFile) -> Iterable[tuple[str, Any]]:
    """The file holds a list of records, or a document for each."""
    reader = YamlReader(file.text, file.path)
    nodes = [node for node in reader.documents if node.value != ""]
    if len(nodes) == 1:
        root = nodes[0]
        if isinstance(root, yaml.MappingNode):
            entries = reader.entries(root)
            key = _wrapped_list({name: _outline(node, reader) for name, node in entries.items()}, file)
            root = entries[key] if key else root
        if isinstance(root, yaml.ScalarNode):  # YAML would fold its lines into one
            raise reader.error(root, "this is one text, and no list. Begin each record with `- `")
        nodes = root.value if isinstance(root, yaml.SequenceNode) else nodes
    items = [(f"line {node.start_mark.line + 1}", reader.value(node, "lossless")) for node in nodes]
    is_whole_document = len(nodes) == 1 and nodes[0] in reader.documents
    rows = _from_columns(items[0][1], file) if is_whole_document else None
    return rows or items


def _outline(node: yaml.Node, reader: YamlReader) -> list[Any] | None:
    """As much of a value as `_wrapped_list` looks at: whether it is a list, and its first item's fields."""
    if not isinstance(node, yaml.SequenceNode):
        return None
    return [reader.entries(item) if isinstance(item, yaml.MappingNode) else item for item in node.value[:1]]


def _as_records(items: Iterable[tuple[str, Any]], file: DataFile) -> Iterator[Record]:
    """Makes records of the items of a JSON or YAML list, each with its place."""
    for place, item in items:
        if isinstance(item, str):
            yield Record(place, {file.names[0]: item})
        elif isinstance(item, list) and item and all(isinstance(message, dict) for message in item):
            yield Record(place, {"messages": item})
        elif isinstance(item, dict):
            yield Record(place, item)
        else:
            raise file.error(place, f'a record is one object, such as {{"{file.names[0]}": "..."}}, or a text.')


def _wrapped_list(document: dict[str, Any], file: DataFile) -> str | None:
    """The key under which a document keeps its records, as in {"data": [...]}. None if it is a record itself."""
    lists = [name for name, value in document.items() if isinstance(value, list) and value]
    fields = set(map(folded, document))
    if fields & file.strong_names:
        return None
    if fields.intersection(file.names) and not any(_lists_prompts(name, document[name], file) for name in lists):
        return None
    if len(lists) > 1:
        raise InputError(f"{file.path} holds several lists ({', '.join(lists)}). Save the one to run on its own.")
    if lists and len(document) > 1:
        others = ", ".join(name for name in document if name != lists[0])
        file.note(f"{file.path}: only the list `{lists[0]}` is read, and not {others}.")
    return next(iter(lists), None)


def _lists_prompts(name: str, items: list[Any], file: DataFile) -> bool:
    """Tells whether a list plainly holds prompts, by its name or by its first item's fields."""
    names = {folded(name).removesuffix("s")}
    if isinstance(items[0], dict):
        names.update(map(folded, items[0]))
    return bool(names & file.strong_names - {"text"})  # a record's choices and answers have a text too


def _from_columns(document: Any, file: DataFile) -> list[tuple[str, Any]] | None:
    """The records of a table that is stored by column, as pandas and datasets write one. None for any other."""
    names = [name for name in document if folded(name) in file.names] if isinstance(document, dict) else []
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
            f"{file.path}: {names[0]} could be several prompts, or the turns of one. "
            "Name it turns, or write a list of records."
        )
    return [
        (f"record {number}", {name: cells[row] for name, cells in columns.items()})
        for number, row in enumerate(rows, start=1)
    ]


def _read_lines(file: DataFile) -> Iterator[Record]:
    first_padded = None
    for number, ended in enumerate(io.StringIO(file.text), start=1):
        line = ended.removesuffix("\n")
        if line.strip():
            if first_padded is None and line[-1].isspace():
                first_padded = number
            yield Record(f"line {number}", {file.names[0]: line})
    if first_padded:
        file.note(f"Warning: {file.path}, line {first_padded} ends in a space. Such spaces reach the model.")


def _read_parquet(file: DataFile) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(io.BytesIO(file.data))
        metadata = table.metadata
        names = table.schema_arrow.names
        if metadata.num_rows > MOST_RECORDS:
            raise too_many(file.path)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        if sum(group.total_byte_size for group in groups) > MOST_DATA_BYTES:
            raise too_large(file.path)
        if len(set(names)) < len(names):
            raise InputError(f"{file.path}: the column {max(names, key=names.count)} appears twice.")
        sizes = itertools.accumulate(batch.nbytes for batch in table.iter_batches(_ROWS_AT_ONCE))
        if any(size > MOST_DATA_BYTES for size in sizes):
            raise too_large(file.path)
        yield from arrow_records(table.iter_batches())
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{file.path} is no readable Parquet file: {first_line(error)}") from error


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
