"""Users' data files as records, whatever their format."""

import hashlib
import io
import itertools
import json
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from harness.errors import InputError
from harness.files.reader import Reading, Record, as_records, folded, from_columns, wrapped_list
from harness.files.text import (
    MOST_DEPTH,
    MOST_RECORDS,
    TOO_DEEP,
    TOO_MANY_DIGITS,
    decode,
    read_bytes,
    text_sha256,
    too_many,
)
from harness.files.yaml_text import YamlReader

# ~ Which reader a file gets.


@dataclass(frozen=True)
class FileType:
    reader: str  # a function in this package, which is imported when it is needed
    suffixes: tuple[str, ...]
    is_binary: bool = False  # so its reader gets bytes, and not text
    is_table: bool = False  # so its cells hold no lists


FILE_TYPES = {
    "json": FileType("data_files:read_json", (".json", ".jsonl", ".ndjson")),
    "csv": FileType("tables:read_csv", (".csv",), is_table=True),
    "tsv": FileType("tables:read_tsv", (".tsv", ".tab"), is_table=True),
    "xlsx": FileType("workbook:read_workbook", (".xlsx", ".xlsm"), is_binary=True, is_table=True),
    "parquet": FileType("parquet:read_parquet", (".parquet", ".pq"), is_binary=True),
    "yaml": FileType("data_files:read_yaml", (".yaml", ".yml")),
    "text": FileType("data_files:read_lines", (".txt", ".text")),
}


def file_type_of(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return next((name for name, file_type in FILE_TYPES.items() if suffix in file_type.suffixes), None)


class DataFile:
    def __init__(self, path: Path, file_type: str, encoding: str | None = None) -> None:
        data = read_bytes(path)
        self._file_type = FILE_TYPES[file_type]
        self.is_table = self._file_type.is_table
        self.content = data if self._file_type.is_binary else decode(data, path, encoding)

    @property
    def sha256(self) -> str:
        """The hash of the text as decoded, so that neither its encoding nor its line ends matter."""
        return text_sha256(self.content) if isinstance(self.content, str) else hashlib.sha256(self.content).hexdigest()

    def records(self, reading: Reading) -> list[Record]:
        reader = pkgutil.resolve_name(f"{__package__}.{self._file_type.reader}")
        records = list(itertools.islice(reader(self.content, reading), MOST_RECORDS + 1))
        if len(records) > MOST_RECORDS:
            raise too_many(reading.path)
        return records


# ~ JSON and JSON Lines. Files are often named for the other, so the content decides.


_GAP = re.compile(r"\s*")
_HALF_CHARACTER = re.compile(r"\\u[dD][89a-fA-F]")
_NOT_MESSAGES = re.compile(r'\[(?!\s*\{\s*"(role|content|from|value)"\s*:)')


def read_json(text: str, reading: Reading) -> Iterator[Record]:
    return as_records(_items(_Scanner(text, reading), reading), reading)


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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        seen = set[str]()
        for name, _ in pairs:
            if name in seen:
                raise InputError(f'the field "{name}" appears twice.')
            seen.add(name)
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

    def __init__(self, text: str, reading: Reading) -> None:
        self.text = text
        self.at = 0
        self._line = 1
        self._reading = reading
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
        return self._reading.error(f"line {self._line}", problem)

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


def _items(scanner: _Scanner, reading: Reading) -> Iterator[tuple[str, Any]]:
    if _NOT_MESSAGES.match(scanner.text, scanner.at):
        yield from _array_items(scanner)
    elif not scanner.has_ended:
        place, first = scanner.value()
        if scanner.has_ended:
            yield from _document_items(place, first, reading)
        else:
            yield place, first
        while not scanner.has_ended:
            yield scanner.value()


def _document_items(place: str, document: Any, reading: Reading) -> list[tuple[str, Any]]:
    """Reads a file's only value, which wraps a list of records, is a table by columns, or is a record itself."""
    key = wrapped_list(document, reading) if isinstance(document, dict) else None
    if key:
        return [(f"record {number}", item) for number, item in enumerate(document[key], start=1)]
    return from_columns(document, reading) or [(place, document)]


def _array_items(scanner: _Scanner) -> Iterator[tuple[str, Any]]:
    scanner.skips("[")
    while not scanner.skips("]"):
        yield scanner.value()
        if not scanner.skips(",") and not scanner.text.startswith("]", scanner.at):
            raise scanner.error(f"not JSON: {'the list is cut short' if scanner.has_ended else 'a comma is missing'}.")
    if not scanner.has_ended:
        raise scanner.error("more follows the list. A file holds one list, or one object on each line.")


# ~ Plain text: a record on each line.


def read_lines(text: str, reading: Reading) -> Iterator[Record]:
    first_padded = None
    for number, ended in enumerate(io.StringIO(text), start=1):
        line = ended.removesuffix("\n")
        if line.strip():
            if first_padded is None and line[-1].isspace():
                first_padded = number
            yield Record(f"line {number}", {reading.names[0]: line})
    if first_padded:
        reading.note(f"Warning: {reading.path}, line {first_padded} ends in a space. Such spaces reach the model.")


def other_type(text: str, reading: Reading) -> str | None:
    """Gives the format that a file named .txt seems to have. Excel gives that name to its TSV."""
    first = re.match(r"\s*(.{0,1000})", text)
    assert first is not None
    if re.match(r'\[?\s*\{\s*"|\[$', first[1]):
        return "json"
    cells = re.split(r"[\t,;]", first[1])
    names_field = any(folded(cell.strip('"')) in reading.names for cell in cells)
    if not names_field or max(map(len, cells)) >= 30:
        return None
    return "tsv" if "\t" in first[1] else "csv"


# ~ YAML: a list of records, or a document for each.


def read_yaml(text: str, reading: Reading) -> Iterator[Record]:
    return as_records(_yaml_items(YamlReader(text, reading.path), reading), reading)


def _yaml_items(reader: YamlReader, reading: Reading) -> Iterator[tuple[str, Any]]:
    nodes = [node for node in reader.documents if node.value != ""]
    if len(nodes) == 1:
        root = nodes[0]
        if isinstance(root, yaml.MappingNode):
            entries = reader.entries(root)
            key = wrapped_list({name: _outline(node, reader) for name, node in entries.items()}, reading)
            root = entries[key] if key else root
        if isinstance(root, yaml.ScalarNode):  # YAML would fold its lines into one
            raise reader.error(root, "this is one text, and no list. Begin each record with `- `")
        nodes = root.value if isinstance(root, yaml.SequenceNode) else nodes
    items = [(f"line {node.start_mark.line + 1}", reader.value(node, "lossless")) for node in nodes]
    is_whole_document = len(nodes) == 1 and nodes[0] in reader.documents
    rows = from_columns(items[0][1], reading) if is_whole_document else None
    yield from rows or items


def _outline(node: yaml.Node, reader: YamlReader) -> list[Any] | None:
    """Gives as much of a value as `wrapped_list` looks at: whether it is a list, and its first item's fields."""
    if not isinstance(node, yaml.SequenceNode):
        return None
    return [reader.entries(item) if isinstance(item, yaml.MappingNode) else item for item in node.value[:1]]
