"""A table's cell may hold a list: in JSON, or as Python and numpy print one."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from harness.readers.json_records import parse_json

_TEXT = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_TEXTS = re.compile(rf"\[\s*+(?:(?:{_TEXT})[\s,]*+)++\]")


def parsed_list(cell: Any) -> Any:
    """Reads a cell that spells a list. Any other value is left as it is."""
    text = cell.strip() if isinstance(cell, str) else ""
    if not text.startswith("["):
        return cell
    with suppress(json.JSONDecodeError):
        return parse_json(text)
    with (
        suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        if _TEXTS.fullmatch(text):  # numpy prints no commas, and Python would join its texts
            found = list(map(ast.literal_eval, re.findall(_TEXT, text)))
        else:
            found = ast.literal_eval(text)
        return parse_json(json.dumps(found))
    return cell


def list_of(kind: type, cell: Any) -> Any:
    """Reads a list from a field that is usually text, where `[1, 2]` may well be an answer."""
    found = parsed_list(cell)
    return found if isinstance(found, list) and found and all(isinstance(item, kind) for item in found) else cell
