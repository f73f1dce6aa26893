"""Plain text: a record on each line."""

import io
import re
from collections.abc import Iterator

from harness.readers.base import Reading, Record, folded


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
